//! Pods: what keeps one from being ready, and many of them grouped by their symptoms.

mod container;
mod group;
mod health;
mod pull;

use flyball_api::{
    Kind, Meta,
    kinds::{Phase, Pod, PodView, RestartPolicy},
};
use k8s_openapi::api::core::v1::PodSpec;

pub use self::{
    group::faults,
    health::{is_healthy, last_crash},
};
use crate::{
    Evidence, Finding, ReadError, claim, deletion, finding::or_unknown, node, placement, references, wording,
};

pub fn diagnose(evidence: &Evidence, pod: &PodView) -> Finding {
    if pod.metadata.is_deleting() {
        return deletion::diagnose(evidence, Pod::resource(), &pod.metadata);
    }
    let finding = match (pod.status.phase, &pod.spec.node_name) {
        (Phase::Succeeded, _) => Finding::state(true, "it has succeeded"),
        (Phase::Failed, _) if !pod.status.reason.is_empty() => ended_by_node(pod),
        (Phase::Failed, _) => {
            let exits = |spec: &PodSpec| container::faults(evidence, pod, spec);
            Finding::state(false, "it has failed").because(with_spec(evidence, &pod.metadata, exits))
        }
        (_, None) => {
            let rest = |spec: &PodSpec| {
                [claim::of_pod(evidence, pod, spec), references::of_pod(evidence, pod, spec)].concat()
            };
            placement::diagnose(evidence, &pod.metadata).because(with_spec(evidence, &pod.metadata, rest))
        }
        (_, Some(node)) if is_healthy(pod, evidence.now) => match lost_node(evidence, pod) {
            Some(lost) => Finding::state(false, "it was running when its node last reported").because([lost]),
            None => Finding::state(true, format!("it is running on {node}"))
                .because(container::recoveries(pod, evidence.now)),
        },
        (_, Some(node)) => {
            let summary = if pod.is_ready() { "ready for the moment" } else { "not ready" };
            Finding::state(false, summary).because(on_node(evidence, pod, node))
        }
    };
    finding.of::<Pod>(&pod.metadata)
}

/// For a pod whose status looks well. Few users may read nodes, and the node controller marks the pods of a lost one
/// within a minute, so a failed read is not reported.
fn lost_node(evidence: &Evidence, pod: &PodView) -> Option<Finding> {
    node::lost(evidence, pod.spec.node_name.as_deref().filter(|_| !pod.is_finished())?).ok()?
}

/// A whole spec is large, so it is read only for the pods that are examined.
fn with_spec(
    evidence: &Evidence,
    pod: &Meta,
    diagnose: impl FnOnce(&PodSpec) -> Vec<Finding>,
) -> Vec<Finding> {
    or_unknown(
        evidence.get::<Pod>(&pod.key()).map(|whole| whole.map(|it| diagnose(&it.spec)).unwrap_or_default()),
    )
}

fn ended_by_node(pod: &PodView) -> Finding {
    let reason = &pod.status.reason;
    let fix = match reason.as_str() {
        "Evicted" => "request what the pod really uses, or relieve its node",
        "DeadlineExceeded" => "raise activeDeadlineSeconds",
        _ => "give the pod a node that can run it, or ask less of this one",
    };
    Finding::fault("PodFailed", format!("its node has ended it: {reason}"))
        .quoting(&pod.status.message)
        .fix(fix)
}

fn on_node(evidence: &Evidence, pod: &PodView, node: &str) -> Vec<Finding> {
    // The container statuses of a pod on a lost node are out of date.
    let node_error = match node::lost(evidence, node) {
        Ok(Some(lost)) => return vec![lost],
        Ok(None) => None,
        Err(error) => Some(Finding::from(error)),
    };
    let ready = pod.status.conditions.get("Ready");
    if ready.is_some_and(|ready| ready.reason == "NodeNotReady") {
        let finding =
            Finding::fault("NodeNotReady", format!("{node} has not reported on it since it was lost"))
                .fix("wait, or check the node's agent");
        return vec![finding.because(node_error)];
    }
    let mut causes = with_spec(evidence, &pod.metadata, |spec| {
        let mut missing = references::of_pod(evidence, pod, spec);
        if pod.status.phase == Phase::Pending {
            missing.extend(claim::of_pod(evidence, pod, spec));
        }
        let mut faults = container::faults(evidence, pod, spec);
        if missing.iter().any(Finding::is_fault) {
            faults.retain(|fault| fault.reason != Some(container::SETUP_FAILED));
        }
        faults.into_iter().chain(missing).chain(closed_gates(pod, spec)).collect()
    });
    if !causes.iter().any(Finding::is_fault) {
        causes.extend(node_error.into_iter().chain(or_unknown(starting(evidence, pod, node))));
    }
    causes
}

fn closed_gates(pod: &PodView, spec: &PodSpec) -> Vec<Finding> {
    let gates = spec.readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
    let closed =
        gates.filter(|gate| pod.status.phase == Phase::Running && !pod.status.conditions.is_true(gate));
    let finding = |gate: &String| {
        Finding::fault("ReadinessGate", format!("its readiness gate {gate} is not true"))
            .fix(format!("see to the controller that sets the condition {gate}"))
    };
    closed.map(finding).collect()
}

/// For a pod whose status shows no fault.
fn starting(evidence: &Evidence, pod: &PodView, node: &str) -> Result<Option<Finding>, ReadError> {
    if pod.status.container_statuses.is_empty() {
        let age = wording::elapsed(pod.metadata.creation_timestamp, evidence.now);
        let summary = format!("{node} has yet to report on it, {age} after it was made");
        return Ok(Some(Finding::fault("Starting", summary).fix("wait, or check the node's agent")));
    }
    let since = pod.status.conditions.get("Ready").and_then(|ready| ready.last_transition_time);
    let warning = evidence.latest_event(&pod.metadata, since.unwrap_or_default(), |event| {
        pod.status.phase == Phase::Pending && event.type_ == "Warning" && event.reason != "FailedScheduling"
    })?;
    let finding = Finding::fault("Starting", "its containers are starting").fix("wait");
    Ok(Some(finding.quoting(warning.map_or("", |event| event.message.as_str()))))
}

/// Whether a container that succeeds is done, and is not started again.
fn runs_to_completion(pod: &PodView) -> bool {
    pod.spec.restart_policy != RestartPolicy::Always
}
