//! Gives every Service of type LoadBalancer an address: a virtual one from the configured range, or
//! else those of the nodes that serve it. No virtual address is given twice, nor any port of a node.

mod conflicts;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{EndpointSlice, Node, PodView, Protocol, Service},
    services::{self, EXCLUDED_NODE},
};
use flyball_control_loop::{
    Change, Context, Controller, Index, Note, Outcome, Plan, Reason, Snapshot, Trigger, Watches, Write,
};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::LoadBalancerIngress;

use self::conflicts::{Conflict, host_ports};
use crate::address_pool::AddressPool;

/// Every node serves the port, so a few addresses are as good as thousands.
const MAX_NODE_ADDRESSES: usize = 16;
/// In a cluster that is starting, nodes have this long to become ready before their absence is a warning.
const STARTUP_GRACE: Duration = Duration::from_secs(30);
/// Events expire after an hour, so a reason that still holds is given again before then.
const REMINDER_PERIOD: Duration = Duration::from_secs(1800);

static HOLDERS: Index<Service> = Index(|service| addresses(service).map(SmolStr::from).collect());
static REQUESTERS: Index<Service> =
    Index(|service| named_addresses(service).map(|address| address.to_string().into()).collect());
static BALANCED: Index<Service> = Index(|service| Vec::from_iter(is_ours(service).then(SmolStr::default)));
/// Load balancers, each under the terms that node ports with its ports' numbers would have.
static BY_PORT: Index<Service> = Index(|service| {
    let ports = services::ports(service).filter(|_| is_ours(service));
    ports.map(|port| services::index_key(port.protocol, None, port.number)).collect()
});
/// Services that name an address, under the terms of the listeners that could be in their way there.
static BY_NAMED_ADDRESS: Index<Service> = Index(|service| {
    let terms = |address| {
        services::ports(service).map(move |it| services::index_key(it.protocol, address, it.number))
    };
    named_addresses(service).flat_map(|address| [Some(address), None]).flat_map(terms).collect()
});

#[derive(Clone)]
pub struct LoadBalancers {
    pool: AddressPool,
    has_range: bool,
    /// Services that may get a virtual address when another gives one up.
    waiting: BTreeSet<ObjectKey>,
    /// Ports on the nodes' addresses that plans have assigned, and that the snapshot does not show yet.
    reserved_ports: BTreeMap<(Protocol, u16), ObjectKey>,
    /// Services that wait for one of those plans to settle.
    deferred: BTreeSet<ObjectKey>,
}

#[derive(Debug)]
enum Why {
    Assigned(Vec<String>),
    Released,
    PortPromised,
    NodesMayBeStarting,
    Unavailable(AllocationError),
    ExternalIpTaken(Conflict),
}

#[derive(Debug, thiserror::Error)]
enum AllocationError {
    #[error("Every address of {0} is in use")]
    Exhausted(Ipv4Net),
    #[error("The requested address {0} is in use")]
    Taken(Ipv4Addr),
    #[error("The requested address {0:?} is not in {1}")]
    OutOfRange(String, Ipv4Net),
    #[error("No node is ready, has an address and is not excluded from load balancers")]
    NoNodes,
    #[error("Its externalTrafficPolicy is Local, and its endpoints' nodes are unready or excluded")]
    NoLocalNodes,
    #[error("{0}. Choose another port, or give the Service an address from --load-balancer-range")]
    Conflict(Conflict),
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::Assigned(addresses), Outcome::Done(_)) => {
                Some(Note::normal("EnsuredLoadBalancer", format_args!("Assigned {}", addresses.join(", "))))
            }
            (Self::Unavailable(error), _) => Some(Note::warning("AllocationFailed", error)),
            (Self::NodesMayBeStarting, _) => Some(Note::normal("AllocationFailed", AllocationError::NoNodes)),
            (Self::ExternalIpTaken(conflict), _) => Some(Note::warning("ExternalIPConflict", conflict)),
            _ => None,
        }
    }
}

impl LoadBalancers {
    pub fn new(range: Option<Ipv4Net>) -> Self {
        Self {
            pool: AddressPool::new(range.unwrap_or_default(), 32),
            has_range: range.is_some(),
            waiting: BTreeSet::new(),
            reserved_ports: BTreeMap::new(),
            deferred: BTreeSet::new(),
        }
    }

    fn choose(&mut self, service: &Service, cluster: &Snapshot) -> Result<Vec<String>, AllocationError> {
        let (key, range) = (service.metadata.key(), self.pool.range());
        let in_range = |text: &str| text.parse().ok().filter(|address: &Ipv4Addr| range.contains(address));
        // If two Services hold the address, as after a restore or a manual edit, the first keeps it.
        let may_hold = |address: Ipv4Addr| {
            cluster
                .indexed(&HOLDERS, &address.to_string())
                .first()
                .is_none_or(|holder| holder.metadata.key() == key)
        };

        let address = if let Some(text) = requested(service) {
            let address = in_range(text).ok_or_else(|| AllocationError::OutOfRange(text.into(), range))?;
            if !may_hold(address) {
                return Err(AllocationError::Taken(address));
            }
            let node = conflicts::node_at(address.into(), cluster);
            if let Some(conflict) = conflicts::of_balancer(service, address.into(), node, cluster) {
                return Err(AllocationError::Conflict(conflict));
            }
            self.pool
                .reserve(&key, address.into())
                .then_some(address)
                .ok_or(AllocationError::Taken(address))?
        } else if !self.has_range {
            return node_addresses(service, cluster);
        } else if let Some(held) = addresses(service).filter_map(in_range).find(|held| may_hold(*held)) {
            held
        } else {
            let is_edge =
                |address| range.prefix_len() < 31 && [range.network(), range.broadcast()].contains(&address);
            let is_free = |block: Ipv4Net| {
                let is_wanted = !cluster.indexed(&REQUESTERS, &block.addr().to_string()).is_empty();
                let is_a_nodes = conflicts::node_at(block.addr().into(), cluster).is_some();
                !is_edge(block.addr()) && !is_wanted && !is_a_nodes && may_hold(block.addr())
            };
            self.pool.reserve_any(&key, is_free).ok_or(AllocationError::Exhausted(range))?.addr()
        };
        Ok(vec![address.to_string()])
    }

    fn balance(&mut self, service: &Service, cx: &Context, plan: &mut Plan) {
        let key = service.metadata.key();
        let has_virtual_address = self.has_range || requested(service).is_some();
        let error = match self.choose(service, cx.cluster) {
            Ok(addresses) => {
                let Some(write) = publish(service, &addresses) else { return };
                if has_virtual_address || self.reserve_ports(service) {
                    return plan.write(write, Why::Assigned(addresses));
                }
                self.deferred.insert(key);
                return plan.wait(Why::PortPromised);
            }
            Err(error) => error,
        };
        self.waiting.extend(has_virtual_address.then_some(key));
        plan.write(publish(service, &[]), Why::Released);
        let since = cx.happened_at(service.metadata.creation_timestamp).max(cx.now - cx.uptime);
        match error {
            AllocationError::NoNodes if cx.now < since + STARTUP_GRACE => {
                plan.wake_at(since + STARTUP_GRACE, Why::NodesMayBeStarting)
            }
            _ => plan.wake_at(cx.now + REMINDER_PERIOD, Why::Unavailable(error)),
        }
    }

    /// False if one of the Service's ports is reserved for another.
    fn reserve_ports(&mut self, service: &Service) -> bool {
        let ports = || services::ports(service).map(|port| (port.protocol, port.number));
        let are_free = ports().all(|port| !self.reserved_ports.contains_key(&port));
        if are_free {
            self.reserved_ports.extend(ports().map(|port| (port, service.metadata.key())));
        }
        are_free
    }

    fn on_service(&mut self, change: Change<Service>, trigger: &mut Trigger<ObjectKey>) {
        let cluster = trigger.cluster;
        trigger.queue(change.latest().metadata.key());
        let mut concerned = Vec::new();
        let holdings =
            |service| (Vec::from_iter(addresses(service)), Vec::from_iter(named_addresses(service)));
        if change.old.is_some() && change.affects(holdings) {
            concerned.extend(self.waiting.iter().filter_map(|key| cluster.get::<Service>(key)));
        }
        if change.affects(|service| Vec::from_iter(services::listeners(service))) {
            for listener in change.states().flat_map(services::listeners) {
                concerned.extend(cluster.indexed(&BY_NAMED_ADDRESS, &listener.index_key()));
                if !self.has_range {
                    concerned.extend(on_port(listener.protocol, listener.port, cluster));
                }
            }
        }
        queue_oldest_first(concerned, trigger);
    }
}

impl Controller for LoadBalancers {
    const NAME: &'static str = "service-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on(Self::on_service);
        watches.on::<Node>(|this, change, trigger| {
            if !this.has_range && change.affects(node_address) {
                queue_oldest_first(trigger.cluster.indexed(&BALANCED, ""), trigger);
            }
        });
        watches.on::<PodView>(|_, change, trigger| {
            let has_host_ports = change.states().any(|pod| host_ports(pod).next().is_some());
            if has_host_ports && change.affects(|pod| (host_ports(pod).count(), &pod.metadata.labels)) {
                let ports = change.states().flat_map(host_ports);
                let concerned = ports.flat_map(|(number, it)| on_port(it.protocol, number, trigger.cluster));
                queue_oldest_first(concerned.collect(), trigger);
            }
        });
        watches.on::<EndpointSlice>(|this, change, trigger| {
            let slice = &change.latest().metadata;
            let Some(key) = slice.label(EndpointSlice::SERVICE_NAME).map(|name| slice.key().sibling(name))
            else {
                return;
            };
            if key == services::api_server() {
                queue_oldest_first(trigger.cluster.indexed(&BALANCED, ""), trigger);
            } else if !this.has_range && trigger.cluster.get(&key).is_some_and(services::keeps_external_local)
            {
                trigger.queue(key);
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        self.waiting.remove(key);
        let Some(service) = cx.cluster.get::<Service>(key) else { return Plan::idle() };
        let mut plan = Plan::about(service);
        if is_ours(service) {
            self.balance(service, cx, &mut plan);
        } else if service.spec.load_balancer_class.is_none() {
            plan.write(publish(service, &[]), Why::Released);
        }
        if let Some(conflict) = conflicts::of_external_ips(service, cx.cluster) {
            plan.wake_at(cx.now + REMINDER_PERIOD, Why::ExternalIpTaken(conflict));
        }
        plan
    }

    fn settled(&mut self, key: &ObjectKey, trigger: &mut Trigger<ObjectKey>) {
        let cluster = trigger.cluster;
        let is_unkept = || cluster.get(key).is_none_or(|service| addresses(service).next().is_none());
        if self.pool.release(key) && is_unkept() {
            trigger.queue_all(self.waiting.iter().cloned());
        }
        if self.reserved_ports.extract_if(.., |_, holder| holder == key).count() > 0 {
            let deferred = std::mem::take(&mut self.deferred);
            queue_oldest_first(deferred.iter().filter_map(|key| cluster.get(key)).collect(), trigger);
        }
    }
}

fn on_port(protocol: Protocol, port: u16, cluster: &Snapshot) -> Vec<&Service> {
    cluster.indexed(&BY_PORT, &services::index_key(protocol, None, port))
}

/// A freed address or port goes to the Service that is planned first.
fn queue_oldest_first(mut services: Vec<&Service>, trigger: &mut Trigger<ObjectKey>) {
    services.sort_by_key(|service| service.metadata.creation_timestamp);
    trigger.queue_all(services.into_iter().map(|service| service.metadata.key()));
}

/// A Service that names a class is left to that class's controller.
fn is_ours(service: &Service) -> bool {
    service.spec.type_.as_deref() == Some("LoadBalancer") && service.spec.load_balancer_class.is_none()
}

fn requested(service: &Service) -> Option<&str> {
    service.spec.load_balancer_ip.as_deref().filter(|_| is_ours(service))
}

/// The addresses that the user has chosen.
fn named_addresses(service: &Service) -> impl Iterator<Item = IpAddr> {
    requested(service)
        .and_then(|address| address.parse().ok())
        .into_iter()
        .chain(services::external_ips(service))
}

fn addresses(service: &Service) -> impl Iterator<Item = &str> {
    let ingress = service.status.load_balancer.iter().flat_map(|balancer| &balancer.ingress).flatten();
    ingress.filter_map(|ingress| ingress.ip.as_deref())
}

fn publish(service: &Service, wanted: &[String]) -> Option<Write> {
    if addresses(service).eq(wanted) {
        return None;
    }
    let ingress = |ip: &String| LoadBalancerIngress {
        ip: Some(ip.clone()),
        ip_mode: Some("VIP".into()),
        ..Default::default()
    };
    Write::update_status(service, |service| {
        service.status.load_balancer.get_or_insert_default().ingress =
            Some(wanted.iter().map(ingress).collect());
    })
}

/// Those of the nodes at which every port of the Service is served.
fn node_addresses(service: &Service, cluster: &Snapshot) -> Result<Vec<String>, AllocationError> {
    let local = services::local_nodes(service, &conflicts::slices(&service.metadata.key(), cluster));
    let mut error = if local.is_some() { AllocationError::NoLocalNodes } else { AllocationError::NoNodes };
    let mut served = BTreeSet::new();
    for node in cluster.all::<Node>() {
        let has_endpoints = local.as_ref().is_none_or(|local| local.contains(&node.metadata.name));
        let Some(address) = node_address(node).filter(|_| has_endpoints) else { continue };
        match conflicts::of_balancer(service, address, Some(node), cluster) {
            Some(_) if matches!(error, AllocationError::Conflict(_)) => {}
            Some(conflict) => error = AllocationError::Conflict(conflict),
            None => _ = served.insert(address.to_string()),
        }
        if served.len() == MAX_NODE_ADDRESSES {
            break;
        }
    }
    if served.is_empty() { Err(error) } else { Ok(served.into_iter().collect()) }
}

/// `None` for a node that serves no load balancer.
fn node_address(node: &Node) -> Option<IpAddr> {
    let of_type = |type_: &str| node.status.addresses.iter().find(|address| address.type_ == type_);
    let address = of_type("ExternalIP").or_else(|| of_type("InternalIP"))?.address.parse().ok();
    address.filter(|_| node.is_ready() && !node.metadata.labels.contains_key(EXCLUDED_NODE))
}
