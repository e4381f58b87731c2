//! The sets of pods that affinity and spreading speak of, and a way to find the sets that hold a pod.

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

use crate::resident::Resident;

/// The labels of each namespace.
pub type Namespaces = BTreeMap<SmolStr, Labels>;

/// Some pods, and the node label whose values are the domains in which they are counted.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term {
    peers: Peers,
    namespaces: BTreeSet<SmolStr>,
    more_namespaces: Option<Selector>,
    pub topology: SmolStr,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Peers {
    Labelled(Selector),
    ControlledBy(Uid),
    Nobody,
}

impl Term {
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
    pub(crate) fn of_siblings(pod: &Resident, topology: &str) -> Option<Arc<Self>> {
        Some(Self::within(&pod.key.namespace, Peers::ControlledBy(pod.owner.clone()?), topology))
    }

    fn within(namespace: &SmolStr, peers: Peers, topology: &str) -> Arc<Self> {
        let namespaces = [namespace.clone()].into();
        Arc::new(Self { peers, namespaces, more_namespaces: None, topology: topology.into() })
    }

    /// A scan beats a search here, since most keys differ in their length.
    pub(crate) fn domain<'a>(&self, node: &'a Node) -> Option<&'a SmolStr> {
        node.metadata
            .labels
            .iter()
            .find(|(key, _)| key.as_str() == self.topology.as_str())
            .map(|(_, value)| value)
    }

    pub(crate) fn includes(&self, pod: &Resident, namespaces: &Namespaces) -> bool {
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

    /// Each of these is among the shelves of every pod that the term includes.
    fn shelves(&self) -> Vec<Shelf> {
        let is_local = self.namespaces.len() == 1 && !self.selects_namespaces();
        let namespace = self.namespaces.first().filter(|_| is_local).cloned();
        let mut marks = match &self.peers {
            Peers::Labelled(selector) => selector.required_labels().map(Mark::label).collect(),
            Peers::ControlledBy(owner) => vec![Mark::Owner(owner.clone())],
            Peers::Nobody => Vec::new(),
        };
        if marks.is_empty() {
            marks.push(Mark::Any);
        }
        marks.into_iter().map(|mark| (namespace.clone(), mark)).collect()
    }
}

fn parse(selector: &Option<LabelSelector>) -> Option<Selector> {
    selector.as_ref()?.try_into().ok()
}

/// Such as `app=db by topology.kubernetes.io/zone`.
impl fmt::Display for Term {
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

/// A namespace, or any, and something that a pod bears.
type Shelf = (Option<SmolStr>, Mark);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    Any,
    Label(SmolStr, SmolStr),
    Owner(Uid),
}

impl Mark {
    fn label((key, value): (&SmolStr, &SmolStr)) -> Self {
        Self::Label(key.clone(), value.clone())
    }
}

/// A map from terms, which finds those that include a pod without trying them all.
#[derive(Clone, Default)]
pub struct Directory<V> {
    shelves: BTreeMap<Shelf, BTreeMap<Arc<Term>, V>>,
}

impl<V: Default> Directory<V> {
    pub fn get(&self, term: &Term) -> Option<&V> {
        term.shelves().iter().find_map(|shelf| self.shelves.get(shelf)?.get(term))
    }

    /// Lets `edit` change the term's value, and forgets the term if that is left at its default.
    pub fn update(&mut self, term: &Arc<Term>, edit: impl FnOnce(&mut V))
    where
        V: PartialEq,
    {
        let its_own_or_emptiest = |shelf: &Shelf| {
            self.shelves.get(shelf).map_or((true, 0), |terms| (!terms.contains_key(term), terms.len()))
        };
        let shelf = term.shelves().into_iter().min_by_key(its_own_or_emptiest).expect("a term has a shelf");
        let terms = self.shelves.entry(shelf.clone()).or_default();
        let value = terms.entry(term.clone()).or_default();
        edit(value);
        if *value == V::default() && terms.remove(term).is_some() && terms.is_empty() {
            self.shelves.remove(&shelf);
        }
    }

    pub fn including<'a>(
        &'a self,
        pod: &'a Resident,
        namespaces: &'a Namespaces,
    ) -> impl Iterator<Item = (&'a Arc<Term>, &'a V)> {
        let terms = self.shelves_of(pod).into_iter().filter_map(|shelf| self.shelves.get(&shelf)).flatten();
        terms.filter(|(term, _)| term.includes(pod, namespaces))
    }

    pub fn for_each_including(
        &mut self,
        pod: &Resident,
        namespaces: &Namespaces,
        mut visit: impl FnMut(&Arc<Term>, &mut V),
    ) {
        for shelf in self.shelves_of(pod) {
            let terms = self.shelves.get_mut(&shelf).into_iter().flatten();
            terms
                .filter(|(term, _)| term.includes(pod, namespaces))
                .for_each(|(term, value)| visit(term, value));
        }
    }

    fn shelves_of(&self, pod: &Resident) -> Vec<Shelf> {
        if self.shelves.is_empty() {
            return Vec::new();
        }
        let marks =
            pod.labels.iter().map(Mark::label).chain(pod.owner.clone().map(Mark::Owner)).chain([Mark::Any]);
        marks.flat_map(|mark| [(Some(pod.key.namespace.clone()), mark.clone()), (None, mark)]).collect()
    }
}
