//! The scheduler's books: what each node holds, counting what has been decided and not yet confirmed.
//!
//! An entry costs time in proportion to one pod, and a node's in proportion to its pods.

mod census;
mod host;

use std::{
    collections::BTreeMap,
    mem,
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use flyball_api::{
    Labels, ObjectKey, SmolStr,
    kinds::{Namespace, Node, PodView},
};
use flyball_control_loop::{Change, Snapshot};

use self::census::Census;
pub use self::{
    census::{Stakes, Tally},
    host::{Host, Load},
};
use crate::{
    needs::{Spread, Terrain},
    peers::{Namespaces, Term},
    resident::Resident,
};

#[derive(Clone, Default)]
pub struct Ledger {
    /// Also the nodes that pods name but that do not exist.
    hosts: BTreeMap<SmolStr, Host>,
    node_count: usize,
    census: Census,
    claim_users: BTreeMap<ObjectKey, usize>,
    /// Pods that count as on a node, although the snapshot does not show them there.
    assumed: BTreeMap<ObjectKey, (Seat, Until)>,
    nominated: BTreeMap<ObjectKey, Seat>,
    last_chosen: SmolStr,
    news: Vec<News>,
    edition: u64,
}

/// A pod on a node.
#[derive(Clone, PartialEq)]
pub struct Seat {
    pub node: SmolStr,
    pub pod: Arc<Resident>,
}

/// How long an assumption lasts, unless the pod is bound or deleted first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Settled,
    /// The pod keeps its seat while its volumes are being bound.
    PlannedAgain,
}

/// A change that may matter to pods that wait.
#[derive(Clone)]
pub enum News {
    Arrived(Seat),
    Left(Seat),
    Nominated(Seat),
    NominationEnded(Seat),
    NodeAdded(SmolStr),
    /// Or removed.
    NodeChanged(SmolStr),
    NamespaceChanged,
}

/// Reading.
impl Ledger {
    pub fn of(cluster: &Snapshot) -> Self {
        fn added<K>(object: &K) -> Change<'_, K> {
            Change { old: None, new: Some(object) }
        }
        let mut ledger = Self::default();
        for Namespace { metadata, .. } in cluster.all() {
            ledger.track_namespace(&metadata.name, Some(&metadata.labels));
        }
        cluster.all().for_each(|node| ledger.track_node(&added(node)));
        cluster.all().for_each(|pod| ledger.track_pod(&added(pod)));
        ledger
    }

    pub fn host(&self, node: &str) -> Option<&Host> {
        self.hosts.get(node).filter(|host| host.exists)
    }

    /// Every node, starting after the one that was last chosen, so that samples and ties go round.
    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        let later = self.hosts.range::<SmolStr, _>((Excluded(&self.last_chosen), Unbounded));
        let earlier = self.hosts.range::<SmolStr, _>(..=&self.last_chosen);
        later.chain(earlier).map(|(_, host)| host).filter(|host| host.exists)
    }

    pub fn node_count(&self) -> usize {
        self.node_count
    }

    pub fn namespaces(&self) -> &Namespaces {
        self.census.namespaces()
    }

    /// How many of the term's pods each domain has. On a terrain, those that are leaving do not count.
    pub fn tally(&self, term: &Arc<Term>, terrain: Option<&Arc<Terrain>>, cluster: &Snapshot) -> Arc<Tally> {
        self.census.tally(term, terrain, || {
            let placed = |pod: &PodView| {
                let node = pod.node().or_else(|| Some(&self.assumed.get(&pod.metadata.key())?.0.node))?;
                let host = self.hosts.get(node)?;
                Some((host.resident(pod)?.as_ref(), &host.node))
            };
            term.find(cluster, self.namespaces()).into_iter().filter_map(placed).collect()
        })
    }

    /// How many domains the spread has, empty ones included.
    pub fn domain_count(&self, spread: &Spread) -> usize {
        self.census.domain_count(spread, self.hosts().map(|host| &host.node))
    }

    /// The terms of other pods that include this one.
    pub fn stakes_in<'a>(&'a self, pod: &'a Resident) -> impl Iterator<Item = (&'a Arc<Term>, &'a Stakes)> {
        self.census.stakes().including(pod, self.namespaces())
    }

    pub fn stakes(&self, term: &Term) -> Option<&Stakes> {
        self.census.stakes().get(term)
    }

    /// The required anti-affinity terms, of placed and of nominated pods, that include this one.
    pub fn terms_against(&self, pod: &Resident) -> Vec<Arc<Term>> {
        self.stakes_in(pod).filter(|(_, stakes)| stakes.objectors > 0).map(|(term, _)| term.clone()).collect()
    }

    pub fn users_of(&self, claim: &ObjectKey) -> usize {
        self.claim_users.get(claim).copied().unwrap_or_default()
    }

    pub fn nominated_node(&self, pod: &ObjectKey) -> Option<&SmolStr> {
        self.nominated.get(pod).map(|seat| &seat.node)
    }

    pub fn nominees(&self, node: &str) -> impl Iterator<Item = &Resident> {
        self.hosts.get(node).into_iter().flat_map(Host::nominees)
    }

    /// The pods that keep a seat on this node while their volumes are being bound.
    pub fn lingering(&self, node: &str) -> impl Iterator<Item = &ObjectKey> {
        let lingers = move |(seat, until): &(Seat, Until)| *until == Until::PlannedAgain && seat.node == node;
        self.assumed.iter().filter(move |(_, assumption)| lingers(assumption)).map(|(pod, _)| pod)
    }

    /// Changes whenever the books do.
    pub fn edition(&self) -> u64 {
        self.edition
    }

    pub fn take_news(&mut self) -> Vec<News> {
        mem::take(&mut self.news)
    }
}

/// Following the cluster.
impl Ledger {
    pub fn track_pod(&mut self, change: &Change<PodView>) {
        if let Some(pod) = change.new.filter(|pod| is_pending(pod)) {
            if change.states().any(|pod| pod.status.nominated_node_name.is_some()) {
                self.confirm_nomination(pod);
            }
            return;
        }
        let key = change.latest().metadata.key();
        self.nominate(&key, None);
        let before = self.assumed.remove(&key).map(|(seat, _)| seat).or_else(|| self.seat_of(change.old?));
        let after =
            change.new.filter(|pod| !pod.is_finished()).and_then(|pod| Seat::at(pod.node()?, pod).into());
        if before != after {
            before.into_iter().for_each(|seat| self.vacate(seat));
            after.into_iter().for_each(|seat| self.occupy(seat));
        }
    }

    pub fn track_node(&mut self, change: &Change<Node>) {
        let (name, node) = (&change.latest().metadata.name, change.new.map(host::essentials));
        if self.host(name).map(|host| &host.node) == node.as_ref() {
            return;
        }
        let host = self.hosts.entry(name.clone()).or_default();
        let is_new = host.is_vacant();
        self.node_count = self.node_count + usize::from(node.is_some()) - usize::from(host.exists);
        host.residents().for_each(|pod| self.census.count(pod, &host.node, -1));
        host.set_node(node);
        host.residents().for_each(|pod| self.census.count(pod, &host.node, 1));
        self.census.forget_domains();
        self.tidy(name);
        self.announce(if is_new { News::NodeAdded(name.clone()) } else { News::NodeChanged(name.clone()) });
    }

    pub fn track_namespace(&mut self, name: &SmolStr, labels: Option<&Labels>) {
        if self.namespaces().get(name) != labels {
            self.census.set_namespace(name, labels);
            self.announce(News::NamespaceChanged);
        }
    }

    /// Takes the nomination of a pending pod from its status.
    pub fn confirm_nomination(&mut self, pod: &PodView) {
        let key = pod.metadata.key();
        let node = pod.status.nominated_node_name.as_ref().filter(|_| !self.assumed.contains_key(&key));
        self.nominate(&key, node.map(|node| Seat::at(node, pod)));
    }

    fn seat_of(&self, pod: &PodView) -> Option<Seat> {
        let node = pod.node()?;
        Some(Seat { node: node.clone(), pod: self.hosts.get(node)?.resident(pod)?.clone() })
    }
}

/// Counting on decisions.
impl Ledger {
    pub fn assume(&mut self, seat: Seat, until: Until) {
        self.nominate(&seat.pod.key, None);
        self.last_chosen = seat.node.clone();
        self.assumed.insert(seat.pod.key.clone(), (seat.clone(), until));
        self.occupy(seat);
    }

    /// Ends the assumption about a pod, if it was to last until this moment, and returns its node.
    pub fn release(&mut self, pod: &ObjectKey, moment: Until) -> Option<SmolStr> {
        self.assumed.get(pod).filter(|(_, until)| *until == moment)?;
        let (seat, _) = self.assumed.remove(pod)?;
        let node = seat.node.clone();
        self.vacate(seat);
        Some(node)
    }

    /// Keeps a seat for the pod, against pods of its priority and below.
    pub fn nominate(&mut self, pod: &ObjectKey, seat: Option<Seat>) {
        if self.nominated.get(pod) == seat.as_ref() {
            return;
        }
        if let Some(old) = self.nominated.remove(pod) {
            self.hosts.entry(old.node.clone()).or_default().remove_nominee(&old.pod);
            self.census.count_nominee(&old.pod, -1);
            self.tidy(&old.node);
            self.announce(News::NominationEnded(old));
        }
        if let Some(new) = seat {
            self.hosts.entry(new.node.clone()).or_default().add_nominee(new.pod.clone());
            self.census.count_nominee(&new.pod, 1);
            self.last_chosen = new.node.clone();
            self.nominated.insert(pod.clone(), new.clone());
            self.announce(News::Nominated(new));
        }
    }

    fn occupy(&mut self, seat: Seat) {
        let host = self.hosts.entry(seat.node.clone()).or_default();
        host.add(seat.pod.clone());
        self.census.count(&seat.pod, &host.node, 1);
        seat.pod.claims.iter().for_each(|claim| *self.claim_users.entry(claim.clone()).or_default() += 1);
        self.announce(News::Arrived(seat));
    }

    fn vacate(&mut self, seat: Seat) {
        let host = self.hosts.entry(seat.node.clone()).or_default();
        host.remove(&seat.pod);
        self.census.count(&seat.pod, &host.node, -1);
        for claim in &seat.pod.claims {
            match self.claim_users.get_mut(claim) {
                Some(users @ 2..) => *users -= 1,
                _ => drop(self.claim_users.remove(claim)),
            }
        }
        self.tidy(&seat.node);
        self.announce(News::Left(seat));
    }

    fn tidy(&mut self, node: &str) {
        if self.hosts.get(node).is_some_and(Host::is_vacant) {
            self.hosts.remove(node);
        }
    }

    fn announce(&mut self, news: News) {
        self.edition += 1;
        self.news.push(news);
    }
}

impl Seat {
    fn at(node: &SmolStr, pod: &PodView) -> Self {
        Self { node: node.clone(), pod: Resident::of(pod).into() }
    }
}

/// Whether the pod is still to be given a node, by this scheduler or another.
pub fn is_pending(pod: &PodView) -> bool {
    pod.node().is_none() && pod.is_active()
}
