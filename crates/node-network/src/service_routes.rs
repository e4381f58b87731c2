//! What a node does with the packets for each address and port of a Service.

mod owners;
#[cfg(test)]
pub mod tests;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::Arc,
};

pub use flyball_api::services::Exposure;
use flyball_api::{
    kinds::{EndpointSlice, Protocol, Service},
    services::{DEFAULT_AFFINITY_SECONDS, Listener, listeners_of},
};
use ipnet::Ipv4Net;

pub use self::owners::FrontendOwners;
use crate::{
    DNS_PORT, RELAY_PORT,
    service::{self, Port},
};

/// An address, port and protocol that clients send to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    pub protocol: Protocol,
    pub address: SocketAddrV4,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub frontend: Frontend,
    pub exposure: Exposure,
    pub destination: Destination,
    /// Under `externalTrafficPolicy: Local`: where clients outside the cluster go instead. They keep their source
    /// address.
    pub local_destination: Option<Destination>,
    pub affinity: Option<Affinity>,
    /// If set, other clients get no answer. The ranges do not overlap.
    pub sources: Option<Arc<[Ipv4Net]>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    /// Sorted, and never empty.
    Backends(Arc<[SocketAddrV4]>),
    /// The Service has no endpoint.
    Refuse,
    /// It has some, but its traffic policy rules them out on this node.
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Affinity {
    /// The port on the cluster IP. A client keeps its backend whichever of the Service's addresses it uses.
    pub cluster_ip_port: Frontend,
    pub seconds: u32,
}

/// One Service's routes. If two Services want the same frontend, the older may win.
#[derive(Default)]
pub struct ServiceRoutes {
    pub created: jiff::Timestamp,
    pub routes: Vec<Route>,
}

pub fn routes(
    service: &Service,
    slices: &[&EndpointSlice],
    node: &str,
    node_address: Ipv4Addr,
) -> ServiceRoutes {
    let Some(IpAddr::V4(cluster_ip)) = service::cluster_ip(service) else { return ServiceRoutes::default() };
    let mut routes = Vec::new();
    for port in service::ports(service) {
        let anywhere = destination(slices, &port, None).unwrap_or(Destination::Refuse);
        let here = || match anywhere {
            Destination::Refuse => Destination::Refuse,
            _ => destination(slices, &port, Some(node)).unwrap_or(Destination::Drop),
        };
        let mut inner = Route::plain(port.protocol, cluster_ip, port.number, anywhere.clone());
        inner.affinity =
            affinity_seconds(service).map(|seconds| Affinity { cluster_ip_port: inner.frontend, seconds });
        let outer =
            Route { local_destination: service::keeps_external_local(service).then(here), ..inner.clone() };
        if service.spec.internal_traffic_policy.as_deref() == Some("Local") {
            inner.destination = here();
        }
        routes.push(inner);
        let sources = service::source_ranges(service);
        routes.extend(external_addresses(service, &port, node_address).map(|(exposure, address)| Route {
            frontend: Frontend { protocol: port.protocol, address },
            exposure,
            sources: sources.clone().filter(|_| exposure == Exposure::LoadBalancer),
            ..outer.clone()
        }));
    }
    if service.metadata.key() == service::api_server() {
        add_own_servers(&mut routes, cluster_ip, node_address);
    }
    ServiceRoutes { created: service.metadata.creation_timestamp, routes }
}

/// The API's address is the one that every cluster has and no user can take, so DNS shares it.
fn add_own_servers(routes: &mut Vec<Route>, cluster_ip: Ipv4Addr, node: Ipv4Addr) {
    let agent = |port| Destination::Backends([SocketAddrV4::new(node, port)].into());
    let unserved = routes
        .iter_mut()
        .filter(|it| it.exposure == Exposure::ClusterIp && it.destination == Destination::Refuse);
    unserved.for_each(|route| route.destination = agent(RELAY_PORT));
    routes.extend(
        [Protocol::Udp, Protocol::Tcp]
            .map(|protocol| Route::plain(protocol, cluster_ip, 53, agent(DNS_PORT))),
    );
}

impl Route {
    fn plain(protocol: Protocol, cluster_ip: Ipv4Addr, port: u16, destination: Destination) -> Self {
        let frontend = Frontend { protocol, address: SocketAddrV4::new(cluster_ip, port) };
        Self {
            frontend,
            exposure: Exposure::ClusterIp,
            destination,
            local_destination: None,
            affinity: None,
            sources: None,
        }
    }

    pub fn backends(&self) -> impl Iterator<Item = SocketAddrV4> {
        let lists =
            [&self.destination].into_iter().chain(&self.local_destination).filter_map(|it| match it {
                Destination::Backends(backends) => Some(backends),
                Destination::Refuse | Destination::Drop => None,
            });
        lists.flat_map(|backends| backends.iter().copied())
    }
}

fn destination(slices: &[&EndpointSlice], port: &Port, node: Option<&str>) -> Option<Destination> {
    let backends = service::backends(slices, port, node).into_iter().filter_map(|backend| match backend {
        SocketAddr::V4(backend) => Some(backend),
        SocketAddr::V6(_) => None,
    });
    Some(backends.collect::<Arc<[_]>>()).filter(|backends| !backends.is_empty()).map(Destination::Backends)
}

fn external_addresses(
    service: &Service,
    port: &Port,
    node: Ipv4Addr,
) -> impl Iterator<Item = (Exposure, SocketAddrV4)> {
    listeners_of(service, *port).filter_map(move |Listener { exposure, address, port, .. }| {
        Some((exposure, SocketAddrV4::new(address.map_or(Some(node), routable)?, port)))
    })
}

/// Nothing validates the addresses in a Service's status.
pub fn routable(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V4(address) = address else { return None };
    let is_special = address.is_unspecified()
        || address.is_loopback()
        || address.is_link_local()
        || address.is_multicast()
        || address.is_broadcast();
    (!is_special).then_some(address)
}

fn affinity_seconds(service: &Service) -> Option<u32> {
    let asked = || {
        service.spec.session_affinity_config.as_ref()?.client_ip.as_ref()?.timeout_seconds?.try_into().ok()
    };
    service::is_sticky(service).then(|| asked().unwrap_or(DEFAULT_AFFINITY_SECONDS))
}
