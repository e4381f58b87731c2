//! An autoscaler that cannot scale: it lacks a target, resource requests, ready pods or metrics.

use flyball_api::{
    Condition, ConditionStatus, Resource,
    kinds::{HorizontalPodAutoscaler as Autoscaler, PodView, Scale},
    proto::Target,
};
use itertools::Itertools;

use crate::{Evidence, Finding, ReadError, api_service, daemons, finding::or_unknown, references, wording};

pub fn diagnose(evidence: &Evidence, autoscaler: &Autoscaler) -> Finding {
    let (spec, status) = (&autoscaler.spec, &autoscaler.status);
    let failed = |type_: &str| status.conditions.get(type_).filter(|it| it.status == ConditionStatus::False);
    match failed("AbleToScale").or(failed("ScalingActive")) {
        Some(stuck) if stuck.reason == "ScalingDisabled" => {
            Finding::state(true, "its target is scaled to 0, which turns it off")
        }
        Some(stuck) => {
            let mut causes = or_unknown(obstacles(evidence, autoscaler, stuck));
            if !causes.iter().any(Finding::is_fault) {
                causes.insert(0, quote_condition(stuck));
            }
            let has_no_metrics = lacks_metrics(stuck) || lacking_group(stuck).is_some();
            let summary = if has_no_metrics { "it has no metrics to scale by" } else { "it cannot scale" };
            Finding::state(false, summary).because(causes)
        }
        None => {
            let (least, most) = (spec.min_replicas.unwrap_or(1), spec.max_replicas);
            let summary = format!(
                "it wants {}, of {least} to {most}",
                wording::count(status.desired_replicas, "replica")
            );
            let limit = status
                .conditions
                .get("ScalingLimited")
                .filter(|it| it.is_true() && it.reason == "TooManyReplicas");
            let at_limit =
                limit.map(|_| Finding::note("AtMaximum", "the load asks for more").fix("raise maxReplicas"));
            let unseen = match status.conditions.is_true("ScalingActive") {
                true => daemons::stale_status(evidence),
                false => Some(daemons::unobserved(evidence)),
            };
            Finding::state(true, summary).because(at_limit).because(unseen)
        }
    }
}

fn lacks_metrics(stuck: &Condition) -> bool {
    matches!(stuck.reason.as_str(), "FailedGetResourceMetric" | "FailedGetContainerResourceMetric")
}

/// The aggregated group whose metrics are lacking.
fn lacking_group(stuck: &Condition) -> Option<&'static str> {
    match stuck.reason.as_str() {
        "FailedGetPodsMetric" | "FailedGetObjectMetric" => Some("custom.metrics.k8s.io"),
        "FailedGetExternalMetric" => Some("external.metrics.k8s.io"),
        _ => None,
    }
}

fn quote_condition(stuck: &Condition) -> Finding {
    let (reason, fix) = match stuck.reason.as_str() {
        _ if lacks_metrics(stuck) => {
            ("NoMetrics", "give new pods half a minute to be measured; simulated nodes measure none")
        }
        _ if lacking_group(stuck).is_some() => {
            ("NoMetrics", "install an adapter that serves the metric, or scale by cpu or memory")
        }
        "AmbiguousSelector" => ("Condition", "delete one of the two autoscalers"),
        "FailedGetScale" | "InvalidSelector" => {
            ("Condition", "point scaleTargetRef at something that has a scale with a selector")
        }
        _ => ("Condition", "mend what the message names"),
    };
    Finding::fault(reason, wording::condition(stuck)).quoting(&stuck.message).fix(fix)
}

fn obstacles(
    evidence: &Evidence,
    autoscaler: &Autoscaler,
    stuck: &Condition,
) -> Result<Vec<Finding>, ReadError> {
    let reference = &autoscaler.spec.scale_target_ref;
    let api_version = reference.api_version.as_deref().unwrap_or_default();
    let is_meant = |it: &&Resource| it.is_namespaced() && it.is_named_by(api_version, &reference.kind);
    let Some(resource) = evidence.served.iter().find(is_meant) else { return Ok(Vec::new()) };
    let key = autoscaler.metadata.key().sibling(reference.name.as_str());
    if let Some(absence) = references::absence(evidence, resource, &key, "scaleTargetRef")? {
        return Ok(vec![absence]);
    }
    if let Some(group) = lacking_group(stuck) {
        return api_service::troubled(evidence, group);
    }
    if !lacks_metrics(stuck) {
        return Ok(Vec::new());
    }
    let Some(scale) = evidence.get_at::<Scale>(Target::new(resource, &key).subresource("scale"))? else {
        return Ok(Vec::new());
    };
    let mut pods = evidence.list::<PodView>(&key.namespace, |all| all.labels(&scale.status.selector))?;
    pods.retain(|pod| pod.is_active());
    let mut findings = missing_requests(autoscaler, &resource.kubectl_name(&key.name), &pods);
    if !pods.iter().any(|pod| pod.is_ready()) {
        findings.extend(crate::diagnose(evidence, resource, &key)?.and_then(Finding::unless_healthy));
    }
    Ok(findings)
}

/// Utilization is a share of a request, so each container that it covers must have one.
fn missing_requests(autoscaler: &Autoscaler, target: &str, pods: &[&PodView]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for metric in autoscaler.spec.metrics.iter().flatten() {
        let (resource, only, goal) = match (&metric.resource, &metric.container_resource) {
            (Some(it), _) => (it.name.as_str(), None, &it.target),
            (_, Some(it)) => (it.name.as_str(), Some(it.container.as_str()), &it.target),
            _ => continue,
        };
        let Some(percent) = goal.average_utilization else { continue };
        let pods =
            pods.iter().filter(|pod| only.is_some() || !pod.spec.resources.requests.contains_key(resource));
        let covered = pods
            .flat_map(|pod| pod.spec.lasting_containers())
            .filter(|it| only.is_none_or(|name| it.name == name));
        let silent =
            covered.filter(|it| !it.resources.requests.contains_key(resource)).map(|it| &it.name).unique();
        findings.extend(silent.map(|container| {
            let summary = format!(
                "container {container} requests no {resource}, and the goal is {percent}% of the request"
            );
            Finding::fault("NoRequest", summary)
                .about(target)
                .fix(format!("set resources.requests.{resource}, or aim at an averageValue"))
        }));
    }
    findings
}
