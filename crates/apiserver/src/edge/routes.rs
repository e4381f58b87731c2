//! The route table: everything that is served, who may use it, how it is limited, and its handler.
//!
//! A handler does only its own work. The [pipeline](super::pipeline) has authenticated, authorized and queued the
//! request by then, as its row says.

mod cluster;
mod discovery;
mod elections;
mod health;
mod issuer;
mod logs;
mod metrics;
mod nodes;
mod pod;
mod proxy;
mod sessions;
mod stored;
mod streams;

use std::sync::Arc;

use flyball_api::{ApiError, Resource};
use tokio_util::sync::CancellationToken;

use super::{
    ClusterSlot,
    grpc::Method,
    head::Head,
    reply::Reply,
    request::{Operation, Request, RequestTarget, Verb, no_such_method},
    tunnel::Tunnel,
};
use crate::{Api, Target, User, access::Access, aggregator::Aggregator, registry::no_such_resource};

pub struct Routes {
    table: Vec<Route>,
    aggregator: Arc<Aggregator>,
}

pub struct Route {
    pub pattern: Pattern,
    pub permission: Permission,
    pub class: Class,
    pub handler: Handler,
}

impl Routes {
    /// The first route that matches serves a request. Those that the path alone decides come before the others.
    #[rustfmt::skip]
    pub fn new(api: &Api, access: &Arc<Access>, tunnel: &Arc<Tunnel>, cluster: &ClusterSlot, aggregator: &Arc<Aggregator>, stopping: &CancellationToken) -> Self {
        use {Class::*, Pattern::{Aggregated, AnyPath, AnyResource, AnyWatch, Call, Paths}, Permission::*};
        let resource = |resource, version, subresource| Pattern::Resource { resource, version, subresource };
        let pods = |subresource| resource("pods", "v1", subresource);
        let usage = |name| resource(name, "v1beta1", "");
        let administrator = |action| Administrator { action };

        let stored = Handler::Api(Arc::new(stored::Stored { api: api.clone() }));
        let bindings = Handler::Api(Arc::new(stored::Bindings { api: api.clone() }));
        let metrics = Handler::Api(Arc::new(metrics::Metrics::new(api.cache(), api.clock(), tunnel, aggregator)));
        let elections = Handler::Api(Arc::new(elections::Elections { api: api.clone() }));
        let nodes = Handler::Api(Arc::new(nodes::Nodes { tunnel: tunnel.clone(), stopping: stopping.clone() }));
        let cluster = Handler::Api(Arc::new(cluster::Cluster(cluster.clone())));
        let discovery = Handler::Http(Arc::new(discovery::Discovery::new(api.cache(), aggregator)));
        let logs = Handler::Http(Arc::new(logs::Logs { cache: api.cache().clone(), clock: api.clock().clone(), tunnel: tunnel.clone(), stopping: stopping.clone() }));
        let sessions = Handler::Http(Arc::new(sessions::Sessions { api: api.clone(), tunnel: tunnel.clone(), stopping: stopping.clone() }));
        let proxy = Handler::Http(Arc::new(proxy::Proxy { api: api.clone(), tunnel: tunnel.clone(), stopping: stopping.clone() }));
        let aggregated = Handler::Http(Arc::new(proxy::Aggregated { aggregator: aggregator.clone(), stopping: stopping.clone() }));
        let health = Handler::Http(Arc::new(health::Health { api: api.clone() }));
        let issuer = Handler::Http(Arc::new(issuer::IssuerDiscovery(access.clone())));
        let standard_services = Handler::Http(Arc::new(health::StandardServices::new()));

        let table = [
            // The server itself.
            (Paths(&health::PUBLIC_PATHS),       Public,                               Probe,   &health),
            (Paths(&[health::METRICS_PATH]),     Role,                                 Probe,   &health),
            (Paths(&health::SERVICE_PATHS),      Authenticated,                        Stream,  &standard_services),
            (Paths(&issuer::PATHS),              Role,                                 Unary,   &issuer),

            // Calls that only gRPC has. Its other calls name a resource, and take that resource's route.
            (Call(Method::Discover),             Role,                                 Unary,   &stored),
            (Call(Method::Batch),                PerItem,                              Batch,   &Handler::Batch),
            (Call(Method::History),              PerItem,                              Unary,   &stored),
            (Call(Method::Undo),                 RoleWithVerb("get"),                  Unary,   &stored),
            (Call(Method::Campaign),             Role,                                 Stream,  &elections),
            (Call(Method::Attend),               Role,                                 Tunnel,  &nodes),
            (Call(Method::Answer),               Role,                                 Tunnel,  &nodes),
            (Call(Method::Backup),               administrator("take a backup"),       Stream,  &cluster),
            (Call(Method::Issue),                administrator("issue credentials"),   Unary,   &cluster),
            (Call(Method::Invite),               administrator("make a join token"),   Unary,   &cluster),
            (Call(Method::Revoke),               administrator("revoke credentials"),  Unary,   &cluster),
            (Call(Method::ListCredentials),      administrator("list credentials"),    Unary,   &cluster),
            (Call(Method::Renew),                Daemon,                               Unary,   &cluster),
            (Call(Method::Join),                 JoinToken,                            Unary,   &cluster),

            // Virtual resources. A WebSocket begins with a GET, and the right to read must not give a shell.
            (pods("log"),                        Role,                                 Session, &logs),
            (pods("exec"),                       RoleWithVerb("create"),               Session, &sessions),
            (pods("attach"),                     RoleWithVerb("create"),               Session, &sessions),
            (pods("portforward"),                RoleWithVerb("create"),               Session, &sessions),
            (resource("bindings", "v1", ""),     RoleOnPods { subresource: "binding" }, Unary,  &bindings),
            (usage("nodes.metrics.k8s.io"),      RoleForWholeObjects,                  Unary,   &metrics),
            (usage("pods.metrics.k8s.io"),       RoleForWholeObjects,                  Unary,   &metrics),

            // Proxied resources.
            (pods("proxy"),                      Role,                                 Proxy,   &proxy),
            (resource("services", "v1", "proxy"), Role,                                Proxy,   &proxy),
            (resource("nodes", "v1", "proxy"),   Role,                                 Proxy,   &proxy),
            (Aggregated,                         RoleForWholeObjects,                  Proxy,   &aggregated),

            // What the registry serves: stored resources with their subresources, and the reviews.
            (AnyWatch,                           Role,                                 Stream,  &stored),
            (AnyResource,                        Role,                                 Unary,   &stored),
            (AnyPath,                            Role,                                 Unary,   &discovery),
        ];
        let route = |(pattern, permission, class, handler): (_, _, _, &Handler)| {
            Route { pattern, permission, class, handler: handler.clone() }
        };
        Self { table: table.map(route).into(), aggregator: aggregator.clone() }
    }

    /// The route that a path decides by itself, before anything is parsed.
    pub fn at_path(&self, path: &str) -> Option<&Route> {
        self.iter().find(|route| match route.pattern {
            Pattern::Paths(paths) => paths.contains(&path),
            Pattern::Call(method) => method.path() == path,
            Pattern::Aggregated => {
                self.aggregator.at_path(path).is_some_and(|it| !metrics::stands_in_for(&it))
            }
            _ => false,
        })
    }

    /// The route of any other request.
    pub fn of(&self, request: &Request) -> &Route {
        let asked = request.target.resource();
        let found = self.iter().find(|route| match route.pattern {
            Pattern::Paths(_) | Pattern::Call(_) | Pattern::Aggregated => false,
            Pattern::Resource { resource, version, subresource } => asked.is_some_and(|asked| {
                (asked.0.as_str(), asked.2) == (resource, subresource) && ["", version].contains(&asked.1)
            }),
            Pattern::AnyWatch => request.verb == Verb::Watch,
            Pattern::AnyResource => !matches!(request.target, RequestTarget::Path(_)),
            Pattern::AnyPath => true,
        });
        found.expect("the last route matches everything")
    }

    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.table.iter()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    Paths(&'static [&'static str]),
    Call(Method),
    Resource {
        resource: &'static str,
        version: &'static str,
        subresource: &'static str,
    },
    /// Whatever an APIService hands to another server.
    Aggregated,
    AnyWatch,
    AnyResource,
    AnyPath,
}

/// Who may use a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Public,
    /// Whoever has a join token, which is in the message and so is checked by the handler.
    JoinToken,
    Authenticated,
    /// Any user, since each call in the request, or each record in the answer, is authorized by itself.
    PerItem,
    /// Whoever is granted the request's verb on its target.
    Role,
    RoleWithVerb(&'static str),
    /// The right to see only metadata is not enough.
    RoleForWholeObjects,
    /// Whoever is granted the request's verb on this subresource of the namespace's pods.
    RoleOnPods {
        subresource: &'static str,
    },
    /// The holder of a certificate in `system:masters`. `action` words the refusal.
    Administrator {
        action: &'static str,
    },
    /// The holder of a daemon's or a node's certificate.
    Daemon,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credentials {
    None,
    /// A certificate or a token, and the caller may impersonate.
    Any,
    Certificate,
    /// Also one that has expired only because the clock was set.
    RenewableCertificate,
}

impl Permission {
    pub fn credentials(self) -> Credentials {
        match self {
            Self::Public | Self::JoinToken => Credentials::None,
            Self::Administrator { .. } => Credentials::Certificate,
            Self::Daemon => Credentials::RenewableCertificate,
            _ => Credentials::Any,
        }
    }
}

/// How a route is limited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Waits in the queue, and counts as an open request.
    Unary,
    /// Waits in the queue, and then counts as an open stream.
    Stream,
    /// A stream into a pod. Its caller's rights are reviewed even while it is idle.
    Session,
    /// A session whose answer another server may hold back. So it leaves its place in the queue at once.
    Proxy,
    /// A stream that skips the queue, because requests in flight wait for it.
    Tunnel,
    /// Skips the queue, in which each of its calls waits.
    Batch,
    /// Skips the queue and the read barrier, so that it answers while the server is busy or its store is away.
    Probe,
}

impl Class {
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Stream | Self::Session | Self::Proxy | Self::Tunnel)
    }

    pub fn is_queued(self) -> bool {
        matches!(self, Self::Unary | Self::Stream | Self::Session | Self::Proxy)
    }

    pub fn reviews_while_idle(self) -> bool {
        matches!(self, Self::Session | Self::Proxy)
    }
}

#[derive(Clone)]
pub enum Handler {
    /// Gets a decoded operation, from either protocol.
    Api(Arc<dyn Handle>),
    /// Gets [`Operation::Http`]: the request as it came.
    Http(Arc<dyn Handle>),
    /// The pipeline itself, for each call.
    Batch,
}

#[tonic::async_trait]
pub trait Handle: Send + Sync {
    /// Refuses a URL that leads nowhere, so that its client is told that, and not what its body lacks.
    fn check_path(&self, _verb: &Verb, _target: &Target) -> Result<(), ApiError> {
        Ok(())
    }

    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError>;
}

impl Route {
    pub fn check_path(&self, verb: &Verb, head: &Head) -> Result<(), ApiError> {
        match (&self.handler, &head.target) {
            (Handler::Api(handler) | Handler::Http(handler), Some(target)) => {
                handler.check_path(verb, target)
            }
            _ => Ok(()),
        }
    }
}

/// A path names a namespace if its resource has them, except to list or watch across all.
fn check_scope(resource: &Resource, verb: &Verb, target: &Target) -> Result<(), ApiError> {
    match (resource.is_namespaced(), target.key.namespace.is_empty()) {
        (true, false) | (false, true) => Ok(()),
        (false, false) => Err(no_such_resource()),
        (true, true) if !target.key.name.is_empty() => Err(no_such_resource()),
        (true, true) if matches!(verb, Verb::List | Verb::Watch) => Ok(()),
        (true, true) => Err(no_such_method()),
    }
}
