//! Serves Services in user space, for pods that are processes of the host.
//!
//! Every agent of a machine serves every Service, so a Service outlives any one of them. An address
//! listens only while it has somewhere to send to, and otherwise refuses. Connections outlast changes
//! to the Service, but not their agent.

mod origin;
mod relay;
mod routes;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{EndpointSlice, Node, Service},
    services,
};
use flyball_control_loop::{AnyChange, Informer, Interests, Note, Snapshot, Subject};
use flyball_node::client::NodeClient;
use flyball_runtime::Machine;
use tokio::{
    sync::{Semaphore, watch},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use self::routes::{Binding, Frontend, LISTENERS, Route, routes};
use crate::service;

/// Also ends the chain when Services lead to each other.
const MAX_CONNECTIONS: usize = 8192;
/// Nothing announces that a port has become free.
const BIND_RETRY_DELAY: Duration = Duration::from_millis(500);
/// Another agent may still be closing the address for the Service that had it before.
const FAILURES_BEFORE_WARNING: u64 = 4;

struct Listener {
    route: watch::Sender<Arc<Route>>,
    _task: AbortOnDropHandle<()>,
}

struct Proxy {
    client: Arc<NodeClient>,
    node: SmolStr,
    address: IpAddr,
    connections: Arc<Semaphore>,
    listeners: BTreeMap<ObjectKey, BTreeMap<Frontend, Listener>>,
}

pub async fn run(client: Arc<NodeClient>, node: SmolStr, machine: Machine) {
    let mut interests = Interests::default();
    interests.all::<Service>().all::<EndpointSlice>();
    interests.select::<Node>(|all| all.labels(format!("{}={}", Node::RUNTIME_LABEL, machine.runtime)));
    let mut informer = Informer::new(&client.api, interests);
    let mut proxy = Proxy {
        client,
        node,
        address: machine.address,
        connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        listeners: BTreeMap::new(),
    };
    loop {
        let changes = informer.next().await;
        let touched = affected_services(&changes, informer.snapshot());
        touched.into_iter().for_each(|service| proxy.update(service, informer.snapshot()));
    }
}

/// The Services whose routes may have changed, which includes those that contend with a changed one.
fn affected_services(changes: &[AnyChange], cluster: &Snapshot) -> BTreeSet<ObjectKey> {
    let key = |service: &Service| service.metadata.key();
    let mut nodes = changes.iter().filter_map(AnyChange::of::<Node>);
    if nodes.any(|it| it.affects(|node| (&node.status.addresses, &node.spec.pod_cidr))) {
        let changed = changes.iter().flat_map(service::affected_services);
        return cluster.all().map(key).chain(changed).collect();
    }
    let node_addresses = || {
        let addresses = cluster.all::<Node>().flat_map(|node| &node.status.addresses);
        addresses.filter_map(|it| it.address.parse().ok()).chain([Ipv4Addr::LOCALHOST.into()])
    };
    let mut touched: BTreeSet<_> = changes.iter().flat_map(service::affected_services).collect();
    let states = changes.iter().filter_map(AnyChange::of::<Service>).flat_map(|change| change.states());
    for listener in states.flat_map(services::listeners) {
        let addresses: Vec<IpAddr> =
            listener.address.map_or_else(|| node_addresses().collect(), |it| vec![it]);
        for address in addresses {
            let term = services::index_key(listener.protocol, Some(address), listener.port);
            touched.extend(cluster.indexed(&LISTENERS, &term).into_iter().map(key));
        }
    }
    touched
}

impl Proxy {
    fn update(&mut self, key: ObjectKey, snapshot: &Snapshot) {
        let mut earlier = self.listeners.remove(&key).unwrap_or_default();

        let Some(service) = snapshot.get::<Service>(&key) else { return };

        let listener = |(frontend, route): (Frontend, Arc<Route>)| {
            let listener =
                earlier.remove(&frontend).unwrap_or_else(|| self.listen(service, frontend, route.clone()));
            listener.route.send_replace(route);
            (frontend, listener)
        };
        let listeners =
            routes(service, snapshot, &self.node, self.address).into_iter().map(listener).collect();
        self.listeners.insert(key, listeners);
    }

    fn listen(&self, service: &Service, frontend: Frontend, route: Arc<Route>) -> Listener {
        let (route, routes) = watch::channel(route);
        let (client, connections) = (self.client.clone(), self.connections.clone());
        // Pods are given the API server's own address, and do not miss its Service.
        let mut to_warn = (service.metadata.key() != service::api_server()).then(|| Subject::of(service));
        let task = tokio::spawn(async move {
            for failures in 1_u64.. {
                let Err(error) = relay::serve(frontend, routes.clone(), &connections).await;
                let is_low_port = error.kind() == ErrorKind::PermissionDenied;
                let is_standby =
                    error.kind() == ErrorKind::AddrInUse && frontend.binding == Binding::Exclusive;
                if let Some(subject) =
                    to_warn.take_if(|_| is_low_port || (!is_standby && failures >= FAILURES_BEFORE_WARNING))
                {
                    let why =
                        if is_low_port { "a low port needs --runtime cri".into() } else { error.to_string() };
                    client.record(
                        &subject,
                        Note::warning("FailedToListen", format!("cannot serve {}: {why}", frontend.address)),
                    );
                }
                if is_low_port {
                    return;
                }
                sleep(BIND_RETRY_DELAY).await;
            }
        });
        Listener { route, _task: AbortOnDropHandle::new(task) }
    }
}
