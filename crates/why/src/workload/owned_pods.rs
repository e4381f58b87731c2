//! The pods of one owner: the faults of those that exist, and what keeps the others from being created.

use flyball_api::{
    Meta, Selector,
    kinds::{Phase, PodView},
};
use k8s_openapi::{
    api::core::v1::{PodSpec, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

use crate::{
    Evidence, Finding, ReadError,
    admission::{self, Refusal},
    claim, daemons, pod, references,
};

pub struct OwnedPods<'a> {
    pub owner: &'a Meta,
    pub labels: Selector,
    pub template: Option<&'a PodSpec>,
    /// A pod is made only once those before it are ready, and removed only once those after it are gone.
    pub is_ordered: bool,
    /// The owner's `ReplicaFailure` condition.
    pub refusal: Option<Refusal<'a>>,
}

impl<'a> OwnedPods<'a> {
    pub fn new(owner: &'a Meta, labels: Selector, template: Option<&'a PodTemplateSpec>) -> Self {
        let template = template.and_then(|template| template.spec.as_ref());
        Self { owner, labels, template, is_ordered: false, refusal: None }
    }

    /// `wanted` pods should be active.
    pub fn faults(&self, evidence: &Evidence, wanted: i32) -> Vec<Finding> {
        let pods = match pods(evidence, self.owner, &self.labels) {
            Ok(pods) => pods,
            Err(error) => {
                return self
                    .refusal
                    .map(Refusal::finding)
                    .into_iter()
                    .chain([Finding::from(error)])
                    .collect();
            }
        };
        let active: Vec<&PodView> = pods.iter().copied().filter(|pod| pod.is_active()).collect();
        let missing = wanted.saturating_sub(active.len().try_into().unwrap_or(i32::MAX));
        // A pod that has failed or is leaving matters only until it has been replaced, unless others wait to follow it.
        if missing <= 0 {
            return pod::faults(evidence, if self.is_ordered && missing < 0 { pods } else { active });
        }
        let mut findings = pod::faults(evidence, pods.iter().copied());
        if self.is_ordered && !active.iter().all(|pod| pod.is_ready()) {
            findings.push(Finding::note(
                "Ordered",
                format!("{missing} more will be made in turn, each once those before it are ready"),
            ));
        } else if let Some(spec) = self.template {
            findings.extend(self.creation_obstacles(evidence, spec, &pods, missing));
        }
        if !findings.iter().any(Finding::is_fault) {
            findings.extend(daemons::no_controller_manager(evidence));
        }
        findings
    }

    fn creation_obstacles(
        &self,
        evidence: &Evidence,
        spec: &PodSpec,
        pods: &[&PodView],
        missing: i32,
    ) -> Vec<Finding> {
        let last_made = pods.iter().map(|pod| pod.metadata.creation_timestamp).max().unwrap_or_default();
        let event = evidence.latest_event(self.owner, last_made, |event| event.reason == "FailedCreate");
        let refusal = event.as_ref().ok().and_then(|event| event.map(Refusal::Event)).or(self.refusal);
        let mut findings = admission::obstacles(evidence, self.owner, spec, missing, refusal);
        if !findings.iter().any(Finding::is_fault) {
            findings.extend(event.err().map(Finding::from));
        }
        // With no pod to show what it would wait for next, check the template.
        if pods.iter().all(|pod| pod.status.phase == Phase::Succeeded) {
            findings.extend(references::of_template(evidence, self.owner, spec));
            findings.extend(claim::of_template(evidence, self.owner, spec));
        }
        findings
    }
}

pub fn pods<'a>(
    evidence: &'a Evidence,
    owner: &Meta,
    labels: &Selector,
) -> Result<Vec<&'a PodView>, ReadError> {
    let mut pods = evidence.list::<PodView>(&owner.namespace, |all| all.labels(labels))?;
    pods.retain(|pod| pod.metadata.is_controlled_by(owner));
    Ok(pods)
}

/// The API server has validated the selector, so the conversion does not fail.
pub fn selector(spec: &LabelSelector) -> Selector {
    Selector::try_from(spec).unwrap_or_default()
}
