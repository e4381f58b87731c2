//! A namespace's LimitRanges: default resources for containers, and bounds on containers, pods and claims.

use flyball_api::kinds::PodSpecView;
use flyball_api::{Quantity, ResourceId, Resources};
use flyball_kinds::Edit;
use serde::Deserialize;
use serde_json::Value;

use super::{Review, Verdict};
use crate::Selection;
use crate::json::{items, text};
use crate::registry::{PODS, VOLUME_CLAIMS};

const LIMIT_RANGES: ResourceId = ResourceId::from_static("limitranges");
const NOTE: &str = "kubernetes.io/limit-ranger";
/// The most that a refusal names for one limit.
const MAX_BREACHES: usize = 16;

pub fn fill_defaults(review: &mut Review) -> Verdict {
    if !review.creates(&PODS) {
        return Ok(());
    }
    let limits = limits_in_force(review);
    let mut notes = Vec::new();
    for (list, role) in [("spec.containers", "container"), ("spec.initContainers", "init container")] {
        for container in review.object.each_mut(list) {
            for (source, side, noun) in [
                ("defaultRequest", "resources.requests", "request"),
                ("default", "resources.limits", "limit"),
            ] {
                let for_containers = limits.iter().filter(|limit| limit["type"] == "Container");
                let mut filled = Vec::new();
                for (resource, amount) in
                    for_containers.filter_map(|limit| limit[source].as_object()).flatten()
                {
                    if container.ensure(side)[resource].is_null() {
                        container.ensure(side).set(resource, amount.clone());
                        filled.push(resource.as_str());
                    }
                }
                if !filled.is_empty() {
                    notes.push(format!(
                        "{} {noun} for {role} {}",
                        filled.join(", "),
                        text(&container["name"])
                    ));
                }
            }
        }
    }
    if !notes.is_empty() {
        review
            .object
            .ensure("metadata.annotations")
            .set(NOTE, format!("LimitRanger plugin set: {}", notes.join("; ")));
    }
    Ok(())
}

pub fn enforce(review: &mut Review) -> Verdict {
    let is_pod = review.creates(&PODS) || (review.is(&PODS) && review.subresource == "resize");
    // A claim that a newer LimitRange rules out must still be able to bind and to shed its finalizers.
    let is_claim = review.writes(&VOLUME_CLAIMS)
        && review.old.is_none_or(|old| old["spec"]["resources"] != review.object["spec"]["resources"]);
    if !is_pod && !is_claim {
        return Ok(());
    }
    let (spec, mut breaches) = (&review.object["spec"], Vec::new());
    for limit in limits_in_force(review) {
        let containers = items(&spec["containers"]).iter().chain(items(&spec["initContainers"]));
        let usages = match text(&limit["type"]) {
            "Container" if is_pod => containers.map(Usage::of).collect(),
            "Pod" if is_pod => vec![Usage::of_pod(spec)],
            "PersistentVolumeClaim" if is_claim => vec![Usage::of_claim(spec)],
            _ => Vec::new(),
        };
        breaches.extend(usages.iter().flat_map(|usage| usage.breaches(&limit)).take(MAX_BREACHES));
    }
    match &breaches[..] {
        [] => Ok(()),
        [only] => Err(review.forbid(only)),
        several => Err(review.forbid(format_args!("[{}]", several.join(", ")))),
    }
}

fn limits_in_force(review: &Review) -> Vec<Value> {
    let ranges =
        review.all(&Selection { namespace: review.key.namespace.clone(), ..Selection::all(LIMIT_RANGES) });
    ranges.iter().flat_map(|range| items(&range["spec"]["limits"])).cloned().collect()
}

fn amounts(list: &Value) -> Resources {
    Resources::deserialize(list).unwrap_or_default()
}

struct Usage {
    requests: Resources,
    limits: Resources,
}

impl Usage {
    fn of(holder: &Value) -> Self {
        Self {
            requests: amounts(&holder["resources"]["requests"]),
            limits: amounts(&holder["resources"]["limits"]),
        }
    }

    /// A claim's request is all that it will get.
    fn of_claim(spec: &Value) -> Self {
        let Self { requests, .. } = Self::of(spec);
        Self { limits: requests.clone(), requests }
    }

    fn of_pod(spec: &Value) -> Self {
        let spec = PodSpecView::deserialize(spec).unwrap_or_default();
        Self { requests: spec.requests(), limits: spec.limits() }
    }

    fn breaches(&self, limit: &Value) -> Vec<String> {
        let (subject, mut breaches) = (text(&limit["type"]), Vec::new());
        let sides =
            |resource: &str| (self.requests.get(resource).copied(), self.limits.get(resource).copied());
        for (resource, &min) in amounts(&limit["min"]).iter() {
            let rule = format!("minimum {resource} usage per {subject} is {min}");
            breaches.extend(match sides(resource) {
                (None, _) => Some(format!("{rule}, but no request is specified")),
                (Some(request), _) if request < min => Some(format!("{rule}, but request is {request}")),
                (_, limit) => {
                    limit.filter(|&limit| limit < min).map(|limit| format!("{rule}, but limit is {limit}"))
                }
            });
        }
        for (resource, &max) in amounts(&limit["max"]).iter() {
            let rule = format!("maximum {resource} usage per {subject} is {max}");
            breaches.extend(match sides(resource) {
                (_, None) => Some(format!("{rule}, but no limit is specified")),
                (Some(request), _) if request > max => Some(format!("{rule}, but request is {request}")),
                (_, limit) => {
                    limit.filter(|&limit| limit > max).map(|limit| format!("{rule}, but limit is {limit}"))
                }
            });
        }
        for (resource, &max) in amounts(&limit["maxLimitRequestRatio"]).iter() {
            let rule = format!("{resource} max limit to request ratio per {subject} is {max}");
            let (request, limit) = (self.requests.amount(resource), self.limits.amount(resource));
            if request.is_zero() || limit.is_zero() {
                breaches.push(format!("{rule}, but the request or the limit is missing or 0"));
            } else if exceeds_ratio(limit, request, max) {
                breaches.push(format!("{rule}, but limit is {limit} and request is {request}"));
            }
        }
        breaches
    }
}

fn exceeds_ratio(limit: Quantity, request: Quantity, ratio: Quantity) -> bool {
    i128::from(limit.millis()) * 1000 > i128::from(request.millis()) * i128::from(ratio.millis())
}
