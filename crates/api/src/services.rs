//! The addresses and ports of a Service, and which Service has one that several want.
//!
//! The node agents route by this rule and the service controller advertises by it, so the two agree.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use jiff::Timestamp;
use smol_str::{SmolStr, format_smolstr};

use crate::{
    ObjectKey, Selector,
    kinds::{EndpointConditions, EndpointSlice, Protocol, Service},
};

/// The agent's ports on the node's address. They are unassigned, and below 1024 so that no user can
/// take them while the agent restarts.
pub const DNS_PORT: u16 = 293;
pub const RELAY_PORT: u16 = 294;
/// How long `sessionAffinity: ClientIP` lasts unless the Service says otherwise.
pub const DEFAULT_AFFINITY_SECONDS: u32 = 3 * 60 * 60;
/// The label of a node that serves no load balancer.
pub const EXCLUDED_NODE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// How clients reach a Service. When Services want the same address and port, the earlier variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

/// The least wins: by exposure, and among equals the older Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
    pub exposure: Exposure,
    pub created: Timestamp,
    pub service: ObjectKey,
}

/// An address and port that a Service wants besides those of its cluster IP, which is its alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub exposure: Exposure,
    pub protocol: Protocol,
    /// `None` for a node port, which is on every node's address.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Listener {
    pub fn index_key(&self) -> SmolStr {
        index_key(self.protocol, self.address, self.port)
    }

    pub fn precedence(&self, service: &Service) -> Precedence {
        let meta = &service.metadata;
        Precedence { exposure: self.exposure, created: meta.creation_timestamp, service: meta.key() }
    }
}

pub fn listeners(service: &Service) -> impl Iterator<Item = Listener> {
    ports(service).flat_map(|port| listeners_of(service, port))
}

/// The listeners that lead to one port of the Service.
pub fn listeners_of(service: &Service, port: Port) -> impl Iterator<Item = Listener> {
    let Port { protocol, number, node_port, .. } = port;
    let at =
        move |exposure| move |address| Listener { exposure, protocol, address: Some(address), port: number };
    (node_port
        .map(|port| Listener { exposure: Exposure::NodePort, protocol, address: None, port })
        .into_iter())
    .chain(balancer_ips(service).map(at(Exposure::LoadBalancer)))
    .chain(external_ips(service).map(at(Exposure::ExternalIp)))
}

/// The keys for an index of Services, in which [`winner`] looks.
pub fn index_keys(service: &Service) -> Vec<SmolStr> {
    listeners(service).map(|listener| listener.index_key()).collect()
}

/// The Service that is served at `address`, if any wants it. `indexed` finds those with a [key](index_keys).
pub fn winner<'a>(
    protocol: Protocol,
    address: SocketAddr,
    is_node_address: bool,
    indexed: impl Fn(&str) -> Vec<&'a Service>,
) -> Option<Precedence> {
    let port = address.port();
    let contenders = |address: Option<IpAddr>| {
        indexed(&index_key(protocol, address, port)).into_iter().flat_map(move |service| {
            listeners(service)
                .filter(move |it| (it.protocol, it.address, it.port) == (protocol, address, port))
                .map(move |listener| listener.precedence(service))
        })
    };
    [Some(address.ip())].into_iter().chain(is_node_address.then_some(None)).flat_map(contenders).min()
}

/// The [key](Listener::index_key) of the listeners at this address and port.
pub fn index_key(protocol: Protocol, address: Option<IpAddr>, port: u16) -> SmolStr {
    format_smolstr!("{protocol:?} {address:?} {port}")
}

/// The nodes that serve clients from outside the cluster, if not all do: under `externalTrafficPolicy: Local`,
/// those with endpoints. With no endpoint at all, any node can refuse.
pub fn local_nodes(service: &Service, slices: &[&EndpointSlice]) -> Option<BTreeSet<SmolStr>> {
    let nodes_of = |admit: fn(&EndpointConditions) -> bool| -> BTreeSet<_> {
        let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.filter(|it| admit(&it.conditions)).filter_map(|it| it.node_name.clone()).collect()
    };
    let nodes = || [is_ready, is_draining].into_iter().map(nodes_of).find(|nodes| !nodes.is_empty());
    keeps_external_local(service).then(nodes).flatten()
}

/// Selects a Service's slices, within its namespace.
pub fn slice_selector(service: &ObjectKey) -> Selector {
    Selector::exactly([(EndpointSlice::SERVICE_NAME, service.name.clone())])
}

#[derive(Clone, Copy)]
pub struct Port<'a> {
    pub name: &'a str,
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

/// The Service that stands for the API server.
pub fn api_server() -> ObjectKey {
    ObjectKey::new("default", "kubernetes")
}

/// A headless or ExternalName Service has none.
pub fn cluster_ip(service: &Service) -> Option<IpAddr> {
    service.spec.cluster_ip.as_ref()?.parse().ok()
}

/// Its `spec.externalIPs`.
pub fn external_ips(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.spec.external_ips.iter().flatten().filter_map(|address| address.parse().ok())
}

/// The addresses of its load balancer, except where `ipMode: Proxy` says that traffic must pass through it.
pub fn balancer_ips(service: &Service) -> impl Iterator<Item = IpAddr> {
    let ingresses = service.status.load_balancer.iter().flat_map(|balancer| &balancer.ingress).flatten();
    let direct = ingresses.filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"));
    direct.filter_map(|ingress| ingress.ip.as_ref()?.parse().ok())
}

/// Whether traffic from outside the cluster stays on the node that it arrives at.
pub fn keeps_external_local(service: &Service) -> bool {
    service.spec.external_traffic_policy.as_deref() == Some("Local")
}

pub fn ports(service: &Service) -> impl Iterator<Item = Port<'_>> {
    service.spec.ports.iter().flatten().filter_map(|port| {
        let protocol = match port.protocol.as_deref() {
            Some("UDP") => Protocol::Udp,
            Some("SCTP") => Protocol::Sctp,
            _ => Protocol::Tcp,
        };
        Some(Port {
            name: port.name.as_deref().unwrap_or_default(),
            protocol,
            number: port.port.try_into().ok()?,
            node_port: port.node_port.and_then(|number| number.try_into().ok()),
        })
    })
}

pub fn is_ready(conditions: &EndpointConditions) -> bool {
    conditions.ready != Some(false)
}

pub fn is_draining(conditions: &EndpointConditions) -> bool {
    conditions.serving == Some(true) && conditions.terminating == Some(true)
}
