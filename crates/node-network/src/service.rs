//! A Service's addresses, ports and backends, as the proxy, the rules, DNS and a pod's variables need them.

use std::{net::SocketAddr, sync::Arc};

pub use flyball_api::services::{
    Port, api_server, balancer_ips, cluster_ip, is_draining, is_ready, keeps_external_local, ports,
};
use flyball_api::{
    ObjectKey,
    kinds::{EndpointConditions, EndpointSlice, Service},
    services::slice_selector,
    well_known::annotations,
};
use flyball_control_loop::{AnyChange, Snapshot};
use ipnet::Ipv4Net;
use itertools::Itertools;

pub fn is_sticky(service: &Service) -> bool {
    service.spec.session_affinity.as_deref() == Some("ClientIP")
}

/// The clients that may use the load balancer, if not all may. A list with no range that can be read lets nobody in.
pub fn source_ranges(service: &Service) -> Option<Arc<[Ipv4Net]>> {
    let mut listed: Vec<_> =
        service.spec.load_balancer_source_ranges.iter().flatten().map(String::as_str).collect();
    if listed.is_empty() {
        let annotation = service
            .metadata
            .annotation(annotations::LOAD_BALANCER_SOURCE_RANGES)
            .filter(|text| !text.trim().is_empty());
        listed = annotation?.split(',').collect();
    }
    let ranges = listed.iter().filter_map(|range| range.trim().parse().ok()).collect();
    Some(Ipv4Net::aggregate(&ranges).into())
}

/// Where a port leads, in order: to the ready endpoints or, with none, to those that are still serving
/// while they terminate. With a `node`, only its endpoints count.
pub fn backends(slices: &[&EndpointSlice], port: &Port, node: Option<&str>) -> Vec<SocketAddr> {
    let those = |admit: fn(&EndpointConditions) -> bool| {
        let mut backends = Vec::new();
        for slice in slices {
            let Some(number) = target_port(slice, port) else { continue };
            let admitted = slice.endpoints.iter().filter(|endpoint| {
                admit(&endpoint.conditions) && (node.is_none() || endpoint.node_name.as_deref() == node)
            });
            let addresses = admitted.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
            backends.extend(addresses.map(|address| SocketAddr::new(address, number)));
        }
        backends.into_iter().sorted().dedup().collect_vec()
    };
    let ready = those(is_ready);
    if ready.is_empty() { those(is_draining) } else { ready }
}

pub fn target_port(slice: &EndpointSlice, wanted: &Port) -> Option<u16> {
    let port =
        slice.ports.iter().find(|port| port.name == wanted.name && port.protocol == wanted.protocol)?;
    port.port?.try_into().ok()
}

pub fn slices<'a>(snapshot: &'a Snapshot, service: &ObjectKey) -> Vec<&'a EndpointSlice> {
    snapshot.matching(&service.namespace, &slice_selector(service))
}

/// The Services that a change to a Service or to a slice concerns.
pub fn affected_services(change: &AnyChange) -> Vec<ObjectKey> {
    let owner = |slice: &EndpointSlice| {
        Some(slice.metadata.key().sibling(slice.metadata.label(EndpointSlice::SERVICE_NAME)?))
    };
    let owners = change.of().into_iter().flat_map(|slices| slices.states()).filter_map(owner);
    owners.chain(change.of::<Service>().map(|service| service.latest().metadata.key())).collect()
}
