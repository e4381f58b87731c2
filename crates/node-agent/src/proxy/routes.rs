//! Where a Service listens, and where each of its ports leads.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use flyball_api::{
    kinds::{Node, Protocol, Service},
    services::{self, Door, Listener},
};
use flyball_control_loop::{Index, Snapshot};
use ipnet::Ipv4Net;
use itertools::Itertools;

use crate::service::{self, Port};

pub static LISTENERS: Index<Service> = Index(services::listener_terms);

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
    /// If set, other clients get no answer.
    pub sources: Option<Arc<[Ipv4Net]>>,
}

impl Route {
    pub fn admits(&self, client: IpAddr) -> bool {
        let holds = |range: &Ipv4Net| matches!(client, IpAddr::V4(client) if range.contains(&client));
        self.sources.as_ref().is_none_or(|ranges| ranges.iter().any(holds))
    }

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

/// Any agent may answer on most addresses, so `externalTrafficPolicy` goes by the node that has the address.
/// `cluster` holds Services, their slices and the nodes.
pub fn routes(
    service: &Service,
    cluster: &Snapshot,
    node: &str,
    node_address: IpAddr,
) -> BTreeMap<Front, Arc<Route>> {
    let slices = service::slices(cluster, &service.metadata.key());
    let mut routes = BTreeMap::new();
    for port in service::ports(service).filter(|port| port.protocol != Protocol::Sctp) {
        for (door, front) in fronts(service, port, node_address) {
            let address = front.address.ip();
            let holder = if address == node_address { Some(node) } else { node_at(address, cluster) };
            let is_external = door != Door::ClusterIp;
            let has_node_ports = holder.is_some() || address == Ipv4Addr::LOCALHOST;
            let winner = || {
                let indexed = |term: &str| cluster.indexed(&LISTENERS, term);
                services::winner(front.protocol, front.address, has_node_ports, indexed)
            };
            if is_external
                && winner().is_some_and(|it| (it.door, it.service) != (door, service.metadata.key()))
            {
                continue;
            }
            let within = holder.filter(|_| is_external && service::keeps_external_local(service));
            let backends = service::backends(&slices, &port, within);
            if !backends.is_empty() && backends.binary_search(&front.address).is_err() {
                let sources = service::source_ranges(service).filter(|_| door == Door::Balancer);
                routes.insert(
                    front,
                    Arc::new(Route { backends, is_sticky: service::is_sticky(service), sources }),
                );
            }
        }
    }
    routes
}

fn node_at(address: IpAddr, cluster: &Snapshot) -> Option<&str> {
    let has_it = |node: &&Node| node.status.addresses.iter().any(|it| it.address.parse() == Ok(address));
    cluster.all().find(has_it).map(|node| node.metadata.name.as_str())
}

fn fronts(service: &Service, port: Port, node: IpAddr) -> impl Iterator<Item = (Door, Front)> {
    let inner =
        service::cluster_ip(service).map(|address| (Door::ClusterIp, address, port.number, Tenure::Shared));
    let outer =
        services::listeners_of(service, port).flat_map(move |Listener { door, address, port, .. }| {
            let own = address.is_none().then_some((door, node, port, Tenure::Own));
            own.into_iter().chain([(
                door,
                address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
                port,
                Tenure::FirstComer,
            )])
        });
    let protocol = port.protocol;
    (inner.into_iter().chain(outer))
        .filter(|(_, address, ..)| address.is_ipv4() && address.is_loopback())
        .map(move |(door, address, number, tenure)| {
            (door, Front { address: SocketAddr::new(address, number), protocol, tenure })
        })
}
