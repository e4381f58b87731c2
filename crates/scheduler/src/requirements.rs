//! Everything about a pod that decides where it can run. Pods with equal needs fit the same nodes.

use std::sync::Arc;

use flyball_api::{
    HostPort, ObjectKey, SmolStr, Uid,
    kinds::{PodView, PreemptionPolicy, Toleration, VolumeView},
    placement::NodeRule,
};

use crate::{
    amounts::Amounts,
    cache::NodeCache,
    pod_info::{AffinityKind, AffinityTerm, PodInfo},
    spread::Spread,
};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodRequirements {
    pub priority: i32,
    pub may_preempt: bool,
    pub nomination: Option<Nomination>,
    pub requests: Amounts,
    pub ports: Vec<HostPort>,
    pub nodes: NodeRule,
    pub tolerations: Vec<Toleration>,
    pub affinity: Vec<RequiredAffinity>,
    pub anti_affinity: Vec<Arc<AffinityTerm>>,
    /// The anti-affinity terms of other pods that include this one.
    pub existing_anti_affinity: Vec<Arc<AffinityTerm>>,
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
pub struct RequiredAffinity {
    pub term: Arc<AffinityTerm>,
    pub includes_self: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimUse {
    pub claim: ObjectKey,
    /// For an ephemeral volume: the pod, which must own the claim.
    pub owner: Option<Uid>,
}

impl PodRequirements {
    pub fn of(pod: &PodView, pod_info: &PodInfo, cache: &NodeCache) -> Self {
        let affinity_term = |term: &Arc<AffinityTerm>| RequiredAffinity {
            term: term.clone(),
            includes_self: term.includes(pod_info, cache.namespaces()),
        };
        let claim_use = |volume: &VolumeView| {
            let owner = volume.ephemeral.is_some().then(|| pod_info.uid.clone());
            Some(ClaimUse { claim: volume.claim(&pod.metadata)?, owner })
        };
        let mut claims: Vec<_> = pod.spec.volumes.iter().filter_map(claim_use).collect();
        claims.sort();
        claims.dedup();
        let nominated = pod.status.nominated_node_name.clone();
        Self {
            priority: pod_info.priority,
            may_preempt: pod.spec.preemption_policy != Some(PreemptionPolicy::Never),
            nomination: nominated.map(|node| Nomination { node, pod: pod_info.uid.clone() }),
            requests: pod_info.requests.clone(),
            ports: pod_info.ports.clone(),
            nodes: NodeRule::of(&pod.spec),
            tolerations: pod.spec.tolerations.to_vec(),
            affinity: pod_info.terms(AffinityKind::Required).map(affinity_term).collect(),
            anti_affinity: pod_info.terms(AffinityKind::RequiredAnti).cloned().collect(),
            existing_anti_affinity: cache.terms_against(pod_info),
            spreads: Spread::all("DoNotSchedule", pod, pod_info, cache.namespaces()),
            claims,
        }
    }

    /// The terms whose pods decide where this one can go.
    pub fn terms(&self) -> impl Iterator<Item = &Arc<AffinityTerm>> {
        let affinity = self.affinity.iter().map(|affinity_term| &affinity_term.term);
        affinity.chain(&self.anti_affinity).chain(self.spreads.iter().map(|spread| &spread.term))
    }

    /// Whether one node's fitness depends on the other nodes.
    pub fn is_topological(&self) -> bool {
        self.terms().chain(&self.existing_anti_affinity).next().is_some()
    }
}
