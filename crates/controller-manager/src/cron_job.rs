//! Starts a Job for each slot of a CronJob's schedule, and trims the history of finished ones.
//!
//! No slot gets two Jobs: a Job is named after its slot and records it, so one that a crash kept out of
//! the status is found again. Of several slots that were missed, only the latest is run. A schedule
//! counts from when it was set, which the API server records.

#[cfg(test)]
mod tests;
mod zoned_schedule;

use std::cmp::Reverse;

use flyball_api::{
    Kind, Meta, ObjectKey, SmolStr,
    kinds::{CronJob, CronJobStatus, Job, ResourceQuota},
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ObjectReference;

use self::zoned_schedule::{MANY_MISSED, ZonedSchedule};
use crate::workload::{MAX_PODS_PER_PLAN, template};

const SCHEDULED_FOR: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";
/// A stored time that is further ahead than this comes from a clock that was wrong.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone)]
pub struct CronJobs;

#[derive(Debug)]
enum Why {
    Due,
    Replaced,
    BeyondHistoryLimit,
    Status,
    NextSlot,
    Finished(SmolStr, SmolStr),
    Vanished(String),
    StillRunning,
    TooLate(Timestamp),
    ManyMissed,
    NameTaken(SmolStr),
    NeverDue,
    BadSchedule(String),
    BadTimeZone(String),
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        Some(match (self, outcome) {
            (Self::Due, Outcome::Done(job)) => {
                Note::normal("SuccessfulCreate", format_args!("Created job {job}"))
            }
            (Self::Due, Outcome::Refused(error)) => {
                Note::warning("FailedCreate", format_args!("Error creating job: {error}"))
            }
            (Self::Replaced | Self::BeyondHistoryLimit, Outcome::Done(job)) => {
                Note::normal("SuccessfulDelete", format_args!("Deleted job {job}"))
            }
            (Self::Replaced | Self::BeyondHistoryLimit, Outcome::Refused(error)) => {
                Note::warning("FailedDelete", format_args!("Error deleting job: {error}"))
            }
            (Self::Finished(job, ending), _) => {
                Note::normal("SawCompletedJob", format_args!("Saw completed job: {job}, condition: {ending}"))
            }
            (Self::Vanished(job), _) => {
                Note::normal("MissingJob", format_args!("Job {job} went before it finished"))
            }
            (Self::StillRunning, _) => {
                Note::normal("JobAlreadyActive", "A run is due, and waits for the one before")
            }
            (Self::TooLate(slot), _) => {
                Note::warning("MissSchedule", format_args!("The run of {slot} is past its starting deadline"))
            }
            (Self::ManyMissed, _) => Note::warning(
                "TooManyMissedTimes",
                format_args!("Over {MANY_MISSED} runs were missed; only the latest is made up"),
            ),
            (Self::NameTaken(job), _) => {
                Note::warning("FailedCreate", format_args!("A job named {job} exists already"))
            }
            (Self::NeverDue, _) => {
                Note::warning("InvalidSchedule", "The schedule names a date that never comes")
            }
            (Self::BadSchedule(error), _) => Note::warning("UnparseableSchedule", error),
            (Self::BadTimeZone(error), _) => Note::warning("UnknownTimeZone", error),
            (Self::Due | Self::Replaced | Self::BeyondHistoryLimit | Self::Status | Self::NextSlot, _) => {
                return None;
            }
        })
    }
}

impl Controller for CronJobs {
    const NAME: &'static str = "cronjob-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<CronJob>();
        watches.owns::<CronJob, Job>();
        watches.retries_on::<ResourceQuota>();
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(cron) = cx.cluster.get::<CronJob>(key) else { return Plan::idle() };
        let jobs = cx.cluster.controlled::<Job>(&cron.metadata);
        let mut plan = Plan::about(cron);

        // The status is written first, in a plan of its own, so that no Job is deleted before the status
        // records it.
        let update = |cron: &mut CronJob| {
            if is_future(cron.scheduled_until(), cx.now) {
                cron.metadata.annotations.insert(CronJob::SCHEDULE_SET.into(), format!("{:.0}", cx.now));
            }
            cron.status = status(cron, &jobs, cx.now);
        };
        if let Some(write) = Write::update_status(cron, update) {
            announce_departures(cron, &jobs, &mut plan);
            return plan.with(write, Why::Status);
        }
        if !cron.metadata.is_deleting() {
            trim_history(cron, &jobs, cx.now, &mut plan);
            if cron.spec.suspend != Some(true) {
                keep_schedule(cron, &jobs, cx, &mut plan);
            }
        }
        plan
    }
}

fn keep_schedule(cron: &CronJob, jobs: &[&Job], cx: &Context, plan: &mut Plan) {
    let schedule = match ZonedSchedule::of(cron) {
        Ok(schedule) => schedule,
        Err(why) => return plan.wait(why),
    };
    let Some(next) = schedule.next_after(cx.now) else { return plan.wait(Why::NeverDue) };
    plan.wake_at(next, Why::NextSlot);

    let last = cron.scheduled_until();
    let Some(slot) = schedule.latest_by(cx.now).filter(|slot| *slot > last) else { return };
    let deadline = cron.spec.starting_deadline_seconds;
    if deadline.is_some_and(|seconds| cx.now.as_second() - slot.as_second() > seconds) {
        return plan.wait(Why::TooLate(slot));
    }
    let job = new_job(cron, slot, &schedule);
    if cx.cluster.get::<Job>(&job.metadata.key()).is_some() {
        return plan.wait(Why::NameTaken(job.metadata.name));
    }

    let mut running = running(jobs).peekable();
    match cron.spec.concurrency_policy.as_deref() {
        Some("Forbid") if running.peek().is_some() => return plan.wait(Why::StillRunning),
        Some("Replace") if running.peek().is_some() => {
            for job in running.filter(|job| !job.metadata.is_deleting()) {
                plan.write(Write::delete(job), Why::Replaced);
            }
            plan.then();
        }
        _ => {}
    }
    if deadline.is_none() && schedule.has_many_between(last, slot) {
        plan.wait(Why::ManyMissed);
    }
    plan.write(Write::create_for(cron, job), Why::Due);
    plan.then();
    // At any revision, because the Job could be gone before another plan saw it.
    let record = Write::update_status(cron, |cron| cron.status.last_schedule_time = Some(slot));
    plan.write(record.map(Write::at_any_revision), Why::Status);
}

fn new_job(cron: &CronJob, slot: Timestamp, schedule: &ZonedSchedule) -> Job {
    let template = &cron.spec.job_template;
    let Meta { labels, mut annotations, .. } = template::metadata(template.metadata.as_ref());
    annotations.insert(SCHEDULED_FOR.into(), schedule.write(slot));
    let key = cron.metadata.key().sibling(job_name(cron, slot));
    Job {
        metadata: Meta { labels, annotations, ..Meta::named(&key) },
        spec: template.spec.clone().unwrap_or_default(),
        ..Job::default()
    }
}

/// `None` for a Job that was made by hand, as with `kubectl create job --from`.
fn slot_of(job: &Job) -> Option<Timestamp> {
    job.metadata.annotation(SCHEDULED_FOR)?.parse().ok()
}

/// The Jobs that the concurrency policy is about.
fn running<'a>(jobs: &[&'a Job]) -> impl Iterator<Item = &'a Job> {
    jobs.iter().copied().filter(|job| !job.is_finished() && slot_of(job).is_some())
}

fn is_future(time: Timestamp, now: Timestamp) -> bool {
    time.duration_since(now) > MAX_CLOCK_SKEW
}

fn status(cron: &CronJob, jobs: &[&Job], now: Timestamp) -> CronJobStatus {
    let reference = |Job { metadata, .. }: &Job| ObjectReference {
        api_version: Some(Job::resource().api_version.to_string()),
        kind: Some(Job::resource().kind.to_string()),
        namespace: Some(metadata.namespace.to_string()),
        name: Some(metadata.name.to_string()),
        uid: Some(metadata.uid.to_string()),
        ..ObjectReference::default()
    };
    // A copy of a Job may carry any annotation, but only a slot's own Job has its name.
    let own_slot = |job: &Job| slot_of(job).filter(|slot| job.metadata.name == job_name(cron, *slot));
    let slots = jobs
        .iter()
        .filter_map(|job| own_slot(job))
        .filter_map(|slot| Timestamp::from_second(slot.as_second()).ok());
    let successes = jobs.iter().filter_map(|job| job.status.completion_time);
    let is_past = |time: &Timestamp| !is_future(*time, now);
    CronJobStatus {
        active: running(jobs).map(reference).collect(),
        last_schedule_time: slots.chain(cron.status.last_schedule_time).filter(is_past).max(),
        last_successful_time: successes.chain(cron.status.last_successful_time).filter(is_past).max(),
    }
}

fn job_name(cron: &CronJob, slot: Timestamp) -> String {
    format!("{}-{}", cron.metadata.name, slot.as_second() / 60)
}

fn announce_departures(cron: &CronJob, jobs: &[&Job], plan: &mut Plan) {
    for name in cron.status.active.iter().filter_map(|job| job.name.as_deref()) {
        match jobs
            .binary_search_by(|job| job.metadata.name.as_str().cmp(name))
            .map(|found| jobs[found].ending())
        {
            Ok(Some(ending)) => plan.wait(Why::Finished(name.into(), ending.type_.clone())),
            Ok(None) => {}
            Err(_) => plan.wait(Why::Vanished(name.into())),
        }
    }
}

/// A Job that is dated in the future goes first, or it would outlast all that really come after it.
fn trim_history(cron: &CronJob, jobs: &[&Job], now: Timestamp, plan: &mut Plan) {
    let limits = [
        (Job::COMPLETE, cron.spec.successful_jobs_history_limit),
        (Job::FAILED, cron.spec.failed_jobs_history_limit),
    ];
    for (ending, limit) in limits {
        let mut ended = jobs.to_vec();
        ended.retain(|job| job.status.conditions.is_true(ending) && !job.metadata.is_deleting());
        ended.sort_by_key(|Job { metadata, status, .. }| {
            let created = metadata.creation_timestamp;
            (is_future(created, now), Reverse((status.start_time, created)))
        });
        let limit = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        for job in ended.into_iter().skip(limit).take(MAX_PODS_PER_PLAN) {
            plan.write(Write::delete(job), Why::BeyondHistoryLimit);
        }
    }
}
