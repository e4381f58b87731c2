//! Pods counted by topology domain, so that no decision has to look at pods one by one.
//!
//! A term's counts are computed when a decision first asks for them, and maintained from then on. They can be
//! dropped at any time. The effects of existing pods' terms are always complete.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use flyball_api::{Labels, SmolStr, kinds::Node};
use fnv::FnvHashMap;
use itertools::Itertools;

use crate::{
    pod_info::{AffinityKind, AffinityTerm, Namespaces, PodInfo, TermIndex},
    spread::{EligibleNodes, Spread},
};

/// Beyond this, all memoized counts are dropped. Most belong to workloads that were placed long ago.
const MAX_MEMOIZED: usize = 4096;
/// What an existing pod's required affinity adds to the score of its domain, for the pods that the term
/// matches.
const REQUIRED_AFFINITY_WEIGHT: i64 = 1;

#[derive(Clone, Default)]
pub struct TopologyCounts {
    namespaces: Namespaces,
    effects: TermIndex<TermEffects>,
    memoized: RefCell<Memoized>,
}

#[derive(Clone, Default)]
struct Memoized {
    by_term: TermIndex<BTreeMap<Option<Arc<EligibleNodes>>, Arc<DomainCounts>>>,
    len: usize,
    has_namespace_selectors: bool,
    domain_counts: BTreeMap<(Arc<EligibleNodes>, SmolStr), usize>,
}

/// A number for each domain. Those at zero have no entry.
#[derive(Clone, Default, PartialEq)]
pub struct DomainCounts(FnvHashMap<SmolStr, i64>);

/// How the existing pods that have one term affect the pods that it matches.
#[derive(Clone, Default, PartialEq)]
pub struct TermEffects {
    /// How many pods have it as a required anti-affinity, nominated ones included.
    pub anti_affinity_pods: i64,
    /// The same by domain, without nominated pods.
    pub anti_affinity: DomainCounts,
    /// By domain, the sum of the weights that pods give it.
    pub weights: DomainCounts,
}

impl TopologyCounts {
    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    pub fn effects(&self) -> &TermIndex<TermEffects> {
        &self.effects
    }

    /// `placed` gives the term's pods with their nodes. It is called only if the counts are not memoized.
    pub fn counts<'a>(
        &self,
        term: &Arc<AffinityTerm>,
        eligible: Option<&Arc<EligibleNodes>>,
        placed: impl FnOnce() -> Vec<(&'a PodInfo, &'a Node)>,
    ) -> Arc<DomainCounts> {
        let (mut memoized, eligible) = (self.memoized.borrow_mut(), eligible.cloned());
        if let Some(counts) = memoized.by_term.get(term).and_then(|by_term| by_term.get(&eligible)) {
            return counts.clone();
        }
        let mut counts = DomainCounts::default();
        placed().into_iter().for_each(|(pod, node)| counts.count(term, eligible.as_deref(), pod, node, 1));
        if memoized.len >= MAX_MEMOIZED {
            *memoized = Memoized::default();
        }
        let counts = Arc::new(counts);
        memoized.by_term.update(term, |by_term| drop(by_term.insert(eligible, counts.clone())));
        memoized.len += 1;
        memoized.has_namespace_selectors |= term.selects_namespaces();
        counts
    }

    pub fn domain_count<'a>(&self, spread: &Spread, nodes: impl Iterator<Item = &'a Node>) -> usize {
        let Spread { term, eligible, .. } = spread;
        let domains = nodes.filter(|node| eligible.includes(node)).filter_map(|node| term.domain(node));
        let counts = &mut self.memoized.borrow_mut().domain_counts;
        *counts.entry((eligible.clone(), term.topology.clone())).or_insert_with(|| domains.unique().count())
    }

    /// Counts a pod in with a `sign` of 1, and out with -1.
    pub fn count(&mut self, pod: &PodInfo, node: &Node, sign: i64) {
        let (memoized, mut emptied) = (self.memoized.get_mut(), Vec::new());
        memoized.by_term.for_each_including(pod, &self.namespaces, |term, by_term| {
            for (eligible, counts) in by_term.iter_mut() {
                Arc::make_mut(counts).count(term, eligible.as_deref(), pod, node, sign);
            }
            if sign < 0 && by_term.values().all(|counts| counts.0.is_empty()) {
                emptied.push(term.clone());
            }
        });
        // A term that matches no pod most likely belongs to a workload that is gone.
        for term in emptied {
            memoized.by_term.update(&term, |by_term| memoized.len -= std::mem::take(by_term).len());
        }
        for (kind, term) in &pod.affinity_terms {
            let Some(domain) = term.domain(node) else { continue };
            self.effects.update(term, |effects| match kind {
                AffinityKind::RequiredAnti => {
                    effects.anti_affinity_pods += sign;
                    effects.anti_affinity.add(domain, sign);
                }
                AffinityKind::Required => effects.weights.add(domain, sign * REQUIRED_AFFINITY_WEIGHT),
                AffinityKind::Preferred(weight) => effects.weights.add(domain, sign * weight),
            });
        }
    }

    pub fn count_nominated(&mut self, pod: &PodInfo, sign: i64) {
        pod.terms(AffinityKind::RequiredAnti)
            .for_each(|term| self.effects.update(term, |effects| effects.anti_affinity_pods += sign));
    }

    pub fn forget_domains(&mut self) {
        self.memoized.get_mut().domain_counts.clear();
    }

    pub fn set_namespace(&mut self, name: &SmolStr, labels: Option<&Labels>) {
        match labels {
            Some(labels) => self.namespaces.insert(name.clone(), labels.clone()),
            None => self.namespaces.remove(name),
        };
        if self.memoized.get_mut().has_namespace_selectors {
            self.memoized.take();
        }
    }
}

impl DomainCounts {
    pub fn of(&self, domain: &str) -> i64 {
        self.0.get(domain).copied().unwrap_or_default()
    }

    /// The numbers that are not zero.
    pub fn numbers(&self) -> impl ExactSizeIterator<Item = i64> {
        self.0.values().copied()
    }

    fn count(
        &mut self,
        term: &AffinityTerm,
        eligible: Option<&EligibleNodes>,
        pod: &PodInfo,
        node: &Node,
        sign: i64,
    ) {
        if let Some(domain) = term.domain(node)
            && eligible.is_none_or(|eligible| !pod.is_terminating && eligible.includes(node))
        {
            self.add(domain, sign);
        }
    }

    fn add(&mut self, domain: &SmolStr, amount: i64) {
        let number = self.0.entry(domain.clone()).or_default();
        *number += amount;
        if *number == 0 {
            self.0.remove(domain);
        }
    }
}
