//! The sets, chains and elements that come and go with Services and nodes.
//!
//! An item holds addresses and numbers and no text, so nothing that a user wrote can become syntax.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
};

use flyball_api::kinds::Protocol;
use ipnet::Ipv4Net;
use itertools::Itertools;

use super::MARK;
use crate::service_routes::{Affinity, Destination, Exposure, Frontend, Route};

/// In the order of creation: an item refers only to earlier ones.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    AffinitySet(AffinitySet),
    Chain(Chain),
    Backend {
        scope: Scope,
        frontend: Frontend,
        index: u32,
        backend: SocketAddrV4,
    },
    Entry {
        scope: Scope,
        frontend: Frontend,
        verdict: Verdict,
    },
    SourceFilter {
        frontend: Frontend,
        chain: Chain,
    },
    /// A pod that may reach itself through a Service, and must then see another source than its own.
    Hairpin(Ipv4Addr),
    /// An address whose other ports refuse.
    Reserved(Ipv4Addr),
    /// Another node's range.
    Pods(Ipv4Net),
}

/// Which clients an entry is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    Any,
    /// Clients outside the cluster, under `externalTrafficPolicy: Local`.
    Local,
}

/// The clients that are bound to one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AffinitySet {
    cluster_ip_port: Frontend,
    backend: SocketAddrV4,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Chain {
    /// Picks one of a frontend's backends at random.
    Pick {
        scope: Scope,
        protocol: Protocol,
        count: u32,
    },
    Sticky(Arc<Sticky>),
    /// Drops what comes from elsewhere.
    AllowSources(Arc<[Ipv4Net]>),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sticky {
    scope: Scope,
    affinity: Affinity,
    backends: Arc<[SocketAddrV4]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Goto(Chain),
    Refuse,
    Drop,
}

pub enum Syntax {
    Set { name: String, form: &'static str },
    Chain { name: String, rules: Vec<String> },
    Element { set: String, key: String, value: Option<String> },
}

impl Item {
    /// `pods` is this node's range.
    pub fn of(route: &Route, pods: Ipv4Net) -> Vec<Self> {
        let (frontend, mut items) = (route.frontend, Vec::new());
        let local = route.local_destination.iter().map(|destination| (Scope::Local, destination));
        for (scope, destination) in local.chain([(Scope::Any, &route.destination)]) {
            let verdict = match destination {
                Destination::Refuse => Verdict::Refuse,
                Destination::Drop => Verdict::Drop,
                Destination::Backends(backends) => {
                    Verdict::Goto(backend_chain(route, scope, backends, &mut items))
                }
            };
            items.push(Self::Entry { scope, frontend, verdict });
        }
        if let Some(chain) = route.sources.clone().map(Chain::AllowSources) {
            items.extend([Self::Chain(chain.clone()), Self::SourceFilter { frontend, chain }]);
        }
        items.extend(route.backends().map(|it| *it.ip()).filter(|it| pods.contains(it)).map(Self::Hairpin));
        items.extend(
            (route.exposure == Exposure::ClusterIp).then_some(Self::Reserved(*frontend.address.ip())),
        );
        items
    }

    pub(super) fn syntax(&self, pods: Ipv4Net) -> Syntax {
        let pair = |address: &SocketAddrV4| format!("{} . {}", address.ip(), address.port());
        let triple = |Frontend { protocol, address }: &Frontend| {
            format!("{} . {} . {}", address.ip(), number(*protocol), address.port())
        };
        let (set, key, value) = match self {
            Self::AffinitySet(affinity_set) => {
                let form = "type ipv4_addr; flags dynamic, timeout; size 65535";
                return Syntax::Set { name: affinity_set.name(), form };
            }
            Self::Chain(chain) => return Syntax::Chain { name: chain.name(), rules: chain.rules(pods) },
            Self::Backend { scope, frontend, index, backend } => (
                backend_map(*scope, frontend.protocol),
                format!("{} . {index}", pair(&frontend.address)),
                Some(pair(backend)),
            ),
            Self::Entry { scope, frontend, verdict } => {
                let verdict = match verdict {
                    Verdict::Goto(chain) => format!("goto {}", chain.name()),
                    Verdict::Refuse => "goto refuse".into(),
                    Verdict::Drop => "drop".into(),
                };
                (format!("{}-fronts", scope.name()), triple(frontend), Some(verdict))
            }
            Self::SourceFilter { frontend, chain } => {
                ("guards".into(), triple(frontend), Some(format!("jump {}", chain.name())))
            }
            Self::Hairpin(pod) => ("hairpins".into(), format!("{pod} . {pod}"), None),
            Self::Reserved(address) => ("reserved".into(), address.to_string(), None),
            Self::Pods(range) => ("pods".into(), range.to_string(), None),
        };
        Syntax::Element { set, key, value }
    }
}

/// Returns the chain that chooses among `backends`, and adds it to `items` with what it needs.
fn backend_chain(
    route: &Route,
    scope: Scope,
    backends: &Arc<[SocketAddrV4]>,
    items: &mut Vec<Item>,
) -> Chain {
    let frontend = route.frontend;
    let chain = if let Some(affinity) = route.affinity {
        items.extend(backends.iter().map(|&backend| {
            Item::AffinitySet(AffinitySet { cluster_ip_port: affinity.cluster_ip_port, backend })
        }));
        Chain::Sticky(Arc::new(Sticky { scope, affinity, backends: backends.clone() }))
    } else {
        items.extend((0..).zip(backends.iter()).map(|(index, &backend)| Item::Backend {
            scope,
            frontend,
            index,
            backend,
        }));
        Chain::Pick {
            scope,
            protocol: frontend.protocol,
            count: backends.len().try_into().unwrap_or(u32::MAX),
        }
    };
    items.push(Item::Chain(chain.clone()));
    chain
}

impl Chain {
    /// Chains that differ have different names, so none is ever changed in place.
    fn name(&self) -> String {
        let digest = || BuildHasherDefault::<DefaultHasher>::new().hash_one(self);
        match self {
            Self::Pick { scope, protocol, count } => {
                format!("{}-{}-of-{count}", scope.name(), keyword(*protocol))
            }
            Self::Sticky(_) => format!("sticky-{:016x}", digest()),
            Self::AllowSources(_) => format!("admit-{:016x}", digest()),
        }
    }

    fn rules(&self, pods: Ipv4Net) -> Vec<String> {
        // Only the replies to this node's pods come back through this node by themselves.
        let mark = |scope| {
            (scope == Scope::Any).then(|| format!("ip saddr != {pods} meta mark set meta mark | {MARK:#x}"))
        };
        match self {
            Self::Pick { scope, protocol, count } => {
                let key = format!("ip daddr . {} dport . numgen random mod {count}", keyword(*protocol));
                let pick = format!("dnat ip to {key} map @{}", backend_map(*scope, *protocol));
                mark(*scope).into_iter().chain([pick]).collect()
            }
            Self::Sticky(sticky) => mark(sticky.scope).into_iter().chain(sticky.rules()).collect(),
            Self::AllowSources(ranges) if ranges.is_empty() => vec!["drop".into()],
            Self::AllowSources(ranges) => {
                vec![format!("ip saddr != {{ {} }} drop", ranges.iter().format(", "))]
            }
        }
    }
}

impl Sticky {
    fn rules(&self) -> Vec<String> {
        let Affinity { cluster_ip_port, seconds } = self.affinity;
        let send = |backend| format!("meta l4proto {} dnat to {backend}", number(cluster_ip_port.protocol));
        let affinity_set = |&backend| AffinitySet { cluster_ip_port, backend }.name();
        let bind = |backend| {
            format!("update @{} {{ ip saddr timeout {seconds}s }} {}", affinity_set(backend), send(backend))
        };
        let known = self
            .backends
            .iter()
            .map(|backend| format!("ip saddr @{} {}", affinity_set(backend), bind(backend)));
        let left = (1..=self.backends.len()).rev();
        let new = left
            .zip(&*self.backends)
            .map(|(left, backend)| format!("numgen random mod {left} 0 {}", bind(backend)));
        // A full set takes no more clients, who are served all the same.
        known.chain(new).chain(self.backends.first().map(send)).collect()
    }
}

impl AffinitySet {
    fn name(&self) -> String {
        let Self { cluster_ip_port: Frontend { protocol, address }, backend } = self;
        format!("clients-{}-{address}-{backend}", keyword(*protocol)).replace(':', "-")
    }
}

impl Scope {
    fn name(self) -> &'static str {
        match self {
            Self::Any => "any",
            Self::Local => "local",
        }
    }
}

impl Syntax {
    /// For an element, this is the name of its set.
    pub fn name(&self) -> &str {
        let (Self::Set { name, .. } | Self::Chain { name, .. } | Self::Element { set: name, .. }) = self;
        name
    }
}

pub fn backend_map(scope: Scope, protocol: Protocol) -> String {
    format!("{}-{}-backends", scope.name(), keyword(protocol))
}

pub fn keyword(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
        Protocol::Sctp => "sctp",
    }
}

/// nft would look a name up in /etc/protocols, for each element.
fn number(protocol: Protocol) -> i32 {
    match protocol {
        Protocol::Tcp => libc::IPPROTO_TCP,
        Protocol::Udp => libc::IPPROTO_UDP,
        Protocol::Sctp => libc::IPPROTO_SCTP,
    }
}
