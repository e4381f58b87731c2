//! Where a pod's claims let it go, and what is still to be arranged for them on a node.
//!
//! A claim that waits for its first consumer gets a free volume that the node reaches, or else has
//! one made for the node. The scheduler only records that choice; the volume controller binds.

use std::collections::BTreeSet;

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{BindingMode, ClaimPhase, Node, PersistentVolume, PersistentVolumeClaim, StorageClass},
    placement::{HOSTNAME_LABEL, NodeRule, REGION_LABEL, ZONE_LABEL},
    volumes::{self, SELECTED_NODE},
};
use flyball_control_loop::{Index, Snapshot};
use k8s_openapi::api::core::v1::TopologySelectorTerm;
use smol_str::format_smolstr;

use crate::{
    diagnosis::{ClaimProblem, UnschedulableReason},
    requirements::ClaimUse,
    state::State,
};

/// On a volume these labels list, joined by `__`, where it can be used.
const TOPOLOGY_LABELS: [&str; 2] = [ZONE_LABEL, REGION_LABEL];

static BY_CLAIM: Index<PersistentVolume> =
    Index(|volume| volume.claim().iter().map(|claim| format_smolstr!("{claim}")).collect());

/// Free volumes by class and, where they are tied to some, by hostname.
static FREE: Index<PersistentVolume> = Index(|volume| {
    if !volumes::is_free(volume) {
        return Vec::new();
    }
    match volumes::node_affinity(volume).values_of(HOSTNAME_LABEL) {
        Some(hostnames) => {
            hostnames.into_iter().map(|hostname| format_smolstr!("{}/{hostname}", volume.class())).collect()
        }
        None => vec![volume.class().into()],
    }
});

/// How a claim is to get its volume: this one, or else a new one.
pub struct ClaimBinding<'a> {
    pub claim: &'a PersistentVolumeClaim,
    pub volume: Option<&'a PersistentVolume>,
}

/// The claims of one pod.
pub struct Storage<'a> {
    claims: Vec<(&'a SmolStr, ClaimState<'a>)>,
    assumed_volumes: BTreeSet<&'a SmolStr>,
    cluster: &'a Snapshot,
}

enum ClaimState<'a> {
    Unusable(ClaimProblem),
    Bound(Candidate<'a>),
    /// This volume is about to be bound to the claim.
    Reserved(Candidate<'a>),
    /// A volume is being provisioned for this node.
    Provisioning(&'a str),
    Unassigned(OpenClaim<'a>),
}

struct OpenClaim<'a> {
    claim: &'a PersistentVolumeClaim,
    class: &'a StorageClass,
    /// The candidates that are not tied to a hostname, the best first.
    shared: Vec<Candidate<'a>>,
}

struct Candidate<'a> {
    volume: &'a PersistentVolume,
    node_affinity: NodeRule,
}

impl<'a> Storage<'a> {
    pub fn new(uses: &'a [ClaimUse], state: State<'a>) -> Self {
        let mut claims: Vec<_> = uses.iter().map(|it| (&it.claim.name, ClaimState::of(it, state))).collect();
        // The smallest claim chooses first, and so leaves the larger volumes to those that need them.
        claims.sort_by_key(|(_, claim)| claim.open_claim().map(|open| open.claim.request()));
        let mut storage = Self { claims, assumed_volumes: BTreeSet::new(), cluster: state.cluster };
        if storage.has_open_claim() {
            storage
                .assumed_volumes
                .extend(state.assumed_claims.values().filter_map(|it| Some(&it.volume.as_ref()?.name)));
        }
        storage
    }

    pub fn is_bound(&self) -> bool {
        self.claims.iter().all(|(_, state)| matches!(state, ClaimState::Bound(_)))
    }

    fn has_open_claim(&self) -> bool {
        self.claims.iter().any(|(_, state)| state.open_claim().is_some())
    }

    /// For each claim: what stands in the way on this node, or what has yet to be arranged there.
    pub fn on(
        &self,
        node: &Node,
    ) -> impl Iterator<Item = Result<Option<ClaimBinding<'a>>, UnschedulableReason>> {
        let mut taken = Vec::new();
        self.claims.iter().map(move |&(name, ref state)| match state {
            ClaimState::Unusable(problem) => {
                Err(UnschedulableReason::Claim { claim: name.clone(), problem: problem.clone() })
            }
            ClaimState::Bound(candidate) | ClaimState::Reserved(candidate)
                if candidate.is_accessible_from(node) =>
            {
                Ok(None)
            }
            ClaimState::Provisioning(chosen) if node.metadata.name == *chosen => Ok(None),
            ClaimState::Unassigned(open_claim @ OpenClaim { claim, class, .. }) => {
                let volume = self.best_volume(open_claim, node, &taken);
                taken.extend(volume.map(|volume| &volume.metadata.name));
                if volume.is_none() && !provisions_for(class, claim, node) {
                    return Err(UnschedulableReason::NoVolume { claim: name.clone(), size: claim.request() });
                }
                Ok(Some(ClaimBinding { claim, volume }))
            }
            _ => Err(UnschedulableReason::VolumeOutOfReach { claim: name.clone() }),
        })
    }

    fn best_volume(
        &self,
        open_claim: &OpenClaim<'a>,
        node: &Node,
        taken: &[&SmolStr],
    ) -> Option<&'a PersistentVolume> {
        let is_usable = |candidate: &&Candidate| {
            let name = &candidate.volume.metadata.name;
            !self.assumed_volumes.contains(name)
                && !taken.contains(&name)
                && candidate.is_accessible_from(node)
        };
        let index_key = |hostname| format_smolstr!("{}/{hostname}", open_claim.claim.class());
        let local = node
            .metadata
            .label(HOSTNAME_LABEL)
            .map(|hostname| candidates(open_claim.claim, &index_key(hostname), self.cluster));
        let best = local
            .iter()
            .chain([&open_claim.shared])
            .filter_map(|candidates| candidates.iter().find(is_usable));
        best.map(|candidate| candidate.volume).min_by_key(|volume| volumes::best_fit_key(volume))
    }
}

impl<'a> ClaimState<'a> {
    fn of(ClaimUse { claim: key, owner }: &ClaimUse, state: State<'a>) -> Self {
        let Some(claim) = state.cluster.get::<PersistentVolumeClaim>(key) else {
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
                match state.cluster.get(&name).filter(|_| claim.status.phase == ClaimPhase::Bound) {
                    Some(volume) => Self::Bound(Candidate::of(volume)),
                    None => Self::Unusable(ClaimProblem::VolumeLost(name.name)),
                }
            }
            None => Self::of_unbound(claim, state).unwrap_or(Self::Unusable(ClaimProblem::Unbound)),
        }
    }

    /// `None` unless the claim waits for its first consumer.
    fn of_unbound(
        claim: &'a PersistentVolumeClaim,
        State { cluster, cache, assumed_claims }: State<'a>,
    ) -> Option<Self> {
        let class = cluster.get::<StorageClass>(&ObjectKey::cluster_wide(claim.class()));
        let class = class.filter(|class| class.volume_binding_mode == BindingMode::WaitForFirstConsumer)?;
        let (key, wanted) = (claim.metadata.key(), claim.volume());
        let assumed_claim = assumed_claims.get(&key);
        let reserved = cluster.indexed(&BY_CLAIM, &key.to_string()).into_iter().find(|volume| {
            volumes::is_prebound_to(volume, claim)
                && wanted.as_ref().is_none_or(|wanted| wanted.name == volume.metadata.name)
        });
        if let Some(volume) = reserved.or_else(|| cluster.get(assumed_claim?.volume.as_ref()?)) {
            return Some(Self::Reserved(Candidate::of(volume)));
        }
        let selected_node = assumed_claim
            .map(|assumed_claim| assumed_claim.node.as_str())
            .or(claim.metadata.annotation(SELECTED_NODE));
        wanted.is_none().then(|| match selected_node.filter(|node| cache.node_info(node).is_some()) {
            Some(node) => Self::Provisioning(node),
            None => Self::Unassigned(OpenClaim {
                claim,
                class,
                shared: candidates(claim, claim.class(), cluster),
            }),
        })
    }

    fn open_claim(&self) -> Option<&OpenClaim<'a>> {
        if let Self::Unassigned(open_claim) = self { Some(open_claim) } else { None }
    }
}

impl<'a> Candidate<'a> {
    fn of(volume: &'a PersistentVolume) -> Self {
        Self { volume, node_affinity: volumes::node_affinity(volume) }
    }

    fn is_accessible_from(&self, node: &Node) -> bool {
        let agrees = |label: &&str| {
            let both = self.volume.metadata.label(label).zip(node.metadata.label(label));
            both.is_none_or(|(values, value)| values.split("__").any(|listed| listed == value))
        };
        self.node_affinity.admits(node) && TOPOLOGY_LABELS.iter().all(agrees)
    }
}

/// The claim's candidates under one term of [`FREE`], the best first.
fn candidates<'a>(claim: &PersistentVolumeClaim, term: &str, cluster: &'a Snapshot) -> Vec<Candidate<'a>> {
    let mut candidates = cluster.indexed(&FREE, term);
    candidates.retain(|volume| volumes::is_candidate(volume, claim));
    candidates.sort_by_cached_key(|volume| volumes::best_fit_key(volume));
    candidates.into_iter().map(Candidate::of).collect()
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
