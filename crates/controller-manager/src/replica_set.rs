//! Keeps the number of active pods at `spec.replicas`, for ReplicaSets and ReplicationControllers.
//!
//! It never makes a pod too many, because a set is not planned again until the snapshot shows the
//! pods of its last plan.

mod replicated;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, marker::PhantomData};

use flyball_api::{
    Condition, ObjectKey,
    kinds::{PodView, ReplicaSetStatus},
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};
use jiff::Timestamp;

pub use self::replicated::Replicated;
use crate::workload::{
    self, MAX_PODS_PER_PLAN,
    availability::Availability,
    backoff::{self, PodBackoff},
    claim::{self, claim},
    count, surplus, template,
};

pub const REPLICA_FAILURE: &str = "ReplicaFailure";
/// Finished pods stay for a look at their logs, but only the latest few.
const FINISHED_PODS_KEPT: usize = 5;

#[derive(Clone, Default)]
pub struct Replicator<Set> {
    failures: PodBackoff<ObjectKey>,
    kind: PhantomData<Set>,
}

#[derive(Debug)]
enum Why {
    TooFew,
    TooMany,
    OldFinishedPod,
    PodsKeepFailing,
    Status,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match self {
            Self::TooFew => workload::pod_creation_note(outcome),
            Self::TooMany => workload::pod_deletion_note(outcome),
            Self::PodsKeepFailing => {
                Some(Note::warning("BackOff", "Pods keep failing, so the next ones wait"))
            }
            Self::OldFinishedPod | Self::Status => None,
        }
    }
}

impl<Set: Replicated> Controller for Replicator<Set> {
    const NAME: &'static str = Set::CONTROLLER;
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Set>();
        claim::watch_orphans::<_, Set, PodView>(watches);
        workload::retry_refused_pods(watches);
        watches.on::<PodView>(|this, change, trigger| {
            if change.affects(counted_fields) {
                let cluster = trigger.cluster;
                let sets = change.states().filter_map(|pod| cluster.controller_of::<Set>(&pod.metadata));
                trigger.queue_all(sets.map(|set| set.meta().key()));
            }
            if backoff::is_failure(&change)
                && let Some(set) = trigger.cluster.controller_of::<Set>(&change.latest().metadata)
            {
                this.failures.record(set.meta().key(), trigger.now);
            }
        });
        watches.on::<Set>(|this, change, _| {
            let is_fully_ready = |set: &Set| set.status().ready_replicas >= set.replicas();
            if change.affects(Set::template)
                || (change.affects(is_fully_ready) && is_fully_ready(change.latest()))
            {
                this.failures.forget(&change.latest().meta().key());
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(set) = cx.cluster.get::<Set>(key) else { return Plan::idle() };
        match claim(set, cx.cluster) {
            Ok(pods) => plan(set, &pods, self.failures.paused_until(key, cx.now), cx),
            Err(claiming) => *claiming,
        }
    }
}

/// The fields that decide whether and how a pod is counted. A binding or a restart changes none of them.
fn counted_fields(pod: &PodView) -> impl PartialEq {
    let meta = &pod.metadata;
    (meta.controller(), &meta.labels, meta.is_deleting(), pod.is_finished(), pod.ready_since())
}

fn plan<Set: Replicated>(
    set: &Set,
    pods: &[&PodView],
    paused_until: Option<Timestamp>,
    cx: &Context,
) -> Plan {
    let active: Vec<_> = pods.iter().copied().filter(|pod| pod.is_active()).collect();
    let availability = Availability::new(set.min_ready_seconds(), cx);
    let status = status(set, &active, availability, cx);

    let report = Write::update_status(set, |set| *set.status_mut() = status);
    let mut plan = Plan::about(set).with(report.map(Write::deferrable), Why::Status);
    availability.wake_for(active.iter().copied(), &mut plan);
    if set.meta().is_deleting() {
        return plan;
    }

    let wanted = usize::try_from(set.replicas()).unwrap_or_default();
    if active.len() > wanted {
        for pod in surplus::choose(&active, (active.len() - wanted).min(MAX_PODS_PER_PLAN), availability) {
            plan.write(Write::delete(pod), Why::TooMany);
        }
    } else if active.len() < wanted {
        match paused_until {
            Some(time) => plan.wake_at(time, Why::PodsKeepFailing),
            None => create_pods(set, (wanted - active.len()).min(MAX_PODS_PER_PLAN), &mut plan),
        }
    }

    let mut finished: Vec<_> =
        pods.iter().filter(|pod| pod.is_finished() && !pod.metadata.is_deleting()).collect();
    finished.sort_by_key(|pod| Reverse(pod.metadata.revision));
    for pod in finished.into_iter().skip(FINISHED_PODS_KEPT).take(MAX_PODS_PER_PLAN) {
        plan.write(Write::delete(*pod), Why::OldFinishedPod);
    }
    plan
}

fn create_pods(set: &impl Replicated, count: usize, plan: &mut Plan) {
    let Some(template) = set.template() else { return };
    for create in std::iter::repeat_n(Write::create_for(set, template::pod(template, set.meta())), count) {
        plan.write(create, Why::TooFew);
    }
}

fn status(
    set: &impl Replicated,
    active: &[&PodView],
    availability: Availability,
    cx: &Context,
) -> ReplicaSetStatus {
    let template_labels = set.template().and_then(|template| template.metadata.as_ref()?.labels.as_ref());
    let is_fully_labelled = |pod: &PodView| {
        template_labels.into_iter().flatten().all(|(key, value)| pod.metadata.label(key) == Some(value))
    };

    let mut conditions = set.status().conditions.clone();
    match failure(cx).filter(|_| count(active) != set.replicas()) {
        // Keep the first refusal's message. Each names another pod, so updating it would never end.
        Some(failure)
            if conditions.get(REPLICA_FAILURE).is_some_and(|known| known.reason == failure.reason) => {}
        Some(failure) => conditions.set(failure, cx.now),
        None => conditions.remove(REPLICA_FAILURE),
    }
    ReplicaSetStatus {
        observed_generation: set.meta().generation,
        replicas: count(active),
        fully_labeled_replicas: count(active.iter().filter(|pod| is_fully_labelled(pod))),
        ready_replicas: count(active.iter().filter(|pod| pod.is_ready())),
        available_replicas: count(active.iter().filter(|pod| availability.holds_for(pod))),
        conditions,
    }
}

fn failure(cx: &Context) -> Option<Condition> {
    let refusal = cx.refusal?;
    let reason = match refusal.reason()? {
        Why::TooFew => "FailedCreate",
        Why::TooMany => "FailedDelete",
        _ => return None,
    };
    Some(Condition::new(REPLICA_FAILURE, true).because(reason, &refusal.error.message))
}
