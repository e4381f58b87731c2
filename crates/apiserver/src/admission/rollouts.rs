//! The part of `flyball/restart-on-config-change` and `flyball/auto-rollback` that must be atomic with a
//! write to the workload.
//!
//! A restart and the record of what it was for are one write, so none is lost or made twice, and no
//! controller needs to read a Secret. The records belong to the server: no manifest drops or forges them.

mod digests;
mod mistakes;
#[cfg(test)]
mod tests;

use flyball_api::{
    kinds::{DaemonSet, Deployment, StatefulSet},
    references::Source,
    rollouts::{
        AUTO_ROLLBACK, CONFIG_DIGESTS, FAILED_RESTART, FailedRestart, LAST_AVAILABLE,
        RESTART_ON_CONFIG_CHANGE, RESTARTED, Restart, Workload, sources,
    },
};
use flyball_kinds::Edit;
use flyball_schema::Patch;
use serde_json::{Value, json};

use self::digests::Digests;
use super::{Review, Verdict};
use crate::{
    access::sealed::CONTROLLER_MANAGER,
    json::{annotate, at},
};

const OWN: &str = "metadata.annotations";
const TEMPLATE: &str = "spec.template.metadata.annotations";

pub fn look_after(review: &mut Review) -> Verdict {
    look_after_a::<Deployment>(review);
    look_after_a::<StatefulSet>(review);
    look_after_a::<DaemonSet>(review);
    Ok(())
}

fn look_after_a<K: Workload>(review: &mut Review) {
    if !review.writes(&K::resource().id) {
        return;
    }
    mistakes::warn_of_new(review);
    keep_last_restart(review);
    let restarts = keep_record(review, RESTART_ON_CONFIG_CHANGE, CONFIG_DIGESTS);
    keep_record(review, RESTART_ON_CONFIG_CHANGE, FAILED_RESTART);
    let rolls_back = keep_record(review, AUTO_ROLLBACK, LAST_AVAILABLE);
    if !restarts && !rolls_back {
        return;
    }
    let decode = |object: &Value| K::decode(&object.to_string()).ok();
    // Validation refuses what does not decode.
    let Some(new) = decode(review.object) else { return };
    let old = review.old.and_then(decode);
    if restarts {
        restart_if_changed(review, &new, old.as_ref().map_or(0, |old| old.meta().generation));
    }
    let Some(old) = &old else { return };
    if restarts && old.pod_template() != new.pod_template() {
        record_failed_restart(review, old, &new);
    }
    if rolls_back {
        record_availability(review, old, &new);
        leave_fields_to_their_managers(review);
    }
}

/// A manifest knows nothing of restarts, and to drop the last one from the template would start a rollout.
/// A patch that means every word may do so: that is how a rollout is undone.
fn keep_last_restart(review: &mut Review) {
    let is_literal = match review.patch {
        Some(Patch::Json(_) | Patch::Merge(_)) => true,
        Some(Patch::Strategic(patch)) => at(patch, "spec.template.$patch") == "replace",
        None => false,
    };
    if let Some(restart) = review.old.and_then(|old| at(old, TEMPLATE).get(RESTARTED)).filter(|_| !is_literal)
    {
        annotate(review.object, TEMPLATE, RESTARTED, restart.clone());
    }
}

/// Leaves `record` as it was if the workload has `wish`, and drops it otherwise. Returns whether it has.
fn keep_record(review: &mut Review, wish: &str, record: &str) -> bool {
    let is_wished = at(review.object, OWN)[wish] == "true";
    let kept = review.old.filter(|_| is_wished).map(|old| at(old, OWN)[record].clone());
    annotate(review.object, OWN, record, kept.unwrap_or_default());
    is_wished
}

/// The controller records a template once it has stayed available for a while. This covers the user who
/// moves on sooner, or who asks for rollbacks in the very edit that fails. A write that changes nothing stays so.
fn record_availability<K: Workload>(review: &mut Review, old: &K, new: &K) {
    let changes = |path| review.old.is_some_and(|old| at(old, path) != at(review.object, path));
    let is_due = || match new.meta().annotation(LAST_AVAILABLE) {
        None => changes("spec") || changes(OWN),
        Some(last) => old.pod_template() != new.pod_template() && new.template_id() != last,
    };
    if old.is_fully_available() && is_due() {
        annotate(review.object, OWN, LAST_AVAILABLE, old.template_id().into());
    }
}

/// For a write that changes the template. The record outlasts other templates that fail, since the workload then
/// comes back to the one that it is about, and goes once another has become available.
fn record_failed_restart<K: Workload>(review: &mut Review, old: &K, new: &K) {
    let (before, after) = (old.pod_template(), new.pod_template());
    let has_failed = review.user.name == CONTROLLER_MANAGER || !old.is_fully_available();
    let is_taken_back =
        |restart: &Restart| Restart::of(after).is_none_or(|kept| kept.generation < restart.generation);
    if let Some(restart) = Restart::of(before).filter(|restart| has_failed && is_taken_back(restart)) {
        let mut record =
            FailedRestart { template: new.template_id(), ..FailedRestart::of(new).unwrap_or_default() };
        let changed = sources(after).into_keys().filter(|source| restart.names(*source));
        record.sources.extend(changed.map(|source| source.to_string()));
        (record.at, record.same_spec) = (review.api.now(), before.spec == after.spec);
        if !record.sources.is_empty() {
            annotate(review.object, OWN, FAILED_RESTART, json!(record).to_string().into());
        }
    } else if !has_failed && FailedRestart::of(old).is_none() {
        annotate(review.object, OWN, FAILED_RESTART, Value::Null);
    }
}

/// If a rollback took over the fields that it restores, the next server-side apply would end in a conflict.
fn leave_fields_to_their_managers(review: &mut Review) {
    if let Some(old) = review.old.filter(|_| review.user.name == CONTROLLER_MANAGER) {
        review.object.ensure("metadata").copy_from(&old["metadata"], "managedFields");
    }
}

fn restart_if_changed<K: Workload>(review: &mut Review, workload: &K, generation: i64) {
    let (digests, changed) = Digests::renew(review.api, workload, &review.key.namespace);
    annotate(review.object, OWN, CONFIG_DIGESTS, json!(digests).to_string().into());
    if let Some(cause) = cause(&changed) {
        // A copy of a workload starts at generation 1 with its original's last restart, which must not recur.
        let inherited = Restart::of(workload.pod_template()).map_or(0, |last| last.generation);
        let restart = Restart { generation: generation.max(inherited).saturating_add(1), cause: &cause };
        annotate(review.object, TEMPLATE, RESTARTED, restart.to_string().into());
    }
}

fn cause(changed: &[Source]) -> Option<String> {
    Some(match changed {
        [] => return None,
        [only] => format!("{only} changed"),
        [first, second] => format!("{first} and {second} changed"),
        [first, others @ ..] => format!("{first} and {} others changed", others.len()),
    })
}
