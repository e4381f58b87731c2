//! For a selector that matches no pod: the workloads that should be making such pods.

use flyball_api::{
    Kind, Selector,
    kinds::{DaemonSet, Deployment, ReplicaSet, ReplicationController, StatefulSet},
};
use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::{Evidence, Finding, Health};

const NO_REPLICAS: &str = "NoReplicas";
pub const SELECTS_NOTHING: &str = "SelectsNothing";

/// The findings on the workloads whose pod template has these labels.
pub fn matching(evidence: &Evidence, namespace: &str, labels: &Selector) -> Vec<Finding> {
    let search = Search { evidence, namespace, labels };
    [
        search.of_kind(|it: &Deployment| Some(&it.spec.template), super::deployment),
        search.of_kind(|it: &StatefulSet| Some(&it.spec.template), super::stateful_set),
        search.of_kind(|it: &DaemonSet| Some(&it.spec.template), super::daemon_set),
        // A Deployment stands for its ReplicaSets.
        search.of_kind(
            |it: &ReplicaSet| it.spec.template.as_ref().filter(|_| it.metadata.controller().is_none()),
            super::replica_set,
        ),
        search.of_kind(|it: &ReplicationController| it.spec.template.as_ref(), super::replication_controller),
    ]
    .concat()
}

/// Whether the finding's only fault is that it leads to workloads which want no pods. Such an object serves nobody,
/// but somebody has chosen that, so it does not count against its namespace or its owner.
pub fn is_scaled_to_zero(finding: &Finding) -> bool {
    let mut problems = finding.causes.iter().filter(|cause| cause.health != Health::Healthy).peekable();
    match finding.reason {
        Some(NO_REPLICAS) => true,
        None | Some(SELECTS_NOTHING) => problems.peek().is_some() && problems.all(is_scaled_to_zero),
        Some(_) => false,
    }
}

struct Search<'a> {
    evidence: &'a Evidence,
    namespace: &'a str,
    labels: &'a Selector,
}

impl Search<'_> {
    fn of_kind<K: Kind>(
        &self,
        template: fn(&K) -> Option<&PodTemplateSpec>,
        diagnose: fn(&Evidence, &K) -> Finding,
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        for workload in self.evidence.list::<K>(self.namespace, |all| all).unwrap_or_default() {
            let Some(template) = template(workload) else { continue };
            let labels = template.metadata.as_ref().and_then(|metadata| metadata.labels.as_ref());
            if self.labels.matches(&labels.into_iter().flatten().collect()) {
                let mut finding = diagnose(self.evidence, workload);
                // It has no pods, so it can be free of faults only if it wants none.
                if finding.health == Health::Healthy || finding.is_unproven() {
                    finding = Finding::fault(NO_REPLICAS, "it would make such pods, and wants none")
                        .fix(if finding.is_unproven() { "give it a node" } else { "scale it up" })
                        .because(finding.causes);
                }
                findings.push(finding.of::<K>(workload.meta()));
            }
        }
        findings
    }
}
