//! The writes that carry out a decision, and the reasons that go with them.

use std::{fmt, sync::Arc};

use flyball_api::{Condition, ObjectKey, SmolStr, kinds::PodView, volumes};
use flyball_control_loop::{Note, Outcome, Plan, Reason, Subject, Write, after_seconds};
use jiff::Timestamp;
use serde_json::json;

use crate::{diagnosis::Diagnosis, storage::ClaimBinding};

const SCHEDULED: &str = "PodScheduled";
/// How long a node may take to start, or a claim to be bound, before a pod's wait for it is a warning.
const GRACE_SECONDS: i64 = 30;

#[derive(Debug)]
pub enum Why {
    Fits {
        node: SmolStr,
        namespace: SmolStr,
    },
    Gated,
    Unschedulable(Arc<Diagnosis>),
    /// The obstacles are those of a healthy cluster, and have not lasted long.
    NotYet(Arc<Diagnosis>),
    GracePeriod,
    /// The obstacles are the same, and have outlasted the grace period.
    Overdue(Arc<Diagnosis>),
    /// The condition is right but for its numbers, and was written a moment ago.
    RecentlyReported,
    FirstConsumer,
    AwaitingVolumes(SmolStr),
    MakingRoom,
    Preempted(Box<Preemption>),
}

pub struct Preemption {
    victim: Subject,
    by: ObjectKey,
    node: SmolStr,
}

impl fmt::Debug for Preemption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by pod {} on node {}", self.by, self.node)
    }
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        Some(match (self, outcome) {
            (_, Outcome::Refused(error)) => Note::warning("FailedScheduling", &error.message),
            (Self::Fits { node, namespace }, Outcome::Done(pod)) => {
                Note::normal("Scheduled", format!("Successfully assigned {namespace}/{pod} to {node}"))
            }
            (Self::NotYet(diagnosis), Outcome::Done(_)) => Note::normal("FailedScheduling", diagnosis),
            (Self::Unschedulable(diagnosis), Outcome::Done(_)) | (Self::Overdue(diagnosis), _) => {
                Note::warning("FailedScheduling", diagnosis)
            }
            (Self::AwaitingVolumes(node), Outcome::Done(_)) => Note::normal(
                "WaitingForVolumes",
                format!("Chose {node}, and waits for the claims to be bound"),
            ),
            (Self::Preempted(preemption), Outcome::Done(_)) => {
                Note::normal("Preempted", format!("Preempted {preemption:?}"))
                    .about(preemption.victim.clone())
            }
            _ => return None,
        })
    }
}

/// The binding names the pod's revision, so it fails if the pod's requests have changed since the decision.
pub fn bind(pod: &PodView, node: &SmolStr) -> Plan {
    let meta = &pod.metadata;
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid, "resourceVersion": meta.revision},
        "target": {"apiVersion": "v1", "kind": "Node", "name": node},
    });
    let why = Why::Fits { node: node.clone(), namespace: meta.namespace.clone() };
    Plan::about(pod).with(Write::post(pod, "binding", binding), why)
}

pub fn await_volumes(pod: &PodView, node: &SmolStr, bindings: &[ClaimBinding], now: Timestamp) -> Plan {
    let mut plan = Plan::about(pod);
    for &ClaimBinding { claim, volume } in bindings {
        let write = match volume {
            Some(volume) => Write::update(volume, |volume| volumes::reserve(volume, claim)),
            None => Write::update(claim, |claim| {
                claim.metadata.annotations.insert(volumes::SELECTED_NODE.into(), node.to_string());
            }),
        };
        plan.write(write, Why::FirstConsumer);
    }
    plan.then();
    let message = format!("node {node} is chosen, and the pod's claims have yet to be bound");
    let status = Write::update_status(pod, |pod| set_unscheduled(pod, "WaitingForVolumes", message, now));
    plan.with(status, Why::AwaitingVolumes(node.clone()))
}

/// What the pod's status says of why it has no node.
pub fn reported(pod: &PodView) -> Option<&str> {
    pod.status.conditions.get(SCHEDULED).map(|condition| condition.message.as_str())
}

/// Says why the pod has no node, and where room is being made for it.
pub fn report(
    pod: &PodView,
    diagnosis: &Arc<Diagnosis>,
    nominated: Option<&SmolStr>,
    now: Timestamp,
) -> Plan {
    let status = Write::update_status(pod, |pod| {
        set_unscheduled(pod, "Unschedulable", diagnosis.to_string(), now);
        pod.status.nominated_node_name = nominated.cloned();
    });
    let since = pod.status.conditions.get(SCHEDULED).and_then(|it| it.last_transition_time).unwrap_or(now);
    // A transition time in the future, from a clock that was ahead, gives no grace period.
    let grace_end = Some(after_seconds(since, GRACE_SECONDS)).filter(|end| (since..*end).contains(&now));
    let (mut plan, diagnosis) = (Plan::about(pod), diagnosis.clone());
    match (diagnosis.is_transient(), grace_end) {
        (true, Some(end)) => {
            plan.write(status, Why::NotYet(diagnosis));
            plan.wake_at(end, Why::GracePeriod);
        }
        (true, None) if status.is_none() => plan.wait(Why::Overdue(diagnosis)),
        _ => plan.write(status, Why::Unschedulable(diagnosis)),
    }
    plan
}

/// Evicts in stages after the nomination, so that no victim is deleted for room that is not reserved.
pub fn evict(plan: &mut Plan, pod: &PodView, node: &SmolStr, victims: &[&PodView], now: Timestamp) {
    let message = format!("{} needs the room for a pod of higher priority", pod.spec.scheduler_name);
    plan.then();
    for &victim in victims {
        let marked = Write::update_status(victim, |victim| {
            victim.mark_disrupted("PreemptionByScheduler", &message, now)
        });
        plan.write(marked, Why::MakingRoom);
    }
    plan.then();
    for &victim in victims {
        let preemption =
            Preemption { victim: Subject::of(victim), by: pod.metadata.key(), node: node.clone() };
        plan.write(Write::delete(victim), Why::Preempted(preemption.into()));
    }
}

fn set_unscheduled(pod: &mut PodView, reason: &str, message: String, now: Timestamp) {
    let condition = Condition::new(SCHEDULED, false).because(reason, message);
    pod.status.conditions.set(Condition { observed_generation: pod.metadata.generation, ..condition }, now);
}
