//! Required affinity and anti-affinity between pods, the latter from both sides.

use std::sync::Arc;

use super::{Filter, Site};
use crate::{
    decision::World,
    diagnosis::{Misfit, Obstacle},
    ledger::Tally,
    needs::Attraction,
    peers::{Namespaces, Term},
    resident::Stance,
};

/// The node's domain must have one of the term's pods.
pub struct Near<'a> {
    attraction: &'a Attraction,
    peers: Arc<Tally>,
    namespaces: &'a Namespaces,
}

impl<'a> Near<'a> {
    pub fn new(attraction: &'a Attraction, World { ledger, cluster, .. }: World<'a>) -> Self {
        Self {
            attraction,
            peers: ledger.tally(&attraction.term, None, cluster),
            namespaces: ledger.namespaces(),
        }
    }
}

impl Filter for Near<'_> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        let Attraction { term, includes_self } = self.attraction;
        let is_met = term.domain(site.node).is_some_and(|domain| {
            // A nominated pod may never come, so it is no company.
            let going: i64 =
                site.going.iter().map(|pod| i64::from(term.includes(pod, self.namespaces))).sum();
            let here = self.peers.of(domain);
            let are_elsewhere = self.peers.numbers().len() > usize::from(here > 0);
            // Of pods that want to be with their own kind, one has to go first.
            here > going || (*includes_self && !are_elsewhere)
        });
        if !is_met {
            misfits.push(Obstacle::NoPeerNearby(term.clone()).into());
        }
    }
}

/// The node's domain must have none of the term's pods.
pub struct Apart<'a> {
    term: &'a Arc<Term>,
    peers: Arc<Tally>,
    namespaces: &'a Namespaces,
}

impl<'a> Apart<'a> {
    pub fn new(term: &'a Arc<Term>, World { ledger, cluster, .. }: World<'a>) -> Self {
        Self { term, peers: ledger.tally(term, None, cluster), namespaces: ledger.namespaces() }
    }
}

impl Filter for Apart<'_> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        if let Some(domain) = self.term.domain(site.node)
            && self.peers.of(domain) + site.shift(|pod| i64::from(self.term.includes(pod, self.namespaces)))
                > 0
        {
            misfits.push(Obstacle::UnwantedPeerNearby(self.term.clone()).into());
        }
    }
}

/// The node's domain must have no pod that forbids this one's company.
pub struct Shunned<'a> {
    term: &'a Arc<Term>,
    objections: &'a Tally,
}

impl<'a> Shunned<'a> {
    /// `None` once no pod holds the term.
    pub fn new(term: &'a Arc<Term>, world: World<'a>) -> Option<Self> {
        Some(Self { term, objections: &world.ledger.stakes(term)?.objections })
    }
}

impl Filter for Shunned<'_> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        let shift: i64 =
            site.shift(|pod| pod.terms(Stance::Forbids).map(|it| i64::from(it == self.term)).sum());
        if self.term.domain(site.node).is_some_and(|domain| self.objections.of(domain) + shift > 0) {
            misfits.push(Obstacle::ShunnedByPeer(self.term.clone()).into());
        }
    }
}
