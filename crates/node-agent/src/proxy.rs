//! Serves Services in user space, for pods that are processes of the host.
//!
//! Every agent of a machine serves every Service, so a Service outlives any one of them. An address
//! listens only while it has somewhere to send to, and otherwise refuses. Connections outlast changes
//! to the Service, but not their agent.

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
use tokio::{
    sync::{Semaphore, watch},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use self::routes::{Front, LISTENERS, Route, Tenure, routes};
use crate::{context::Context, service};

/// Also ends the chain when Services lead to each other.
const MOST_CONNECTIONS: usize = 8192;
/// Nothing announces that a port has become free.
const BIND_PAUSE: Duration = Duration::from_millis(500);
/// Another agent may still be closing the address for the Service that had it before.
const FAILURES_BEFORE_WARNING: u64 = 4;

struct Listener {
    route: watch::Sender<Arc<Route>>,
    _task: AbortOnDropHandle<()>,
}

struct Proxy {
    context: Arc<Context>,
    node: SmolStr,
    connections: Arc<Semaphore>,
    listeners: BTreeMap<ObjectKey, BTreeMap<Front, Listener>>,
    /// The Services that have been told that their `internalTrafficPolicy` is not followed.
    told: BTreeSet<ObjectKey>,
}

pub async fn run(context: Arc<Context>, node: SmolStr) {
    let mut interests = Interests::default();
    interests.all::<Service>().all::<EndpointSlice>();
    interests.select::<Node>(|all| {
        all.labels(format!("{}={}", Node::RUNTIME_LABEL, context.runtime.machine().runtime))
    });
    let mut informer = Informer::new(&context.client, interests);
    let mut proxy = Proxy {
        context,
        node,
        connections: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
        listeners: BTreeMap::new(),
        told: BTreeSet::new(),
    };
    loop {
        let changes = informer.next().await;
        let touched = concerned(&changes, informer.snapshot());
        touched.into_iter().for_each(|service| proxy.update(service, informer.snapshot()));
    }
}

/// The Services whose routes may have changed, which includes those that contend with a changed one.
fn concerned(changes: &[AnyChange], cluster: &Snapshot) -> BTreeSet<ObjectKey> {
    let key = |service: &Service| service.metadata.key();
    if changes.iter().filter_map(AnyChange::of::<Node>).any(|it| it.affects(|node| &node.status.addresses)) {
        let changed = changes.iter().flat_map(service::concerned);
        return cluster.all().map(key).chain(changed).collect();
    }
    let node_addresses = || {
        let addresses = cluster.all::<Node>().flat_map(|node| &node.status.addresses);
        addresses.filter_map(|it| it.address.parse().ok()).chain([Ipv4Addr::LOCALHOST.into()])
    };
    let mut touched: BTreeSet<_> = changes.iter().flat_map(service::concerned).collect();
    let states = changes.iter().filter_map(AnyChange::of::<Service>).flat_map(|change| change.states());
    for listener in states.flat_map(services::listeners) {
        let addresses: Vec<IpAddr> =
            listener.address.map_or_else(|| node_addresses().collect(), |it| vec![it]);
        for address in addresses {
            let term = services::term(listener.protocol, Some(address), listener.port);
            touched.extend(cluster.indexed(&LISTENERS, &term).into_iter().map(key));
        }
    }
    touched
}

impl Proxy {
    fn update(&mut self, key: ObjectKey, snapshot: &Snapshot) {
        let mut earlier = self.listeners.remove(&key).unwrap_or_default();
        let was_told = self.told.remove(&key);
        let Some(service) = snapshot.get::<Service>(&key) else { return };
        if service.spec.internal_traffic_policy.as_deref() == Some("Local")
            && snapshot.all::<Node>().count() > 1
        {
            self.told.insert(key.clone());
            if !was_told {
                let why =
                    "internalTrafficPolicy is not followed: a connection on loopback does not show its node";
                self.context.record(&Subject::of(service), Note::warning("NeedsCriRuntime", why));
            }
        }
        let listener = |(front, route): (Front, Arc<Route>)| {
            let listener =
                earlier.remove(&front).unwrap_or_else(|| self.listen(service, front, route.clone()));
            listener.route.send_replace(route);
            (front, listener)
        };
        let listeners = routes(service, snapshot, &self.node, self.context.runtime.machine().address)
            .into_iter()
            .map(listener)
            .collect();
        self.listeners.insert(key, listeners);
    }

    fn listen(&self, service: &Service, front: Front, route: Arc<Route>) -> Listener {
        let (route, routes) = watch::channel(route);
        let (context, connections) = (self.context.clone(), self.connections.clone());
        // Pods are given the API server's own address, and do not miss its Service.
        let mut to_warn = (service.metadata.key() != service::api_server()).then(|| Subject::of(service));
        let task = tokio::spawn(async move {
            for failures in 1_u64.. {
                let Err(error) = relay::serve(front, routes.clone(), &connections).await;
                let is_low_port = error.kind() == ErrorKind::PermissionDenied;
                let is_standby = error.kind() == ErrorKind::AddrInUse && front.tenure == Tenure::FirstComer;
                if let Some(subject) =
                    to_warn.take_if(|_| is_low_port || (!is_standby && failures >= FAILURES_BEFORE_WARNING))
                {
                    let why =
                        if is_low_port { "a low port needs --runtime cri".into() } else { error.to_string() };
                    context.record(
                        &subject,
                        Note::warning("FailedToListen", format!("cannot serve {}: {why}", front.address)),
                    );
                }
                if is_low_port {
                    return;
                }
                sleep(BIND_PAUSE).await;
            }
        });
        Listener { route, _task: AbortOnDropHandle::new(task) }
    }
}
