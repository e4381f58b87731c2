//! With the pod added, the node's domain must not exceed the emptiest one by more than `maxSkew`.

use std::sync::Arc;

use flyball_api::Quantity;

use super::{Filter, Site};
use crate::{
    decision::World,
    diagnosis::{Misfit, Obstacle},
    ledger::Tally,
    needs::Spread,
    peers::Namespaces,
};

pub struct Even<'a> {
    spread: &'a Spread,
    peers: Arc<Tally>,
    fewest: i64,
    namespaces: &'a Namespaces,
}

impl<'a> Even<'a> {
    pub fn new(spread: &'a Spread, World { ledger, cluster, .. }: World<'a>) -> Self {
        let peers = ledger.tally(&spread.term, Some(&spread.terrain), cluster);
        // Domains that `minDomains` asks for and that do not exist count as empty.
        let has_empty_domain = peers.numbers().len() < ledger.domain_count(spread).max(spread.min_domains);
        let fewest = if has_empty_domain { 0 } else { peers.numbers().min().unwrap_or_default() };
        Self { spread, peers, fewest, namespaces: ledger.namespaces() }
    }
}

impl Filter for Even<'_> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        let Spread { term, includes_self, max_skew, .. } = self.spread;
        let Some(domain) = term.domain(site.node) else {
            return misfits.push(Obstacle::MissingTopology(term.topology.clone()).into());
        };
        let shift = site.shift(|pod| i64::from(!pod.is_leaving && term.includes(pod, self.namespaces)));
        let here = self.peers.of(domain) + shift;
        let excess = here + i64::from(*includes_self) - self.fewest.min(here) - max_skew;
        if excess > 0 {
            let obstacle = Obstacle::Skew { term: term.clone(), max_skew: *max_skew };
            misfits.push(Misfit { obstacle, shortfall: Quantity::from_units(excess) });
        }
    }
}
