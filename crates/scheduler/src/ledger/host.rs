//! One node, the pods on it, and their running totals.

use std::{array, collections::BTreeMap, sync::Arc};

use flyball_api::{
    ConditionStatus, HostPort, Meta, SmolStr, Uid,
    kinds::{Node, NodeSpec, NodeStatus, PodView, Taint, TaintEffect},
};

use crate::{
    amounts::{Amounts, Ware},
    resident::Resident,
};

#[derive(Clone, Default)]
pub struct Host {
    pub exists: bool,
    /// Only the [`essentials`]. Blank for a node that does not exist.
    pub node: Node,
    /// Negative where the node holds more than it offers.
    pub free: Amounts,
    pub ports: Vec<HostPort>,
    pub capacity: Load,
    pub load: Load,
    /// By priority.
    residents: BTreeMap<(i32, Uid), Arc<Resident>>,
    nominees: BTreeMap<Uid, Arc<Resident>>,
}

impl Host {
    pub fn name(&self) -> &SmolStr {
        &self.node.metadata.name
    }

    pub fn residents(&self) -> impl Iterator<Item = &Resident> {
        self.residents.values().map(Arc::as_ref)
    }

    pub fn residents_below(&self, priority: i32) -> impl Iterator<Item = &Resident> {
        self.residents().take_while(move |pod| pod.priority < priority)
    }

    pub fn nominees(&self) -> impl Iterator<Item = &Resident> {
        self.nominees.values().map(Arc::as_ref)
    }

    pub(super) fn resident(&self, pod: &PodView) -> Option<&Arc<Resident>> {
        self.residents.get(&(pod.spec.priority, pod.metadata.uid.clone()))
    }

    pub(super) fn is_vacant(&self) -> bool {
        !self.exists && self.residents.is_empty() && self.nominees.is_empty()
    }

    pub(super) fn set_node(&mut self, node: Option<Node>) {
        self.free.subtract(&Amounts::of(&self.node.status.allocatable));
        (self.exists, self.node) = (node.is_some(), node.unwrap_or_default());
        let allocatable = Amounts::of(&self.node.status.allocatable);
        self.free.add(&allocatable);
        self.capacity = Load::of(&allocatable, [0.0; 2]);
    }

    pub(super) fn add(&mut self, pod: Arc<Resident>) {
        self.free.subtract(&pod.requests);
        self.load = self.load.plus(Load::of_pod(&pod), 1.0);
        self.ports.extend_from_slice(&pod.ports);
        self.residents.insert((pod.priority, pod.uid.clone()), pod);
    }

    pub(super) fn remove(&mut self, pod: &Resident) {
        self.free.add(&pod.requests);
        self.load = self.load.plus(Load::of_pod(pod), -1.0);
        for port in &pod.ports {
            if let Some(position) = self.ports.iter().position(|taken| taken == port) {
                self.ports.swap_remove(position);
            }
        }
        self.residents.remove(&(pod.priority, pod.uid.clone()));
    }

    pub(super) fn add_nominee(&mut self, pod: Arc<Resident>) {
        self.nominees.insert(pod.uid.clone(), pod);
    }

    pub(super) fn remove_nominee(&mut self, pod: &Resident) {
        self.nominees.remove(&pod.uid);
    }
}

/// What scheduling reads of a node, which a heartbeat leaves equal.
///
/// A cordon and a failed `Ready` condition appear as their taints at once, without waiting for the
/// controller that writes those.
pub(super) fn essentials(node: &Node) -> Node {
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
    /// A pod that asks for nothing still weighs something, or all such pods would pile up on one node.
    pub fn of_pod(pod: &Resident) -> Self {
        Self::of(&pod.requests, [100.0, 200.0 * 1024.0 * 1024.0])
    }

    fn of(amounts: &Amounts, [no_cpu, no_memory]: [f64; 2]) -> Self {
        let given = |ware| Some(amounts.get(ware)).filter(|amount| !amount.is_zero());
        Self([
            given(Ware::CPU).map_or(no_cpu, |cpu| cpu.millis() as f64),
            given(Ware::MEMORY).map_or(no_memory, |memory| memory.units() as f64),
        ])
    }

    pub fn plus(self, other: Self, times: f64) -> Self {
        Self(array::from_fn(|index| self.0[index] + times * other.0[index]))
    }
}
