//! Applies a namespace's LimitRanges to its pods and claims. The rules are in [`flyball_api::limit_range`].

use flyball_api::kinds::{LimitRange, PodSpecView, Requirements};
use flyball_api::{ApiError, ErrorCause, Resources, limit_range::Limits};
use flyball_kinds::Edit;
use serde::Deserialize;

use super::{AdmissionResult, Review};
use crate::json::text;
use crate::registry::{PODS, VOLUME_CLAIMS};

/// Tells the pod's readers which amounts were filled in.
const ANNOTATION: &str = "kubernetes.io/limit-ranger";

pub fn fill_defaults(review: &mut Review) -> AdmissionResult {
    if !review.creates(&PODS) {
        return Ok(());
    }
    let Requirements { requests, limits } = limits(review)?.container_defaults();
    let mut notes = Vec::new();
    for (list, role) in [("spec.containers", "container"), ("spec.initContainers", "init container")] {
        for container in review.object.each_mut(list) {
            for (defaults, path, noun) in
                [(&requests, "resources.requests", "request"), (&limits, "resources.limits", "limit")]
            {
                let mut filled = Vec::new();
                for (resource, amount) in defaults.iter() {
                    if container.ensure(path)[resource.as_str()].is_null() {
                        container.ensure(path).set(resource, amount.to_string());
                        filled.push(resource.as_str());
                    }
                }
                if !filled.is_empty() {
                    let name = text(&container["name"]);
                    notes.push(format!("{} {noun} for {role} {name}", filled.join(", ")));
                }
            }
        }
    }
    if !notes.is_empty() {
        let note = format!("LimitRanger plugin set: {}", notes.join("; "));
        review.object.ensure("metadata.annotations").set(ANNOTATION, note);
    }
    Ok(())
}

pub fn enforce(review: &mut Review) -> AdmissionResult {
    let is_pod = review.creates(&PODS) || (review.is(&PODS) && review.subresource == "resize");
    // A claim that a newer LimitRange rules out must still be able to bind and to have its finalizers removed.
    let is_claim = review.writes(&VOLUME_CLAIMS)
        && review.old.is_none_or(|old| old["spec"]["resources"] != review.object["spec"]["resources"]);
    if !is_pod && !is_claim {
        return Ok(());
    }
    let (spec, limits) = (&review.object["spec"], limits(review)?);
    let violations = if limits.is_empty() {
        Vec::new()
    } else if is_pod {
        limits.pod_violations(&PodSpecView::deserialize(spec).unwrap_or_default())
    } else {
        limits.claim_violations(Resources::deserialize(&spec["resources"]["requests"]).unwrap_or_default())
    };
    let refusal = match &violations[..] {
        [] => return Ok(()),
        [only] => review.forbid(only),
        several => review.forbid(format_args!("[{}]", several.join(", "))),
    };
    Err(refusal.with_cause(ErrorCause::LimitRange))
}

fn limits(review: &Review) -> Result<Limits, ApiError> {
    Ok(Limits::of(&review.in_namespace::<LimitRange>()?))
}
