//! The annotations of a pod that have a meaning, most of them older forms of fields.

use std::collections::HashSet;

use flyball_api::{
    names::FormatResult,
    well_known::annotations::{MIRROR_POD, POD_DELETION_COST},
};
use serde_json::{Value, json};

use super::{all_containers, security::MAX_PATH_BYTES, validate_tolerations};
use crate::{Document, Field, formats};

pub const APPARMOR_PREFIX: &str = "container.apparmor.security.beta.kubernetes.io/";
pub const SECCOMP_POD: &str = "seccomp.security.alpha.kubernetes.io/pod";
pub const SECCOMP_PREFIX: &str = "container.seccomp.security.alpha.kubernetes.io/";
const TOLERATIONS: &str = "scheduler.alpha.kubernetes.io/tolerations";

pub fn validate(pod: Field) {
    let Some(annotations) = pod.at("metadata.annotations").present() else { return };
    let spec = pod.get("spec");
    let containers: HashSet<_> = all_containers(spec).map(|container| container.get("name").str()).collect();
    for (key, value) in annotations.entries() {
        if key == SECCOMP_POD || key.starts_with(SECCOMP_PREFIX) {
            value.format(seccomp_profile);
        } else if let Some(container) = key.strip_prefix(APPARMOR_PREFIX) {
            value.must(containers.contains(container), "container not found").must(
                value.is_empty() || apparmor_profile_of(value.str()).is_some(),
                "invalid AppArmor profile name",
            );
        }
    }
    annotations
        .key(MIRROR_POD)
        .must(spec.has("nodeName"), "must set spec.nodeName if mirror pod annotation is set");
    annotations.key(POD_DELETION_COST).format(deletion_cost);
    annotations.key(TOLERATIONS).unless_zero().format(tolerations);
}

/// A profile that is given both as an annotation and as a field must be the same in both.
pub fn validate_agreement_with_fields(pod: Field) {
    let Some(annotations) = pod.at("metadata.annotations").present() else { return };
    let agree = |field: Field, key: &str, read: fn(&str) -> Option<Value>| {
        if let Some(annotation) = annotations.key(key).as_str()
            && read(annotation).as_ref() != Some(field.value())
        {
            field.forbidden(format_args!("must match the annotation {key}"));
        }
    };
    let pod_context = pod.at("spec.securityContext");
    agree(pod_context.get("seccompProfile"), SECCOMP_POD, seccomp_profile_of);
    for container in all_containers(pod.get("spec")) {
        let (name, context) = (container.get("name").str(), container.get("securityContext"));
        agree(context.get("seccompProfile"), &format!("{SECCOMP_PREFIX}{name}"), seccomp_profile_of);
        let apparmor = context.get("appArmorProfile").present().unwrap_or(pod_context.get("appArmorProfile"));
        agree(apparmor, &format!("{APPARMOR_PREFIX}{name}"), apparmor_profile_of);
    }
}

/// The field that says what this annotation says.
pub fn apparmor_profile_of(annotation: &str) -> Option<Value> {
    match annotation {
        "runtime/default" => Some(json!({"type": "RuntimeDefault"})),
        "unconfined" => Some(json!({"type": "Unconfined"})),
        _ if annotation.len() > "localhost/".len() + MAX_PATH_BYTES => None,
        _ => Some(json!({"type": "Localhost", "localhostProfile": annotation.strip_prefix("localhost/")?})),
    }
}

fn seccomp_profile_of(annotation: &str) -> Option<Value> {
    apparmor_profile_of(if annotation == "docker/default" { "runtime/default" } else { annotation })
}

fn seccomp_profile(annotation: &str) -> FormatResult {
    formats::require(seccomp_profile_of(annotation).is_some(), "must be a valid seccomp profile")?;
    annotation.strip_prefix("localhost/").map_or(Ok(()), formats::descending_path)
}

fn deletion_cost(text: &str) -> FormatResult {
    let is_plain = text == "0" || !text.starts_with(['+', '0']);
    formats::require(is_plain && text.parse::<i32>().is_ok(), "must be a 32bit integer")
}

fn tolerations(text: &str) -> FormatResult {
    const EXPECTED: &str = "must be a JSON list of valid tolerations";
    let list = formats::json(text).filter(|list| list.is_array() || list.is_null()).ok_or(EXPECTED)?;
    let document = Document::new(&list);
    validate_tolerations(document.root());
    formats::require(document.into_errors().is_empty(), EXPECTED)
}
