//! The part of a Job's status that is not results: its live pods, its times and its conditions.

use flyball_api::{
    Condition,
    kinds::{Job, JobStatus, PodView, is_default},
};
use flyball_control_loop::{Note, Outcome, Reason};
use jiff::Timestamp;

use super::{is_suspended, job_pod, tracking::is_tracked, verdict::Verdict};
use crate::workload::count;

pub const SUSPENDED: &str = "Suspended";

/// What a new status has to announce.
#[derive(Debug)]
pub enum StatusChange {
    Status,
    Suspended,
    Resumed,
    Finished(Verdict),
}

impl Reason for StatusChange {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        let Outcome::Done(_) = outcome else { return None };
        match self {
            Self::Status => None,
            Self::Suspended => Some(Note::normal("Suspended", "Job suspended")),
            Self::Resumed => Some(Note::normal("Resumed", "Job resumed")),
            Self::Finished(verdict) if verdict.is_failure() => {
                Some(Note::warning(verdict.reason.reason(), &verdict.message))
            }
            Self::Finished(_) => Some(Note::normal("Completed", "Job completed")),
        }
    }
}

/// Completes a status that holds the results.
pub fn complete(
    status: &mut JobStatus,
    job: &Job,
    pods: &[&PodView],
    verdict: Option<&Verdict>,
    now: Timestamp,
) -> StatusChange {
    count_pods(status, pods);
    if !is_suspended(job) || verdict.is_some() {
        status.start_time.get_or_insert(now);
    }
    match verdict {
        Some(verdict) => conclude(status, pods, verdict, now),
        None => follow_suspension(status, is_suspended(job), now),
    }
}

pub fn count_pods(status: &mut JobStatus, pods: &[&PodView]) {
    let active = || pods.iter().filter(|pod| pod.is_active());
    status.active = count(active());
    status.ready = Some(count(active().filter(|pod| pod.is_ready())));
    status.terminating = Some(count(pods.iter().filter(|pod| job_pod::is_terminating(pod))));
}

fn conclude(status: &mut JobStatus, pods: &[&PodView], verdict: &Verdict, now: Timestamp) -> StatusChange {
    let [interim, terminal] = verdict
        .conditions()
        .map(|type_| Condition::new(type_, true).because(verdict.reason.reason(), &verdict.message));
    set(status, interim, now);
    let is_all_counted = status.uncounted_terminated_pods.as_ref().is_none_or(is_default);
    if !is_all_counted || pods.iter().any(|pod| !pod.is_finished() || is_tracked(pod)) {
        return StatusChange::Status;
    }
    set(status, terminal, now);
    if !verdict.is_failure() {
        // The clock of an earlier leader may have been ahead.
        status.completion_time = status.start_time.max(Some(now));
    }
    StatusChange::Finished(verdict.clone())
}

fn follow_suspension(status: &mut JobStatus, is_suspended: bool, now: Timestamp) -> StatusChange {
    let condition = Condition::new(SUSPENDED, is_suspended);
    match (status.conditions.is_true(SUSPENDED), is_suspended) {
        (false, true) => {
            set(status, condition.because("JobSuspended", "Job suspended"), now);
            StatusChange::Suspended
        }
        (true, false) => {
            set(status, condition.because("JobResumed", "Job resumed"), now);
            status.start_time = Some(now);
            StatusChange::Resumed
        }
        _ => StatusChange::Status,
    }
}

fn set(status: &mut JobStatus, condition: Condition, now: Timestamp) {
    if status.conditions.get(&condition.type_).is_none_or(|known| known.status != condition.status) {
        status.conditions.set(Condition { last_probe_time: Some(now), ..condition }, now);
    }
}
