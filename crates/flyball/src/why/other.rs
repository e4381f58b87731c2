//! Any other kind, by the conventions of the API: its conditions, its phase, and the workloads that it owns.

use flyball_api::{
    Condition, Kind, Meta, Resource,
    kinds::{CronJob, DaemonSet, Deployment, Job, PersistentVolumeClaim, Pod, Service, StatefulSet},
};
use serde::Deserialize;
use serde_json::Value;

use super::{Evidence, Finding, Gap, daemons, finding::or_gap, words};

/// The endings of the types of condition that should be true, and of those that should not.
const GOOD: [&str; 9] = [
    "Ready",
    "Available",
    "Healthy",
    "Established",
    "Accepted",
    "Programmed",
    "Synced",
    "Reconciled",
    "Succeeded",
];
const BAD: [&str; 10] = [
    "NotReady",
    "Failed",
    "Failure",
    "Error",
    "Degraded",
    "Stalled",
    "Denied",
    "Unavailable",
    "Unhealthy",
    "Pressure",
];
/// Of each kind.
const MOST_DEPENDENTS: usize = 100;

#[derive(Deserialize)]
pub struct Anything {
    pub metadata: Meta,
    /// A custom kind may put anything here.
    #[serde(default)]
    status: Value,
}

pub fn judge(evidence: &Evidence, resource: &Resource, object: &Anything) -> Finding {
    let status = &object.status;
    let conditions = status["conditions"].as_array().into_iter().flatten().map(condition);
    let mut faults: Vec<Finding> = conditions.filter(is_bad).map(fault).collect();
    if let Some(phase @ ("Failed" | "Error" | "Lost")) = status["phase"].as_str() {
        let message = status["message"].as_str().unwrap_or_default();
        faults.push(Finding::fault("Phase", format!("its phase is {phase}")).quoting(message));
    }
    if status["observedGeneration"].as_i64().is_some_and(|seen| seen < object.metadata.generation) {
        faults.push(daemons::unseen_change());
    }
    let is_ailing = !faults.is_empty();
    let is_custom = resource.group().contains('.') && !resource.group().ends_with(".k8s.io");
    let dependents = if is_custom { dependents(evidence, &object.metadata, is_ailing) } else { Vec::new() };
    let summary = if is_ailing { "its status shows a fault" } else { "its own status shows no fault" };
    Finding::state(true, summary).because(faults).because(dependents)
}

/// Takes only the fields that are judged, so that an oddity in another cannot hide a fault.
fn condition(json: &Value) -> Condition {
    let text = |field: &str| json[field].as_str().unwrap_or_default();
    let status = serde_json::from_value(json["status"].clone()).unwrap_or_default();
    Condition { status, ..Condition::new(text("type"), false).because(text("reason"), text("message")) }
}

fn is_bad(condition: &Condition) -> bool {
    let is_among = |endings: &[&str]| endings.iter().any(|ending| condition.type_.ends_with(*ending));
    if is_among(&BAD) { condition.is_true() } else { is_among(&GOOD) && !condition.is_true() }
}

fn fault(condition: Condition) -> Finding {
    Finding::fault("Condition", words::condition(&condition)).quoting(&condition.message)
}

/// A failed Job or pod may be mere history, so those count only against an owner that reports a fault.
fn dependents(evidence: &Evidence, owner: &Meta, is_ailing: bool) -> Vec<Finding> {
    let lasting = [
        Deployment::resource(),
        StatefulSet::resource(),
        DaemonSet::resource(),
        CronJob::resource(),
        Service::resource(),
        PersistentVolumeClaim::resource(),
    ];
    let passing = [Job::resource(), Pod::resource()].into_iter().filter(|_| is_ailing);
    lasting.into_iter().chain(passing).flat_map(|resource| or_gap(owned(evidence, owner, resource))).collect()
}

fn owned(evidence: &Evidence, owner: &Meta, resource: &Resource) -> Result<Vec<Finding>, Gap> {
    let mut objects = evidence.list_metadata(resource, &owner.namespace)?;
    objects.retain(|object| object.is_controlled_by(owner) && !object.is_deleting());
    let judged =
        objects.iter().take(MOST_DEPENDENTS).map(|it| or_gap(super::judge(evidence, resource, &it.key())));
    Ok(judged.flatten().filter_map(Finding::unless_healthy).collect())
}
