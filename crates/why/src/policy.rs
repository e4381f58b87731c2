//! Disruption budgets and quotas.

use flyball_api::{
    ErrorCause, FieldSelector, Kind, ObjectKey,
    kinds::{Event, PodDisruptionBudget, PodView, ResourceQuota},
};
use itertools::Itertools;

use crate::{Evidence, Finding, daemons, finding::or_unknown, pod, wording, workload};

/// Of the workloads that any quota of the namespace has refused a pod, the latest first.
const MAX_WORKLOADS_EXAMINED: usize = 20;

pub fn disruption_budget(evidence: &Evidence, budget: &PodDisruptionBudget) -> Finding {
    let (meta, status) = (&budget.metadata, &budget.status);
    if status.observed_generation < meta.generation {
        return Finding::state(false, "it allows no disruption yet").because([daemons::unobserved(evidence)]);
    }
    if let Some(failure) = status.conditions.get("DisruptionAllowed").filter(|it| it.reason == "SyncFailed") {
        return Finding::fault("SyncFailed", "its pods cannot be counted, so it allows no disruption")
            .quoting(&failure.message)
            .fix("give its pods a controller that has a scale, or state minAvailable as a number");
    }
    let pods = match budget.selector() {
        Some(labels) => evidence.list::<PodView>(&meta.namespace, |all| all.labels(labels)),
        None => Ok(Vec::new()),
    };
    if pods.as_ref().is_ok_and(Vec::is_empty) {
        let workloads =
            budget.selector().map(|labels| workload::matching(evidence, &meta.namespace, &labels));
        return Finding::fault(workload::SELECTS_NOTHING, "its selector matches no pod, so it protects none")
            .fix("correct the selector, or start pods with those labels")
            .because(workloads.unwrap_or_default());
    }
    let (healthy, needed) = (status.current_healthy, status.desired_healthy);
    let summary = format!("{} healthy, and it needs {needed}", wording::count(healthy, "pod"));
    if healthy < needed {
        let mut causes =
            or_unknown(pods.map(|pods| pod::faults(evidence, pods.into_iter().filter(|it| it.is_active()))));
        if !causes.iter().any(Finding::is_fault) {
            causes.push(
                Finding::fault("TooFewPods", "it has too few pods").fix("add replicas, or ask for fewer"),
            );
        }
        return Finding::state(false, summary).because(causes);
    }
    let tight = (status.disruptions_allowed == 0).then(|| {
        Finding::note("NoDisruptionAllowed", "it allows no eviction, so it holds up a drain")
            .fix("add a replica, or ask for fewer")
    });
    Finding::state(true, summary).because(tight).because(daemons::stale_status(evidence))
}

pub fn quota(evidence: &Evidence, quota: &ResourceQuota) -> Finding {
    let (hard, used) = (&quota.spec.hard, &quota.status.used);
    if quota.status.hard != *hard {
        return Finding::state(false, "its use has not been counted")
            .because([daemons::unobserved(evidence)]);
    }
    let limits = hard.iter().filter_map(|(name, &limit)| {
        let used = used.amount(name);
        let summary = format!("{name}: {used} of {limit} is used");
        let finding = match used {
            _ if used > limit => Finding::fault("QuotaExceeded", summary),
            _ if used == limit && !limit.is_zero() => Finding::note("QuotaFull", summary),
            _ => return None,
        };
        Some(finding.fix(format!("raise {name}, or use less")))
    });
    let causes = limits.chain(blocked_workloads(evidence, quota)).collect_vec();
    let summary = match causes.iter().any(Finding::is_fault) {
        true => "the namespace needs more than it allows",
        false => "the namespace is within its limits",
    };
    Finding::state(true, summary).because(causes).because(daemons::stale_status(evidence))
}

/// The workloads that lack pods because of this quota. Events only say which workloads to check.
fn blocked_workloads(evidence: &Evidence, quota: &ResourceQuota) -> Vec<Finding> {
    let ObjectKey { namespace, name } = quota.metadata.key();
    let refusals =
        evidence.list::<Event>(&namespace, |all| all.fields(FieldSelector::equal("reason", "FailedCreate")));
    let refusals = refusals.unwrap_or_default().into_iter().filter(|event| {
        matches!(ErrorCause::of_event(event), Some(ErrorCause::QuotaExceeded | ErrorCause::QuotaUnspecified))
    });
    let workloads = refusals.sorted_by_key(|event| event.last_timestamp).rev().filter_map(|event| {
        let object = &event.involved_object;
        let resource = evidence.resource(object.api_version.as_deref()?, object.kind.as_deref()?)?;
        Some((resource, ObjectKey::new(namespace.clone(), object.name.as_deref()?)))
    });
    let workloads = workloads.filter(|(resource, _)| {
        matches!(resource.group(), "apps" | "batch") || resource.kind == "ReplicationController"
    });
    let subject = Some(ResourceQuota::resource().kubectl_name(&name));
    let diagnosed = workloads
        .unique()
        .take(MAX_WORKLOADS_EXAMINED)
        .filter_map(|(it, key)| crate::diagnose(evidence, it, &key).ok()?);
    diagnosed.filter(|finding| finding.includes(&|cause| cause.subject == subject)).collect()
}
