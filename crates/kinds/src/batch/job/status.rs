//! The status of a Job, which a controller other than Flyball's may write (see `managedBy`).
//!
//! A rule between several fields applies only when one of them changes, so that a change of the spec
//! cannot leave a status that nobody may write to.

use super::spec::{is_indexed, read_indexes};
use crate::{
    Field,
    workload::{self, holds},
};

pub fn validate(job: Field, old: Field) {
    let (status, before) = (job.get("status"), old.get("status"));
    workload::validate_counts(status);
    let uncounted = ["succeeded", "failed"].map(|list| status.get("uncountedTerminatedPods").get(list));
    Field::all_distinct(uncounted.into_iter().flat_map(Field::items).map(Field::required));

    validate_conditions(job, old);
    validate_progress(job, before);
    let changed = |name| status.get(name) != before.get(name);
    if ["conditions", "startTime", "completionTime"].into_iter().any(changed) {
        validate_times(job);
    }
    if changed("completedIndexes") || changed("failedIndexes") {
        validate_indexes(status, job.get("spec"));
    }
    if changed("ready") || changed("active") {
        let ready = status.get("ready");
        ready.must(ready.int() <= status.get("active").int(), "cannot set more ready pods than active");
    }
    if is_finished(job) {
        for name in ["active", "terminating", "uncountedTerminatedPods"] {
            status
                .get(name)
                .unless_zero()
                .must(is_finished(old) && !changed(name), "must be none for a finished job");
        }
    }
}

fn is_finished(job: Field) -> bool {
    holds(job, "Complete") || holds(job, "Failed")
}

/// A Job first gets the condition that announces its outcome, then the final one, and loses neither.
fn validate_conditions(job: Field, old: Field) {
    let refuse = |why: std::fmt::Arguments| job.at("status.conditions").invalid(why);
    for (intent, outcome) in [("SuccessCriteriaMet", "Complete"), ("FailureTarget", "Failed")] {
        for kind in [intent, outcome].into_iter().filter(|kind| holds(old, kind) && !holds(job, kind)) {
            refuse(format_args!("cannot disable the terminal {kind}=True condition"));
        }
        if holds(job, outcome) && !holds(job, intent) {
            refuse(format_args!("cannot set {outcome}=True condition without the {intent}=true condition"));
        }
    }
    if holds(job, "SuccessCriteriaMet") && holds(job, "FailureTarget") {
        refuse(format_args!("a job cannot both succeed and fail"));
    }
}

fn validate_progress(job: Field, before: Field) {
    let (spec, status) = (job.get("spec"), job.get("status"));
    let may_shrink = is_indexed(spec) && spec.get("completions") == spec.get("parallelism");
    for name in ["failed", "succeeded"].into_iter().filter(|&name| name == "failed" || !may_shrink) {
        if status.get(name).int() < before.get(name).int() {
            status.get(name).invalid(format_args!("cannot decrease the {name} counter"));
        }
    }
    if before.has("completionTime") {
        status.immutable_fields(before, &["completionTime"]);
    }
    // A resumed Job gets a new start time.
    if before.has("startTime")
        && !spec.get("suspend").is_true()
        && !before.get("conditions").items().any(is_suspension)
    {
        status.immutable_fields(before, &["startTime"]);
    }
}

fn is_suspension(condition: Field) -> bool {
    condition.get("type").str() == "Suspended" && condition.get("status").str() == "True"
}

fn validate_times(job: Field) {
    let (start, completion) = (job.at("status.startTime"), job.at("status.completionTime"));
    let had_nothing_to_do =
        job.at("spec.suspend").is_true() && job.at("spec.completions").as_int() == Some(0);
    if is_finished(job) && !had_nothing_to_do {
        start.required();
    }
    if holds(job, "Complete") {
        completion
            .required()
            .must(start.time() <= completion.time(), "must be equal to or after `startTime`");
    } else {
        completion.must(false, "cannot set completionTime when there is no Complete=True condition");
    }
}

fn validate_indexes(status: Field, spec: Field) {
    let completed = status.get("completedIndexes").must(is_indexed(spec), "requires indexed completion mode");
    let failed =
        status.get("failedIndexes").must(spec.has("backoffLimitPerIndex"), "requires backoffLimitPerIndex");
    if let [Some(good), Some(bad)] =
        [completed, failed].map(|list| read_indexes(list, spec.get("completions").int()))
    {
        failed.must(!good.overlaps(&bad), "must not overlap with completedIndexes");
    }
}
