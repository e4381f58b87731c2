//! Rejects a pod that was bound to the node without the scheduler, and does not fit, and admits resizes.
//!
//! [`Allocations`] follows the watch, in which a pod's end comes before the binding that takes its resources. So
//! it never rejects a pod that the scheduler was right to place.

mod resize;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use flyball_api::{
    HostPort, Quantity, Resources, SmolStr, Uid,
    kinds::{Node, PodSpecView, PodView, Requirements},
    placement::NodeRule,
};
use flyball_runtime::Failure;

use crate::pod::Pod;

/// Pod Security applies fewer checks to a Windows pod, which must therefore never run here.
pub fn check_os(pod: &Pod) -> Result<(), Failure> {
    match pod.spec.os.as_ref().filter(|os| os.name != "linux") {
        Some(os) => Err(Failure::new(
            "PodOSNotSupported",
            format!("the pod is for {}, and the node runs linux", os.name),
        )),
        None => Ok(()),
    }
}

/// The resources and host ports that the pods on one node hold.
#[derive(Default)]
pub struct Allocations {
    by_pod: HashMap<Uid, Allocation>,
    used: Resources,
    /// The pods whose resize waits for room, as the API has them.
    deferred: BTreeMap<Uid, Arc<Pod>>,
}

struct Allocation {
    /// What was admitted for each container.
    containers: BTreeMap<SmolStr, Requirements>,
    requests: Resources,
    host_ports: Vec<HostPort>,
}

impl Allocations {
    /// Fails if the pod does not fit. Until the Node is registered, only `capacity` is checked.
    pub fn check_fit(
        &self,
        pod: &PodSpecView,
        node: Option<&Node>,
        capacity: &Resources,
    ) -> Result<(), Failure> {
        let reject = |reason: &str, why: &str| Err(Failure { reason: reason.into(), message: why.into() });
        let allocation = Allocation::new(pod);
        for (name, &requested) in allocation.requests.iter().filter(|(_, amount)| !amount.is_zero()) {
            let offered = capacity.get(name).or(node.and_then(|node| node.status.allocatable.get(name)));
            let (used, offered) = (self.used.amount(name), offered.copied().unwrap_or_default());
            if used + requested > offered {
                return reject(&format!("OutOf{name}"), &shortage(name, requested, used, offered));
            }
        }
        if node.is_some_and(|node| !NodeRule::of(pod).admits(node)) {
            return reject("NodeAffinity", "the node does not match the pod's node selector or affinity");
        }
        let is_taken = |port: &HostPort| {
            self.by_pod.values().flat_map(|it| &it.host_ports).any(|held| port.clashes_with(held))
        };
        match allocation.host_ports.iter().find(|port| is_taken(port)).map(|port| port.number) {
            Some(taken) => reject("NodePorts", &format!("another pod has the host port {taken}")),
            None => Ok(()),
        }
    }

    /// Holds what the pod was last admitted with. [`update`](Self::update) then judges any resize since.
    pub fn add(&mut self, pod: &Pod) {
        if !pod.status.is_finished() {
            self.allocate(&pod.metadata.uid, &pod.as_last_admitted().spec.view());
        }
    }

    fn allocate(&mut self, pod: &Uid, spec: &PodSpecView) {
        self.remove(pod);
        let allocation = Allocation::new(spec);
        self.used.add(&allocation.requests);
        self.by_pod.insert(pod.clone(), allocation);
    }

    pub fn remove(&mut self, pod: &Uid) {
        self.deferred.remove(pod);
        if let Some(allocation) = self.by_pod.remove(pod) {
            self.used.subtract(&allocation.requests);
        }
    }
}

impl<'a> FromIterator<&'a PodView> for Allocations {
    fn from_iter<I: IntoIterator<Item = &'a PodView>>(pods: I) -> Self {
        let mut allocations = Self::default();
        for pod in pods.into_iter().filter(|pod| !pod.is_finished()) {
            allocations.allocate(&pod.metadata.uid, &pod.counted_spec());
        }
        allocations
    }
}

impl Allocation {
    fn new(view: &PodSpecView) -> Self {
        let mut requests = view.requests();
        requests.insert("pods", Quantity::from_units(1));
        let containers = view.init_containers.iter().chain(&view.containers);
        let containers = containers.map(|it| (it.name.clone(), it.resources.clone())).collect();
        Self { containers, requests, host_ports: view.host_ports().collect() }
    }
}

fn shortage(name: &str, requested: Quantity, used: Quantity, capacity: Quantity) -> String {
    format!(
        "Node didn't have enough resource: {name}, requested: {requested}, used: {used}, capacity: {capacity}"
    )
}

#[cfg(test)]
mod tests {
    use flyball_api::{Kind, kinds::Phase};
    use serde_json::{Value, json};

    use super::*;

    fn pod(container: Value) -> Pod {
        Pod::decode(&json!({"spec": {"containers": [container]}}).to_string()).unwrap()
    }

    #[test]
    fn a_pod_is_refused_until_the_one_in_its_way_has_finished() {
        let capacity =
            Resources::from_iter([("cpu", Quantity::from_units(2)), ("pods", Quantity::from_units(9))]);
        let (cpu, port) = (json!({"requests": {"cpu": "1500m"}}), json!([{"hostPort": 80}]));
        let mut first = pod(json!({"resources": cpu, "ports": port}));
        let mut allocations = Allocations::default();
        allocations.add(&first);
        let reason = |allocations: &Allocations, pod: &Pod| {
            allocations
                .check_fit(&pod.spec.view(), Some(&Node::default()), &capacity)
                .err()
                .unwrap_or_default()
                .reason
        };
        let competitors = [pod(json!({"resources": cpu})), pod(json!({"ports": port}))];
        assert_eq!(competitors.each_ref().map(|pod| reason(&allocations, pod)), ["OutOfcpu", "NodePorts"]);
        assert_eq!(reason(&allocations, &pod(json!({"ports": [{"hostPort": 80, "protocol": "UDP"}]}))), "");
        assert_eq!(
            reason(&allocations, &pod(json!({"resources": {"requests": {"a.io/b": "1"}}}))),
            "OutOfa.io/b"
        );

        first.status.phase = Phase::Succeeded;
        allocations.update(first.into(), &capacity);
        assert_eq!(competitors.each_ref().map(|pod| reason(&allocations, pod)), ["", ""]);

        let mut with_selector = pod(json!({}));
        with_selector.spec.node_selector.insert("disk", "ssd");
        assert_eq!(reason(&allocations, &with_selector), "NodeAffinity");
    }
}
