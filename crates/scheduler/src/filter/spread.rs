//! With the pod added, the node's domain must not exceed the emptiest one by more than `maxSkew`.

use std::sync::Arc;

use flyball_api::Quantity;

use super::{Filter, NodeView};
use crate::{
    cache::DomainCounts,
    diagnosis::{FilterFailure, UnschedulableReason},
    pod_info::Namespaces,
    spread::Spread,
    state::State,
};

pub struct TopologySpread<'a> {
    spread: &'a Spread,
    peers: Arc<DomainCounts>,
    fewest: i64,
    namespaces: &'a Namespaces,
}

impl<'a> TopologySpread<'a> {
    pub fn new(spread: &'a Spread, State { cache, cluster, .. }: State<'a>) -> Self {
        let peers = cache.counts(&spread.term, Some(&spread.eligible), cluster);
        // Domains that `minDomains` asks for and that do not exist count as empty.
        let has_empty_domain = peers.numbers().len() < cache.domain_count(spread).max(spread.min_domains);
        let fewest = if has_empty_domain { 0 } else { peers.numbers().min().unwrap_or_default() };
        Self { spread, peers, fewest, namespaces: cache.namespaces() }
    }
}

impl Filter for TopologySpread<'_> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        let Spread { term, includes_self, max_skew, .. } = self.spread;
        let Some(domain) = term.domain(view.node) else {
            return failures.push(UnschedulableReason::MissingTopology(term.topology.clone()).into());
        };
        let delta = view.delta(|pod| i64::from(!pod.is_terminating && term.includes(pod, self.namespaces)));
        let here = self.peers.of(domain) + delta;
        let excess = here + i64::from(*includes_self) - self.fewest.min(here) - max_skew;
        if excess > 0 {
            let obstacle = UnschedulableReason::Skew { term: term.clone(), max_skew: *max_skew };
            failures.push(FilterFailure { obstacle, shortfall: Quantity::from_units(excess) });
        }
    }
}
