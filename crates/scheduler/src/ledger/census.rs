//! Pods counted by domain, so that no decision has to look at pods one by one.
//!
//! A tally is taken when a decision first asks for it, and kept up from then on. Tallies can be
//! forgotten at any time. Stakes are always complete.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use flyball_api::{Labels, SmolStr, kinds::Node};
use fnv::FnvHashMap;
use itertools::Itertools;

use crate::{
    needs::{Spread, Terrain},
    peers::{Directory, Namespaces, Term},
    resident::{Resident, Stance},
};

/// Beyond this all are forgotten, since most are of workloads that were placed long ago.
const MOST_TALLIES: usize = 4096;
/// What a pod's required affinity adds to the appeal of its domain for the pods that it names.
const PULL_OF_REQUIREMENT: i64 = 1;

#[derive(Clone, Default)]
pub struct Census {
    namespaces: Namespaces,
    stakes: Directory<Stakes>,
    remembered: RefCell<Remembered>,
}

#[derive(Clone, Default)]
struct Remembered {
    tallies: Directory<BTreeMap<Option<Arc<Terrain>>, Arc<Tally>>>,
    tally_count: usize,
    has_namespace_selectors: bool,
    domain_counts: BTreeMap<(Arc<Terrain>, SmolStr), usize>,
}

/// A number for each domain. Those at zero have no entry.
#[derive(Clone, Default, PartialEq)]
pub struct Tally(FnvHashMap<SmolStr, i64>);

/// What the pods that hold one term think of the pods that it includes.
#[derive(Clone, Default, PartialEq)]
pub struct Stakes {
    /// The pods that forbid their company, nominated ones included.
    pub objectors: i64,
    /// The placed ones among those.
    pub objections: Tally,
    /// The sum of the weights of preferences.
    pub pull: Tally,
}

impl Census {
    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    pub fn stakes(&self) -> &Directory<Stakes> {
        &self.stakes
    }

    /// `placed` gives the term's pods with their nodes, should the tally have to be taken.
    pub fn tally<'a>(
        &self,
        term: &Arc<Term>,
        terrain: Option<&Arc<Terrain>>,
        placed: impl FnOnce() -> Vec<(&'a Resident, &'a Node)>,
    ) -> Arc<Tally> {
        let (mut remembered, terrain) = (self.remembered.borrow_mut(), terrain.cloned());
        if let Some(tally) = remembered.tallies.get(term).and_then(|tallies| tallies.get(&terrain)) {
            return tally.clone();
        }
        let mut tally = Tally::default();
        placed().into_iter().for_each(|(pod, node)| tally.count(term, terrain.as_deref(), pod, node, 1));
        if remembered.tally_count >= MOST_TALLIES {
            *remembered = Remembered::default();
        }
        let tally = Arc::new(tally);
        remembered.tallies.update(term, |tallies| drop(tallies.insert(terrain, tally.clone())));
        remembered.tally_count += 1;
        remembered.has_namespace_selectors |= term.selects_namespaces();
        tally
    }

    pub fn domain_count<'a>(&self, spread: &Spread, nodes: impl Iterator<Item = &'a Node>) -> usize {
        let Spread { term, terrain, .. } = spread;
        let domains = nodes.filter(|node| terrain.includes(node)).filter_map(|node| term.domain(node));
        let counts = &mut self.remembered.borrow_mut().domain_counts;
        *counts.entry((terrain.clone(), term.topology.clone())).or_insert_with(|| domains.unique().count())
    }

    /// Counts a pod in with a `sign` of 1, and out with -1.
    pub fn count(&mut self, pod: &Resident, node: &Node, sign: i64) {
        let (remembered, mut deserted) = (self.remembered.get_mut(), Vec::new());
        remembered.tallies.for_each_including(pod, &self.namespaces, |term, tallies| {
            for (terrain, tally) in tallies.iter_mut() {
                Arc::make_mut(tally).count(term, terrain.as_deref(), pod, node, sign);
            }
            if sign < 0 && tallies.values().all(|tally| tally.0.is_empty()) {
                deserted.push(term.clone());
            }
        });
        // Most likely their workload is gone.
        for term in deserted {
            remembered
                .tallies
                .update(&term, |tallies| remembered.tally_count -= std::mem::take(tallies).len());
        }
        for (stance, term) in &pod.stances {
            let Some(domain) = term.domain(node) else { continue };
            self.stakes.update(term, |stakes| match stance {
                Stance::Forbids => {
                    stakes.objectors += sign;
                    stakes.objections.add(domain, sign);
                }
                Stance::Requires => stakes.pull.add(domain, sign * PULL_OF_REQUIREMENT),
                Stance::Prefers(weight) => stakes.pull.add(domain, sign * weight),
            });
        }
    }

    pub fn count_nominee(&mut self, pod: &Resident, sign: i64) {
        pod.terms(Stance::Forbids)
            .for_each(|term| self.stakes.update(term, |stakes| stakes.objectors += sign));
    }

    pub fn forget_domains(&mut self) {
        self.remembered.get_mut().domain_counts.clear();
    }

    pub fn set_namespace(&mut self, name: &SmolStr, labels: Option<&Labels>) {
        match labels {
            Some(labels) => self.namespaces.insert(name.clone(), labels.clone()),
            None => self.namespaces.remove(name),
        };
        if self.remembered.get_mut().has_namespace_selectors {
            self.remembered.take();
        }
    }
}

impl Tally {
    pub fn of(&self, domain: &str) -> i64 {
        self.0.get(domain).copied().unwrap_or_default()
    }

    /// The numbers that are not zero.
    pub fn numbers(&self) -> impl ExactSizeIterator<Item = i64> {
        self.0.values().copied()
    }

    fn count(&mut self, term: &Term, terrain: Option<&Terrain>, pod: &Resident, node: &Node, sign: i64) {
        if let Some(domain) = term.domain(node)
            && terrain.is_none_or(|terrain| !pod.is_leaving && terrain.includes(node))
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
