//! `flyball why`: follows an object's dependents and references down to what keeps it from being healthy.
//!
//! ```text
//! judge ─ the questions that it had no answer to ─ gather ─ Evidence ─ judge again ─ … ─ Finding
//! ```
//!
//! A judge is a pure function of the [`Evidence`], and only what a judge asks for is ever read, as the
//! calling user. Nothing is written. Judges go by the present state: an event supplies the words for a
//! fault that the state shows, and is never taken for one. An object is healthy only if something shows it.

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
mod volume;
mod webhook;
mod words;
mod workload;

use anyhow::{Result, anyhow, bail};
use flyball_api::{Kind, Meta, ObjectKey, Resource};
use jiff::Timestamp;

pub use self::finding::{Finding, Health};
use self::{
    evidence::{Anything, Evidence, Gap},
    gather::Source,
};
use crate::{
    catalog::Catalog,
    session::{Scope, Session, title},
    terminal::Output,
};

/// Owners can form a cycle.
const MOST_OWNERS: usize = 4;

#[derive(clap::Args)]
pub struct Why {
    /// KIND/NAME, such as deployment/web
    #[arg(value_name = "OBJECT", required = true)]
    words: Vec<String>,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    scope: Scope,
}

impl Why {
    /// Returns whether the object is healthy.
    pub async fn run(self) -> Result<bool> {
        let session = Session::open(&self.scope).await?;
        let (resource, name) = session.catalog.one(&self.words)?;
        let key = session.key(&resource, name);
        let finding = explain(&session.client, &session.catalog, &resource, &key, Timestamp::now()).await?;
        self.output.show(&finding, |palette| finding.render(palette))?;
        match finding.health {
            Health::Healthy => Ok(true),
            Health::Unhealthy => Ok(false),
            Health::Unknown => bail!("there is too little evidence to tell whether it is healthy"),
        }
    }
}

/// `source` is a [`Client`](flyball_client::Client). Fails if the object itself cannot be read.
pub async fn explain(
    source: &impl Source,
    catalog: &Catalog,
    resource: &Resource,
    key: &ObjectKey,
    now: Timestamp,
) -> Result<Finding> {
    let mut evidence = Evidence::new(catalog.0.iter().map(Resource::from).collect(), now);
    let verdict = loop {
        let verdict = judge_with_owner(&evidence, resource, key);
        let questions = evidence.take_questions();
        if questions.is_empty() {
            break verdict;
        }
        evidence.learn(gather::answers(source, questions).await);
    };
    verdict.map_err(|gap| anyhow!("{gap}"))?.ok_or_else(|| match key.namespace.as_str() {
        "" => anyhow!("there is no {}", title(resource, &key.name)),
        namespace => anyhow!("there is no {} in namespace {namespace}", title(resource, &key.name)),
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
    for _ in 0..MOST_OWNERS {
        let Some(owner) = meta.controller() else { break };
        let Some(resource) = evidence.served.iter().find(|resource| owner.is_a(resource)) else { break };
        top = Some(title(resource, &owner.name));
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
    Ok(finding.map(|finding| finding.about(title(resource, &key.name))))
}
