//! What the cache keeps of a pod: the resources that it takes, and its affinity terms.

mod term;
mod term_index;

use std::sync::Arc;

use flyball_api::{HostPort, Labels, Meta, ObjectKey, Quantity, Uid, kinds::PodView};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Affinity, PodAffinityTerm, WeightedPodAffinityTerm};

pub use self::{
    term::{AffinityTerm, Namespaces},
    term_index::TermIndex,
};
use crate::amounts::{Amounts, PODS};

/// It has no field that changes as a pod starts and becomes ready, so those updates do not touch the cache.
#[derive(Debug, PartialEq)]
pub struct PodInfo {
    pub key: ObjectKey,
    pub uid: Uid,
    pub labels: Labels,
    pub owner: Option<Uid>,
    pub priority: i32,
    pub created: Timestamp,
    pub is_terminating: bool,
    pub requests: Amounts,
    pub ports: Vec<HostPort>,
    pub claims: Vec<ObjectKey>,
    pub affinity_terms: Vec<(AffinityKind, Arc<AffinityTerm>)>,
}

/// Whether a pod must, must not or would rather share a domain with the pods of a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AffinityKind {
    Required,
    RequiredAnti,
    /// The weight is negative for a preferred anti-affinity.
    Preferred(i64),
}

impl PodInfo {
    pub fn of(pod: &PodView) -> Self {
        let (meta, spec) = (&pod.metadata, &pod.spec);
        let mut requests = pod.counted_spec().requests();
        requests.insert(PODS, Quantity::from_units(1));
        Self {
            key: meta.key(),
            uid: meta.uid.clone(),
            labels: meta.labels.clone(),
            owner: meta.controller().map(|owner| owner.uid.clone()),
            priority: spec.priority,
            created: meta.creation_timestamp,
            is_terminating: meta.is_deleting(),
            requests: Amounts::of(&requests),
            ports: spec.host_ports().collect(),
            claims: pod.claims().collect(),
            affinity_terms: spec
                .affinity
                .as_ref()
                .map(|affinity| affinity_terms(affinity, meta))
                .unwrap_or_default(),
        }
    }

    pub fn terms(&self, kind: AffinityKind) -> impl Iterator<Item = &Arc<AffinityTerm>> {
        self.affinity_terms.iter().filter(move |(held, _)| *held == kind).map(|(_, term)| term)
    }
}

fn affinity_terms(affinity: &Affinity, pod: &Meta) -> Vec<(AffinityKind, Arc<AffinityTerm>)> {
    let mut affinity_terms = Vec::new();
    let mut add = |kind,
                   required: &Option<Vec<PodAffinityTerm>>,
                   sign: i64,
                   preferred: &Option<Vec<WeightedPodAffinityTerm>>| {
        let required = required.iter().flatten().map(|term| (kind, term));
        let preferred = preferred.iter().flatten();
        let preferred =
            preferred.map(|it| (AffinityKind::Preferred(sign * i64::from(it.weight)), &it.pod_affinity_term));
        affinity_terms.extend(
            required.chain(preferred).map(|(kind, term)| (kind, AffinityTerm::of_affinity(term, pod))),
        );
    };
    if let Some(near) = &affinity.pod_affinity {
        let required = &near.required_during_scheduling_ignored_during_execution;
        add(AffinityKind::Required, required, 1, &near.preferred_during_scheduling_ignored_during_execution);
    }
    if let Some(apart) = &affinity.pod_anti_affinity {
        let required = &apart.required_during_scheduling_ignored_during_execution;
        add(
            AffinityKind::RequiredAnti,
            required,
            -1,
            &apart.preferred_during_scheduling_ignored_during_execution,
        );
    }
    affinity_terms
}
