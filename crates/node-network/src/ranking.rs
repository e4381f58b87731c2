//! Ranks this node among those that may answer for each load balancer's virtual address.
//!
//! Every agent arrives at the same order from the same objects, and the addresses spread over the nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::Ipv4Addr,
};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{EndpointSlice, Service},
    services::local_nodes,
};

use crate::{peers::Peer, service, service_routes::routable};

pub struct Ranking {
    node: SmolStr,
    eligible: BTreeSet<SmolStr>,
    /// A load balancer that has these for its addresses needs no virtual one.
    node_addresses: BTreeSet<Ipv4Addr>,
    services: BTreeMap<ObjectKey, (Balancer, Vec<(Ipv4Addr, usize)>)>,
}

#[derive(PartialEq)]
struct Balancer {
    addresses: Vec<Ipv4Addr>,
    /// Under `externalTrafficPolicy: Local`, the nodes that have endpoints.
    hosts: Option<BTreeSet<SmolStr>>,
}

impl Ranking {
    pub fn new(node: SmolStr) -> Self {
        Self { node, eligible: BTreeSet::new(), node_addresses: BTreeSet::new(), services: BTreeMap::new() }
    }

    pub fn ranks(&self) -> BTreeMap<Ipv4Addr, usize> {
        self.services.values().flat_map(|(_, ranks)| ranks).copied().collect()
    }

    pub fn set_peers<'a>(&mut self, peers: impl Iterator<Item = &'a Peer>) {
        let peers: Vec<_> = peers.collect();
        let eligible = peers.iter().filter(|peer| peer.may_hold_virtual_addresses());
        self.eligible = eligible.map(|peer| peer.metadata.name.clone()).collect();
        self.node_addresses = peers.iter().flat_map(|peer| peer.addresses()).collect();
        for (key, (balancer, _)) in std::mem::take(&mut self.services) {
            self.rank(key, balancer);
        }
    }

    pub fn set_service(&mut self, key: &ObjectKey, service: Option<&Service>, slices: &[&EndpointSlice]) {
        match service.and_then(|service| Balancer::of(service, slices)) {
            Some(balancer) if self.services.get(key).is_some_and(|(known, _)| *known == balancer) => {}
            Some(balancer) => self.rank(key.clone(), balancer),
            None => drop(self.services.remove(key)),
        }
    }

    fn rank(&mut self, key: ObjectKey, balancer: Balancer) {
        let hosts = balancer.hosts.as_ref().unwrap_or(&self.eligible);
        let is_candidate = hosts.contains(&self.node) && self.eligible.contains(&self.node);
        let rank = |address: Ipv4Addr| {
            let score = |node: &SmolStr| BuildHasherDefault::<DefaultHasher>::new().hash_one((address, node));
            let own = score(&self.node);
            (address, hosts.intersection(&self.eligible).filter(|rival| score(rival) > own).count())
        };
        let open = balancer
            .addresses
            .iter()
            .filter(|address| is_candidate && !self.node_addresses.contains(address));
        let ranks = open.copied().map(rank).collect();
        self.services.insert(key, (balancer, ranks));
    }
}

impl Balancer {
    /// A Service that names a class is left to that class's load balancer.
    fn of(service: &Service, slices: &[&EndpointSlice]) -> Option<Self> {
        let spec = &service.spec;
        if spec.type_.as_deref() != Some("LoadBalancer") || spec.load_balancer_class.is_some() {
            return None;
        }
        Some(Self {
            addresses: service::balancer_ips(service).filter_map(routable).collect(),
            hosts: local_nodes(service, slices),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        peers::tests::peer,
        service_routes::tests::{balanced, slice},
    };

    /// Those of the nodes a to d, of which d is not ready.
    fn ranks(spec: Value, address: &str) -> [Option<usize>; 4] {
        let peers = [("a", "True"), ("b", "True"), ("c", "True"), ("d", "Unknown")];
        let peers = peers.map(|(name, ready)| peer(name, "192.0.2.1", "", ready));
        ["a", "b", "c", "d"].map(|node| {
            let mut ranking = Ranking::new(node.into());
            let (service, slice) =
                (balanced(spec.clone(), address), slice(&[("10.1.0.2", "b"), ("10.3.0.2", "d")]));
            ranking.set_service(&service.metadata.key(), Some(&service), &[&slice]);
            ranking.set_peers(peers.iter());
            ranking.ranks().into_values().next()
        })
    }

    #[test]
    fn ready_nodes_agree_on_one_order() {
        let mut ranks = ranks(json!({}), "192.0.2.200");
        ranks[..3].sort();
        assert_eq!(ranks, [Some(0), Some(1), Some(2), None]);
    }

    #[test]
    fn a_local_policy_admits_only_nodes_with_endpoints() {
        assert_eq!(
            ranks(json!({"externalTrafficPolicy": "Local"}), "192.0.2.200"),
            [None, Some(0), None, None]
        );
    }

    #[test]
    fn no_node_is_ranked_for_an_address_that_is_not_virtual() {
        assert_eq!(ranks(json!({"loadBalancerClass": "example.com/other"}), "192.0.2.200"), [None; 4]);
        for address in ["192.0.2.1", "127.0.0.9", "0.0.0.0", "224.0.0.1", "fd00::1"] {
            assert_eq!(ranks(json!({}), address), [None; 4], "{address}");
        }
    }
}
