//! Whether a Job has succeeded or failed. A verdict that is in the status is never revised, and
//! where both would be due at once, failure wins.

use flyball_api::{
    indexes::Indexes,
    kinds::{Job, PodView, RestartPolicy},
};
use flyball_control_loop::Context;
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::SuccessPolicyRule;

use super::{
    accounting::Accounting,
    failure_policy::{self, Action},
    is_suspended,
    status::SUSPENDED,
    verdict::{FAILURE_TARGET, SUCCESS_CRITERIA_MET, Verdict, VerdictReason},
};

const DEFAULT_BACKOFF_LIMIT: i32 = 6;

pub fn verdict(job: &Job, pods: &[&PodView], accounting: &Accounting, cx: &Context) -> Option<Verdict> {
    recorded(job).or_else(|| failure(job, pods, accounting, cx)).or_else(|| success(job, pods, accounting))
}

/// The clock stands still while a Job is suspended, and starts anew when the status shows it resumed.
pub fn deadline(job: &Job, cx: &Context) -> Option<Timestamp> {
    let is_running = !is_suspended(job) && !job.status.conditions.is_true(SUSPENDED);
    let allowed = job.spec.active_deadline_seconds.filter(|_| is_running)?;
    Some(cx.deadline(job.status.start_time.unwrap_or(cx.now), allowed))
}

fn recorded(job: &Job) -> Option<Verdict> {
    let usual = [
        (SUCCESS_CRITERIA_MET, VerdictReason::CompletionsReached),
        (FAILURE_TARGET, VerdictReason::BackoffLimitExceeded),
    ];
    usual.into_iter().find_map(|(type_, usual)| {
        let condition = job.status.conditions.get(type_).filter(|condition| condition.is_true())?;
        let is_named = |reason: &VerdictReason| {
            reason.reason() == condition.reason && reason.is_failure() == usual.is_failure()
        };
        Some(VerdictReason::ALL.into_iter().find(is_named).unwrap_or(usual).with(&condition.message))
    })
}

fn failure(job: &Job, pods: &[&PodView], accounting: &Accounting, cx: &Context) -> Option<Verdict> {
    let spec = &job.spec;
    let fatal = accounting.new_failures().find_map(|pod| match failure_policy::action(job, pod) {
        Action::FailJob(explanation) => Some(explanation),
        _ => None,
    });
    let limit = spec.backoff_limit.unwrap_or(DEFAULT_BACKOFF_LIMIT);
    let failed_indexes = i64::from(accounting.failed_indexes.count());
    let has_open_indexes =
        failed_indexes + i64::from(accounting.succeeded) < spec.completions.unwrap_or_default().into();

    Some(if let Some(explanation) = fatal {
        VerdictReason::PodFailurePolicy.with(explanation)
    } else if accounting.failed > limit || restarts(pods) >= limit.max(1).into() {
        VerdictReason::BackoffLimitExceeded.with("Job has reached the specified backoff limit")
    } else if deadline(job, cx).is_some_and(|deadline| deadline <= cx.now) {
        VerdictReason::DeadlineExceeded.with("Job was active longer than specified deadline")
    } else if spec.max_failed_indexes.is_some_and(|most| failed_indexes > most.into()) {
        VerdictReason::MaxFailedIndexesExceeded
            .with("Job has exceeded the specified maximal number of failed indexes")
    } else if failed_indexes > 0 && !has_open_indexes {
        VerdictReason::FailedIndexes.with("Job has failed indexes")
    } else {
        return None;
    })
}

/// The retries that nodes have made within the pods that are still running.
fn restarts(pods: &[&PodView]) -> i64 {
    let retrying =
        pods.iter().filter(|pod| pod.spec.restart_policy == RestartPolicy::OnFailure && !pod.is_finished());
    let containers = retrying
        .flat_map(|pod| pod.status.container_statuses.iter().chain(&pod.status.init_container_statuses));
    containers.map(|container| i64::from(container.restart_count)).sum()
}

fn success(job: &Job, pods: &[&PodView], accounting: &Accounting) -> Option<Verdict> {
    let mut rules = job.spec.success_policy.iter().flat_map(|policy| &policy.rules);
    if let Some(position) = rules.position(|rule| is_met(rule, &accounting.completed_indexes)) {
        return Some(VerdictReason::SuccessPolicy.with(format!("Matched rules at index {position}")));
    }
    (accounting.succeeded >= job.spec.completions.unwrap_or(1) && !pods.iter().any(|pod| pod.is_active()))
        .then(|| VerdictReason::CompletionsReached.with("Reached expected number of succeeded pods"))
}

/// A rule asks for a number of indexes, for all of some, or for a number among some.
fn is_met(rule: &SuccessPolicyRule, completed: &Indexes) -> bool {
    let among = rule.succeeded_indexes.as_deref().and_then(|indexes| indexes.parse::<Indexes>().ok());
    let reached = among.as_ref().map_or(completed.count(), |among| among.count_shared(completed));
    let needed =
        rule.succeeded_count.and_then(|count| count.try_into().ok()).or(among.map(|among| among.count()));
    needed.is_some_and(|needed| reached >= needed.max(1))
}
