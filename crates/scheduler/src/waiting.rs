//! The pods that found no node, and when each is worth another try.
//!
//! Pods with equal needs wait as one group, for which its oldest member scouts: while the scout
//! finds a node the next one follows, and once it fails the rest are left alone. Groups scout one at
//! a time in order of priority, so room for one pod costs one decision however many wait.

#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use flyball_api::{ObjectKey, SmolStr};
use jiff::Timestamp;

use crate::{
    decision::{self, World},
    diagnosis::Diagnosis,
    ledger::{Ledger, News, Seat},
    needs::Needs,
    peers::Directory,
    resident::{Resident, Stance},
};

/// A group is diagnosed afresh once one node in this many has changed, whether or not that helps it.
const NODES_PER_CHANGE: usize = 10;

#[derive(Clone, Default)]
pub struct WaitingRoom {
    groups: BTreeMap<Rank, Group>,
    ranks: BTreeMap<Arc<Needs>, Rank>,
    members: BTreeMap<ObjectKey, Member>,
    by_term: Directory<BTreeSet<Rank>>,
    openings: Openings,
    /// The groups before this one have nothing to look at.
    cursor: Option<Rank>,
    /// Pods whose conditions give reasons that no longer hold.
    misinformed: Vec<ObjectKey>,
    arrivals: u64,
}

/// By priority, then by arrival.
type Rank = (Reverse<i32>, u64);
const FIRST: Rank = (Reverse(i32::MAX), 0);

#[derive(Clone)]
struct Group {
    needs: Arc<Needs>,
    members: BTreeSet<(Timestamp, ObjectKey)>,
    diagnosis: Arc<Diagnosis>,
    /// That of the ledger, when the diagnosis was made.
    edition: u64,
    /// The last opening that is known to be of no use.
    seen: u64,
    node_changes: usize,
    /// Something has changed whose effect is not confined to one node.
    is_stirred: bool,
    is_scouting: bool,
}

#[derive(Clone)]
struct Member {
    rank: Rank,
    created: Timestamp,
    report: Report,
}

/// What a pod's condition was last set to, and when.
#[derive(Clone)]
pub struct Report {
    pub diagnosis: Arc<Diagnosis>,
    pub time: Timestamp,
}

impl WaitingRoom {
    /// Records that a pod has just failed to find a node, and with it all that have the same needs.
    pub fn enter(
        &mut self,
        pod: &Resident,
        needs: Needs,
        diagnosis: Arc<Diagnosis>,
        report: Report,
        edition: u64,
    ) {
        let rank =
            self.ranks.get(&needs).copied().unwrap_or_else(|| self.found_group(needs, &diagnosis, edition));
        if self.members.get(&pod.key).is_some_and(|member| member.rank != rank) {
            self.leave(&pod.key);
        }
        let Some(group) = self.groups.get_mut(&rank) else { return };
        if group.is_scouting && !group.diagnosis.has_obstacles_of(&diagnosis) {
            self.misinformed
                .extend(group.members.iter().map(|(_, key)| key).filter(|&key| *key != pod.key).cloned());
        }
        group.members.insert((pod.created, pod.key.clone()));
        // One that was taken over gets no younger by it.
        if !Arc::ptr_eq(&group.diagnosis, &diagnosis) {
            (group.diagnosis, group.edition) = (diagnosis, edition);
        }
        group.seen = self.openings.latest;
        (group.node_changes, group.is_stirred, group.is_scouting) = (0, false, false);
        self.members.insert(pod.key.clone(), Member { rank, created: pod.created, report });
    }

    pub fn leave(&mut self, pod: &ObjectKey) {
        let Some(Member { rank, created, .. }) = self.members.remove(pod) else { return };
        let Some(group) = self.groups.get_mut(&rank) else { return };
        group.members.remove(&(created, pod.clone()));
        group.is_scouting = false;
        if group.members.is_empty() {
            group.needs.terms().for_each(|term| self.by_term.update(term, |ranks| _ = ranks.remove(&rank)));
            self.ranks.remove(&group.needs);
            self.groups.remove(&rank);
        }
    }

    pub fn report(&self, pod: &ObjectKey) -> Option<&Report> {
        self.members.get(pod).map(|member| &member.report)
    }

    /// Why a pod with these needs found no node, if one failed lately and nothing since could have helped.
    /// The edition does not cover claims, and a nominated pod has victims to look after.
    pub fn precedent(&self, needs: &Needs, edition: u64) -> Option<Arc<Diagnosis>> {
        let group = self.groups.get(self.ranks.get(needs)?)?;
        let changes = edition - group.edition;
        let is_calm = !group.is_stirred
            && !group.is_scouting
            && group.node_changes == 0
            && group.seen == self.openings.latest;
        let holds =
            changes == 0 || (is_calm && changes <= (group.diagnosis.node_count / NODES_PER_CHANGE) as u64);
        (holds && needs.claims.is_empty() && needs.nomination.is_none()).then(|| group.diagnosis.clone())
    }

    pub fn hear(&mut self, news: &News, ledger: &Ledger) {
        if self.groups.is_empty() {
            return;
        }
        match news {
            News::Arrived(Seat { pod, .. }) => self.stir_peers_of(pod, ledger),
            News::Left(Seat { node, pod }) => {
                self.open(node);
                self.stir_peers_of(pod, ledger);
                for term in pod.terms(Stance::Forbids) {
                    self.stir(|needs| needs.shunned_by.contains(term));
                }
            }
            News::Nominated(_) => {}
            News::NominationEnded(Seat { node, .. }) => self.open(node),
            News::NodeAdded(node) => self.note_node(node),
            News::NodeChanged(node) => {
                self.note_node(node);
                self.stir(Needs::is_topological);
            }
            News::NamespaceChanged => {
                self.stir(|needs| {
                    needs.terms().chain(&needs.shunned_by).any(|term| term.selects_namespaces())
                });
            }
        }
    }

    /// Gives another try to the groups that something `concerns`.
    pub fn stir(&mut self, concerns: impl Fn(&Needs) -> bool) {
        for group in self.groups.values_mut().filter(|group| concerns(&group.needs)) {
            (group.is_stirred, self.cursor) = (true, Some(FIRST));
        }
    }

    /// The pods that should be planned now.
    pub fn due(&mut self, world: World) -> impl Iterator<Item = ObjectKey> + use<> {
        self.next_scout(world).into_iter().chain(mem::take(&mut self.misinformed))
    }

    fn next_scout(&mut self, world: World) -> Option<ObjectKey> {
        for (&rank, group) in self.groups.range_mut(self.cursor?..) {
            if group.is_scouting || group.is_stirred || group.finds_opening(&self.openings, world) {
                self.cursor = Some(rank);
                let is_out = mem::replace(&mut group.is_scouting, true);
                return group.members.first().filter(|_| !is_out).map(|(_, pod)| pod.clone());
            }
        }
        self.cursor = None;
        self.openings.clear();
        None
    }

    fn found_group(&mut self, needs: Needs, diagnosis: &Arc<Diagnosis>, edition: u64) -> Rank {
        self.arrivals += 1;
        let (rank, needs) = ((Reverse(needs.priority), self.arrivals), Arc::new(needs));
        needs.terms().for_each(|term| self.by_term.update(term, |ranks| _ = ranks.insert(rank)));
        self.ranks.insert(needs.clone(), rank);
        let group = Group {
            needs,
            members: BTreeSet::new(),
            diagnosis: diagnosis.clone(),
            edition,
            seen: 0,
            node_changes: 0,
            is_stirred: false,
            is_scouting: false,
        };
        self.groups.insert(rank, group);
        rank
    }

    fn open(&mut self, node: &SmolStr) {
        self.openings.add(node);
        self.cursor = Some(FIRST);
    }

    fn note_node(&mut self, node: &SmolStr) {
        self.open(node);
        for group in self.groups.values_mut() {
            group.node_changes += 1;
            group.is_stirred |= group.node_changes * NODES_PER_CHANGE >= group.diagnosis.node_count;
        }
    }

    fn stir_peers_of(&mut self, pod: &Resident, ledger: &Ledger) {
        for rank in self.by_term.including(pod, ledger.namespaces()).flat_map(|(_, ranks)| ranks) {
            if let Some(group) = self.groups.get_mut(rank) {
                group.is_stirred = true;
                self.cursor = Some(self.cursor.map_or(*rank, |cursor| cursor.min(*rank)));
            }
        }
    }
}

impl Group {
    fn finds_opening(&mut self, openings: &Openings, world: World) -> bool {
        for (&number, node) in openings.nodes.range(self.seen + 1..) {
            if world.ledger.host(node).is_some_and(|host| decision::has_chance(&self.needs, host, world)) {
                return true;
            }
            self.seen = number;
        }
        false
    }
}

/// The nodes that may have become able to take a pod, numbered in the order in which they last did.
#[derive(Clone, Default)]
struct Openings {
    nodes: BTreeMap<u64, SmolStr>,
    numbers: BTreeMap<SmolStr, u64>,
    latest: u64,
}

impl Openings {
    fn add(&mut self, node: &SmolStr) {
        self.latest += 1;
        if let Some(earlier) = self.numbers.insert(node.clone(), self.latest) {
            self.nodes.remove(&earlier);
        }
        self.nodes.insert(self.latest, node.clone());
    }

    fn clear(&mut self) {
        *self = Self { latest: self.latest, ..Self::default() };
    }
}
