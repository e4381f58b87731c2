//! A term of pod affinity, anti-affinity or topology spread: a set of pods, and a topology key.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use flyball_api::{
    Labels, Meta, ObjectKey, Selector, SmolStr, Uid,
    kinds::{Node, PodView},
};
use flyball_control_loop::Snapshot;
use k8s_openapi::{
    api::core::v1::{PodAffinityTerm, TopologySpreadConstraint},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

use super::PodInfo;

/// The labels of each namespace.
pub type Namespaces = BTreeMap<SmolStr, Labels>;

/// Some pods, and the node label whose values are the domains in which they are counted.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AffinityTerm {
    pub(super) peers: Peers,
    pub(super) namespaces: BTreeSet<SmolStr>,
    more_namespaces: Option<Selector>,
    pub topology: SmolStr,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peers {
    Labelled(Selector),
    ControlledBy(Uid),
    Nobody,
}

impl AffinityTerm {
    /// The API server has already merged `matchLabelKeys` and `mismatchLabelKeys` into the selector.
    pub(crate) fn of_affinity(spec: &PodAffinityTerm, pod: &Meta) -> Arc<Self> {
        let mut namespaces: BTreeSet<_> = spec.namespaces.iter().flatten().map(SmolStr::from).collect();
        if namespaces.is_empty() && spec.namespace_selector.is_none() {
            namespaces.insert(pod.namespace.clone());
        }
        Arc::new(Self {
            peers: parse(&spec.label_selector).map_or(Peers::Nobody, Peers::Labelled),
            namespaces,
            more_namespaces: parse(&spec.namespace_selector),
            topology: spec.topology_key.as_str().into(),
        })
    }

    pub(crate) fn of_spread(spec: &TopologySpreadConstraint, pod: &Meta) -> Arc<Self> {
        let shared = spec.match_label_keys.iter().flatten().filter_map(|key| Some((key, pod.label(key)?)));
        let mut selector = parse(&spec.label_selector);
        if let Some(Selector(requirements)) = &mut selector {
            requirements.extend(Selector::exactly(shared).0);
            requirements.sort();
            requirements.dedup();
        }
        // Unlike in affinity, an empty selector counts no pod.
        let peers = selector.filter(|it| !it.is_empty()).map_or(Peers::Nobody, Peers::Labelled);
        Self::within(&pod.namespace, peers, &spec.topology_key)
    }

    /// The pods that have the same controller as this one.
    pub(crate) fn of_siblings(pod: &PodInfo, topology: &str) -> Option<Arc<Self>> {
        Some(Self::within(&pod.key.namespace, Peers::ControlledBy(pod.owner.clone()?), topology))
    }

    fn within(namespace: &SmolStr, peers: Peers, topology: &str) -> Arc<Self> {
        let namespaces = [namespace.clone()].into();
        Arc::new(Self { peers, namespaces, more_namespaces: None, topology: topology.into() })
    }

    /// A linear scan is faster than a binary search here, since most keys differ in length.
    pub(crate) fn domain<'a>(&self, node: &'a Node) -> Option<&'a SmolStr> {
        node.metadata
            .labels
            .iter()
            .find(|(key, _)| key.as_str() == self.topology.as_str())
            .map(|(_, value)| value)
    }

    pub(crate) fn includes(&self, pod: &PodInfo, namespaces: &Namespaces) -> bool {
        let is_peer = match &self.peers {
            Peers::Labelled(selector) => selector.matches(&pod.labels),
            Peers::ControlledBy(owner) => pod.owner.as_ref() == Some(owner),
            Peers::Nobody => false,
        };
        is_peer && self.reaches(&pod.key.namespace, namespaces)
    }

    /// The pods that the term includes, with or without a node.
    pub(crate) fn find<'a>(&self, cluster: &'a Snapshot, namespaces: &Namespaces) -> Vec<&'a PodView> {
        let mut reached: BTreeSet<_> = self.namespaces.iter().collect();
        if self.selects_namespaces() {
            reached.extend(namespaces.keys().filter(|name| self.reaches(name, namespaces)));
        }
        let find_in = |namespace: &SmolStr| match &self.peers {
            Peers::Labelled(selector) => cluster.matching(namespace, selector),
            Peers::ControlledBy(uid) => cluster.controlled(&Meta {
                uid: uid.clone(),
                ..Meta::named(&ObjectKey::new(namespace.clone(), ""))
            }),
            Peers::Nobody => Vec::new(),
        };
        reached.into_iter().flat_map(find_in).collect()
    }

    pub(crate) fn selects_namespaces(&self) -> bool {
        self.more_namespaces.is_some()
    }

    fn reaches(&self, namespace: &str, namespaces: &Namespaces) -> bool {
        let selects = |selector: &Selector| namespaces.get(namespace).is_some_and(|it| selector.matches(it));
        self.namespaces.contains(namespace) || self.more_namespaces.as_ref().is_some_and(selects)
    }
}

fn parse(selector: &Option<LabelSelector>) -> Option<Selector> {
    selector.as_ref()?.try_into().ok()
}

/// Such as `app=db by topology.kubernetes.io/zone`.
impl fmt::Display for AffinityTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.peers {
            Peers::Labelled(selector) if selector.is_empty() => write!(f, "any pod"),
            Peers::Labelled(selector) => write!(f, "{selector}"),
            Peers::ControlledBy(_) => write!(f, "pods of the same owner"),
            Peers::Nobody => write!(f, "no pod"),
        }?;
        write!(f, " by {}", self.topology)
    }
}
