//! Required affinity and anti-affinity between pods, the latter from both sides.

use std::sync::Arc;

use super::{Filter, NodeView};
use crate::{
    cache::DomainCounts,
    diagnosis::{FilterFailure, UnschedulableReason},
    pod_info::{AffinityKind, AffinityTerm, Namespaces},
    requirements::RequiredAffinity,
    state::State,
};

/// The node's domain must have one of the term's pods.
pub struct PodAffinity<'a> {
    affinity_term: &'a RequiredAffinity,
    peers: Arc<DomainCounts>,
    namespaces: &'a Namespaces,
}

impl<'a> PodAffinity<'a> {
    pub fn new(affinity_term: &'a RequiredAffinity, State { cache, cluster, .. }: State<'a>) -> Self {
        Self {
            affinity_term,
            peers: cache.counts(&affinity_term.term, None, cluster),
            namespaces: cache.namespaces(),
        }
    }
}

impl Filter for PodAffinity<'_> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        let RequiredAffinity { term, includes_self } = self.affinity_term;
        let is_met = term.domain(view.node).is_some_and(|domain| {
            // A nominated pod may never be bound, so it does not satisfy an affinity.
            let removed: i64 =
                view.removed.iter().map(|pod| i64::from(term.includes(pod, self.namespaces))).sum();
            let here = self.peers.of(domain);
            let are_elsewhere = self.peers.numbers().len() > usize::from(here > 0);
            // A pod that matches its own term may go first. Otherwise no pod of such a group could ever be
            // placed.
            here > removed || (*includes_self && !are_elsewhere)
        });
        if !is_met {
            failures.push(UnschedulableReason::PodAffinity(term.clone()).into());
        }
    }
}

/// The node's domain must have none of the term's pods.
pub struct PodAntiAffinity<'a> {
    term: &'a Arc<AffinityTerm>,
    peers: Arc<DomainCounts>,
    namespaces: &'a Namespaces,
}

impl<'a> PodAntiAffinity<'a> {
    pub fn new(term: &'a Arc<AffinityTerm>, State { cache, cluster, .. }: State<'a>) -> Self {
        Self { term, peers: cache.counts(term, None, cluster), namespaces: cache.namespaces() }
    }
}

impl Filter for PodAntiAffinity<'_> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        if let Some(domain) = self.term.domain(view.node)
            && self.peers.of(domain) + view.delta(|pod| i64::from(self.term.includes(pod, self.namespaces)))
                > 0
        {
            failures.push(UnschedulableReason::PodAntiAffinity(self.term.clone()).into());
        }
    }
}

/// The node's domain must have no pod whose own anti-affinity matches this one.
pub struct ExistingAntiAffinity<'a> {
    term: &'a Arc<AffinityTerm>,
    anti_affinity: &'a DomainCounts,
}

impl<'a> ExistingAntiAffinity<'a> {
    /// `None` once no pod holds the term.
    pub fn new(term: &'a Arc<AffinityTerm>, state: State<'a>) -> Option<Self> {
        Some(Self { term, anti_affinity: &state.cache.effects(term)?.anti_affinity })
    }
}

impl Filter for ExistingAntiAffinity<'_> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        let delta: i64 = view
            .delta(|pod| pod.terms(AffinityKind::RequiredAnti).map(|it| i64::from(it == self.term)).sum());
        if self.term.domain(view.node).is_some_and(|domain| self.anti_affinity.of(domain) + delta > 0) {
            failures.push(UnschedulableReason::ExistingAntiAffinity(self.term.clone()).into());
        }
    }
}
