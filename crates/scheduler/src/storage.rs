//! Where a pod's claims let it go, and what is still to be arranged for them on a node.
//!
//! A claim that waits for its first consumer gets a free volume that the node reaches, or else has
//! one made for the node. The scheduler only records that choice; the volume controller binds.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{BindingMode, ClaimPhase, Node, PersistentVolume, PersistentVolumeClaim, StorageClass},
    placement::{HOSTNAME_LABEL, NodeRule, ZONE_LABEL},
    volumes::{self, SELECTED_NODE},
};
use flyball_control_loop::{Index, Snapshot};
use k8s_openapi::api::core::v1::TopologySelectorTerm;
use smol_str::format_smolstr;

use crate::{
    decision::World,
    diagnosis::{ClaimProblem, Obstacle},
    needs::ClaimUse,
};

/// On a volume these labels list, joined by `__`, where it can be used.
const PLACE_LABELS: [&str; 2] = [ZONE_LABEL, "topology.kubernetes.io/region"];

static BY_CLAIM: Index<PersistentVolume> =
    Index(|volume| volume.claim().iter().map(|claim| format_smolstr!("{claim}")).collect());

/// Free volumes by class and, where they are tied to some, by hostname.
static FREE: Index<PersistentVolume> = Index(|volume| {
    if !volumes::is_free(volume) {
        return Vec::new();
    }
    match volumes::node_affinity(volume).values_of(HOSTNAME_LABEL) {
        Some(hosts) => hosts.into_iter().map(|host| format_smolstr!("{}/{host}", volume.class())).collect(),
        None => vec![volume.class().into()],
    }
});

/// The choices that have been made for claims and that the snapshot does not show yet, by claim.
pub type Pledges = BTreeMap<ObjectKey, Pledge>;

#[derive(Clone)]
pub struct Pledge {
    pub pod: ObjectKey,
    pub node: SmolStr,
    /// Unset if one is to be made.
    pub volume: Option<ObjectKey>,
}

/// How a claim is to get its volume: this one, or else a new one.
pub struct Supply<'a> {
    pub claim: &'a PersistentVolumeClaim,
    pub volume: Option<&'a PersistentVolume>,
}

/// The claims of one pod.
pub struct Storage<'a> {
    claims: Vec<(&'a SmolStr, Standing<'a>)>,
    pledged: BTreeSet<&'a SmolStr>,
    cluster: &'a Snapshot,
}

enum Standing<'a> {
    Unusable(ClaimProblem),
    Bound(Offer<'a>),
    /// This volume is about to be bound to the claim.
    Reserved(Offer<'a>),
    /// A volume is being made for this node.
    Ordered(&'a str),
    Open(Choice<'a>),
}

struct Choice<'a> {
    claim: &'a PersistentVolumeClaim,
    class: &'a StorageClass,
    /// The candidates that are not tied to a hostname, the best first.
    roaming: Vec<Offer<'a>>,
}

struct Offer<'a> {
    volume: &'a PersistentVolume,
    reach: NodeRule,
}

impl<'a> Storage<'a> {
    pub fn new(uses: &'a [ClaimUse], world: World<'a>) -> Self {
        let mut claims: Vec<_> = uses.iter().map(|it| (&it.claim.name, Standing::of(it, world))).collect();
        // The smallest claim chooses first, and so leaves the larger volumes to those that need them.
        claims.sort_by_key(|(_, standing)| standing.choice().map(|choice| choice.claim.request()));
        let mut storage = Self { claims, pledged: BTreeSet::new(), cluster: world.cluster };
        if storage.has_open_claim() {
            storage.pledged.extend(world.pledges.values().filter_map(|it| Some(&it.volume.as_ref()?.name)));
        }
        storage
    }

    pub fn is_bound(&self) -> bool {
        self.claims.iter().all(|(_, standing)| matches!(standing, Standing::Bound(_)))
    }

    fn has_open_claim(&self) -> bool {
        self.claims.iter().any(|(_, standing)| standing.choice().is_some())
    }

    /// For each claim: what stands in the way on this node, or what has yet to be arranged there.
    pub fn on(&self, node: &Node) -> impl Iterator<Item = Result<Option<Supply<'a>>, Obstacle>> {
        let mut taken = Vec::new();
        self.claims.iter().map(move |&(name, ref standing)| match standing {
            Standing::Unusable(problem) => {
                Err(Obstacle::Claim { claim: name.clone(), problem: problem.clone() })
            }
            Standing::Bound(offer) | Standing::Reserved(offer) if offer.reaches(node) => Ok(None),
            Standing::Ordered(chosen) if node.metadata.name == *chosen => Ok(None),
            Standing::Open(choice @ Choice { claim, class, .. }) => {
                let volume = self.best_volume(choice, node, &taken);
                taken.extend(volume.map(|volume| &volume.metadata.name));
                if volume.is_none() && !provisions_for(class, claim, node) {
                    return Err(Obstacle::NoVolume { claim: name.clone(), size: claim.request() });
                }
                Ok(Some(Supply { claim, volume }))
            }
            _ => Err(Obstacle::VolumeOutOfReach { claim: name.clone() }),
        })
    }

    fn best_volume(
        &self,
        choice: &Choice<'a>,
        node: &Node,
        taken: &[&SmolStr],
    ) -> Option<&'a PersistentVolume> {
        let is_usable = |offer: &&Offer| {
            let name = &offer.volume.metadata.name;
            !self.pledged.contains(name) && !taken.contains(&name) && offer.reaches(node)
        };
        let shelf = |host| format_smolstr!("{}/{host}", choice.claim.class());
        let local =
            node.metadata.label(HOSTNAME_LABEL).map(|host| offers(choice.claim, &shelf(host), self.cluster));
        let best = local.iter().chain([&choice.roaming]).filter_map(|offers| offers.iter().find(is_usable));
        best.map(|offer| offer.volume).min_by_key(|volume| volumes::best_fit_key(volume))
    }
}

impl<'a> Standing<'a> {
    fn of(ClaimUse { claim: key, owner }: &ClaimUse, world: World<'a>) -> Self {
        let Some(claim) = world.cluster.get::<PersistentVolumeClaim>(key) else {
            return Self::Unusable(if owner.is_some() {
                ClaimProblem::NotCreated
            } else {
                ClaimProblem::NotFound
            });
        };
        let controller = claim.metadata.controller().map(|controller| &controller.uid);
        if claim.metadata.is_deleting() {
            return Self::Unusable(ClaimProblem::Deleting);
        } else if owner.is_some() && owner.as_ref() != controller {
            return Self::Unusable(ClaimProblem::NotOwned);
        }
        match claim.volume().filter(|_| claim.status.phase != ClaimPhase::Pending) {
            Some(name) => {
                match world.cluster.get(&name).filter(|_| claim.status.phase == ClaimPhase::Bound) {
                    Some(volume) => Self::Bound(Offer::of(volume)),
                    None => Self::Unusable(ClaimProblem::VolumeLost(name.name)),
                }
            }
            None => Self::of_unbound(claim, world).unwrap_or(Self::Unusable(ClaimProblem::Unbound)),
        }
    }

    /// `None` unless the claim waits for its first consumer.
    fn of_unbound(
        claim: &'a PersistentVolumeClaim,
        World { cluster, ledger, pledges }: World<'a>,
    ) -> Option<Self> {
        let class = cluster.get::<StorageClass>(&ObjectKey::cluster_wide(claim.class()));
        let class = class.filter(|class| class.volume_binding_mode == BindingMode::WaitForFirstConsumer)?;
        let (key, wanted) = (claim.metadata.key(), claim.volume());
        let pledge = pledges.get(&key);
        let reserved = cluster.indexed(&BY_CLAIM, &key.to_string()).into_iter().find(|volume| {
            volumes::is_prebound_to(volume, claim)
                && wanted.as_ref().is_none_or(|wanted| wanted.name == volume.metadata.name)
        });
        if let Some(volume) = reserved.or_else(|| cluster.get(pledge?.volume.as_ref()?)) {
            return Some(Self::Reserved(Offer::of(volume)));
        }
        let ordered = pledge.map(|pledge| pledge.node.as_str()).or(claim.metadata.annotation(SELECTED_NODE));
        wanted.is_none().then(|| match ordered.filter(|node| ledger.host(node).is_some()) {
            Some(node) => Self::Ordered(node),
            None => Self::Open(Choice { claim, class, roaming: offers(claim, claim.class(), cluster) }),
        })
    }

    fn choice(&self) -> Option<&Choice<'a>> {
        if let Self::Open(choice) = self { Some(choice) } else { None }
    }
}

impl<'a> Offer<'a> {
    fn of(volume: &'a PersistentVolume) -> Self {
        Self { volume, reach: volumes::node_affinity(volume) }
    }

    fn reaches(&self, node: &Node) -> bool {
        let agrees = |label: &&str| {
            let both = self.volume.metadata.label(label).zip(node.metadata.label(label));
            both.is_none_or(|(places, place)| places.split("__").any(|listed| listed == place))
        };
        self.reach.admits(node) && PLACE_LABELS.iter().all(agrees)
    }
}

/// The claim's candidates under one term of [`FREE`], the best first.
fn offers<'a>(claim: &PersistentVolumeClaim, term: &str, cluster: &'a Snapshot) -> Vec<Offer<'a>> {
    let mut candidates = cluster.indexed(&FREE, term);
    candidates.retain(|volume| volumes::is_candidate(volume, claim));
    candidates.sort_by_cached_key(|volume| volumes::best_fit_key(volume));
    candidates.into_iter().map(Offer::of).collect()
}

/// A claim with a selector asks for an existing volume.
fn provisions_for(class: &StorageClass, claim: &PersistentVolumeClaim, node: &Node) -> bool {
    let allows = |term: &TopologySelectorTerm| {
        let mut labels = term.match_label_expressions.iter().flatten();
        labels.all(|it| it.values.iter().any(|value| node.metadata.label(&it.key) == Some(value)))
    };
    class.provisions()
        && claim.spec.selector.is_none()
        && (class.allowed_topologies.is_empty() || class.allowed_topologies.iter().any(allows))
}
