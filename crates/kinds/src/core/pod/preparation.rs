//! What the server fills in for a pod but not for a template.

use flyball_api::names;
use serde_json::{Value, json};

use crate::{
    Document, Edit,
    pod_spec::{self, APPARMOR_PREFIX, POD_AFFINITIES, PREFERRED, REQUIRED, resources},
};

pub fn set_defaults(spec: &mut Value) {
    pod_spec::set_defaults(spec);
    spec.or_insert("enableServiceLinks", true);
    if spec["terminationGracePeriodSeconds"].as_i64() < Some(0) {
        spec.set("terminationGracePeriodSeconds", 1);
    }
    let is_on_host_network = spec["hostNetwork"] == true;
    for list in ["initContainers", "containers"] {
        for container in spec.each_mut(list) {
            container.at_mut("resources").into_iter().for_each(request_the_limits);
            for port in
                container.each_mut("ports").filter(|port| is_on_host_network && port["containerPort"] != 0)
            {
                port.or_insert("hostPort", port["containerPort"].clone());
            }
        }
    }
    set_pod_level_defaults(spec);
}

/// The last changes to a new pod, after admission.
pub fn complete(pod: &mut Value) {
    let metadata = pod["metadata"].clone();
    let spec = pod.ensure("spec");
    pod_spec::sync_service_account_fields(spec);
    for constraint in spec.each_mut("topologySpreadConstraints") {
        narrow_selector(constraint, &metadata["labels"]);
    }
    for path in POD_AFFINITIES {
        let Some(affinity) = spec.at_mut(path) else { continue };
        affinity.each_mut(REQUIRED).for_each(|term| narrow_selector(term, &metadata["labels"]));
        for term in affinity.each_mut(PREFERRED).filter_map(|weighted| weighted.at_mut("podAffinityTerm")) {
            narrow_selector(term, &metadata["labels"]);
        }
    }
    adopt_apparmor_annotations(spec, &metadata["annotations"]);
}

fn request_the_limits(requirements: &mut Value) {
    let Value::Object(limits) = requirements["limits"].clone() else { return };
    for (name, limit) in limits {
        requirements.ensure("requests").or_insert(&name, limit);
    }
}

/// A pod that limits itself as a whole requests what its containers do, or else its limits.
fn set_pod_level_defaults(spec: &mut Value) {
    let mut own = spec["resources"].clone();
    if own["limits"].is_null() && own["requests"].is_null() {
        return;
    }
    let document = Document::new(spec);
    for (name, total) in resources::peak(document.root(), "limits") {
        if name.starts_with(resources::HUGE_PAGES) && own["requests"][name].is_null() {
            own.ensure("limits").or_insert(name, total.to_string());
        }
    }
    if !own["limits"].is_null() {
        for (name, total) in resources::peak(document.root(), "requests") {
            if matches!(name, "cpu" | "memory") {
                own.ensure("requests").or_insert(name, total.to_string());
            }
        }
        request_the_limits(&mut own);
    }
    spec.set("resources", own);
}

/// Turns `matchLabelKeys` and `mismatchLabelKeys` into expressions on the values that this pod has.
fn narrow_selector(term: &mut Value, labels: &Value) {
    let mut added = Vec::new();
    for (list, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
        for key in term[list].as_array().into_iter().flatten().filter_map(Value::as_str) {
            let value = labels[key].as_str().filter(|value| value.len() <= names::LABEL_MAX);
            added.extend(value.map(|value| json!({"key": key, "operator": operator, "values": [value]})));
        }
    }
    if let Some(selector) = term.at_mut("labelSelector").filter(|_| !added.is_empty())
        && let Value::Array(expressions) =
            &mut selector.or_insert("matchExpressions", json!([]))["matchExpressions"]
    {
        expressions.append(&mut added);
    }
}

fn adopt_apparmor_annotations(spec: &mut Value, annotations: &Value) {
    if annotations.is_null() || spec["os"]["name"] == "windows" {
        return;
    }
    let of_pod = spec["securityContext"]["appArmorProfile"].clone();
    for list in pod_spec::CONTAINER_LISTS {
        for container in spec.each_mut(list) {
            let key = format!("{APPARMOR_PREFIX}{}", container["name"].as_str().unwrap_or_default());
            let profile = annotations[key].as_str().and_then(pod_spec::apparmor_profile_of);
            if let Some(profile) =
                profile.filter(|profile| *profile != of_pod && profile["localhostProfile"] != "")
            {
                container.ensure("securityContext").or_insert("appArmorProfile", profile);
            }
        }
    }
}
