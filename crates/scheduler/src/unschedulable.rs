//! The pods that found no node, and when each is worth another try.
//!
//! Pods with equal needs wait as one group, and only its oldest member is retried, as a probe. While the probe
//! finds a node the next pod follows, and once it fails the rest keep waiting. Groups probe one at a time in
//! order of priority, so room for one pod costs one decision however many pods wait.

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
    cache::{CacheEvent, NodeCache, Placement},
    decision,
    diagnosis::Diagnosis,
    pod_info::{AffinityKind, PodInfo, TermIndex},
    requirements::PodRequirements,
    state::State,
};

/// A group is retried once one node in this many has changed, even if none fits, so that its diagnosis stays
/// current.
const NODES_PER_CHANGE: usize = 10;

#[derive(Clone, Default)]
pub struct UnschedulablePods {
    groups: BTreeMap<Rank, Group>,
    ranks: BTreeMap<Arc<PodRequirements>, Rank>,
    members: BTreeMap<ObjectKey, Member>,
    by_term: TermIndex<BTreeSet<Rank>>,
    changed_nodes: ChangedNodes,
    /// No group before this one needs a retry. `None` if none does.
    cursor: Option<Rank>,
    /// Pods whose conditions give reasons that no longer hold.
    stale_conditions: Vec<ObjectKey>,
    arrivals: u64,
}

/// By priority, then by arrival.
type Rank = (Reverse<i32>, u64);
const FIRST: Rank = (Reverse(i32::MAX), 0);

#[derive(Clone)]
struct Group {
    needs: Arc<PodRequirements>,
    members: BTreeSet<(Timestamp, ObjectKey)>,
    diagnosis: Arc<Diagnosis>,
    /// The cache's generation when the diagnosis was made.
    generation: u64,
    /// The number of the last changed node that is known not to fit.
    seen: u64,
    node_changes: usize,
    /// Something has changed whose effect is not confined to one node.
    needs_retry: bool,
    is_probing: bool,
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

impl UnschedulablePods {
    /// Records that a pod has just failed to find a node, which also holds for every pod with the same needs.
    pub fn enter(
        &mut self,
        pod: &PodInfo,
        needs: PodRequirements,
        diagnosis: Arc<Diagnosis>,
        report: Report,
        generation: u64,
    ) {
        let rank =
            self.ranks.get(&needs).copied().unwrap_or_else(|| self.add_group(needs, &diagnosis, generation));
        if self.members.get(&pod.key).is_some_and(|member| member.rank != rank) {
            self.leave(&pod.key);
        }
        let Some(group) = self.groups.get_mut(&rank) else { return };
        if group.is_probing && !group.diagnosis.has_obstacles_of(&diagnosis) {
            self.stale_conditions
                .extend(group.members.iter().map(|(_, key)| key).filter(|&key| *key != pod.key).cloned());
        }
        group.members.insert((pod.created, pod.key.clone()));
        // A diagnosis that was reused keeps its generation, so that it still expires.
        if !Arc::ptr_eq(&group.diagnosis, &diagnosis) {
            (group.diagnosis, group.generation) = (diagnosis, generation);
        }
        group.seen = self.changed_nodes.latest;
        (group.node_changes, group.needs_retry, group.is_probing) = (0, false, false);
        self.members.insert(pod.key.clone(), Member { rank, created: pod.created, report });
    }

    pub fn leave(&mut self, pod: &ObjectKey) {
        let Some(Member { rank, created, .. }) = self.members.remove(pod) else { return };
        let Some(group) = self.groups.get_mut(&rank) else { return };
        group.members.remove(&(created, pod.clone()));
        group.is_probing = false;
        if group.members.is_empty() {
            group.needs.terms().for_each(|term| self.by_term.update(term, |ranks| _ = ranks.remove(&rank)));
            self.ranks.remove(&group.needs);
            self.groups.remove(&rank);
        }
    }

    pub fn report(&self, pod: &ObjectKey) -> Option<&Report> {
        self.members.get(pod).map(|member| &member.report)
    }

    /// The diagnosis of a recent pod with these needs, if nothing since could have changed it. It is not reused
    /// for a pod with claims, which the generation does not cover, nor for a nominated pod, which may have
    /// victims to evict.
    pub fn cached_diagnosis(&self, needs: &PodRequirements, generation: u64) -> Option<Arc<Diagnosis>> {
        let group = self.groups.get(self.ranks.get(needs)?)?;
        let changes = generation - group.generation;
        let is_unaffected = !group.needs_retry
            && !group.is_probing
            && group.node_changes == 0
            && group.seen == self.changed_nodes.latest;
        let holds = changes == 0
            || (is_unaffected && changes <= (group.diagnosis.node_count / NODES_PER_CHANGE) as u64);
        (holds && needs.claims.is_empty() && needs.nomination.is_none()).then(|| group.diagnosis.clone())
    }

    pub fn on_event(&mut self, event: &CacheEvent, cache: &NodeCache) {
        if self.groups.is_empty() {
            return;
        }
        match event {
            CacheEvent::PodAdded(Placement { pod, .. }) => self.retry_groups_matching(pod, cache),
            CacheEvent::PodRemoved(Placement { node, pod }) => {
                self.mark_changed(node);
                self.retry_groups_matching(pod, cache);
                for term in pod.terms(AffinityKind::RequiredAnti) {
                    self.retry_where(|needs| needs.existing_anti_affinity.contains(term));
                }
            }
            CacheEvent::Nominated(_) => {}
            CacheEvent::NominationEnded(Placement { node, .. }) => self.mark_changed(node),
            CacheEvent::NodeAdded(node) => self.on_node_change(node),
            CacheEvent::NodeChanged(node) => {
                self.on_node_change(node);
                self.retry_where(PodRequirements::is_topological);
            }
            CacheEvent::NamespaceChanged => {
                self.retry_where(|needs| {
                    needs.terms().chain(&needs.existing_anti_affinity).any(|term| term.selects_namespaces())
                });
            }
        }
    }

    /// Retries the groups whose needs `concerns` accepts.
    pub fn retry_where(&mut self, concerns: impl Fn(&PodRequirements) -> bool) {
        for group in self.groups.values_mut().filter(|group| concerns(&group.needs)) {
            (group.needs_retry, self.cursor) = (true, Some(FIRST));
        }
    }

    /// The pods that should be planned now.
    pub fn due(&mut self, state: State) -> impl Iterator<Item = ObjectKey> + use<> {
        self.next_probe(state).into_iter().chain(mem::take(&mut self.stale_conditions))
    }

    fn next_probe(&mut self, state: State) -> Option<ObjectKey> {
        for (&rank, group) in self.groups.range_mut(self.cursor?..) {
            if group.is_probing || group.needs_retry || group.fits_a_changed_node(&self.changed_nodes, state)
            {
                self.cursor = Some(rank);
                let is_already_probing = mem::replace(&mut group.is_probing, true);
                return group.members.first().filter(|_| !is_already_probing).map(|(_, pod)| pod.clone());
            }
        }
        self.cursor = None;
        self.changed_nodes.clear();
        None
    }

    fn add_group(&mut self, needs: PodRequirements, diagnosis: &Arc<Diagnosis>, generation: u64) -> Rank {
        self.arrivals += 1;
        let (rank, needs) = ((Reverse(needs.priority), self.arrivals), Arc::new(needs));
        needs.terms().for_each(|term| self.by_term.update(term, |ranks| _ = ranks.insert(rank)));
        self.ranks.insert(needs.clone(), rank);
        let group = Group {
            needs,
            members: BTreeSet::new(),
            diagnosis: diagnosis.clone(),
            generation,
            seen: 0,
            node_changes: 0,
            needs_retry: false,
            is_probing: false,
        };
        self.groups.insert(rank, group);
        rank
    }

    fn mark_changed(&mut self, node: &SmolStr) {
        self.changed_nodes.add(node);
        self.cursor = Some(FIRST);
    }

    fn on_node_change(&mut self, node: &SmolStr) {
        self.mark_changed(node);
        for group in self.groups.values_mut() {
            group.node_changes += 1;
            group.needs_retry |= group.node_changes * NODES_PER_CHANGE >= group.diagnosis.node_count;
        }
    }

    fn retry_groups_matching(&mut self, pod: &PodInfo, cache: &NodeCache) {
        for rank in self.by_term.including(pod, cache.namespaces()).flat_map(|(_, ranks)| ranks) {
            if let Some(group) = self.groups.get_mut(rank) {
                group.needs_retry = true;
                self.cursor = Some(self.cursor.map_or(*rank, |cursor| cursor.min(*rank)));
            }
        }
    }
}

impl Group {
    fn fits_a_changed_node(&mut self, changed_nodes: &ChangedNodes, state: State) -> bool {
        for (&number, node) in changed_nodes.nodes.range(self.seen + 1..) {
            if state.cache.node_info(node).is_some_and(|info| decision::could_fit(&self.needs, info, state)) {
                return true;
            }
            self.seen = number;
        }
        false
    }
}

/// The nodes that may have become able to take a pod, numbered in the order in which they last did.
#[derive(Clone, Default)]
struct ChangedNodes {
    nodes: BTreeMap<u64, SmolStr>,
    numbers: BTreeMap<SmolStr, u64>,
    latest: u64,
}

impl ChangedNodes {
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
