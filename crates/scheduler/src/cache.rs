//! The pods on each node, including those that the scheduler has assumed and the snapshot does not show yet.
//!
//! A pod's change takes time in proportion to that pod, and a node's change in proportion to the pods on it.

mod node_info;
mod topology;

use std::{
    collections::BTreeMap,
    mem,
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use flyball_api::{
    Labels, ObjectKey, SmolStr,
    kinds::{Namespace, Node, PodView},
};
use flyball_control_loop::{Change, Snapshot};

use self::topology::TopologyCounts;
pub use self::{
    node_info::{Load, NodeInfo},
    topology::{DomainCounts, TermEffects},
};
use crate::{
    pod_info::{AffinityTerm, Namespaces, PodInfo},
    spread::{EligibleNodes, Spread},
};

#[derive(Clone, Default)]
pub struct NodeCache {
    /// Also the nodes that pods name but that do not exist.
    nodes: BTreeMap<SmolStr, NodeInfo>,
    node_count: usize,
    topology: TopologyCounts,
    claim_users: BTreeMap<ObjectKey, usize>,
    /// Pods that count as on a node, although the snapshot does not show them there.
    assumed: BTreeMap<ObjectKey, (Placement, Until)>,
    nominated: BTreeMap<ObjectKey, Placement>,
    last_chosen: SmolStr,
    events: Vec<CacheEvent>,
    generation: u64,
}

/// A pod on a node.
#[derive(Clone, PartialEq)]
pub struct Placement {
    pub node: SmolStr,
    pub pod: Arc<PodInfo>,
}

/// How long an assumption lasts, unless the pod is bound or deleted first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Settled,
    /// The pod keeps its room while its volumes are being bound.
    PlannedAgain,
}

/// A change that may make an unschedulable pod fit.
#[derive(Clone)]
pub enum CacheEvent {
    PodAdded(Placement),
    PodRemoved(Placement),
    Nominated(Placement),
    NominationEnded(Placement),
    NodeAdded(SmolStr),
    /// The node has changed or been removed.
    NodeChanged(SmolStr),
    NamespaceChanged,
}

/// Reading.
impl NodeCache {
    pub fn of(cluster: &Snapshot) -> Self {
        fn added<K>(object: &K) -> Change<'_, K> {
            Change { old: None, new: Some(object) }
        }
        let mut cache = Self::default();
        for Namespace { metadata, .. } in cluster.all() {
            cache.track_namespace(&metadata.name, Some(&metadata.labels));
        }
        cluster.all().for_each(|node| cache.track_node(&added(node)));
        cluster.all().for_each(|pod| cache.track_pod(&added(pod)));
        cache
    }

    pub fn node_info(&self, node: &str) -> Option<&NodeInfo> {
        self.nodes.get(node).filter(|info| info.exists)
    }

    /// Every node, starting after the one that was last chosen, so that samples and ties rotate through the
    /// cluster.
    pub fn nodes(&self) -> impl Iterator<Item = &NodeInfo> {
        let later = self.nodes.range::<SmolStr, _>((Excluded(&self.last_chosen), Unbounded));
        let earlier = self.nodes.range::<SmolStr, _>(..=&self.last_chosen);
        later.chain(earlier).map(|(_, info)| info).filter(|info| info.exists)
    }

    pub fn node_count(&self) -> usize {
        self.node_count
    }

    pub fn namespaces(&self) -> &Namespaces {
        self.topology.namespaces()
    }

    /// How many of the term's pods each domain has. With `eligible`, as for a spread, only those nodes count
    /// and terminating pods do not.
    pub fn counts(
        &self,
        term: &Arc<AffinityTerm>,
        eligible: Option<&Arc<EligibleNodes>>,
        cluster: &Snapshot,
    ) -> Arc<DomainCounts> {
        self.topology.counts(term, eligible, || {
            let placed = |pod: &PodView| {
                let node = pod.node().or_else(|| Some(&self.assumed.get(&pod.metadata.key())?.0.node))?;
                let info = self.nodes.get(node)?;
                Some((info.pod_info(pod)?.as_ref(), &info.node))
            };
            term.find(cluster, self.namespaces()).into_iter().filter_map(placed).collect()
        })
    }

    /// How many domains the spread has, empty ones included.
    pub fn domain_count(&self, spread: &Spread) -> usize {
        self.topology.domain_count(spread, self.nodes().map(|info| &info.node))
    }

    /// The terms of other pods that include this one.
    pub fn effects_on<'a>(
        &'a self,
        pod: &'a PodInfo,
    ) -> impl Iterator<Item = (&'a Arc<AffinityTerm>, &'a TermEffects)> {
        self.topology.effects().including(pod, self.namespaces())
    }

    pub fn effects(&self, term: &AffinityTerm) -> Option<&TermEffects> {
        self.topology.effects().get(term)
    }

    /// The required anti-affinity terms, of placed and of nominated pods, that include this one.
    pub fn terms_against(&self, pod: &PodInfo) -> Vec<Arc<AffinityTerm>> {
        self.effects_on(pod)
            .filter(|(_, effects)| effects.anti_affinity_pods > 0)
            .map(|(term, _)| term.clone())
            .collect()
    }

    pub fn users_of(&self, claim: &ObjectKey) -> usize {
        self.claim_users.get(claim).copied().unwrap_or_default()
    }

    pub fn nominated_node(&self, pod: &ObjectKey) -> Option<&SmolStr> {
        self.nominated.get(pod).map(|placement| &placement.node)
    }

    pub fn nominated_pods(&self, node: &str) -> impl Iterator<Item = &PodInfo> {
        self.nodes.get(node).into_iter().flat_map(NodeInfo::nominated_pods)
    }

    /// The pods that are assumed on this node while their volumes are being bound.
    pub fn awaiting_volumes(&self, node: &str) -> impl Iterator<Item = &ObjectKey> {
        let awaits_volumes = move |(placement, until): &(Placement, Until)| {
            *until == Until::PlannedAgain && placement.node == node
        };
        self.assumed.iter().filter(move |(_, assumption)| awaits_volumes(assumption)).map(|(pod, _)| pod)
    }

    /// Increases with every change to the cache.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn take_events(&mut self) -> Vec<CacheEvent> {
        mem::take(&mut self.events)
    }
}

/// Following the cluster.
impl NodeCache {
    pub fn track_pod(&mut self, change: &Change<PodView>) {
        if let Some(pod) = change.new.filter(|pod| is_pending(pod)) {
            if change.states().any(|pod| pod.status.nominated_node_name.is_some()) {
                self.confirm_nomination(pod);
            }
            return;
        }
        let key = change.latest().metadata.key();
        self.nominate(&key, None);
        let before = self
            .assumed
            .remove(&key)
            .map(|(placement, _)| placement)
            .or_else(|| self.placement_of(change.old?));
        let after = change
            .new
            .filter(|pod| !pod.is_finished())
            .and_then(|pod| Placement::at(pod.node()?, pod).into());
        if before != after {
            before.into_iter().for_each(|placement| self.remove_pod(placement));
            after.into_iter().for_each(|placement| self.add_pod(placement));
        }
    }

    pub fn track_node(&mut self, change: &Change<Node>) {
        let (name, node) = (&change.latest().metadata.name, change.new.map(node_info::scheduling_fields));
        if self.node_info(name).map(|info| &info.node) == node.as_ref() {
            return;
        }
        let info = self.nodes.entry(name.clone()).or_default();
        let is_new = info.is_vacant();
        self.node_count = self.node_count + usize::from(node.is_some()) - usize::from(info.exists);
        info.pods().for_each(|pod| self.topology.count(pod, &info.node, -1));
        info.set_node(node);
        info.pods().for_each(|pod| self.topology.count(pod, &info.node, 1));
        self.topology.forget_domains();
        self.remove_if_vacant(name);
        self.record(if is_new {
            CacheEvent::NodeAdded(name.clone())
        } else {
            CacheEvent::NodeChanged(name.clone())
        });
    }

    pub fn track_namespace(&mut self, name: &SmolStr, labels: Option<&Labels>) {
        if self.namespaces().get(name) != labels {
            self.topology.set_namespace(name, labels);
            self.record(CacheEvent::NamespaceChanged);
        }
    }

    /// Takes the nomination of a pending pod from its status.
    pub fn confirm_nomination(&mut self, pod: &PodView) {
        let key = pod.metadata.key();
        let node = pod.status.nominated_node_name.as_ref().filter(|_| !self.assumed.contains_key(&key));
        self.nominate(&key, node.map(|node| Placement::at(node, pod)));
    }

    fn placement_of(&self, pod: &PodView) -> Option<Placement> {
        let node = pod.node()?;
        Some(Placement { node: node.clone(), pod: self.nodes.get(node)?.pod_info(pod)?.clone() })
    }
}

/// Assuming decisions.
impl NodeCache {
    pub fn assume(&mut self, placement: Placement, until: Until) {
        self.nominate(&placement.pod.key, None);
        self.last_chosen = placement.node.clone();
        self.assumed.insert(placement.pod.key.clone(), (placement.clone(), until));
        self.add_pod(placement);
    }

    /// Ends the assumption about a pod, if it was to last until this moment, and returns its node.
    pub fn release(&mut self, pod: &ObjectKey, moment: Until) -> Option<SmolStr> {
        self.assumed.get(pod).filter(|(_, until)| *until == moment)?;
        let (placement, _) = self.assumed.remove(pod)?;
        let node = placement.node.clone();
        self.remove_pod(placement);
        Some(node)
    }

    /// Reserves room for the pod against pods of its priority and below. `None` ends the reservation.
    pub fn nominate(&mut self, pod: &ObjectKey, placement: Option<Placement>) {
        if self.nominated.get(pod) == placement.as_ref() {
            return;
        }
        if let Some(old) = self.nominated.remove(pod) {
            self.nodes.entry(old.node.clone()).or_default().remove_nominated(&old.pod);
            self.topology.count_nominated(&old.pod, -1);
            self.remove_if_vacant(&old.node);
            self.record(CacheEvent::NominationEnded(old));
        }
        if let Some(new) = placement {
            self.nodes.entry(new.node.clone()).or_default().add_nominated(new.pod.clone());
            self.topology.count_nominated(&new.pod, 1);
            self.last_chosen = new.node.clone();
            self.nominated.insert(pod.clone(), new.clone());
            self.record(CacheEvent::Nominated(new));
        }
    }

    fn add_pod(&mut self, placement: Placement) {
        let info = self.nodes.entry(placement.node.clone()).or_default();
        info.add(placement.pod.clone());
        self.topology.count(&placement.pod, &info.node, 1);
        placement
            .pod
            .claims
            .iter()
            .for_each(|claim| *self.claim_users.entry(claim.clone()).or_default() += 1);
        self.record(CacheEvent::PodAdded(placement));
    }

    fn remove_pod(&mut self, placement: Placement) {
        let info = self.nodes.entry(placement.node.clone()).or_default();
        info.remove(&placement.pod);
        self.topology.count(&placement.pod, &info.node, -1);
        for claim in &placement.pod.claims {
            match self.claim_users.get_mut(claim) {
                Some(users @ 2..) => *users -= 1,
                _ => drop(self.claim_users.remove(claim)),
            }
        }
        self.remove_if_vacant(&placement.node);
        self.record(CacheEvent::PodRemoved(placement));
    }

    fn remove_if_vacant(&mut self, node: &str) {
        if self.nodes.get(node).is_some_and(NodeInfo::is_vacant) {
            self.nodes.remove(node);
        }
    }

    fn record(&mut self, event: CacheEvent) {
        self.generation += 1;
        self.events.push(event);
    }
}

impl Placement {
    fn at(node: &SmolStr, pod: &PodView) -> Self {
        Self { node: node.clone(), pod: PodInfo::of(pod).into() }
    }
}

/// Whether the pod is still to be given a node, by this scheduler or another.
pub fn is_pending(pod: &PodView) -> bool {
    pod.node().is_none() && pod.is_active()
}
