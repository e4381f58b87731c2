//! Gives every Service of type LoadBalancer an address: a virtual one from the configured range, or
//! else those of the nodes. No virtual address is given twice.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, net::Ipv4Addr};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{Node, Service},
};
use flyball_control_loop::{
    Context, Controller, Index, Note, Outcome, Plan, Reason, Snapshot, Trigger, Watches, Write,
};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::LoadBalancerIngress;

use crate::address_pool::AddressPool;

/// Every node serves the port, so a few addresses are as good as thousands.
const MOST_NODE_ADDRESSES: usize = 16;
const EXCLUDED_NODE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

static HOLDERS: Index<Service> = Index(|service| addresses(service).map(SmolStr::from).collect());
static REQUESTERS: Index<Service> =
    Index(|service| requested(service).map(SmolStr::from).into_iter().collect());
static BALANCED: Index<Service> = Index(|service| Vec::from_iter(is_ours(service).then(SmolStr::default)));

#[derive(Clone)]
pub struct LoadBalancers {
    pool: AddressPool,
    has_range: bool,
    /// Services that may get an address when another gives one up.
    waiting: BTreeSet<ObjectKey>,
}

#[derive(Debug)]
enum Why {
    Assigned(Vec<String>),
    Released,
    Unavailable(Shortage),
}

#[derive(Debug, thiserror::Error)]
enum Shortage {
    #[error("Every address of {0} is in use")]
    Exhausted(Ipv4Net),
    #[error("The requested address {0} is in use")]
    Taken(Ipv4Addr),
    #[error("The requested address {0:?} is not in {1}")]
    OutOfRange(String, Ipv4Net),
    #[error("No node is ready and has an address, and the controller manager has no --load-balancer-range")]
    NoNodes,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::Assigned(addresses), Outcome::Done(_)) => {
                Some(Note::normal("EnsuredLoadBalancer", format_args!("Assigned {}", addresses.join(", "))))
            }
            (Self::Unavailable(shortage), _) => Some(Note::warning("AllocationFailed", shortage)),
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
        }
    }

    fn choose(&mut self, service: &Service, cluster: &Snapshot) -> Result<Vec<String>, Shortage> {
        let (key, range) = (service.metadata.key(), self.pool.range());
        let in_range = |text: &str| text.parse().ok().filter(|address: &Ipv4Addr| range.contains(address));
        // Of two holders, which only a restore or a hand can make, the first keeps the address.
        let may_hold = |address: Ipv4Addr| {
            cluster
                .indexed(&HOLDERS, &address.to_string())
                .first()
                .is_none_or(|holder| holder.metadata.key() == key)
        };

        let address = if let Some(text) = requested(service) {
            let address = in_range(text).ok_or_else(|| Shortage::OutOfRange(text.into(), range))?;
            (may_hold(address) && self.pool.promise(&key, address.into()))
                .then_some(address)
                .ok_or(Shortage::Taken(address))?
        } else if !self.has_range {
            return node_addresses(cluster);
        } else if let Some(held) = addresses(service).filter_map(in_range).find(|held| may_hold(*held)) {
            held
        } else {
            let is_edge =
                |address| range.prefix_len() < 31 && [range.network(), range.broadcast()].contains(&address);
            let is_free = |block: Ipv4Net| {
                let is_wanted = !cluster.indexed(&REQUESTERS, &block.addr().to_string()).is_empty();
                !is_edge(block.addr()) && !is_wanted && may_hold(block.addr())
            };
            self.pool.promise_any(&key, is_free).ok_or(Shortage::Exhausted(range))?.addr()
        };
        Ok(vec![address.to_string()])
    }
}

impl Controller for LoadBalancers {
    const NAME: &'static str = "service-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<Service>(|this, change, trigger| {
            trigger.queue(change.latest().metadata.key());
            if change.old.is_some()
                && change.affects(|service| (Vec::from_iter(addresses(service)), requested(service)))
            {
                trigger.queue_all(this.waiting.iter().cloned());
            }
        });
        watches.on::<Node>(|this, change, trigger| {
            if !this.has_range && change.affects(node_address) {
                trigger.queue_all(
                    trigger.cluster.indexed(&BALANCED, "").into_iter().map(|service| service.metadata.key()),
                );
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, Context { cluster, .. }: &Context) -> Plan {
        self.waiting.remove(key);
        let service =
            cluster.get::<Service>(key).filter(|service| service.spec.load_balancer_class.is_none());
        let Some(service) = service else { return Plan::idle() };
        let mut plan = Plan::about(service);
        match is_ours(service).then(|| self.choose(service, cluster)) {
            Some(Ok(addresses)) => plan.write(publish(service, &addresses), Why::Assigned(addresses)),
            Some(Err(shortage)) => {
                self.waiting.insert(key.clone());
                // When no node is ready, the last addresses are the best guess at where one will be.
                if !matches!(shortage, Shortage::NoNodes) {
                    plan.write(publish(service, &[]), Why::Released);
                }
                plan.wait(Why::Unavailable(shortage));
            }
            None => plan.write(publish(service, &[]), Why::Released),
        }
        plan
    }

    fn settled(&mut self, key: &ObjectKey, trigger: &mut Trigger<ObjectKey>) {
        let is_unkept = || trigger.cluster.get(key).is_none_or(|service| addresses(service).next().is_none());
        if self.pool.settle(key) && is_unkept() {
            trigger.queue_all(self.waiting.iter().cloned());
        }
    }
}

/// A Service that names a class is left to that class's controller.
fn is_ours(service: &Service) -> bool {
    service.spec.type_.as_deref() == Some("LoadBalancer") && service.spec.load_balancer_class.is_none()
}

fn requested(service: &Service) -> Option<&str> {
    service.spec.load_balancer_ip.as_deref().filter(|_| is_ours(service))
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

fn node_addresses(cluster: &Snapshot) -> Result<Vec<String>, Shortage> {
    let addresses: BTreeSet<_> = cluster.all().filter_map(node_address).take(MOST_NODE_ADDRESSES).collect();
    if addresses.is_empty() {
        Err(Shortage::NoNodes)
    } else {
        Ok(addresses.into_iter().map(String::from).collect())
    }
}

fn node_address(node: &Node) -> Option<&str> {
    let of_type = |type_: &str| node.status.addresses.iter().find(|address| address.type_ == type_);
    let address = of_type("ExternalIP").or_else(|| of_type("InternalIP"))?.address.as_str();
    let serves = node.is_ready() && !node.metadata.labels.contains_key(EXCLUDED_NODE);
    (serves && address.parse::<std::net::IpAddr>().is_ok()).then_some(address)
}
