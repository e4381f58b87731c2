//! What a namespace's LimitRanges mean: default resources for containers, and bounds on containers, pods and
//! claims. The API server enforces these rules, and `why` predicts with them.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::kinds::{LimitRange, PodSpecView, Requirements, null_as_default};
use crate::{Quantity, Resources};

/// The most violations that are reported for one limit, so that a refusal stays readable.
const MAX_VIOLATIONS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LimitRangeSpec {
    #[serde(deserialize_with = "null_as_default")]
    limits: Vec<Limit>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Limit {
    #[serde(rename = "type")]
    type_: SmolStr,
    min: Resources,
    max: Resources,
    default: Resources,
    default_request: Resources,
    max_limit_request_ratio: Resources,
}

/// The limits of all the LimitRanges of one namespace.
pub struct Limits(Vec<Limit>);

impl Limits {
    pub fn of<'a>(ranges: impl IntoIterator<Item = &'a LimitRange>) -> Self {
        Self(ranges.into_iter().flat_map(|range| &range.spec.limits).cloned().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What a container gets for each amount that it leaves out. Of several defaults, the first wins.
    pub fn container_defaults(&self) -> Requirements {
        let mut defaults = Requirements::default();
        for limit in self.0.iter().filter(|limit| limit.type_ == "Container") {
            fill(&mut defaults.requests, &limit.default_request);
            fill(&mut defaults.limits, &limit.default);
        }
        defaults
    }

    /// Gives a template's containers the amounts that their pods will have. A request that is left out is
    /// the container's own limit, and only without one the namespace's default.
    pub fn fill_defaults(&self, spec: &mut PodSpecView) {
        let defaults = self.container_defaults();
        for container in spec.containers.iter_mut().chain(&mut spec.init_containers) {
            let Requirements { requests, limits } = &mut container.resources;
            fill(requests, limits);
            fill(requests, &defaults.requests);
            fill(limits, &defaults.limits);
        }
    }

    /// A sentence for each bound that the pod or one of its containers violates.
    pub fn pod_violations(&self, spec: &PodSpecView) -> Vec<String> {
        let pod = Requirements { requests: spec.requests(), limits: spec.limits() };
        let containers = spec.containers.iter().chain(&spec.init_containers);
        let containers = containers.map(|container| ("Container", &container.resources));
        self.violations(&Vec::from_iter(containers.chain([("Pod", &pod)])))
    }

    /// A claim gets no more than it requests, so its request also counts as its limit.
    pub fn claim_violations(&self, requests: Resources) -> Vec<String> {
        self.violations(&[("PersistentVolumeClaim", &Requirements { limits: requests.clone(), requests })])
    }

    /// Each of `subjects` comes with the type of the limits that apply to it.
    fn violations(&self, subjects: &[(&str, &Requirements)]) -> Vec<String> {
        let mut violations = Vec::new();
        for limit in &self.0 {
            let bounded = subjects.iter().filter(|(type_, _)| *type_ == limit.type_);
            violations
                .extend(bounded.flat_map(|(_, amounts)| limit.violations(amounts)).take(MAX_VIOLATIONS));
        }
        violations
    }
}

impl Limit {
    fn violations(&self, Requirements { requests, limits }: &Requirements) -> Vec<String> {
        let (subject, mut violations) = (&self.type_, Vec::new());
        for (resource, min) in self.min.iter() {
            let rule = format!("minimum {resource} usage per {subject} is {min}");
            violations.extend(match (requests.get(resource), limits.get(resource)) {
                (None, _) => Some(format!("{rule}, but no request is specified")),
                (Some(request), _) if request < min => Some(format!("{rule}, but request is {request}")),
                (_, Some(limit)) if limit < min => Some(format!("{rule}, but limit is {limit}")),
                _ => None,
            });
        }
        for (resource, max) in self.max.iter() {
            let rule = format!("maximum {resource} usage per {subject} is {max}");
            violations.extend(match (requests.get(resource), limits.get(resource)) {
                (_, None) => Some(format!("{rule}, but no limit is specified")),
                (Some(request), _) if request > max => Some(format!("{rule}, but request is {request}")),
                (_, Some(limit)) if limit > max => Some(format!("{rule}, but limit is {limit}")),
                _ => None,
            });
        }
        for (resource, &max) in self.max_limit_request_ratio.iter() {
            let rule = format!("{resource} max limit to request ratio per {subject} is {max}");
            let (request, limit) = (requests.amount(resource), limits.amount(resource));
            if request.is_zero() || limit.is_zero() {
                violations.push(format!("{rule}, but the request or the limit is missing or 0"));
            } else if exceeds_ratio(limit, request, max) {
                violations.push(format!("{rule}, but limit is {limit} and request is {request}"));
            }
        }
        violations
    }
}

fn fill(amounts: &mut Resources, defaults: &Resources) {
    for (name, &default) in defaults.iter() {
        if !amounts.contains_key(name) {
            amounts.insert(name.clone(), default);
        }
    }
}

fn exceeds_ratio(limit: Quantity, request: Quantity, ratio: Quantity) -> bool {
    i128::from(limit.millis()) * 1000 > i128::from(request.millis()) * i128::from(ratio.millis())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Kind, kinds::PodView};

    #[test]
    fn a_request_comes_from_the_own_limit_and_then_from_the_first_default() {
        let range = |cpu| {
            let amounts = json!({"cpu": cpu, "memory": "1Mi"});
            let limit = json!({"type": "Container", "default": amounts, "defaultRequest": amounts});
            LimitRange::decode(&json!({"spec": {"limits": [limit]}}).to_string()).unwrap()
        };
        let pod = json!({"spec": {"containers": [{"resources": {"limits": {"memory": "5Mi"}}}]}});
        let mut spec = PodView::decode(&pod.to_string()).unwrap().spec;
        Limits::of(&[range("1"), range("2")]).fill_defaults(&mut spec);
        let filled = json!({"cpu": "1", "memory": "5Mi"});
        assert_eq!(json!(spec.containers[0].resources), json!({"requests": filled, "limits": filled}));
    }
}
