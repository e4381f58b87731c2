//! The ConfigMaps and Secrets that a pod cannot start without. Only their keys are decoded, never their values.

use std::collections::BTreeMap;

use flyball_api::{
    Meta, ObjectKey, Resource,
    kinds::{Phase, PodView},
    references::{self, Keys, Reference, Source},
};
use itertools::Itertools;
use k8s_openapi::api::core::v1::PodSpec;
use serde::de::IgnoredAny;

use crate::{Evidence, Finding, ReadError, finding::or_unknown, wording};

/// The place that refers to an object, and the keys that it needs.
type Use<'a> = (String, Vec<&'a str>);

/// What is missing for the containers that have yet to start. A running container has already read what it needs.
pub fn of_pod(evidence: &Evidence, pod: &PodView, spec: &PodSpec) -> Vec<Finding> {
    let is_held_up = |container: &str| {
        pod.container_status(container).is_none_or(|status| {
            status.state.waiting.as_ref().is_some_and(|it| it.reason != "CrashLoopBackOff")
        })
    };
    let lacks_volumes = pod.status.phase == Phase::Pending
        && pod.container_statuses().all(|status| status.state.waiting.is_some());
    let mut awaited = references::required(spec);
    awaited.retain(|reference| reference.site.container().map_or(lacks_volumes, is_held_up));
    unmet(evidence, &pod.metadata, awaited)
}

/// What would hold up a pod that was made from the template.
pub fn of_template(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> Vec<Finding> {
    unmet(evidence, owner, references::required(spec))
}

/// The finding on an object that `user`, a field or a volume, refers to, if it does not exist.
pub fn absence(
    evidence: &Evidence,
    resource: &Resource,
    key: &ObjectKey,
    user: &str,
) -> Result<Option<Finding>, ReadError> {
    Ok(evidence.get_as::<IgnoredAny>(resource, key)?.is_none().then(|| missing(resource, key, user)))
}

pub fn missing(resource: &Resource, key: &ObjectKey, user: &str) -> Finding {
    let name = resource.kubectl_name(&key.name);
    let place =
        if resource.is_namespaced() { format!(" in namespace {}", key.namespace) } else { String::new() };
    Finding::fault("NotFound", format!("it does not exist, and {user} names it"))
        .fix(format!("create {name}{place}, or correct the name"))
        .about(name)
}

fn unmet(evidence: &Evidence, beside: &Meta, references: Vec<Reference>) -> Vec<Finding> {
    let mut uses: BTreeMap<Source, Vec<Use>> = BTreeMap::new();
    for Reference { source, site, keys, .. } in references {
        uses.entry(source).or_default().push((site.to_string(), keys));
    }
    let check = |(source, uses): (Source, Vec<Use>)| {
        or_unknown(check(evidence, source.kind.resource(), &beside.key().sibling(source.name), &uses))
    };
    uses.into_iter().flat_map(check).collect()
}

/// The faults of a ConfigMap or Secret: that it is missing, or each key that is.
pub fn check(
    evidence: &Evidence,
    resource: &Resource,
    key: &ObjectKey,
    uses: &[Use],
) -> Result<Vec<Finding>, ReadError> {
    let Some(object) = evidence.get_as::<Keys>(resource, key)? else {
        return Ok(uses.iter().take(1).map(|(user, _)| missing(resource, key, user)).collect());
    };
    let present = object.iter().sorted().collect_vec();
    let has = if present.is_empty() { "none".into() } else { wording::short_list(&present) };
    let name = resource.kubectl_name(&key.name);
    let mut findings = Vec::new();
    for (user, keys) in uses {
        for absent in keys.iter().filter(|key| !object.contains(key)) {
            let summary = format!("it has no key {absent}, which {user} needs (its keys: {has})");
            let fix = format!("add {absent} to {name}, or correct the key");
            findings.push(Finding::fault("KeyNotFound", summary).about(name.as_str()).fix(fix));
        }
    }
    Ok(findings)
}
