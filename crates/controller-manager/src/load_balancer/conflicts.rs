//! Whether a Service would be served at an address, without taking it from whatever is served there.

use std::net::{IpAddr, SocketAddr};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{EndpointSlice, Node, PodView, PortView, Protocol, Service},
    services::{self, DNS_PORT, Exposure, Port, RELAY_PORT},
};
use flyball_control_loop::{Index, Snapshot};
use smol_str::format_smolstr;

const AGENT_PORTS: [(Protocol, u16); 3] =
    [(Protocol::Udp, DNS_PORT), (Protocol::Tcp, DNS_PORT), (Protocol::Tcp, RELAY_PORT)];

static LISTENERS: Index<Service> = Index(services::index_keys);
static BY_HOST_PORT: Index<PodView> = Index(|pod| {
    let term = |(number, port): (u16, &PortView)| Some(host_port_term(pod.node()?, port.protocol, number));
    host_ports(pod).filter_map(term).collect()
});
static BY_ADDRESS: Index<Node> =
    Index(|node| node.status.addresses.iter().map(|it| it.address.as_str().into()).collect());

#[derive(Debug, thiserror::Error)]
#[error("Port {port}/{protocol} of {address} {cause}")]
pub struct Conflict {
    address: IpAddr,
    port: u16,
    protocol: Protocol,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("is in use by the Service {0}")]
    Service(ObjectKey),
    #[error("is a node port of the Service {0}")]
    NodePort(ObjectKey),
    #[error("is a host port of the pod {0}")]
    HostPort(ObjectKey),
    #[error("is in use by the API server")]
    ApiServer,
    #[error("is in use by the node's agent")]
    Agent,
    #[error("cannot be served by the process runtime")]
    Unsupported,
}

/// The first port of the load balancer that it cannot have at `address`, which may be that of `node`.
pub fn of_balancer(
    service: &Service,
    address: IpAddr,
    node: Option<&Node>,
    cluster: &Snapshot,
) -> Option<Conflict> {
    services::ports(service).find_map(|port| {
        let on_node = || on_node(service, port, address, node?, cluster);
        let cause = conflicting_service(service, port, address, node.is_some(), cluster).or_else(on_node)?;
        Some(Conflict { address, port: port.number, protocol: port.protocol, cause })
    })
}

/// The first external IP and port of the Service that leads elsewhere.
pub fn of_external_ips(service: &Service, cluster: &Snapshot) -> Option<Conflict> {
    services::external_ips(service).find_map(|address| {
        let is_node_address = node_at(address, cluster).is_some();
        services::ports(service).find_map(|port| {
            let cause = conflicting_service(service, port, address, is_node_address, cluster)?;
            Some(Conflict { address, port: port.number, protocol: port.protocol, cause })
        })
    })
}

pub fn node_at(address: IpAddr, cluster: &Snapshot) -> Option<&Node> {
    cluster.indexed(&BY_ADDRESS, &address.to_string()).into_iter().next()
}

/// The ports that the pod holds on its node. The API server gives a `hostPort` to each one on the host's network.
pub fn host_ports(pod: &PodView) -> impl Iterator<Item = (u16, &PortView)> {
    let ports = pod.spec.lasting_containers().flat_map(|container| &container.ports);
    let holds = pod.node().is_some() && !pod.is_finished();
    ports.filter_map(move |port| Some((port.host_port.filter(|_| holds)?, port)))
}

pub fn slices<'a>(service: &ObjectKey, cluster: &'a Snapshot) -> Vec<&'a EndpointSlice> {
    cluster.matching(&service.namespace, &services::slice_selector(service))
}

/// The agents consider a load balancer only once its status has the address. So it gets no address at which
/// another Service is served, and keeps one for as long as the agents' rule prefers it.
fn conflicting_service(
    service: &Service,
    port: Port,
    address: IpAddr,
    is_node_address: bool,
    cluster: &Snapshot,
) -> Option<Cause> {
    let (address, indexed) =
        (SocketAddr::new(address, port.number), |term: &str| cluster.indexed(&LISTENERS, term));
    let winner = services::winner(port.protocol, address, is_node_address, indexed)?;
    let is_own = winner.service == service.metadata.key();
    match winner.exposure {
        Exposure::NodePort if is_own && port.node_port == Some(port.number) => None,
        Exposure::NodePort => Some(Cause::NodePort(winner.service)),
        _ => (!is_own).then_some(Cause::Service(winner.service)),
    }
}

fn on_node(service: &Service, port: Port, address: IpAddr, node: &Node, cluster: &Snapshot) -> Option<Cause> {
    let Port { protocol, number, .. } = port;
    let runtime = node.metadata.label(Node::RUNTIME_LABEL);
    let is_api_server = |slice: &&EndpointSlice| {
        let mut addresses = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
        slice.ports.iter().any(|it| (it.protocol, it.port) == (protocol, Some(number.into())))
            && addresses.any(|it| it.parse() == Ok(address))
    };
    let holds_port = |pod: &&PodView| {
        host_ports(pod).any(|(held, it)| {
            let covers = |bound: IpAddr| bound.is_unspecified() || bound == address;
            (it.protocol, held) == (protocol, number) && it.host_ip.parse().ok().is_none_or(covers)
        })
    };
    if runtime == Some("process") && protocol == Protocol::Sctp {
        Some(Cause::Unsupported)
    } else if !matches!(runtime, Some("process" | "simulated")) && AGENT_PORTS.contains(&(protocol, number)) {
        Some(Cause::Agent)
    } else if slices(&services::api_server(), cluster).iter().any(is_api_server) {
        Some(Cause::ApiServer)
    } else {
        let pods = cluster.indexed(&BY_HOST_PORT, &host_port_term(&node.metadata.name, protocol, number));
        let holder = pods.into_iter().find(|pod| holds_port(pod) && !selects(service, pod))?;
        Some(Cause::HostPort(holder.metadata.key()))
    }
}

/// Such a pod's host port leads to the Service's own backend, as ingress controllers often have it.
fn selects(service: &Service, pod: &PodView) -> bool {
    service.metadata.namespace == pod.metadata.namespace
        && crate::endpoints::selector(service).is_some_and(|selector| selector.matches(&pod.metadata.labels))
}

fn host_port_term(node: &str, protocol: Protocol, port: u16) -> SmolStr {
    format_smolstr!("{node} {port}/{protocol}")
}
