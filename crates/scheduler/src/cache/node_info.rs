//! One node, the pods on it, and their running totals.

use std::{array, collections::BTreeMap, sync::Arc};

use flyball_api::{
    ConditionStatus, HostPort, Meta, SmolStr, Uid,
    kinds::{Node, NodeSpec, NodeStatus, PodView, Taint, TaintEffect},
};

use crate::{
    amounts::{Amounts, ResourceName},
    pod_info::PodInfo,
};

#[derive(Clone, Default)]
pub struct NodeInfo {
    pub exists: bool,
    /// Only the [`scheduling_fields`]. Blank for a node that does not exist.
    pub node: Node,
    /// Negative where the node holds more than it offers.
    pub free: Amounts,
    pub ports: Vec<HostPort>,
    pub capacity: Load,
    pub load: Load,
    /// By priority.
    pods: BTreeMap<(i32, Uid), Arc<PodInfo>>,
    nominated_pods: BTreeMap<Uid, Arc<PodInfo>>,
}

impl NodeInfo {
    pub fn name(&self) -> &SmolStr {
        &self.node.metadata.name
    }

    pub fn pods(&self) -> impl Iterator<Item = &PodInfo> {
        self.pods.values().map(Arc::as_ref)
    }

    pub fn pods_below(&self, priority: i32) -> impl Iterator<Item = &PodInfo> {
        self.pods().take_while(move |pod| pod.priority < priority)
    }

    pub fn nominated_pods(&self) -> impl Iterator<Item = &PodInfo> {
        self.nominated_pods.values().map(Arc::as_ref)
    }

    pub(super) fn pod_info(&self, pod: &PodView) -> Option<&Arc<PodInfo>> {
        self.pods.get(&(pod.spec.priority, pod.metadata.uid.clone()))
    }

    pub(super) fn is_vacant(&self) -> bool {
        !self.exists && self.pods.is_empty() && self.nominated_pods.is_empty()
    }

    pub(super) fn set_node(&mut self, node: Option<Node>) {
        self.free.subtract(&Amounts::of(&self.node.status.allocatable));
        (self.exists, self.node) = (node.is_some(), node.unwrap_or_default());
        let allocatable = Amounts::of(&self.node.status.allocatable);
        self.free.add(&allocatable);
        self.capacity = Load::of(&allocatable, [0.0; 2]);
    }

    pub(super) fn add(&mut self, pod: Arc<PodInfo>) {
        self.free.subtract(&pod.requests);
        self.load = self.load.plus(Load::of_pod(&pod), 1.0);
        self.ports.extend_from_slice(&pod.ports);
        self.pods.insert((pod.priority, pod.uid.clone()), pod);
    }

    pub(super) fn remove(&mut self, pod: &PodInfo) {
        self.free.add(&pod.requests);
        self.load = self.load.plus(Load::of_pod(pod), -1.0);
        for port in &pod.ports {
            if let Some(position) = self.ports.iter().position(|taken| taken == port) {
                self.ports.swap_remove(position);
            }
        }
        self.pods.remove(&(pod.priority, pod.uid.clone()));
    }

    pub(super) fn add_nominated(&mut self, pod: Arc<PodInfo>) {
        self.nominated_pods.insert(pod.uid.clone(), pod);
    }

    pub(super) fn remove_nominated(&mut self, pod: &PodInfo) {
        self.nominated_pods.remove(&pod.uid);
    }
}

/// The fields of a node that scheduling reads. A heartbeat changes none of them.
///
/// A cordon and a failed `Ready` condition appear as their taints at once, without waiting for the
/// controller that writes those.
pub(super) fn scheduling_fields(node: &Node) -> Node {
    let unready = node.status.conditions.get("Ready").and_then(|ready| match ready.status {
        ConditionStatus::True => None,
        ConditionStatus::False => Some(Taint::NOT_READY),
        ConditionStatus::Unknown => Some(Taint::UNREACHABLE),
    });
    let implied = unready.into_iter().chain(node.spec.unschedulable.then_some(Taint::UNSCHEDULABLE));
    let mut taints = node.spec.taints.clone();
    taints.extend(implied.map(|key| Taint::new(key, TaintEffect::NoSchedule)));
    taints.iter_mut().for_each(|taint| taint.time_added = None);
    taints.sort_by(|a, b| (&a.key, a.effect).cmp(&(&b.key, b.effect)));
    taints.dedup();
    let Meta { name, labels, .. } = &node.metadata;
    Node {
        metadata: Meta { name: name.clone(), labels: labels.clone(), ..Meta::default() },
        spec: NodeSpec { taints, ..NodeSpec::default() },
        status: NodeStatus { allocatable: node.status.allocatable.clone(), ..NodeStatus::default() },
    }
}

/// Thousandths of a CPU, and bytes of memory. For comparing nodes, never for deciding what fits.
#[derive(Clone, Copy, Default)]
pub struct Load(pub [f64; 2]);

impl Load {
    /// A pod without requests counts as 100m and 200Mi, or all such pods would be placed on one node.
    pub fn of_pod(pod: &PodInfo) -> Self {
        Self::of(&pod.requests, [100.0, 200.0 * 1024.0 * 1024.0])
    }

    fn of(amounts: &Amounts, [no_cpu, no_memory]: [f64; 2]) -> Self {
        let given = |resource| Some(amounts.get(resource)).filter(|amount| !amount.is_zero());
        Self([
            given(ResourceName::CPU).map_or(no_cpu, |cpu| cpu.millis() as f64),
            given(ResourceName::MEMORY).map_or(no_memory, |memory| memory.units() as f64),
        ])
    }

    pub fn plus(self, other: Self, times: f64) -> Self {
        Self(array::from_fn(|index| self.0[index] + times * other.0[index]))
    }
}
