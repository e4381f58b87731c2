//! The part of `flyball/restart-on-config-change` and `flyball/auto-rollback` that must be atomic with a
//! write to the workload.
//!
//! A restart and the record of what it was for are one write, so none is lost or made twice, and no
//! controller needs to read a Secret. The records belong to the server: a manifest can neither remove nor set them.

mod digests;
#[cfg(test)]
mod tests;
mod warnings;

use flyball_api::{
    kinds::{DaemonSet, Deployment, StatefulSet},
    references::Source,
    rollouts::{
        AUTO_ROLLBACK, CONFIG_DIGESTS, FAILED_RESTART, FailedRestart, LAST_AVAILABLE,
        RESTART_ON_CONFIG_CHANGE, RESTARTED, Restart, Workload, sources,
    },
};
use flyball_kinds::{Edit, Part};
use flyball_schema::Patch;
use futures::future::{self, BoxFuture};
use ring::hmac;
use serde_json::{Value, json};

use self::digests::Digests;
use super::{Admission, AdmissionResult, Review};
use crate::json::{annotate, at};
use crate::users::CONTROLLER_MANAGER;

const OWN: &str = "metadata.annotations";
const TEMPLATE: &str = "spec.template.metadata.annotations";

pub struct Rollouts {
    digest_key: hmac::Key,
}

impl Rollouts {
    pub fn new(digest_key: &[u8]) -> Self {
        Self { digest_key: hmac::Key::new(hmac::HMAC_SHA256, digest_key) }
    }
}

impl Admission for Rollouts {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        update_annotations::<Deployment>(review, &self.digest_key);
        update_annotations::<StatefulSet>(review, &self.digest_key);
        update_annotations::<DaemonSet>(review, &self.digest_key);
        Box::pin(future::ok(()))
    }
}

fn update_annotations<K: Workload>(review: &mut Review, digest_key: &hmac::Key) {
    if !review.writes(&K::resource().id) {
        return;
    }
    warnings::add_new(review);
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
        restart_if_changed(review, digest_key, &new, old.as_ref().map_or(0, |old| old.meta().generation));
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
/// A patch that replaces the template literally may remove it, since that is how a rollout is undone.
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

/// Leaves the annotation `record` as it was if `feature` is on, and removes it otherwise. Returns whether it is on.
fn keep_record(review: &mut Review, feature: &str, record: &str) -> bool {
    let is_on = at(review.object, OWN)[feature] == "true";
    let kept = review.old.filter(|_| is_on).map(|old| at(old, OWN)[record].clone());
    annotate(review.object, OWN, record, kept.unwrap_or_default());
    is_on
}

/// The controller records a template once it has stayed available for a while. This covers the user who
/// moves on sooner, or who turns rollbacks on in the edit that fails.
fn record_availability<K: Workload>(review: &mut Review, old: &K, new: &K) {
    let is_due = || match new.meta().annotation(LAST_AVAILABLE) {
        None => changes_spec_or_annotations(review),
        Some(last) => old.pod_template() != new.pod_template() && new.template_id() != last,
    };
    if old.is_fully_available() && is_due() {
        annotate(review.object, OWN, LAST_AVAILABLE, old.template_id().into());
    }
}

/// Whether the write would still do so once the server has put back the fields that it keeps. If not, it must stay
/// a write that changes nothing.
fn changes_spec_or_annotations(review: &Review) -> bool {
    review.old.is_some_and(|old| {
        let mut stored = review.object.clone();
        review.served.definition.prepare_update(&mut stored, old, Part::Object);
        ["spec", OWN].into_iter().any(|path| at(old, path) != at(&stored, path))
    })
}

/// For a write that changes the template. The record outlasts other templates that fail, since the workload then
/// comes back to the one that it is about, and goes once another has become available.
fn record_failed_restart<K: Workload>(review: &mut Review, old: &K, new: &K) {
    let (before, after) = (old.pod_template(), new.pod_template());
    let has_failed = review.user.name == CONTROLLER_MANAGER || !old.is_fully_available();
    let is_reverted =
        |restart: &Restart| Restart::of(after).is_none_or(|kept| kept.generation < restart.generation);
    if let Some(restart) = Restart::of(before).filter(|restart| has_failed && is_reverted(restart)) {
        let mut record =
            FailedRestart { template: new.template_id(), ..FailedRestart::of(new).unwrap_or_default() };
        let changed = sources(after).into_keys().filter(|source| restart.names(*source));
        record.sources.extend(changed.map(|source| source.to_string()));
        (record.at, record.same_spec) = (review.clock.now(), before.spec == after.spec);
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

fn restart_if_changed<K: Workload>(
    review: &mut Review,
    digest_key: &hmac::Key,
    workload: &K,
    generation: i64,
) {
    let (digests, changed) = Digests::compute(review.cache, digest_key, workload, &review.key.namespace);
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
