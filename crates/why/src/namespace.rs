//! A namespace is as healthy as what is in it.

use flyball_api::{
    Kind, Meta, Resource,
    kinds::{
        CronJob, DaemonSet, Deployment, Job, Pod, PodView, ReplicaSet, ReplicationController, StatefulSet,
    },
};
use itertools::Itertools;

use crate::{
    AnyObject, Evidence, Finding, Health, ReadError, custom, finding::or_unknown, pod, rbac, statusless,
    wording, workload,
};

/// Each fault may cost reads of its own, such as logs and events.
const MAX_FAULTS: usize = 20;

/// Diagnosed first, since other objects' faults mostly lead back to them. Each covers the objects that it controls.
fn workloads() -> [&'static Resource; 7] {
    [
        Deployment::resource(),
        StatefulSet::resource(),
        DaemonSet::resource(),
        ReplicaSet::resource(),
        ReplicationController::resource(),
        CronJob::resource(),
        Job::resource(),
    ]
}

/// The other built-in kinds that can fail.
const DIAGNOSED: [&str; 7] = [
    "persistentvolumeclaims",
    "services",
    "ingresses.networking.k8s.io",
    "horizontalpodautoscalers.autoscaling",
    "poddisruptionbudgets.policy",
    "resourcequotas",
    rbac::ROLE_BINDINGS,
];
/// Endpoints and their slices repeat their Service, and a Lease may be left over from a program that is gone.
const SKIPPED: [&str; 3] = ["endpoints", "endpointslices.discovery.k8s.io", "leases.coordination.k8s.io"];

pub fn diagnose(evidence: &Evidence, namespace: &str) -> Finding {
    let of_each = |resource| of_resource(evidence, resource, namespace);
    let pods = std::iter::once_with(|| or_unknown(bare_pods(evidence, namespace))).flatten();
    let others = evidence.served.iter().filter(|it| {
        it.is_namespaced() && it.kind != "Event" && *it != Pod::resource() && !workloads().contains(it)
    });
    let findings = workloads().into_iter().flat_map(of_each).chain(pods).chain(others.flat_map(of_each));
    let (mut unproven, mut idle) = (Vec::new(), Vec::new());
    let findings = first_faults(findings.filter_map(|finding| {
        match finding {
            _ if finding.is_unproven() => unproven.extend(finding.subject),
            _ if workload::is_scaled_to_zero(&finding) => idle.extend(finding.subject),
            _ => return Some(finding),
        }
        None
    }));
    let summary = match findings.iter().map(|finding| finding.health).max() {
        Some(Health::Unhealthy) => "something in it is failing",
        Some(Health::Unknown) => "no fault shows in what can be judged",
        _ => "nothing in it is failing",
    };
    let unproven = (!unproven.is_empty()).then(|| {
        Finding::note("NotJudged", format!("nothing shows the health of {}", wording::short_list(unproven)))
    });
    let idle = (!idle.is_empty()).then(|| {
        Finding::note(
            "ScaledToZero",
            format!("the workloads behind {} want no pods", wording::short_list(idle)),
        )
    });
    Finding::state(true, summary).because(findings).because(idle).because(unproven)
}

/// The findings that are not healthy, faults first. Stops pulling from the iterator after `MAX_FAULTS` faults.
pub fn first_faults(findings: impl Iterator<Item = Finding>) -> Vec<Finding> {
    let mut faults = 0;
    let mut first: Vec<_> = findings
        .filter_map(Finding::unless_healthy)
        .take_while_inclusive(|finding| {
            faults += usize::from(finding.is_fault());
            faults < MAX_FAULTS
        })
        .collect();
    first.sort_by_key(|finding| !finding.is_fault());
    let rest = format!("it was examined only as far as the first {MAX_FAULTS} objects that fail");
    first.extend((faults == MAX_FAULTS).then(|| Finding::note("Truncated", rest)));
    first
}

fn of_resource<'a>(
    evidence: &'a Evidence,
    resource: &'a Resource,
    namespace: &str,
) -> impl Iterator<Item = Finding> + use<'a> {
    let id = resource.id.as_str();
    let is_statusless = statusless::diagnose(resource).is_some() || SKIPPED.contains(&id);
    let is_custom = !is_statusless && !DIAGNOSED.contains(&id) && !workloads().contains(&resource);
    let (objects, error) = match evidence.list_metadata(resource, namespace) {
        Ok(objects) => (objects, None),
        // The usual role for viewing a namespace may read neither its Secrets nor its bindings.
        Err(_) if is_statusless || id == rbac::ROLE_BINDINGS => (Vec::new(), None),
        Err(error) => (Vec::new(), Some(Finding::from(error))),
    };
    let counts = move |object: &&Meta| !has_workload(object) && (object.is_deleting() || !is_statusless);
    let diagnosed = objects.into_iter().filter(counts).flat_map(move |object| {
        or_unknown(match evidence.get_as::<AnyObject>(resource, &object.key()) {
            // The objects that it owns get their own turn.
            Ok(Some(whole)) if is_custom && !object.is_deleting() => {
                Ok(Some(custom::by_status(whole).about(resource.kubectl_name(&object.name))))
            }
            Ok(Some(whole)) if is_failed_operator_job(resource, whole) => Ok(None),
            _ => crate::diagnose(evidence, resource, &object.key()),
        })
    });
    error.into_iter().chain(diagnosed)
}

/// The faults of the pods that no built-in workload controls. An operator's finished pods are left to its own status.
fn bare_pods(evidence: &Evidence, namespace: &str) -> Result<Vec<Finding>, ReadError> {
    let mut pods = evidence.list::<PodView>(namespace, |all| all)?;
    pods.retain(|pod| match pod.metadata.controller() {
        _ if is_overdue(evidence, &pod.metadata) => true,
        Some(_) => !has_workload(&pod.metadata) && pod.is_active(),
        None => true,
    });
    Ok(pod::faults(evidence, pods))
}

/// Whether it should be gone by now. A workload does not report such a pod once it has replaced it.
fn is_overdue(evidence: &Evidence, pod: &Meta) -> bool {
    const TOLERANCE_SECONDS: i64 = 30;
    pod.deletion_timestamp.is_some_and(|due| evidence.now.as_second() - due.as_second() > TOLERANCE_SECONDS)
}

fn has_workload(object: &Meta) -> bool {
    object.controller().is_some_and(|owner| workloads().iter().any(|workload| owner.is_a(workload)))
}

/// Whether it is a failed Job of an operator's, which is left to that operator's own status.
fn is_failed_operator_job(resource: &Resource, object: &AnyObject) -> bool {
    let mut conditions = object.status["conditions"].as_array().into_iter().flatten();
    resource == Job::resource()
        && object.metadata.controller().is_some()
        && conditions.any(|condition| condition["type"] == Job::FAILED && condition["status"] == "True")
}
