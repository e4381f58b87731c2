//! Custom objects, by what their status says in the usual ways, and by the workloads that they own.

mod status;
mod vocabulary;

use flyball_api::{
    Kind, Meta, Resource,
    kinds::{
        CronJob, DaemonSet, Deployment, Job, PersistentVolumeClaim, PodView, ReplicaSet, Service, StatefulSet,
    },
};

use self::status::Signals;
use crate::{
    AnyObject, Evidence, Finding, ReadError, finding::or_unknown, namespace, pod, wording, workload,
};

pub fn diagnose(evidence: &Evidence, object: &AnyObject) -> Finding {
    let own = by_status(object);
    let dependents = dependents(evidence, &object.metadata, own.is_fault());
    if !own.is_fault() && dependents.iter().any(Finding::is_fault) {
        return Finding::state(false, "something that it owns is failing").because(dependents);
    }
    own.because(dependents)
}

pub fn by_status(object: &AnyObject) -> Finding {
    let Signals { proofs, running, faults, doubts } = Signals::of(object);
    let finding = if !faults.is_empty() {
        Finding::state(false, "its status shows a fault")
    } else if !doubts.is_empty() {
        Finding::unproven("its status is inconclusive")
    } else if !proofs.is_empty() {
        Finding::state(true, wording::short_list(running.into_iter().chain(proofs)))
    } else if let Some(running) = running {
        Finding::unproven(format!("{running}, but nothing in its status says that it is ready"))
    } else if object.status.as_object().is_none_or(|status| status.is_empty()) {
        Finding::unproven("it has no status").fix("check that the controller of its kind runs, if it has one")
    } else {
        Finding::unproven("nothing in its status says whether it works").quoting(&object.status.to_string())
    };
    finding.because(faults).because(doubts)
}

/// A Job or a pod that has failed may belong to the past, so those count only against an owner that reports a fault.
fn dependents(evidence: &Evidence, owner: &Meta, is_unhealthy: bool) -> Vec<Finding> {
    let lasting = [
        Deployment::resource(),
        ReplicaSet::resource(),
        StatefulSet::resource(),
        DaemonSet::resource(),
        CronJob::resource(),
        Service::resource(),
        PersistentVolumeClaim::resource(),
    ];
    let kinds = lasting.into_iter().chain(is_unhealthy.then(Job::resource));
    let mut findings: Vec<_> =
        kinds.flat_map(|resource| or_unknown(owned(evidence, owner, resource))).collect();
    findings.extend(or_unknown(owned_pods(evidence, owner, is_unhealthy)));
    findings
}

fn owned_pods(evidence: &Evidence, owner: &Meta, is_unhealthy: bool) -> Result<Vec<Finding>, ReadError> {
    // Most own none, and whole pods are large.
    if !evidence
        .list_metadata(PodView::resource(), &owner.namespace)?
        .iter()
        .any(|it| it.is_controlled_by(owner))
    {
        return Ok(Vec::new());
    }
    let mut pods = evidence.list::<PodView>(&owner.namespace, |all| all)?;
    pods.retain(|pod| pod.metadata.is_controlled_by(owner) && (is_unhealthy || pod.is_active()));
    Ok(pod::faults(evidence, pods))
}

fn owned(evidence: &Evidence, owner: &Meta, resource: &Resource) -> Result<Vec<Finding>, ReadError> {
    let mut objects = evidence.list_metadata(resource, &owner.namespace)?;
    objects.retain(|object| object.is_controlled_by(owner) && !object.is_deleting());
    let diagnosed = objects.iter().flat_map(|it| or_unknown(crate::diagnose(evidence, resource, &it.key())));
    Ok(namespace::first_faults(
        diagnosed.filter(|finding| !finding.is_unproven() && !workload::is_scaled_to_zero(finding)),
    ))
}
