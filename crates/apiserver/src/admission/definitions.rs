//! CustomResourceDefinitions. A definition's names are checked in the commit that stores it, so its kind is
//! served from that revision. A deleted one stays until `housekeeping` has removed its objects.

use std::collections::BTreeSet;

use flyball_api::ObjectKey;
use flyball_kinds::Edit;
use flyball_store::Key;
use serde_json::{Value, json};

use super::{AdmissionResult, Operation, Review, allocations};
use crate::commit::require_live;
use crate::json::{add_finalizer, items, set_condition, text};
use crate::layout;
use crate::registry::{DEFINITIONS, is_established, no_such_resource};

pub const CLEANUP_FINALIZER: &str = "customresourcecleanup.apiextensions.k8s.io";

/// Each field of `names`, the pool in which its names must be unique, and the reason for a conflict.
const NAMES: [(&str, &str, &str); 5] = [
    ("plural", "resource", "PluralConflict"),
    ("singular", "resource", "SingularConflict"),
    ("shortNames", "resource", "ShortNamesConflict"),
    ("kind", "kind", "KindConflict"),
    ("listKind", "kind", "ListKindConflict"),
];

/// No object outlives the definition of its kind.
pub fn require_definition(review: &mut Review) -> AdmissionResult {
    if review.operation != Operation::Create {
        return Ok(());
    }
    let (cache, id) = (review.cache, &review.resource.id);
    let definition = cache.get(&DEFINITIONS, &ObjectKey::cluster_wide(id.as_str()));
    let served = cache.registry().find(id, review.resource.version())?.clone();
    if !served.is_custom() {
        return Ok(());
    }
    let definition =
        definition.filter(|_| served.resource() == review.resource).ok_or_else(no_such_resource)?;
    if definition.is_deleting() {
        return Err(review.forbid("create not allowed while custom resource definition is terminating"));
    }
    require_live(cache, &definition, review.transaction);
    Ok(())
}

pub fn add_cleanup_finalizer(review: &mut Review) -> AdmissionResult {
    let is_first_delete = review.operation == Operation::Delete
        && review.old.is_some_and(|old| old["metadata"]["deletionTimestamp"].is_null());
    if is_first_delete && review.is(&DEFINITIONS) {
        add_finalizer(review.object, CLEANUP_FINALIZER);
        let terminating =
            condition("Terminating", true, "InstanceDeletionInProgress", "its objects are being deleted");
        set_condition(review.object, terminating, review.clock.now());
    }
    Ok(())
}

/// Writes the status, and so runs after validation, which would have put the old one back.
pub fn accept_names(review: &mut Review) -> AdmissionResult {
    if !review.is(&DEFINITIONS) {
        return Ok(());
    }
    let group = text(&review.object["spec"]["group"]).to_owned();
    let mut accepted = review.old.map_or(&Value::Null, |old| &old["status"]["acceptedNames"]).clone();
    let held = allocation_keys(&group, &accepted);
    if review.removes {
        allocations::keep_only(review, held, &BTreeSet::new());
        return Ok(());
    }
    if !accepted.is_object() {
        accepted = json!({"plural": "", "kind": ""});
    }
    let (wanted, mut conflict) = (review.object["spec"]["names"].clone(), None);
    for (field, pool, reason) in NAMES {
        let is_taken = |name: &&str| {
            let key = allocation_key(&group, pool, name);
            !held.contains(&key) && (!allocations::is_free(review, &key) || is_built_in(review, &group, name))
        };
        match names_in(&wanted[field]).find(is_taken) {
            Some(name) => conflict = Some((reason, format!("{name:?} is already in use"))),
            None => _ = accepted.copy_from(&wanted, field),
        }
    }
    accepted.copy_from(&wanted, "categories");
    let kept = allocation_keys(&group, &accepted);
    kept.difference(&held).for_each(|key| allocations::take(review, key.clone()));
    allocations::keep_only(review, held, &kept);
    set_status(review, accepted, conflict);
    Ok(())
}

fn set_status(review: &mut Review, accepted: Value, conflict: Option<(&str, String)>) {
    let established = if conflict.is_none() || review.old.is_some_and(is_established) {
        condition("Established", true, "InitialNamesAccepted", "the initial names have been accepted")
    } else {
        condition("Established", false, "NotAccepted", "not all names are accepted")
    };
    let names = match conflict {
        Some((reason, message)) => condition("NamesAccepted", false, reason, &message),
        None => condition("NamesAccepted", true, "NoConflicts", "no conflicts found"),
    };
    review.object.ensure("status").set("acceptedNames", accepted);
    for condition in [names, established] {
        set_condition(review.object, condition, review.clock.now());
    }
}

fn is_built_in(review: &Review, group: &str, name: &str) -> bool {
    let registry = review.cache.registry();
    let builtin = registry.iter().take_while(|served| !served.is_custom()).map(|served| served.resource());
    let mut known = builtin.cloned().chain(registry.actions().map(|route| route.resource.clone()));
    known.any(|resource| resource.group() == group && (resource.id.plural() == name || resource.kind == name))
}

fn allocation_keys(group: &str, names: &Value) -> BTreeSet<Key> {
    let of_field =
        |(field, pool, _)| names_in(&names[field]).map(move |name| allocation_key(group, pool, name));
    NAMES.into_iter().flat_map(of_field).collect()
}

fn allocation_key(group: &str, pool: &str, name: &str) -> Key {
    layout::allocation(pool, format_args!("{name}.{group}"))
}

/// One name, or a list of them.
fn names_in(names: &Value) -> impl Iterator<Item = &str> {
    [names].into_iter().chain(items(names)).map(text).filter(|name| !name.is_empty())
}

fn condition(type_: &str, holds: bool, reason: &str, message: &str) -> Value {
    json!({"type": type_, "status": if holds { "True" } else { "False" }, "reason": reason, "message": message})
}
