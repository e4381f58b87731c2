//! A Service's backends, grouped by address family and ports, as both EndpointSlices and Endpoints need them.

use std::{collections::BTreeMap, net::IpAddr};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{
        AddressType, Endpoint, EndpointConditions, EndpointPort, EndpointTarget, Endpoints, Node, PodView,
        Protocol, Service,
    },
    placement::ZONE_LABEL,
};
use flyball_control_loop::Snapshot;
use k8s_openapi::{api::core::v1::ServicePort, apimachinery::pkg::util::intstr::IntOrString};

/// What the endpoints of one slice have in common.
pub type Shape = (AddressType, Vec<EndpointPort>);
pub type Backends = BTreeMap<Shape, Vec<Endpoint>>;

pub fn of_pods(service: &Service, pods: &[&PodView], cluster: &Snapshot) -> Backends {
    let mut backends = Backends::new();
    for pod in pods.iter().filter(|pod| !pod.is_finished()) {
        let Some((address, family)) = pod.status.pod_ip.as_ref().and_then(|ip| Some((ip, family(ip)?)))
        else {
            continue;
        };
        let ports = service.spec.ports.iter().flatten().filter_map(|port| resolve(port, pod)).collect();
        backends.entry((family, ports)).or_default().push(endpoint(service, pod, address, cluster));
    }
    backends
}

pub fn of_listing(listing: &Endpoints) -> Backends {
    let mut backends = Backends::new();
    for subset in &listing.subsets {
        for (addresses, ready) in [(&subset.addresses, true), (&subset.not_ready_addresses, false)] {
            for address in addresses {
                let Some(family) = family(&address.ip) else { continue };
                backends.entry((family, subset.ports.clone())).or_default().push(Endpoint {
                    addresses: vec![address.ip.clone()],
                    conditions: EndpointConditions { ready: Some(ready), ..EndpointConditions::default() },
                    hostname: address.hostname.clone(),
                    node_name: address.node_name.clone(),
                    target_ref: address.target_ref.clone(),
                    zone: None,
                });
            }
        }
    }
    backends
}

fn endpoint(service: &Service, pod: &PodView, address: &SmolStr, cluster: &Snapshot) -> Endpoint {
    let (meta, serving, terminating) = (&pod.metadata, pod.is_ready(), pod.metadata.is_deleting());
    let ready = service.spec.publish_not_ready_addresses == Some(true) || (serving && !terminating);
    let is_named = !pod.spec.hostname.is_empty() && pod.spec.subdomain == service.metadata.name;
    let node = pod.node().and_then(|name| cluster.get::<Node>(&ObjectKey::cluster_wide(name.clone())));
    Endpoint {
        addresses: vec![address.clone()],
        conditions: EndpointConditions {
            ready: Some(ready),
            serving: Some(serving),
            terminating: Some(terminating),
        },
        hostname: is_named.then(|| pod.spec.hostname.clone()),
        node_name: pod.node().cloned(),
        zone: node.and_then(|node| node.metadata.labels.get(ZONE_LABEL)).cloned(),
        target_ref: Some(EndpointTarget {
            kind: "Pod".into(),
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
        }),
    }
}

/// The pod's port for this port of the Service, unless it is named and the pod has none of that name.
fn resolve(port: &ServicePort, pod: &PodView) -> Option<EndpointPort> {
    let protocol = match port.protocol.as_deref() {
        Some("UDP") => Protocol::Udp,
        Some("SCTP") => Protocol::Sctp,
        _ => Protocol::Tcp,
    };
    let number = match &port.target_port {
        None => port.port,
        Some(IntOrString::Int(number)) => *number,
        Some(IntOrString::String(name)) => {
            let mut offered = pod.spec.lasting_containers().flat_map(|container| &container.ports);
            offered
                .find(|offered| offered.name == name && offered.protocol == protocol)?
                .container_port
                .into()
        }
    };
    let name = port.name.as_deref().unwrap_or_default().into();
    Some(EndpointPort {
        name,
        protocol,
        port: Some(number),
        app_protocol: port.app_protocol.as_deref().map(SmolStr::from),
    })
}

fn family(address: &str) -> Option<AddressType> {
    Some(if address.parse::<IpAddr>().ok()?.is_ipv4() { AddressType::IPv4 } else { AddressType::IPv6 })
}
