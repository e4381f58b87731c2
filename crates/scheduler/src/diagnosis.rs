//! Why a pod cannot go to a node, and those reasons summed up over all nodes.

use std::{collections::BTreeMap, fmt, sync::Arc};

use flyball_api::{
    HostPort, Quantity, SmolStr,
    kinds::{Taint, TaintEffect},
};
use itertools::Itertools;

use crate::{amounts::PODS, pod_info::AffinityTerm};

/// Limits the message, which is stored with every pending pod. Each node can add a reason, such as a taint of
/// its own.
const MAX_REASONS_SHOWN: usize = 24;

/// One reason why one node is unfit.
#[derive(Clone, Debug, PartialEq)]
pub struct FilterFailure {
    pub obstacle: UnschedulableReason,
    /// How much of a resource is lacking, or by how many pods a skew is exceeded. Otherwise zero.
    pub shortfall: Quantity,
}

/// The kind of reason. It holds no number that changes as other pods come and go, so equal obstacles mean an
/// unchanged diagnosis.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UnschedulableReason {
    /// Holds for every node alike.
    Claim {
        claim: SmolStr,
        problem: ClaimProblem,
    },
    Insufficient {
        resource: SmolStr,
        requested: Quantity,
    },
    PortTaken(HostPort),
    NotSelected,
    Cordoned,
    NotReady,
    PodAffinity(Arc<AffinityTerm>),
    PodAntiAffinity(Arc<AffinityTerm>),
    ExistingAntiAffinity(Arc<AffinityTerm>),
    MissingTopology(SmolStr),
    Skew {
        term: Arc<AffinityTerm>,
        max_skew: i64,
    },
    VolumeOutOfReach {
        claim: SmolStr,
    },
    NoVolume {
        claim: SmolStr,
        size: Quantity,
    },
    TooManyVolumes {
        driver: SmolStr,
    },
    Taint {
        key: SmolStr,
        value: SmolStr,
        effect: TaintEffect,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClaimProblem {
    NotFound,
    /// The claim of an ephemeral volume has yet to be created.
    NotCreated,
    /// The claim of an ephemeral volume belongs to something else.
    NotOwned,
    Deleting,
    VolumeLost(SmolStr),
    /// The claim is bound without regard to its pods, and that has yet to happen.
    Unbound,
    /// Another pod uses this `ReadWriteOncePod` claim.
    InUse,
}

impl UnschedulableReason {
    /// Whether a healthy cluster shows it for a moment, while a node starts or a claim is made and bound.
    fn is_transient(&self) -> bool {
        use ClaimProblem::{NotCreated, NotFound, Unbound};
        matches!(self, Self::NotReady | Self::Claim { problem: NotFound | NotCreated | Unbound, .. })
    }
}

impl From<UnschedulableReason> for FilterFailure {
    fn from(obstacle: UnschedulableReason) -> Self {
        Self { obstacle, shortfall: Quantity::ZERO }
    }
}

impl FilterFailure {
    /// The numbers that go with the obstacle.
    fn figures(&self) -> Option<String> {
        match &self.obstacle {
            UnschedulableReason::Insufficient { resource, .. } if resource == PODS => None,
            UnschedulableReason::Insufficient { requested, .. } => Some(format!(
                "needs {requested}, at most {} free",
                (*requested - self.shortfall).max(Quantity::ZERO)
            )),
            UnschedulableReason::PortTaken(port) => Some(port.to_string()),
            UnschedulableReason::PodAffinity(term)
            | UnschedulableReason::PodAntiAffinity(term)
            | UnschedulableReason::ExistingAntiAffinity(term) => Some(term.to_string()),
            UnschedulableReason::MissingTopology(label) => Some(format!("missing required label {label}")),
            UnschedulableReason::Skew { term, max_skew } => {
                Some(format!("{term}: skew {} exceeds {max_skew}", max_skew + self.shortfall.units()))
            }
            UnschedulableReason::VolumeOutOfReach { claim } => Some(format!("claim {claim}")),
            UnschedulableReason::NoVolume { claim, size } => Some(format!("claim {claim}, {size}")),
            UnschedulableReason::TooManyVolumes { driver } => Some(format!("driver {driver}")),
            _ => None,
        }
    }
}

/// Worded to follow a count of nodes, in the phrases that Kubernetes tools look for.
impl fmt::Display for FilterFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.obstacle {
            UnschedulableReason::Claim { claim, problem } => problem.describe(claim, f),
            UnschedulableReason::Insufficient { resource, .. } if resource == PODS => {
                write!(f, "Too many pods")
            }
            UnschedulableReason::Insufficient { resource, .. } => write!(f, "Insufficient {resource}"),
            UnschedulableReason::PortTaken(_) => write!(f, "node(s) didn't have free ports"),
            UnschedulableReason::NotSelected => {
                write!(f, "node(s) didn't match Pod's node affinity/selector")
            }
            UnschedulableReason::Cordoned => write!(f, "node(s) were unschedulable"),
            UnschedulableReason::NotReady => write!(f, "node(s) were not ready"),
            UnschedulableReason::PodAffinity(_) => write!(f, "node(s) didn't match pod affinity rules"),
            UnschedulableReason::PodAntiAffinity(_) => {
                write!(f, "node(s) didn't match pod anti-affinity rules")
            }
            UnschedulableReason::ExistingAntiAffinity(_) => {
                write!(f, "node(s) didn't satisfy existing pods anti-affinity rules")
            }
            UnschedulableReason::MissingTopology(_) | UnschedulableReason::Skew { .. } => {
                write!(f, "node(s) didn't match pod topology spread constraints")
            }
            UnschedulableReason::VolumeOutOfReach { .. } => {
                write!(f, "node(s) didn't match PersistentVolume's node affinity")
            }
            UnschedulableReason::NoVolume { .. } => {
                write!(f, "node(s) didn't find available persistent volumes to bind")
            }
            UnschedulableReason::TooManyVolumes { .. } => write!(f, "node(s) exceed max volume count"),
            UnschedulableReason::Taint { key, value, effect } => {
                write!(
                    f,
                    "node(s) had untolerated taint {}",
                    Taint { value: value.clone(), ..Taint::new(key, *effect) }
                )
            }
        }?;
        self.figures().iter().try_for_each(|figures| write!(f, " ({figures})"))
    }
}

impl ClaimProblem {
    fn describe(&self, claim: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = format!("persistentvolumeclaim {claim:?}");
        match self {
            Self::NotFound => write!(f, "{subject} not found"),
            Self::NotCreated => write!(f, "{subject} has yet to be created for its ephemeral volume"),
            Self::NotOwned => write!(f, "{subject} was not created for this pod"),
            Self::Deleting => write!(f, "{subject} is being deleted"),
            Self::VolumeLost(volume) => write!(f, "{subject} has lost its volume {volume:?}"),
            Self::Unbound => write!(f, "pod has unbound immediate PersistentVolumeClaims ({claim})"),
            Self::InUse => write!(f, "{subject} is ReadWriteOncePod, and another pod uses it"),
        }
    }
}

/// Every obstacle that any node has.
#[derive(Default, PartialEq)]
pub struct Diagnosis {
    pub node_count: usize,
    /// How many nodes have it, and the least shortfall among them.
    obstacles: BTreeMap<UnschedulableReason, (usize, Quantity)>,
    /// Whether a node has only transient obstacles.
    has_transient_node: bool,
}

impl Diagnosis {
    /// Adds `count` nodes, each of which has these failures.
    pub fn add(&mut self, count: usize, failures: impl IntoIterator<Item = FilterFailure>) {
        self.node_count += count;
        let mut is_transient = count > 0;
        for FilterFailure { obstacle, shortfall } in failures.into_iter().filter(|_| count > 0) {
            is_transient &= obstacle.is_transient();
            let (nodes, least) = self.obstacles.entry(obstacle).or_insert((0, shortfall));
            (*nodes, *least) = (*nodes + count, shortfall.min(*least));
        }
        self.has_transient_node |= is_transient;
    }

    /// Whether the pod is likely to get a node soon without anybody's help.
    pub fn is_transient(&self) -> bool {
        self.has_transient_node || self.node_count == 0
    }

    /// Whether the two differ at most in their numbers.
    pub fn has_obstacles_of(&self, other: &Self) -> bool {
        self.obstacles.keys().eq(other.obstacles.keys())
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.node_count == 0 {
            return f.write_str("no nodes available to schedule pods");
        }
        let shown = self.obstacles.iter().take(MAX_REASONS_SHOWN).map(|(obstacle, &(nodes, shortfall))| {
            let failure = FilterFailure { obstacle: obstacle.clone(), shortfall };
            if let UnschedulableReason::Claim { .. } = obstacle {
                failure.to_string()
            } else {
                format!("{nodes} {failure}")
            }
        });
        let hidden = self.obstacles.len().saturating_sub(MAX_REASONS_SHOWN);
        let reasons = shown.chain((hidden > 0).then(|| format!("and {hidden} more reasons")));
        write!(f, "0/{} nodes are available: {}.", self.node_count, reasons.format(", "))
    }
}

impl fmt::Debug for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
