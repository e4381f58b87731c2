//! Runs a Job's pods until enough have succeeded, or its rules say that it has failed.
//!
//! Each plan writes the status before it touches a pod, and the status and the pods hold all that is
//! needed to count. So a crash between any two writes loses no result and counts none twice.

mod expiry;
mod failure_policy;
mod ledger;
mod retries;
mod staffing;
mod status;
#[cfg(test)]
mod tests;
mod tracking;
mod verdict;
mod worker;

use std::collections::BTreeMap;

use flyball_api::{
    ObjectKey, Selector,
    kinds::{Job, PodView},
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};

pub use self::{expiry::JobExpiry, tracking::Untracker};
use self::{ledger::Ledger, retries::Streak, staffing::Staffing, verdict::Verdict};
use crate::workload::{
    self, MOST_PODS_AT_ONCE,
    claim::{self, Claimant, claim},
};

/// The value of `spec.managedBy` that means this controller, as does none.
const BUILT_IN_MANAGER: &str = "kubernetes.io/job-controller";

#[derive(Clone, Default)]
pub struct Jobs {
    streaks: BTreeMap<ObjectKey, Streak>,
}

#[derive(Debug)]
enum Why {
    TooFew,
    Unwanted,
    OnRecord,
    Untracked,
    RetryDelay,
    ActiveDeadline,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match self {
            Self::TooFew => workload::pod_creation_note(outcome),
            Self::Unwanted => workload::pod_deletion_note(outcome),
            Self::OnRecord | Self::Untracked | Self::RetryDelay | Self::ActiveDeadline => None,
        }
    }
}

#[derive(Debug)]
struct NotToBeCounted;

impl Reason for NotToBeCounted {}

impl Claimant for Job {
    fn selector(&self) -> Option<Selector> {
        Selector::try_from(self.spec.selector.as_ref()?).ok()
    }

    fn finalizer(&self) -> Option<&'static str> {
        Some(tracking::FINALIZER)
    }
}

impl Controller for Jobs {
    const NAME: &'static str = "job-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Job>();
        claim::watch::<_, Job, PodView>(watches);
        workload::retry_refused_pods(watches);
        watches.on::<Job>(|this, change, _| {
            if change.affects(|job| (&job.metadata.uid, is_over(job))) {
                this.streaks.remove(&change.latest().metadata.key());
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let job = cx.cluster.get::<Job>(key).filter(|job| !is_managed_elsewhere(job) && !job.is_finished());
        let Some(job) = job else { return Plan::idle() };
        match claim(job, cx.cluster) {
            Ok(pods) if job.metadata.is_deleting() => {
                let recount = Write::update_status(job, |job| status::count_pods(&mut job.status, &pods));
                Plan::about(job).with(recount, status::Milestone::Status)
            }
            Ok(pods) => plan(job, &pods, self.streaks.entry(key.clone()).or_default(), cx),
            Err(claiming) => *claiming,
        }
    }
}

fn plan(job: &Job, pods: &[&PodView], streak: &mut Streak, cx: &Context) -> Plan {
    let ledger = Ledger::new(job, pods);
    let verdict = verdict::reach(job, pods, &ledger, cx);
    let staffing = match verdict {
        Some(_) => Staffing::nobody(pods),
        None => staffing::decide(job, pods, &ledger, streak.pause(job, pods, cx), cx),
    };
    let (mut status, on_record) = ledger.close(verdict.as_ref());
    let milestone = status::complete(&mut status, job, pods, verdict.as_ref(), cx.now);

    let mut plan = Plan::about(job);
    if let Some(deadline) = verdict::deadline(job, cx).filter(|_| verdict.is_none()) {
        plan.wake_at(deadline, Why::ActiveDeadline);
    }
    if let Some(time) = staffing.retry_at {
        plan.wake_at(time, Why::RetryDelay);
    }
    plan.write(Write::update_status(job, |job| job.status = status), milestone);
    plan.then();

    for pod in on_record {
        plan.write(tracking::release(pod), Why::OnRecord);
    }
    for pod in staffing.kept.iter().filter(|pod| !tracking::is_tracked(pod)).take(MOST_PODS_AT_ONCE) {
        plan.write(tracking::track(pod), Why::Untracked);
    }
    // The pods that a failing Job stops count as failed. Any others are let go of first, and count as nothing.
    let dismissed = &staffing.dismissed[..staffing.dismissed.len().min(MOST_PODS_AT_ONCE)];
    if !verdict.as_ref().is_some_and(Verdict::is_failure) {
        dismissed.iter().for_each(|pod| plan.write(tracking::release(pod), NotToBeCounted));
    }
    if !dismissed.is_empty() {
        plan.then();
    }
    dismissed.iter().for_each(|pod| plan.write(Write::delete(*pod), Why::Unwanted));
    staffing.hired.into_iter().for_each(|pod| plan.write(Write::create_for(job, pod), Why::TooFew));
    plan
}

fn is_managed_elsewhere(job: &Job) -> bool {
    job.spec.managed_by.as_deref().is_some_and(|manager| manager != BUILT_IN_MANAGER)
}

/// Whether the Job will neither start nor count another pod.
fn is_over(job: &Job) -> bool {
    job.is_finished() || job.metadata.is_deleting()
}

fn is_suspended(job: &Job) -> bool {
    job.spec.suspend == Some(true)
}

/// The number of indexes, for a Job that has them.
fn index_count(job: &Job) -> Option<u32> {
    job.spec.completions.filter(|_| job.spec.completion_mode.as_deref() == Some("Indexed"))?.try_into().ok()
}

/// Whether a deleted pod is judged and replaced only once it has stopped.
fn awaits_terminating_pods(job: &Job) -> bool {
    job.spec.pod_replacement_policy.as_deref() == Some("Failed") || job.spec.pod_failure_policy.is_some()
}
