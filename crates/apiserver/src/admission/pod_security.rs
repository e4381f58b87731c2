//! Pod Security admission: a namespace's labels say which of the Pod Security Standards its pods must meet.
//!
//! It judges the object as it will be stored, so after every mutating webhook. The standards themselves
//! are in [`flyball_kinds::pod_security`].

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use flyball_api::{ApiError, ErrorCause, FieldErrors, ObjectKey};
use flyball_kinds::pod_security::{Level, Policy, Standard, check};
use futures::future::BoxFuture;
use serde_json::Value;

use super::{Admission, AdmissionResult, Operation, Review};
use crate::json::{at, containers};
use crate::registry::{NAMESPACES, PODS};
use crate::{Detail, Selection};

const AUDIT_VIOLATIONS: &str = "pod-security.kubernetes.io/audit-violations";
/// A few milliseconds of work, after which other requests get the thread.
const PODS_PER_YIELD: usize = 100;

pub struct PodSecurity;

impl Admission for PodSecurity {
    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(async {
            if review.operation == Operation::Delete {
                Ok(())
            } else if review.is(&NAMESPACES) {
                validate_namespace(review).await
            } else if review.is(&PODS) {
                validate_pod(review)
            } else {
                validate_workload(review);
                Ok(())
            }
        })
    }
}

fn validate_pod(review: &mut Review) -> AdmissionResult {
    if !matches!(review.subresource, "" | "ephemeralcontainers") {
        return Ok(());
    }
    let Some(policy) = policy_of_namespace(review) else { return Ok(()) };
    // A pod that is older than the policy can still be labelled, resized and released by its finalizers.
    if review.old.is_some_and(|old| images(old).eq(images(review.object))) {
        return Ok(());
    }
    let pod = &*review.object;
    if let Some(violation) = would_violate(policy.audit, pod) {
        review.audit.add(AUDIT_VIOLATIONS, violation);
    }
    if let Some(refusal) = policy.enforce.refusal(pod) {
        return Err(review.forbid(refusal).with_cause(ErrorCause::PodSecurity));
    }
    review.warnings.extend(would_violate(policy.warn, pod));
    Ok(())
}

/// A template is never refused, since a webhook may yet change the pods that are made from it.
fn validate_workload(review: &mut Review) {
    let path = match (review.resource.id.as_str(), review.subresource) {
        ("podtemplates", "") => "template",
        ("cronjobs.batch", "") => "spec.jobTemplate.spec.template",
        ("replicationcontrollers" | "replicasets.apps" | "deployments.apps", "")
        | ("statefulsets.apps" | "daemonsets.apps" | "jobs.batch", "") => "spec.template",
        _ => return,
    };
    let Some(policy) = policy_of_namespace(review) else { return };
    let template = at(review.object, path);
    if let Some(violation) = would_violate(policy.audit, template) {
        review.audit.add(AUDIT_VIOLATIONS, violation);
    }
    review.warnings.extend(would_violate(policy.warn, template));
}

async fn validate_namespace(review: &mut Review<'_>) -> AdmissionResult {
    let read = |namespace: &Value| Policy::parse(|key| namespace["metadata"]["labels"][key].as_str());
    let (old, old_errors) = read(review.old.unwrap_or(&Value::Null));
    let (new, new_errors) = read(review.object);
    // A bad label that is stored already does not hold up other changes.
    let mut errors = FieldErrors::default();
    errors.extend(new_errors.into_iter().filter(|error| !old_errors.contains(error)));
    errors.into_result().map_err(|errors| ApiError::invalid(review.resource, &review.key.name, errors))?;

    let (old, new) = (old.enforce, new.enforce);
    let may_be_stricter =
        new.level > old.level || (new.version != old.version && new.level > Level::Privileged);
    if review.operation == Operation::Update && may_be_stricter {
        warn_of_existing_pods(review, new).await;
    }
    Ok(())
}

/// Pods that fail the same checks share a warning.
async fn warn_of_existing_pods(review: &mut Review<'_>, standard: Standard) {
    let namespace = &review.key.name;
    let pods = review.cache.select(&Selection { namespace: namespace.clone(), ..Selection::all(PODS) });
    let mut by_checks = BTreeMap::<String, Vec<&str>>::new();
    for chunk in pods.chunks(PODS_PER_YIELD) {
        for pod in chunk {
            if let Some(violations) = check(standard, &pod.to_value(Detail::WithoutManagedFields)) {
                by_checks.entry(violations.checks()).or_default().push(&pod.key().name);
            }
        }
        tokio::task::yield_now().await;
    }
    if by_checks.is_empty() {
        return;
    }
    review.warnings.push(format!(
        "existing pods in namespace {namespace:?} violate the new PodSecurity enforce level \"{standard}\""
    ));
    let mut lines = Vec::from_iter(by_checks.iter().map(|(checks, pods)| match pods.len() - 1 {
        0 => format!("{}: {checks}", pods[0]),
        1 => format!("{} (and 1 other pod): {checks}", pods[0]),
        others => format!("{} (and {others} other pods): {checks}", pods[0]),
    }));
    lines.sort();
    review.warnings.extend(lines);
}

/// `None` if it allows everything in every mode.
fn policy_of_namespace(review: &Review) -> Option<Policy> {
    let key = ObjectKey::cluster_wide(review.key.namespace.clone());
    let namespace = review.cache.get(&NAMESPACES, &key)?;
    let policy = Policy::of_labels(namespace.labels());
    [policy.enforce, policy.audit, policy.warn]
        .iter()
        .any(|it| it.level > Level::Privileged)
        .then_some(policy)
}

fn images(pod: &Value) -> impl Iterator<Item = &Value> {
    containers(&pod["spec"]).map(|container| &container["image"])
}

fn would_violate(standard: Standard, pod: &Value) -> Option<String> {
    check(standard, pod).map(|violations| format!("would violate PodSecurity \"{standard}\": {violations}"))
}
