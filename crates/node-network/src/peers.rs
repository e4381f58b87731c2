//! The cluster's nodes as the network sees them, and the routes to their pods.

use std::net::Ipv4Addr;

use flyball_api::{SmolStr, kind, kinds::Node, services::EXCLUDED_NODE};
use ipnet::Ipv4Net;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::links::PodRoutes;

kind! {
    /// Every agent holds every node, so this is all that it keeps of one.
    Peer("v1", "Node", "nodes", Cluster) {
        spec: PeerSpec,
        status: PeerStatus,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerSpec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Box<[SmolStr]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerStatus {
    addresses: Box<[Address]>,
    conditions: Box<[Condition]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Address {
    r#type: SmolStr,
    address: SmolStr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: SmolStr,
    status: SmolStr,
}

impl Peer {
    /// Selects the nodes whose pods have a network.
    pub fn selector() -> String {
        format!("{} notin (process, simulated)", Node::RUNTIME_LABEL)
    }

    pub fn pods(&self) -> Option<Ipv4Net> {
        self.spec.pod_cidrs.iter().find_map(|range| range.parse().ok()).map(|range: Ipv4Net| range.trunc())
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.status.addresses.iter().filter_map(|it| it.address.parse().ok())
    }

    pub fn may_hold_virtual_addresses(&self) -> bool {
        self.status.conditions.iter().any(|it| it.r#type == "Ready" && it.status == "True")
            && !self.metadata.labels.contains_key(EXCLUDED_NODE)
    }

    /// A change to any other field is ignored.
    pub fn relevant_fields(&self) -> impl PartialEq {
        (&self.spec, &self.status.addresses, self.may_hold_virtual_addresses())
    }

    fn internal_address(&self) -> Option<Ipv4Addr> {
        let internal = self.status.addresses.iter().filter(|it| it.r#type == "InternalIP");
        internal.filter_map(|it| it.address.parse().ok()).next()
    }
}

/// The ranges never overlap. One that would divert this node's own traffic gets no route.
pub fn routes<'a>(peers: impl Iterator<Item = &'a Peer>, node: Ipv4Addr, own: Ipv4Net) -> PodRoutes {
    let overlap = |a: &Ipv4Net, b: &Ipv4Net| a.contains(b) || b.contains(a);
    let offered = peers.filter_map(|peer| peer.pods().zip(peer.internal_address()));
    let valid =
        offered.filter(|(range, via)| *via != node && !range.contains(&node) && !overlap(range, &own));
    // In this order a range comes right after those that contain it, and the narrower one wins.
    let narrowest = valid.sorted().coalesce(|a, b| if overlap(&a.0, &b.0) { Ok(b) } else { Err((a, b)) });
    narrowest.collect()
}

#[cfg(test)]
pub mod tests {
    use flyball_api::Kind;
    use serde_json::json;

    use super::*;

    pub fn peer(name: &str, address: &str, pods: &str, ready: &str) -> Peer {
        let status = json!({
            "addresses": [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}],
            "conditions": [{"type": "Ready", "status": ready}],
        });
        let node =
            json!({"metadata": {"name": name}, "spec": {"podCIDRs": ["fd00::/64", pods]}, "status": status});
        Peer::decode(&node.to_string()).unwrap()
    }

    #[test]
    fn only_valid_ranges_are_routed() {
        let peers = [
            ("192.0.2.1", "10.1.0.0/24"),
            ("192.0.2.2", "10.2.1.7/24"),
            ("192.0.2.3", "10.2.2.0/24"),
            ("192.0.2.4", "10.2.0.0/16"),
            ("192.0.2.5", "0.0.0.0/0"),
            ("192.0.2.6", "10.1.0.128/25"),
            ("192.0.2.7", "192.0.2.0/24"),
            ("192.0.2.8", ""),
            ("fd00::1", "10.3.0.0/24"),
        ]
        .map(|(address, pods)| peer("a", address, pods, "False"));
        let routes = routes(peers.iter(), [192, 0, 2, 1].into(), "10.1.0.0/24".parse().unwrap());
        assert_eq!(format!("{routes:?}"), "{10.2.1.0/24: 192.0.2.2, 10.2.2.0/24: 192.0.2.3}");
    }
}
