//! The few changes that a pod allows.

use std::collections::{HashMap, HashSet};

use flyball_api::well_known::annotations::MIRROR_POD;
use serde_json::Value;

use crate::{
    Edit, Field,
    pod_spec::{APPARMOR_PREFIX, REQUIRED},
};

const IMMUTABLE_SPEC_MESSAGE: &str = "pod updates may not change fields other than `spec.containers[*].image`, \
    `spec.initContainers[*].image`, `spec.activeDeadlineSeconds` and additions to `spec.tolerations`";

/// Makes `new` the old pod with only what `copy` takes over from the spec that was sent.
pub fn keep_only(new: &mut Value, old: &Value, copy: impl FnOnce(&mut Value, &Value)) {
    let sent = std::mem::replace(new, old.clone());
    new.ensure("metadata")
        .copy_from(&sent["metadata"], "resourceVersion")
        .copy_from(&sent["metadata"], "managedFields");
    copy(new.ensure("spec"), &sent["spec"]);
}

pub fn validate(new: Field, old: Field) {
    validate_annotations(new, old);
    let (new, old) = (new.get("spec"), old.get("spec"));
    if new == old {
        return;
    }
    for list in ["containers", "initContainers"] {
        if new.get(list).len() != old.get(list).len() {
            return new.get(list).forbid("pod updates may not add or remove containers");
        }
    }
    let deadline = new.get("activeDeadlineSeconds");
    if let Some(before) = old.get("activeDeadlineSeconds").as_int()
        && deadline.as_int().is_none_or(|now| now > before)
    {
        deadline.invalid("must be less than or equal to previous value");
    }
    validate_tolerations(new.get("tolerations"), old.get("tolerations"));

    let gates: HashSet<_> = old.get("schedulingGates").items().map(|gate| gate.get("name").str()).collect();
    for gate in new.get("schedulingGates").items().filter(|gate| !gates.contains(gate.get("name").str())) {
        gate.get("name").forbid("only deletion is allowed, but this scheduling gate is new");
    }
    let is_gated = !gates.is_empty();
    if is_gated {
        validate_narrowing(new, old);
    }
    if fixed_part(new, is_gated) != fixed_part(old, is_gated) {
        new.forbid(IMMUTABLE_SPEC_MESSAGE);
    }
}

pub fn validate_annotations(new: Field, old: Field) {
    let (new, old) = (new.at("metadata.annotations"), old.at("metadata.annotations"));
    for (key, _) in new.entries().chain(old.entries()) {
        if (key == MIRROR_POD || key.starts_with(APPARMOR_PREFIX)) && new.key(key) != old.key(key) {
            new.key(key).forbid("may not be added, changed or removed");
        }
    }
}

pub fn validate_ephemeral_containers(new: Field, old: Field) {
    let containers = new.at("spec.ephemeralContainers");
    let by_name: HashMap<_, _> = containers.items().map(|now| (now.get("name").str(), now.value())).collect();
    for before in old.at("spec.ephemeralContainers").items() {
        let name = before.get("name").str();
        if by_name.get(name) != Some(&before.value()) {
            containers
                .forbid(format_args!("existing ephemeral container {name:?} may not be changed or removed"));
        }
    }
}

fn validate_tolerations(new: Field, old: Field) {
    fn identity(toleration: Field<'_>) -> [&str; 4] {
        ["key", "operator", "value", "effect"].map(|name| toleration.get(name).str())
    }
    let kept: HashSet<_> = new.items().map(identity).collect();
    if !old.items().all(|before| kept.contains(&identity(before))) {
        new.forbid("existing toleration can not be modified except its tolerationSeconds");
    }
}

/// While a gate holds a pod back, its choice of nodes may be narrowed.
fn validate_narrowing(new: Field, old: Field) {
    let selector = new.get("nodeSelector");
    if old.get("nodeSelector").entries().any(|(key, before)| selector.key(key) != before) {
        selector.invalid("only additions are allowed");
    }
    let [terms, before] =
        [new, old].map(|spec| spec.at("affinity.nodeAffinity").get(REQUIRED).get("nodeSelectorTerms"));
    if before.is_set() && terms.len() != before.len() {
        return terms.invalid("terms may not be added to or removed from a list that is not empty");
    }
    for (term, before) in terms.items().zip(before.items()) {
        let extends = |list| term.get(list).items().take(before.get(list).len()).eq(before.get(list).items());
        term.must(extends("matchExpressions") && extends("matchFields"), "only additions are allowed");
    }
}

/// A spec without the fields whose changes have rules of their own.
fn fixed_part(spec: Field, is_gated: bool) -> Value {
    let mut spec = spec.value().clone();
    for list in ["containers", "initContainers"] {
        spec.each_mut(list).for_each(|container| _ = container.unset("image"));
    }
    for name in ["activeDeadlineSeconds", "tolerations", "schedulingGates"] {
        spec.unset(name);
    }
    if is_gated {
        spec.unset("nodeSelector");
        spec.ensure("affinity").unset("nodeAffinity");
    }
    spec
}
