//! Refuses a pod that was bound to the node without the scheduler's care, and does not fit.
//!
//! The ledger follows the watch, in which a pod's end comes before the binding that takes its room. So
//! it never refuses a pod that the scheduler was right to place.

use std::collections::HashMap;

use flyball_api::{
    Meta, Quantity, Resources, Uid,
    kinds::{Node, PodSpecView, PodView, PortView},
    placement::NodeRule,
};

use crate::pod::{Hindrance, Pod};

/// Pod Security asks less of a Windows pod, which must therefore never run here.
pub(crate) fn wrong_os(pod: &Pod) -> Option<Hindrance> {
    let os = pod.spec.os.as_ref().filter(|os| os.name != "linux")?;
    let message = format!("the pod is for {}, and the node runs linux", os.name);
    Some(Hindrance { reason: "PodOSNotSupported".into(), message })
}

/// What the pods on one node have taken.
#[derive(Default)]
pub struct Ledger {
    /// Each with the generation of the pod that made it.
    claims: HashMap<Uid, (i64, Claim)>,
    used: Resources,
}

struct Claim {
    requests: Resources,
    host_ports: Vec<PortView>,
}

impl Ledger {
    /// Until the node is registered, it is judged by its `capacity` alone.
    pub fn objection(
        &self,
        pod: &PodSpecView,
        node: Option<&Node>,
        capacity: &Resources,
    ) -> Option<Hindrance> {
        let refusal =
            |reason: &str, why: &str| Some(Hindrance { reason: reason.into(), message: why.into() });
        let claim = Claim::of(pod);
        for (name, &requested) in claim.requests.iter().filter(|(_, amount)| !amount.is_zero()) {
            let offered = capacity.get(name).or(node.and_then(|node| node.status.allocatable.get(name)));
            let (used, offered) = (self.used.amount(name), offered.copied().unwrap_or_default());
            if used + requested > offered {
                let amounts = format!("requested: {requested}, used: {used}, capacity: {offered}");
                let why = format!("Node didn't have enough resource: {name}, {amounts}");
                return refusal(&format!("OutOf{name}"), &why);
            }
        }
        if node.is_some_and(|node| !NodeRule::of(pod).admits(node)) {
            return refusal("NodeAffinity", "the node does not match the pod's node selector or affinity");
        }
        let is_taken =
            |port| self.claims.values().flat_map(|(_, it)| &it.host_ports).any(|held| clash(port, held));
        let taken = claim.host_ports.iter().find(|port| is_taken(port))?.host_port?;
        refusal("NodePorts", &format!("another pod has the host port {taken}"))
    }

    pub fn enter(&mut self, pod: &Pod) {
        if !pod.status.is_finished() {
            self.book(&pod.metadata, &pod.spec.view());
        }
    }

    fn book(&mut self, pod: &Meta, spec: &PodSpecView) {
        let claim = Claim::of(spec);
        self.used.add(&claim.requests);
        self.claims.insert(pod.uid.clone(), (pod.generation, claim));
    }

    pub fn update(&mut self, pod: &Pod) {
        let is_stale = |(generation, _): &(i64, Claim)| {
            pod.status.is_finished() || *generation != pod.metadata.generation
        };
        if self.claims.get(&pod.metadata.uid).is_some_and(is_stale) {
            self.remove(&pod.metadata.uid);
            self.enter(pod);
        }
    }

    pub fn remove(&mut self, pod: &Uid) {
        if let Some((_, claim)) = self.claims.remove(pod) {
            self.used.subtract(&claim.requests);
        }
    }
}

impl<'a> FromIterator<&'a PodView> for Ledger {
    fn from_iter<I: IntoIterator<Item = &'a PodView>>(pods: I) -> Self {
        let mut ledger = Self::default();
        for pod in pods.into_iter().filter(|pod| !pod.is_finished()) {
            ledger.book(&pod.metadata, &pod.spec);
        }
        ledger
    }
}

impl Claim {
    fn of(view: &PodSpecView) -> Self {
        let mut requests = view.requests();
        requests.insert("pods", Quantity::from_units(1));
        let ports = view.lasting_containers().flat_map(|container| &container.ports);
        let host_ports = ports.filter(|port| port.host_port.is_some_and(|number| number != 0));
        Self { requests, host_ports: host_ports.cloned().collect() }
    }
}

fn clash(one: &PortView, other: &PortView) -> bool {
    let is_everywhere = |port: &PortView| matches!(port.host_ip.as_str(), "" | "0.0.0.0");
    (one.host_port, one.protocol) == (other.host_port, other.protocol)
        && (one.host_ip == other.host_ip || is_everywhere(one) || is_everywhere(other))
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
        let mut ledger = Ledger::default();
        ledger.enter(&first);
        let reason = |ledger: &Ledger, pod: &Pod| {
            ledger.objection(&pod.spec.view(), Some(&Node::default()), &capacity).unwrap_or_default().reason
        };
        let rivals = [pod(json!({"resources": cpu})), pod(json!({"ports": port}))];
        assert_eq!(rivals.each_ref().map(|pod| reason(&ledger, pod)), ["OutOfcpu", "NodePorts"]);
        assert_eq!(reason(&ledger, &pod(json!({"ports": [{"hostPort": 80, "protocol": "UDP"}]}))), "");
        assert_eq!(reason(&ledger, &pod(json!({"resources": {"requests": {"a.io/b": "1"}}}))), "OutOfa.io/b");

        first.status.phase = Phase::Succeeded;
        ledger.update(&first);
        assert_eq!(rivals.each_ref().map(|pod| reason(&ledger, pod)), ["", ""]);

        let mut choosy = pod(json!({}));
        choosy.spec.node_selector.insert("disk", "ssd");
        assert_eq!(reason(&ledger, &choosy), "NodeAffinity");
    }
}
