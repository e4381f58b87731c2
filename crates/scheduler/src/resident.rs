//! A pod as its node and its neighbours see it: what it takes up, and whose company it seeks or shuns.

use std::sync::Arc;

use flyball_api::{HostPort, Labels, Meta, ObjectKey, Quantity, Uid, kinds::PodView};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Affinity, PodAffinityTerm, WeightedPodAffinityTerm};

use crate::{amounts::Amounts, peers::Term};

/// The resource of which every pod takes one.
pub const PODS: &str = "pods";

/// Holds nothing that changes as a pod starts and becomes ready, so those updates leave it equal.
#[derive(Debug, PartialEq)]
pub struct Resident {
    pub key: ObjectKey,
    pub uid: Uid,
    pub labels: Labels,
    pub owner: Option<Uid>,
    pub priority: i32,
    pub created: Timestamp,
    pub is_leaving: bool,
    pub requests: Amounts,
    pub ports: Vec<HostPort>,
    pub claims: Vec<ObjectKey>,
    pub stances: Vec<(Stance, Arc<Term>)>,
}

/// What a pod thinks of sharing a domain with the pods of a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    Requires,
    Forbids,
    /// The weight is negative for company that the pod would rather avoid.
    Prefers(i64),
}

impl Resident {
    pub fn of(pod: &PodView) -> Self {
        let (meta, spec) = (&pod.metadata, &pod.spec);
        let mut requests = spec.requests();
        requests.insert(PODS, Quantity::from_units(1));
        Self {
            key: meta.key(),
            uid: meta.uid.clone(),
            labels: meta.labels.clone(),
            owner: meta.controller().map(|owner| owner.uid.clone()),
            priority: spec.priority,
            created: meta.creation_timestamp,
            is_leaving: meta.is_deleting(),
            requests: Amounts::of(&requests),
            ports: spec.host_ports().collect(),
            claims: pod.claims().collect(),
            stances: spec.affinity.as_ref().map(|affinity| stances(affinity, meta)).unwrap_or_default(),
        }
    }

    pub fn terms(&self, stance: Stance) -> impl Iterator<Item = &Arc<Term>> {
        self.stances.iter().filter(move |(held, _)| *held == stance).map(|(_, term)| term)
    }
}

fn stances(affinity: &Affinity, pod: &Meta) -> Vec<(Stance, Arc<Term>)> {
    let mut stances = Vec::new();
    let mut add = |stance,
                   required: &Option<Vec<PodAffinityTerm>>,
                   sign: i64,
                   preferred: &Option<Vec<WeightedPodAffinityTerm>>| {
        let required = required.iter().flatten().map(|term| (stance, term));
        let preferred = preferred.iter().flatten();
        let preferred =
            preferred.map(|it| (Stance::Prefers(sign * i64::from(it.weight)), &it.pod_affinity_term));
        stances
            .extend(required.chain(preferred).map(|(stance, term)| (stance, Term::of_affinity(term, pod))));
    };
    if let Some(near) = &affinity.pod_affinity {
        let required = &near.required_during_scheduling_ignored_during_execution;
        add(Stance::Requires, required, 1, &near.preferred_during_scheduling_ignored_during_execution);
    }
    if let Some(apart) = &affinity.pod_anti_affinity {
        let required = &apart.required_during_scheduling_ignored_during_execution;
        add(Stance::Forbids, required, -1, &apart.preferred_during_scheduling_ignored_during_execution);
    }
    stances
}
