//! Where a Service listens, and where each of its ports leads.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use flyball_api::kinds::{EndpointConditions, EndpointSlice, Protocol, Service};
use itertools::Itertools;

use crate::service::{Port, cluster_ip, external_ips, ports};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Front {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub tenure: Tenure,
}

/// How the agents of one machine divide an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tenure {
    /// It belongs to one Service of one cluster: all listen, and the kernel spreads the load.
    Shared,
    /// It is this node's.
    Own,
    /// Another Service or cluster may want it too: one listens, and the others stand by.
    FirstComer,
}

#[derive(Debug, PartialEq)]
pub struct Route {
    /// Sorted, and never empty.
    pub backends: Vec<SocketAddr>,
    pub is_sticky: bool,
}

impl Route {
    /// Every backend, the preferred one first. A sticky client is given the same one by every agent.
    pub fn candidates(&self, client: IpAddr, turn: usize) -> impl Iterator<Item = SocketAddr> {
        let affinity =
            |backend: &&SocketAddr| BuildHasherDefault::<DefaultHasher>::new().hash_one((client, backend));
        let first = match self.is_sticky {
            true => self.backends.iter().position_max_by_key(affinity).unwrap_or(0),
            false => turn % self.backends.len(),
        };
        self.backends[first..].iter().chain(&self.backends[..first]).copied()
    }
}

pub fn routes(service: &Service, slices: &[&EndpointSlice], node: IpAddr) -> BTreeMap<Front, Arc<Route>> {
    let mut routes = BTreeMap::new();
    for port in ports(service).filter(|port| port.protocol != Protocol::Sctp) {
        let is_ready = |conditions: &EndpointConditions| conditions.ready != Some(false);
        let is_draining = |conditions: &EndpointConditions| {
            conditions.serving == Some(true) && conditions.terminating == Some(true)
        };
        let mut backends = backends(slices, &port, is_ready);
        if backends.is_empty() {
            backends = self::backends(slices, &port, is_draining);
        }
        if !backends.is_empty() {
            let route = Arc::new(Route {
                backends,
                is_sticky: service.spec.session_affinity.as_deref() == Some("ClientIP"),
            });
            let fronts = fronts(service, &port, node)
                .filter(|front| route.backends.binary_search(&front.address).is_err());
            routes.extend(fronts.map(|front| (front, route.clone())));
        }
    }
    routes
}

fn fronts(service: &Service, port: &Port, node: IpAddr) -> impl Iterator<Item = Front> {
    let on_node_port =
        move |number| [(node, number, Tenure::Own), (Ipv4Addr::LOCALHOST.into(), number, Tenure::FirstComer)];
    (cluster_ip(service).map(|address| (address, port.number, Tenure::Shared)).into_iter())
        .chain(port.node_port.into_iter().flat_map(on_node_port))
        .chain(external_ips(service).map(|address| (address, port.number, Tenure::FirstComer)))
        .filter(|(address, ..)| address.is_ipv4() && address.is_loopback())
        .map(|(address, number, tenure)| Front {
            address: SocketAddr::new(address, number),
            protocol: port.protocol,
            tenure,
        })
}

fn backends(
    slices: &[&EndpointSlice],
    wanted: &Port,
    admit: impl Fn(&EndpointConditions) -> bool,
) -> Vec<SocketAddr> {
    let mut backends = Vec::new();
    for slice in slices {
        let port =
            slice.ports.iter().find(|port| port.name == wanted.name && port.protocol == wanted.protocol);
        let Some(port) = port.and_then(|port| u16::try_from(port.port?).ok()) else { continue };
        let admitted = slice.endpoints.iter().filter(|endpoint| admit(&endpoint.conditions));
        let addresses = admitted.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
        backends.extend(addresses.map(|address| SocketAddr::new(address, port)));
    }
    backends.into_iter().sorted().dedup().collect()
}
