//! Jobs, which are healthy while they run well and once they have succeeded, and CronJobs.

use flyball_api::{
    Condition, Kind,
    kinds::{CronJob, Job, Phase},
    schedule::{self, Schedule},
};
use jiff::{Timestamp, tz::TimeZone};

use crate::{
    Evidence, Finding, ReadError,
    admission::Refusal,
    daemons,
    finding::or_unknown,
    pod, wording,
    workload::{self, OwnedPods, next_pod},
};

/// How many seconds late a run may start before it counts as missed.
const MAX_START_DELAY_SECONDS: i64 = 10;

pub fn job(evidence: &Evidence, job: &Job) -> Finding {
    let (spec, status) = (&job.spec, &job.status);
    let labels = spec.selector.as_ref().map(workload::selector).unwrap_or_default();
    let counts = format!(
        "{} of {} succeeded, {} failed",
        status.succeeded,
        spec.completions.unwrap_or(1),
        status.failed
    );
    let holds = |type_: &str| status.conditions.get(type_).filter(|condition| condition.is_true());
    if let Some(failure) = holds(Job::FAILED).or(holds("FailureTarget")) {
        let pods = workload::pods(evidence, &job.metadata, &labels);
        let failed = pods.map(|pods| {
            pod::faults(evidence, pods.into_iter().filter(|it| it.status.phase == Phase::Failed))
        });
        let restarts =
            spec.template.spec.as_ref().and_then(|it| it.restart_policy.as_deref()) == Some("OnFailure");
        let pods_gone = (restarts && failed.as_ref().is_ok_and(Vec::is_empty)).then(|| {
            Finding::note("PodsGone", "its pods were deleted, and their logs with them")
                .fix("set restartPolicy: Never, which keeps the pods that fail")
        });
        return job_failure(job, failure, &counts).because(or_unknown(failed)).because(pods_gone);
    }
    if holds(Job::COMPLETE).or(holds("SuccessCriteriaMet")).is_some() {
        return Finding::state(true, format!("it is complete: {counts}"));
    }
    if spec.suspend == Some(true) {
        return Finding::state(true, format!("it is suspended: {counts}"));
    }
    let parallelism = spec.parallelism.unwrap_or(1);
    let wanted = match spec.completions {
        Some(completions) => parallelism.min(completions.saturating_sub(status.succeeded)),
        // After the first success, the others may finish and none is replaced.
        None if status.succeeded > 0 => 0,
        None => parallelism,
    };
    let summary =
        format!("{} of {} active; {counts}", status.active, wording::count(wanted.max(status.active), "pod"));
    let owned = OwnedPods::new(&job.metadata, labels, Some(&spec.template));
    Finding::state(status.active >= wanted, summary).because(owned.faults(evidence, wanted))
}

fn job_failure(job: &Job, failure: &Condition, counts: &str) -> Finding {
    let (why, fix) = match failure.reason.as_str() {
        "BackoffLimitExceeded" => (
            format!("it is past its backoffLimit of {}", job.spec.backoff_limit.unwrap_or(6)),
            "mend its pods",
        ),
        "DeadlineExceeded" => (
            format!(
                "it ran past its activeDeadlineSeconds of {}",
                job.spec.active_deadline_seconds.unwrap_or_default()
            ),
            "give it more time",
        ),
        _ => (failure.message.clone(), "mend its pods"),
    };
    Finding::fault("JobFailed", format!("it has failed: {why} ({counts})"))
        .fix(format!("{fix}, then create the Job again"))
}

pub fn cron_job(evidence: &Evidence, cron: &CronJob) -> Finding {
    if cron.spec.suspend == Some(true) {
        return Finding::state(true, "it is suspended");
    }
    let text = &cron.spec.schedule;
    let zone = cron.spec.time_zone.as_deref().map_or(Ok(TimeZone::UTC), schedule::time_zone);
    let last = cron.scheduled_until();
    let due = text.parse::<Schedule>().ok().zip(zone.ok()).and_then(|(it, zone)| it.next_after(last, &zone));
    let Some(due) = due else {
        return Finding::fault("NeverDue", format!("its schedule {text:?} never comes"))
            .fix("correct the schedule");
    };
    let runs = or_unknown(runs(evidence, cron));
    let finding = if evidence.now.as_second() - due.as_second() > MAX_START_DELAY_SECONDS {
        Finding::state(false, format!("the run that was due at {due} has not started"))
            .because(or_unknown(late(evidence, cron, due)))
    } else if runs.iter().any(Finding::is_fault) {
        Finding::state(false, format!("a run has gone wrong, and the next is at {due}"))
    } else {
        Finding::state(true, format!("its next run is at {due}"))
    };
    let template = cron.spec.job_template.spec.as_ref().and_then(|job| job.template.spec.as_ref());
    next_pod::check(evidence, finding.because(runs), &cron.metadata, template)
}

/// The faults of the runs under way, and of the last one to finish.
fn runs(evidence: &Evidence, cron: &CronJob) -> Result<Vec<Finding>, ReadError> {
    const MAX_RUNNING_EXAMINED: usize = 3;
    let mut jobs = evidence.list::<Job>(&cron.metadata.namespace, |all| all)?;
    jobs.retain(|job| job.metadata.is_controlled_by(&cron.metadata) && !job.metadata.is_deleting());
    jobs.sort_by_key(|job| job.metadata.creation_timestamp);
    let running = jobs.iter().filter(|job| !job.is_finished()).take(MAX_RUNNING_EXAMINED);
    let last_finished = jobs.iter().rfind(|job| job.is_finished());
    let diagnosed =
        last_finished.into_iter().chain(running).map(|run| job(evidence, run).of::<Job>(&run.metadata));
    // With a failedJobsHistoryLimit of 0, a run that fails leaves only its time.
    let status = &cron.status;
    let unconfirmed = status.last_schedule_time.filter(|last| {
        status.last_successful_time.is_none_or(|success| success < *last)
            && status.active.is_empty()
            && jobs.iter().all(|job| job.metadata.creation_timestamp < *last)
    });
    let unconfirmed = unconfirmed.map(|last| {
        Finding::unproven(format!("its run of {last} is not known to have succeeded, and the Job is gone"))
            .fix("raise failedJobsHistoryLimit or ttlSecondsAfterFinished, to keep the Jobs that fail")
    });
    let mut findings: Vec<_> = diagnosed.filter_map(Finding::unless_healthy).collect();
    findings.extend(unconfirmed.filter(|_| findings.is_empty()));
    Ok(findings)
}

fn late(evidence: &Evidence, cron: &CronJob, due: Timestamp) -> Result<Option<Finding>, ReadError> {
    let running = cron.status.active.iter().find_map(|job| job.name.as_deref());
    if let Some(name) = running.filter(|_| cron.spec.concurrency_policy.as_deref() == Some("Forbid")) {
        let finding = Finding::fault("StillRunning", "it is still running, and concurrencyPolicy is Forbid")
            .fix("wait for it, delete it, or give the Jobs an activeDeadlineSeconds");
        return Ok(Some(finding.about(Job::resource().kubectl_name(name))));
    }
    if let Some(absent) = daemons::no_controller_manager(evidence) {
        return Ok(Some(absent));
    }
    let refusal = evidence.latest_event(&cron.metadata, due, |event| event.reason == "FailedCreate")?;
    Ok(refusal.map(|event| Refusal::Event(event).finding()).or_else(|| {
        let seconds = cron.spec.starting_deadline_seconds?;
        let summary = format!("it was missed by more than its startingDeadlineSeconds of {seconds}");
        Some(Finding::fault("Missed", summary).fix("wait for the next run, or raise startingDeadlineSeconds"))
    }))
}
