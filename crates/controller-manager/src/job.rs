//! Runs a Job's pods until enough have succeeded, or its rules say that it has failed.
//!
//! Each plan writes the status before it touches a pod, and the status and the pods hold all that is
//! needed to count. So a crash between any two writes loses no result and counts none twice.

mod accounting;
mod evaluation;
mod expiry;
mod failure_policy;
mod job_pod;
mod retries;
mod scaling;
mod status;
#[cfg(test)]
mod tests;
mod tracking;
mod verdict;

use std::collections::BTreeMap;

use flyball_api::{
    ObjectKey, Selector,
    kinds::{Job, PodView},
    well_known::finalizers,
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};

use self::{accounting::Accounting, retries::RecentFailures, scaling::Scaling, verdict::Verdict};
pub use self::{expiry::JobExpiry, tracking::FinalizerRemover};
use crate::workload::{
    self, MAX_PODS_PER_PLAN,
    claim::{self, Adopter, claim},
};

#[derive(Clone, Default)]
pub struct Jobs {
    recent_failures: BTreeMap<ObjectKey, RecentFailures>,
}

#[derive(Debug)]
enum Why {
    TooFew,
    Unwanted,
    Recorded,
    Untracked,
    RetryDelay,
    ActiveDeadline,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match self {
            Self::TooFew => workload::pod_creation_note(outcome),
            Self::Unwanted => workload::pod_deletion_note(outcome),
            Self::Recorded | Self::Untracked | Self::RetryDelay | Self::ActiveDeadline => None,
        }
    }
}

#[derive(Debug)]
struct NotToBeCounted;

impl Reason for NotToBeCounted {}

impl Adopter for Job {
    fn selector(&self) -> Option<Selector> {
        Selector::try_from(self.spec.selector.as_ref()?).ok()
    }

    fn finalizer(&self) -> Option<&'static str> {
        Some(finalizers::JOB_TRACKING)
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
                this.recent_failures.remove(&change.latest().metadata.key());
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let job = cx.cluster.get::<Job>(key).filter(|job| !is_managed_elsewhere(job) && !job.is_finished());
        let Some(job) = job else { return Plan::idle() };
        match claim(job, cx.cluster) {
            Ok(pods) if job.metadata.is_deleting() => {
                let recount = Write::update_status(job, |job| status::count_pods(&mut job.status, &pods));
                Plan::about(job).with(recount, status::StatusChange::Status)
            }
            Ok(pods) => plan(job, &pods, self.recent_failures.entry(key.clone()).or_default(), cx),
            Err(claiming) => *claiming,
        }
    }
}

fn plan(job: &Job, pods: &[&PodView], failures: &mut RecentFailures, cx: &Context) -> Plan {
    let accounting = Accounting::new(job, pods);
    let verdict = evaluation::verdict(job, pods, &accounting, cx);
    let scaling = match verdict {
        Some(_) => Scaling::delete_all(pods),
        None => scaling::decide(job, pods, &accounting, failures.pause(job, pods, cx), cx),
    };
    let (mut status, recorded) = accounting.record(verdict.as_ref());
    let change = status::complete(&mut status, job, pods, verdict.as_ref(), cx.now);

    let mut plan = Plan::about(job);
    if let Some(deadline) = evaluation::deadline(job, cx).filter(|_| verdict.is_none()) {
        plan.wake_at(deadline, Why::ActiveDeadline);
    }
    if let Some(time) = scaling.retry_at {
        plan.wake_at(time, Why::RetryDelay);
    }
    plan.write(Write::update_status(job, |job| job.status = status), change);
    plan.then();

    for pod in recorded {
        plan.write(tracking::release(pod), Why::Recorded);
    }
    for pod in scaling.kept.iter().filter(|pod| !tracking::is_tracked(pod)).take(MAX_PODS_PER_PLAN) {
        plan.write(tracking::track(pod), Why::Untracked);
    }
    // The pods that a failing Job stops count as failed. Any other pod loses its finalizer before it is
    // deleted, so that it is not counted.
    let to_delete = &scaling.to_delete[..scaling.to_delete.len().min(MAX_PODS_PER_PLAN)];
    if !verdict.as_ref().is_some_and(Verdict::is_failure) {
        to_delete.iter().for_each(|pod| plan.write(tracking::release(pod), NotToBeCounted));
    }
    if !to_delete.is_empty() {
        plan.then();
    }
    to_delete.iter().for_each(|pod| plan.write(Write::delete(*pod), Why::Unwanted));
    scaling.to_create.into_iter().for_each(|pod| plan.write(Write::create_for(job, pod), Why::TooFew));
    plan
}

fn is_managed_elsewhere(job: &Job) -> bool {
    job.spec.managed_by.as_deref().is_some_and(|manager| manager != Job::BUILT_IN_MANAGER)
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
