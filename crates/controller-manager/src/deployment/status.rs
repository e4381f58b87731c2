//! A Deployment's counts and conditions, and the deadline on its progress.

use flyball_api::{
    Condition, ConditionStatus, Conditions, SmolStr,
    kinds::{Deployment, DeploymentStatus, ReplicaSet},
    well_known::annotations,
};
use flyball_control_loop::{Context, Write};
use jiff::Timestamp;

use super::{
    Why, desired, is_paused,
    revisions::{Revisions, is_observed, number_of},
    sizes::sum,
    strategy::Strategy,
};
use crate::replica_set::{REPLICA_FAILURE, Replicated};

const PROGRESSING: &str = "Progressing";
const COMPLETE: &str = "NewReplicaSetAvailable";
const PAUSED: &str = "DeploymentPaused";
const CREATE_REFUSED: &str = "ReplicaSetCreateError";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";

pub struct Report {
    pub write: Option<Write>,
    /// When the rollout will have stalled, unless it moves before then.
    pub deadline: Option<Timestamp>,
    /// Complete or paused.
    pub is_idle: bool,
}

/// `created` names the current ReplicaSet if the same plan creates it.
pub fn report(revisions: &Revisions, created: Option<SmolStr>, cx: &Context) -> Report {
    let deployment = revisions.deployment;
    let mut status = counts(revisions);
    update(&mut status.conditions, availability(deployment, status.available_replicas), cx.now);
    let failure = revisions
        .current
        .into_iter()
        .chain(revisions.all())
        .find_map(|set| set.status.conditions.get(REPLICA_FAILURE));
    match failure {
        Some(failure) => update(&mut status.conditions, failure.clone(), cx.now),
        None => status.conditions.remove(REPLICA_FAILURE),
    }

    let number = (revisions.current.is_some() || created.is_some()).then(|| revisions.current_number());
    let rollout = Rollout {
        deployment,
        counts: &status,
        current: revisions.current.map(|set| &set.metadata.name).or(created.as_ref()),
        is_creating: created.is_some(),
        is_new_revision: match number {
            Some(number) => number != number_of(&deployment.metadata),
            // Under `Recreate`, a new template has no ReplicaSet until the old pods are gone.
            None => deployment.status.observed_generation < deployment.metadata.generation,
        },
        are_old_sets_done: revisions.old.iter().all(|set| set.replicas() == 0 && is_observed(set)),
    };
    let is_idle = is_paused(deployment) || rollout.is_complete();
    match rollout.progress(cx) {
        _ if deadline_seconds(deployment).is_none() => status.conditions.remove(PROGRESSING),
        Progress::Unchanged => {}
        Progress::Is(condition) => update(&mut status.conditions, condition, cx.now),
        Progress::Moved(condition) => stamp(&mut status.conditions, condition, cx.now),
    }

    let deadline = deadline(deployment, &status.conditions, cx);
    let write = Write::update_status(deployment, |deployment| {
        deployment.status = status;
        deployment
            .metadata
            .annotations
            .extend(number.map(|number| (annotations::DEPLOYMENT_REVISION.into(), number.to_string())));
    });
    Report { write, deadline, is_idle }
}

pub fn has_timed_out(deployment: &Deployment) -> bool {
    deployment.status.conditions.get(PROGRESSING).is_some_and(|condition| condition.reason == TIMED_OUT)
}

fn counts(revisions: &Revisions) -> DeploymentStatus {
    let total = |count: fn(&ReplicaSet) -> i32| sum(revisions.all().map(count));
    let available_replicas = total(|set| set.status.available_replicas);
    DeploymentStatus {
        observed_generation: revisions.deployment.metadata.generation,
        replicas: total(|set| set.status.replicas),
        updated_replicas: revisions.current.map_or(0, |set| set.status.replicas),
        ready_replicas: total(|set| set.status.ready_replicas),
        available_replicas,
        unavailable_replicas: (total(Replicated::replicas) - available_replicas).max(0),
        ..revisions.deployment.status.clone()
    }
}

fn availability(deployment: &Deployment, available: i32) -> Condition {
    if available >= Strategy::of(deployment).min_available(desired(deployment)) {
        Condition::new("Available", true).because("MinimumReplicasAvailable", "Enough pods are available.")
    } else {
        Condition::new("Available", false)
            .because("MinimumReplicasUnavailable", "Too few pods are available.")
    }
}

struct Rollout<'a> {
    deployment: &'a Deployment,
    counts: &'a DeploymentStatus,
    current: Option<&'a SmolStr>,
    is_creating: bool,
    is_new_revision: bool,
    /// Otherwise one of them may yet make a pod that the counts do not show.
    are_old_sets_done: bool,
}

enum Progress {
    Unchanged,
    Is(Condition),
    /// Restarts the deadline's clock, even if the condition reads as before.
    Moved(Condition),
}

impl Rollout<'_> {
    fn progress(&self, cx: &Context) -> Progress {
        let subject = match self.current {
            Some(set) => format!("ReplicaSet {set:?}"),
            None => format!("Deployment {:?}", self.deployment.metadata.name),
        };
        let progressing = |status: ConditionStatus, reason, predicate: &str| {
            Condition::new(PROGRESSING, status).because(reason, format!("{subject} {predicate}"))
        };
        let was = self.counts.conditions.get(PROGRESSING).map(|condition| condition.reason.as_str());
        let refusal = cx
            .refusal
            .filter(|refusal| self.is_creating && matches!(refusal.reason(), Some(Why::NewTemplate { .. })));

        if is_paused(self.deployment) {
            match was {
                Some(TIMED_OUT | PAUSED) => Progress::Unchanged,
                _ => Progress::Is(progressing(ConditionStatus::Unknown, PAUSED, "is paused.")),
            }
        } else if let Some(refusal) = refusal {
            Progress::Is(progressing(
                ConditionStatus::False,
                CREATE_REFUSED,
                &format!("was refused: {}", refusal.error),
            ))
        } else if self.is_complete() {
            Progress::Is(progressing(ConditionStatus::True, COMPLETE, "has rolled out."))
        } else if self.is_creating && self.is_new_revision {
            Progress::Moved(progressing(ConditionStatus::True, "NewReplicaSetCreated", "was created."))
        } else if was == Some(PAUSED) {
            Progress::Moved(progressing(ConditionStatus::Unknown, "DeploymentResumed", "is resumed."))
        } else if was == Some(COMPLETE)
            && !self.is_new_revision
            && self.counts.replicas == self.counts.updated_replicas
        {
            // Scaling, or losing pods, after a finished rollout starts no new one.
            Progress::Unchanged
        } else if self.is_new_revision
            || self.has_advanced()
            || matches!(was, None | Some(COMPLETE | CREATE_REFUSED))
        {
            Progress::Moved(progressing(ConditionStatus::True, "ReplicaSetUpdated", "is rolling out."))
        } else if deadline(self.deployment, &self.counts.conditions, cx)
            .is_some_and(|deadline| deadline <= cx.now)
        {
            Progress::Is(progressing(
                ConditionStatus::False,
                TIMED_OUT,
                "has made no progress within its deadline.",
            ))
        } else {
            Progress::Unchanged
        }
    }

    fn is_complete(&self) -> bool {
        let DeploymentStatus { replicas, updated_replicas, available_replicas, .. } = *self.counts;
        self.current.is_some()
            && self.are_old_sets_done
            && [replicas, updated_replicas, available_replicas] == [desired(self.deployment); 3]
    }

    fn has_advanced(&self) -> bool {
        let (before, now) = (&self.deployment.status, self.counts);
        let old_pods = |status: &DeploymentStatus| status.replicas - status.updated_replicas;
        now.updated_replicas > before.updated_replicas
            || old_pods(now) < old_pods(before)
            || now.ready_replicas > before.ready_replicas
            || now.available_replicas > before.available_replicas
    }
}

/// The largest number stands for no deadline.
fn deadline_seconds(deployment: &Deployment) -> Option<i32> {
    deployment.spec.progress_deadline_seconds.filter(|seconds| *seconds != i32::MAX)
}

fn deadline(deployment: &Deployment, conditions: &Conditions, cx: &Context) -> Option<Timestamp> {
    let is_running = |condition: &&Condition| {
        ![COMPLETE, PAUSED, CREATE_REFUSED, TIMED_OUT].contains(&condition.reason.as_str())
    };
    let last_moved = conditions.get(PROGRESSING).filter(is_running)?.last_update_time?;
    // The stored time has lost its fraction of a second, hence one more.
    Some(cx.deadline(last_moved, i64::from(deadline_seconds(deployment)?) + 1))
}

fn update(conditions: &mut Conditions, condition: Condition, now: Timestamp) {
    let says_the_same = |known: &Condition| {
        (known.status, &known.reason, &known.message)
            == (condition.status, &condition.reason, &condition.message)
    };
    if !conditions.get(&condition.type_).is_some_and(says_the_same) {
        stamp(conditions, condition, now);
    }
}

fn stamp(conditions: &mut Conditions, condition: Condition, now: Timestamp) {
    conditions.set(Condition { last_update_time: Some(now), ..condition }, now);
}
