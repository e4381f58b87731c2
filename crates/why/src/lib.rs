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
mod api_service;
mod autoscaler;
mod batch;
mod claim;
mod custom;
mod daemons;
mod deletion;
mod evidence;
mod fetch;
mod finding;
mod ingress;
mod namespace;
mod node;
mod placement;
mod pod;
mod policy;
mod rbac;
mod references;
mod service;
mod statusless;
#[cfg(test)]
mod tests;
mod tree;
mod volume;
mod webhook;
mod wording;
mod workload;

use flyball_api::{Kind, Meta, ObjectKey, Resource};
use flyball_client::Client;
use jiff::Timestamp;

pub use self::{
    evidence::ReadError,
    finding::{Finding, Health},
    tree::Style,
};
use self::{
    evidence::{AnyObject, Evidence},
    fetch::ApiReader,
};

/// Owner references can form a cycle, so they are followed only this far.
const MAX_OWNER_DEPTH: usize = 4;

/// Why there is no finding. A failure to read anything but the object itself is part of the finding.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no {object}{}{namespace}", if namespace.is_empty() { "" } else { " in namespace " })]
    NotFound { object: String, namespace: String },
    #[error("{0}")]
    Unreadable(ReadError),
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
    reader: &impl ApiReader,
    mut evidence: Evidence,
    resource: &Resource,
    key: &ObjectKey,
) -> Result<Finding, Error> {
    let outcome = loop {
        let outcome = diagnose_with_owner(&evidence, resource, key);
        let queries = evidence.take_pending();
        if queries.is_empty() {
            break outcome;
        }
        evidence.add_results(fetch::fetch_all(reader, queries).await);
    };
    outcome.map_err(Error::Unreadable)?.ok_or_else(|| Error::NotFound {
        object: resource.kubectl_name(&key.name),
        namespace: key.namespace.to_string(),
    })
}

/// Also names the top-level owner of an unhealthy object, since a change to a dependent would be overwritten.
fn diagnose_with_owner(
    evidence: &Evidence,
    resource: &Resource,
    key: &ObjectKey,
) -> Result<Option<Finding>, ReadError> {
    let Some(finding) = diagnose(evidence, resource, key)? else { return Ok(None) };
    let object = evidence.get_as::<AnyObject>(resource, key)?;
    let unhealthy = object.filter(|it| finding.health == Health::Unhealthy && !it.metadata.is_deleting());
    let owner = unhealthy.and_then(|object| top_owner(evidence, &object.metadata));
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
        let Ok(Some(next)) = evidence.get_as::<AnyObject>(resource, &owner.key(resource, meta)) else {
            break;
        };
        meta = &next.metadata;
    }
    top
}

/// The finding on an object of any kind, if it exists.
fn diagnose(evidence: &Evidence, resource: &Resource, key: &ObjectKey) -> Result<Option<Finding>, ReadError> {
    fn by<K: Kind>(
        diagnose: fn(&Evidence, &K) -> Finding,
        evidence: &Evidence,
        key: &ObjectKey,
    ) -> Result<Option<Finding>, ReadError> {
        Ok(evidence.get::<K>(key)?.map(|object| diagnose(evidence, object)))
    }
    let Some(object) = evidence.get_as::<AnyObject>(resource, key)? else { return Ok(None) };
    if object.metadata.is_deleting() {
        return Ok(Some(deletion::diagnose(evidence, resource, &object.metadata)));
    }
    let finding = match resource.id.as_str() {
        "pods" => by(pod::diagnose, evidence, key)?,
        "deployments.apps" => by(workload::deployment, evidence, key)?,
        "replicasets.apps" => by(workload::replica_set, evidence, key)?,
        "replicationcontrollers" => by(workload::replication_controller, evidence, key)?,
        "statefulsets.apps" => by(workload::stateful_set, evidence, key)?,
        "daemonsets.apps" => by(workload::daemon_set, evidence, key)?,
        "jobs.batch" => by(batch::job, evidence, key)?,
        "cronjobs.batch" => by(batch::cron_job, evidence, key)?,
        "services" => by(service::diagnose, evidence, key)?,
        // Endpoints are diagnosed as the Service of the same name.
        "endpoints" => {
            by(service::diagnose, evidence, key)?.or_else(|| Some(service::absent(key, "the Endpoints")))
        }
        "endpointslices.discovery.k8s.io" => by(service::slice, evidence, key)?,
        "ingresses.networking.k8s.io" => by(ingress::diagnose, evidence, key)?,
        "horizontalpodautoscalers.autoscaling" => by(autoscaler::diagnose, evidence, key)?,
        "persistentvolumeclaims" => by(claim::diagnose, evidence, key)?,
        "persistentvolumes" => by(volume::diagnose, evidence, key)?,
        "volumeattachments.storage.k8s.io" => by(volume::attachment, evidence, key)?,
        "storageclasses.storage.k8s.io" => by(volume::class, evidence, key)?,
        "csidrivers.storage.k8s.io" => by(volume::driver, evidence, key)?,
        "poddisruptionbudgets.policy" => by(policy::disruption_budget, evidence, key)?,
        "resourcequotas" => by(policy::quota, evidence, key)?,
        "leases.coordination.k8s.io" => by(daemons::lease, evidence, key)?,
        "nodes" => by(node::diagnose, evidence, key)?,
        "namespaces" => Some(namespace::diagnose(evidence, &key.name)),
        rbac::ROLE_BINDINGS | "clusterrolebindings.rbac.authorization.k8s.io" => {
            evidence.get_as(resource, key)?.map(|binding| rbac::binding(evidence, binding))
        }
        "mutatingwebhookconfigurations.admissionregistration.k8s.io"
        | "validatingwebhookconfigurations.admissionregistration.k8s.io" => evidence
            .get_as(resource, key)?
            .map(|configuration| webhook::configuration(evidence, configuration)),
        "apiservices.apiregistration.k8s.io" => Some(api_service::diagnose(evidence, object)),
        "customresourcedefinitions.apiextensions.k8s.io" => {
            Some(custom::by_status(object).because(webhook::conversion(evidence, object)))
        }
        _ => Some(statusless::diagnose(resource).unwrap_or_else(|| custom::diagnose(evidence, object))),
    };
    Ok(finding.map(|finding| finding.about(resource.kubectl_name(&key.name))))
}
