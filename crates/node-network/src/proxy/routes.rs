//! Where a Service listens, and where each of its ports leads.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use flyball_api::{
    kinds::{Node, Protocol, Service},
    services::{self, Exposure, Listener},
};
use flyball_control_loop::{Index, Snapshot};
use ipnet::{IpNet, Ipv4Net};
use itertools::Itertools;
use tokio::task::spawn_blocking;

use super::origin;
use crate::service::{self, Port};

/// How many backends a connection tries, since one that has died may still be listed.
const MAX_TRIES: usize = 3;

pub static LISTENERS: Index<Service> = Index(services::index_keys);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub binding: Binding,
}

/// Which of the agents on one machine listen on an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    /// It belongs to one Service of one cluster: all listen, and the kernel spreads the load.
    Shared,
    /// It is this node's.
    NodeOnly,
    /// Another Service or cluster may want it too: one listens, and the others stand by.
    Exclusive,
}

#[derive(Debug, Default, PartialEq)]
pub struct Route {
    /// Sorted, and never empty.
    pub backends: Vec<SocketAddr>,
    /// Under `internalTrafficPolicy: Local` with several nodes: each node's pod range, and its own backends.
    pub by_node: Vec<(Ipv4Net, Vec<SocketAddr>)>,
    pub is_sticky: bool,
    /// If set, other clients get no answer.
    pub sources: Option<Arc<[Ipv4Net]>>,
}

impl Route {
    pub fn admits(&self, client: IpAddr) -> bool {
        let holds = |range: &Ipv4Net| matches!(client, IpAddr::V4(client) if range.contains(&client));
        self.sources.as_ref().is_none_or(|ranges| ranges.iter().any(holds))
    }

    pub fn has_backend(&self, backend: SocketAddr) -> bool {
        let mut lists = [&self.backends].into_iter().chain(self.by_node.iter().map(|(_, backends)| backends));
        lists.any(|backends| backends.binary_search(&backend).is_ok())
    }

    /// The backends that a client may reach. One that is on no node, such as a shell on the host, may reach all.
    pub async fn backends_for(&self, frontend: Frontend, client: SocketAddr) -> &[SocketAddr] {
        let on_node_of = |address: IpAddr| {
            let mut nodes = self.by_node.iter();
            nodes.find(|(range, _)| IpNet::from(*range).contains(&address)).map(|(_, backends)| &backends[..])
        };
        if self.by_node.is_empty() {
            return &self.backends;
        }
        if let Some(backends) = on_node_of(client.ip()) {
            return backends;
        }
        let pod =
            spawn_blocking(move || origin::pod_address(frontend.protocol, client, frontend.address)).await;
        pod.ok().flatten().and_then(on_node_of).unwrap_or(&self.backends)
    }

    /// Those of `backends` to try, the preferred one first. A sticky client is given the same one by every agent.
    pub fn candidates(&self, backends: &[SocketAddr], client: IpAddr, turn: usize) -> Vec<SocketAddr> {
        let affinity =
            |backend: &&SocketAddr| BuildHasherDefault::<DefaultHasher>::new().hash_one((client, backend));
        let first = match self.is_sticky {
            true => backends.iter().position_max_by_key(affinity),
            false => turn.checked_rem(backends.len()),
        };
        let (before, from) = backends.split_at(first.unwrap_or(0));
        from.iter().chain(before).copied().take(MAX_TRIES).collect()
    }
}

/// Any agent may answer on most addresses, so `externalTrafficPolicy` goes by the node that has the address.
/// `cluster` holds Services, their slices and the nodes.
pub fn routes(
    service: &Service,
    cluster: &Snapshot,
    node: &str,
    node_address: IpAddr,
) -> BTreeMap<Frontend, Arc<Route>> {
    let slices = service::slices(cluster, &service.metadata.key());
    let mut routes = BTreeMap::new();
    for port in service::ports(service).filter(|port| port.protocol != Protocol::Sctp) {
        for (exposure, frontend) in frontends(service, port, node_address) {
            let address = frontend.address.ip();
            let holder = if address == node_address { Some(node) } else { node_at(address, cluster) };
            let is_external = exposure != Exposure::ClusterIp;
            let has_node_ports = holder.is_some() || address == Ipv4Addr::LOCALHOST;
            let winner = || {
                let indexed = |term: &str| cluster.indexed(&LISTENERS, term);
                services::winner(frontend.protocol, frontend.address, has_node_ports, indexed)
            };
            if is_external
                && winner().is_some_and(|it| (it.exposure, it.service) != (exposure, service.metadata.key()))
            {
                continue;
            }
            let is_node_local =
                !is_external && service.spec.internal_traffic_policy.as_deref() == Some("Local");
            let has_other_nodes = || cluster.all::<Node>().any(|other| other.metadata.name != node);
            let (mut within, mut by_node) =
                (holder.filter(|_| is_external && service::keeps_external_local(service)), Vec::new());
            if is_node_local && has_other_nodes() {
                let own_backends = |node: &Node| {
                    Some((
                        node.spec.pod_cidr.parse().ok()?,
                        service::backends(&slices, &port, Some(&node.metadata.name)),
                    ))
                };
                by_node.extend(cluster.all().filter_map(own_backends));
            } else if is_node_local {
                within = Some(node);
            }
            let backends = service::backends(&slices, &port, within);
            if !backends.is_empty() && backends.binary_search(&frontend.address).is_err() {
                let sources = service::source_ranges(service).filter(|_| exposure == Exposure::LoadBalancer);
                routes.insert(
                    frontend,
                    Arc::new(Route { backends, by_node, is_sticky: service::is_sticky(service), sources }),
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

fn frontends(service: &Service, port: Port, node: IpAddr) -> impl Iterator<Item = (Exposure, Frontend)> {
    let inner = service::cluster_ip(service)
        .map(|address| (Exposure::ClusterIp, address, port.number, Binding::Shared));
    let outer = services::listeners_of(service, port).flat_map(
        move |Listener { exposure, address, port, .. }| {
            let own = address.is_none().then_some((exposure, node, port, Binding::NodeOnly));
            own.into_iter().chain([(
                exposure,
                address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
                port,
                Binding::Exclusive,
            )])
        },
    );
    let protocol = port.protocol;
    (inner.into_iter().chain(outer))
        .filter(|(_, address, ..)| address.is_ipv4() && address.is_loopback())
        .map(move |(exposure, address, number, binding)| {
            (exposure, Frontend { address: SocketAddr::new(address, number), protocol, binding })
        })
}
