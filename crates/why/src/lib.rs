//! Follows an object's dependents and references down to what keeps it from being healthy.
//!
//! ```text
//! diagnose ─ queries that had no result yet ─ fetch ─ Evidence ─ diagnose again ─ … ─ Finding
//! ```
//!
//! Each kind has a diagnosis, which is a pure function of the evidence read so far. Only what a diagnosis asks for
//! is read, as the calling user, and nothing is written. A diagnosis goes by the present state: an event can
//! describe a fault that the state shows, but never counts as one. An object is healthy only if something shows it.

mod admission;
mod autoscaler;
mod batch;
mod claim;
mod custom;
mod daemons;
mod deletion;
mod evidence;
mod finding;
mod gather;
mod ingress;
mod namespace;
mod node;
mod passive;
mod placement;
mod pod;
mod policy;
mod rbac;
mod references;
mod service;
#[cfg(test)]
mod tests;
mod tree;
mod volume;
mod webhook;
mod words;
mod workload;

use flyball_api::{Kind, Meta, ObjectKey, Resource};
use flyball_client::Client;
use jiff::Timestamp;

pub use self::{
    evidence::Gap,
    finding::{Finding, Health},
    tree::Style,
};
use self::{
    evidence::{Anything, Evidence},
    gather::Source,
};

/// Owner references can form a cycle, so they are followed only this far.
const MAX_OWNER_DEPTH: usize = 4;

/// Why there is no finding. A failure to read anything but the object itself is part of the finding.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no {object}{}{namespace}", if namespace.is_empty() { "" } else { " in namespace " })]
    NotFound { object: String, namespace: String },
    #[error("{0}")]
    Unreadable(Gap),
}

/// Diagnoses one object. `served` are the cluster's resources, from discovery.
pub async fn explain(
    client: &Client,
    served: Vec<Resource>,
    resource: &Resource,
    key: &ObjectKey,
    now: Timestamp,
) -> Result<Finding, Error> {
    explain_with(client, Evidence::new(served, now), resource, key).await
}

async fn explain_with(
    source: &impl Source,
    mut evidence: Evidence,
    resource: &Resource,
    key: &ObjectKey,
) -> Result<Finding, Error> {
    let outcome = loop {
        let outcome = judge_with_owner(&evidence, resource, key);
        let questions = evidence.take_questions();
        if questions.is_empty() {
            break outcome;
        }
        evidence.learn(gather::answers(source, questions).await);
    };
    outcome.map_err(Error::Unreadable)?.ok_or_else(|| Error::NotFound {
        object: resource.kubectl_name(&key.name),
        namespace: key.namespace.to_string(),
    })
}

/// Also says where a change belongs, since one that is made to a dependent does not last.
fn judge_with_owner(
    evidence: &Evidence,
    resource: &Resource,
    key: &ObjectKey,
) -> Result<Option<Finding>, Gap> {
    let Some(finding) = judge(evidence, resource, key)? else { return Ok(None) };
    let object = evidence.get_as::<Anything>(resource, key)?;
    let ailing = object.filter(|it| finding.health == Health::Unhealthy && !it.metadata.is_deleting());
    let owner = ailing.and_then(|object| top_owner(evidence, &object.metadata));
    Ok(Some(finding.because(owner.map(|owner| {
        Finding::note("Owned", format!("it is made by {owner}, where any change to its spec belongs"))
    }))))
}

fn top_owner<'a>(evidence: &'a Evidence, mut meta: &'a Meta) -> Option<String> {
    let mut top = None;
    for _ in 0..MAX_OWNER_DEPTH {
        let Some(owner) = meta.controller() else { break };
        let Some(resource) = evidence.served.iter().find(|resource| owner.is_a(resource)) else { break };
        top = Some(resource.kubectl_name(&owner.name));
        let Ok(Some(next)) = evidence.get_as::<Anything>(resource, &owner.key(resource, meta)) else { break };
        meta = &next.metadata;
    }
    top
}

/// The finding on an object of any kind, if it exists.
fn judge(evidence: &Evidence, resource: &Resource, key: &ObjectKey) -> Result<Option<Finding>, Gap> {
    fn by<K: Kind>(
        judge: fn(&Evidence, &K) -> Finding,
        evidence: &Evidence,
        key: &ObjectKey,
    ) -> Result<Option<Finding>, Gap> {
        Ok(evidence.get::<K>(key)?.map(|object| judge(evidence, object)))
    }
    let Some(object) = evidence.get_as::<Anything>(resource, key)? else { return Ok(None) };
    if object.metadata.is_deleting() {
        return Ok(Some(deletion::judge(evidence, resource, &object.metadata)));
    }
    let finding = match resource.id.as_str() {
        "pods" => by(pod::judge, evidence, key)?,
        "deployments.apps" => by(workload::deployment, evidence, key)?,
        "replicasets.apps" => by(workload::replica_set, evidence, key)?,
        "replicationcontrollers" => by(workload::replication_controller, evidence, key)?,
        "statefulsets.apps" => by(workload::stateful_set, evidence, key)?,
        "daemonsets.apps" => by(workload::daemon_set, evidence, key)?,
        "jobs.batch" => by(batch::job, evidence, key)?,
        "cronjobs.batch" => by(batch::cron_job, evidence, key)?,
        "services" => by(service::judge, evidence, key)?,
        // Endpoints stand for the Service of their name.
        "endpoints" => {
            by(service::judge, evidence, key)?.or_else(|| Some(service::absent(key, "the Endpoints")))
        }
        "endpointslices.discovery.k8s.io" => by(service::slice, evidence, key)?,
        "ingresses.networking.k8s.io" => by(ingress::judge, evidence, key)?,
        "horizontalpodautoscalers.autoscaling" => by(autoscaler::judge, evidence, key)?,
        "persistentvolumeclaims" => by(claim::judge, evidence, key)?,
        "persistentvolumes" => by(volume::judge, evidence, key)?,
        "volumeattachments.storage.k8s.io" => by(volume::attachment, evidence, key)?,
        "storageclasses.storage.k8s.io" => by(volume::class, evidence, key)?,
        "csidrivers.storage.k8s.io" => by(volume::driver, evidence, key)?,
        "poddisruptionbudgets.policy" => by(policy::disruption_budget, evidence, key)?,
        "resourcequotas" => by(policy::quota, evidence, key)?,
        "leases.coordination.k8s.io" => by(daemons::lease, evidence, key)?,
        "nodes" => by(node::judge, evidence, key)?,
        "namespaces" => Some(namespace::judge(evidence, &key.name)),
        rbac::ROLE_BINDINGS | "clusterrolebindings.rbac.authorization.k8s.io" => {
            evidence.get_as(resource, key)?.map(|binding| rbac::binding(evidence, binding))
        }
        "mutatingwebhookconfigurations.admissionregistration.k8s.io"
        | "validatingwebhookconfigurations.admissionregistration.k8s.io" => evidence
            .get_as(resource, key)?
            .map(|configuration| webhook::configuration(evidence, configuration)),
        "customresourcedefinitions.apiextensions.k8s.io" => {
            Some(custom::by_status(object).because(webhook::conversion(evidence, object)))
        }
        _ => Some(passive::judge(resource).unwrap_or_else(|| custom::judge(evidence, object))),
    };
    Ok(finding.map(|finding| finding.about(resource.kubectl_name(&key.name))))
}
