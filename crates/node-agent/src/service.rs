//! A Service's addresses and ports, as the proxy and a pod's variables need them.

use std::net::IpAddr;

use flyball_api::{
    ObjectKey,
    kinds::{Protocol, Service},
};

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

/// Those that the user gave it, and those of its load balancer.
pub fn external_ips(service: &Service) -> impl Iterator<Item = IpAddr> {
    let ingresses = service.status.load_balancer.iter().flat_map(|balancer| &balancer.ingress).flatten();
    let addresses =
        service.spec.external_ips.iter().flatten().chain(ingresses.flat_map(|ingress| &ingress.ip));
    addresses.filter_map(|address| address.parse().ok())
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
