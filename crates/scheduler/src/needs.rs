//! Everything about a pod that decides where it can run. Pods with equal needs fit the same nodes.

use std::sync::Arc;

use flyball_api::{
    HostPort, ObjectKey, SmolStr, Uid,
    kinds::{Node, PodView, PreemptionPolicy, TaintEffect, Toleration, VolumeView},
    placement::{self, NodeRule},
};
use k8s_openapi::api::core::v1::TopologySpreadConstraint;

use crate::{
    amounts::Amounts,
    ledger::Ledger,
    peers::Term,
    resident::{Resident, Stance},
};

/// The taints that keep a new pod off a node.
pub const REPELLENT: &[TaintEffect] = &[TaintEffect::NoSchedule, TaintEffect::NoExecute];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Needs {
    pub priority: i32,
    pub may_preempt: bool,
    pub nomination: Option<Nomination>,
    pub requests: Amounts,
    pub ports: Vec<HostPort>,
    pub nodes: NodeRule,
    pub tolerations: Vec<Toleration>,
    pub attractions: Vec<Attraction>,
    pub aversions: Vec<Arc<Term>>,
    /// The anti-affinity terms of other pods that include this one.
    pub shunned_by: Vec<Arc<Term>>,
    pub spreads: Vec<Spread>,
    pub claims: Vec<ClaimUse>,
}

/// The node on which room is being made for a pod.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nomination {
    pub node: SmolStr,
    pub pod: Uid,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attraction {
    pub term: Arc<Term>,
    pub includes_self: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spread {
    pub term: Arc<Term>,
    pub terrain: Arc<Terrain>,
    pub includes_self: bool,
    pub max_skew: i64,
    pub min_domains: usize,
}

/// The nodes that take part in a spread. The default is all of them.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terrain {
    nodes: NodeRule,
    /// Unset where taints make no difference.
    tolerations: Option<Vec<Toleration>>,
    labels: Vec<SmolStr>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimUse {
    pub claim: ObjectKey,
    /// For an ephemeral volume: the pod, which must own the claim.
    pub owner: Option<Uid>,
}

impl Needs {
    pub fn of(pod: &PodView, resident: &Resident, ledger: &Ledger) -> Self {
        let attraction = |term: &Arc<Term>| Attraction {
            term: term.clone(),
            includes_self: term.includes(resident, ledger.namespaces()),
        };
        let claim_use = |volume: &VolumeView| {
            let owner = volume.ephemeral.is_some().then(|| resident.uid.clone());
            Some(ClaimUse { claim: volume.claim(&pod.metadata)?, owner })
        };
        let mut claims: Vec<_> = pod.spec.volumes.iter().filter_map(claim_use).collect();
        claims.sort();
        claims.dedup();
        let nominated = pod.status.nominated_node_name.clone();
        Self {
            priority: resident.priority,
            may_preempt: pod.spec.preemption_policy != Some(PreemptionPolicy::Never),
            nomination: nominated.map(|node| Nomination { node, pod: resident.uid.clone() }),
            requests: resident.requests.clone(),
            ports: resident.ports.clone(),
            nodes: NodeRule::of(&pod.spec),
            tolerations: pod.spec.tolerations.to_vec(),
            attractions: resident.terms(Stance::Requires).map(attraction).collect(),
            aversions: resident.terms(Stance::Forbids).cloned().collect(),
            shunned_by: ledger.terms_against(resident),
            spreads: Spread::all("DoNotSchedule", pod, resident, ledger),
            claims,
        }
    }

    /// The terms whose pods decide where this one can go.
    pub fn terms(&self) -> impl Iterator<Item = &Arc<Term>> {
        let attractions = self.attractions.iter().map(|attraction| &attraction.term);
        attractions.chain(&self.aversions).chain(self.spreads.iter().map(|spread| &spread.term))
    }

    /// Whether one node's fitness depends on the other nodes.
    pub fn is_topological(&self) -> bool {
        self.terms().chain(&self.shunned_by).next().is_some()
    }
}

impl Spread {
    /// The pod's constraints with this `whenUnsatisfiable`.
    pub fn all(when_unsatisfiable: &str, pod: &PodView, resident: &Resident, ledger: &Ledger) -> Vec<Self> {
        let specs = pod.spec.topology_spread_constraints.iter();
        let specs = specs.filter(|spec| spec.when_unsatisfiable == when_unsatisfiable);
        let spread = |spec: &TopologySpreadConstraint| {
            let ignores_affinity = spec.node_affinity_policy.as_deref() == Some("Ignore");
            let honors_taints = spec.node_taints_policy.as_deref() == Some("Honor");
            let terrain = Terrain {
                nodes: if ignores_affinity { NodeRule::default() } else { NodeRule::of(&pod.spec) },
                tolerations: honors_taints.then(|| pod.spec.tolerations.to_vec()),
                labels: specs.clone().map(|spec| spec.topology_key.as_str().into()).collect(),
            };
            let term = Term::of_spread(spec, &pod.metadata);
            Self {
                includes_self: term.includes(resident, ledger.namespaces()),
                term,
                terrain: terrain.into(),
                max_skew: spec.max_skew.into(),
                min_domains: spec.min_domains.and_then(|count| count.try_into().ok()).unwrap_or(1),
            }
        };
        specs.clone().map(spread).collect()
    }
}

impl Terrain {
    pub fn includes(&self, node: &Node) -> bool {
        let tolerates = |all: &Vec<_>| placement::untolerated(all, node, REPELLENT).next().is_none();
        self.labels.iter().all(|label| node.metadata.labels.contains_key(label))
            && self.nodes.admits(node)
            && self.tolerations.as_ref().is_none_or(tolerates)
    }
}
