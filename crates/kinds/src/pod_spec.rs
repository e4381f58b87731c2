//! The spec of a pod, wherever it stands: in a Pod or in the template of a workload.

mod annotations;
mod container;
mod defaults;
mod env;
mod mounts;
mod network;
mod platform;
mod probe;
pub mod resources;
mod scheduling;
mod security;
#[cfg(test)]
mod tests;
mod volume;
pub mod volume_source;
mod warnings;

use flyball_api::names;

pub use self::{
    annotations::{APPARMOR_PREFIX, SECCOMP_POD, SECCOMP_PREFIX, apparmor_profile_of},
    container::is_sidecar,
    defaults::{drop_disabled_fields, set_defaults, stale_defaults, sync_service_account_fields},
    scheduling::{POD_AFFINITIES, PREFERRED, REQUIRED, validate_node_selector_term, validate_tolerations},
    warnings::warn,
};
use crate::Field;

pub const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

pub fn all_containers(spec: Field<'_>) -> impl Iterator<Item = Field<'_>> + Clone {
    CONTAINER_LISTS.into_iter().flat_map(move |list| spec.get(list).items())
}

pub fn validate_template(template: Field) {
    validate_template_with_claims(template, &[]);
}

/// `claims` name the volumes that a StatefulSet adds to each of its pods.
pub fn validate_template_with_claims(template: Field, claims: &[&str]) {
    template.at("metadata.labels").labels();
    template.at("metadata.annotations").annotations();
    template.at("spec.ephemeralContainers").forbidden("ephemeral containers not allowed in pod template");
    validate_with_claims(template, claims);
    annotations::validate_agreement_with_fields(template);
}

pub fn validate_pod(pod: Field) {
    validate_with_claims(pod, &[]);
    volume::validate_for_pod(pod);
    for image in all_containers(pod.get("spec")).map(|container| container.get("image")) {
        image.must(image.str().trim() == image.str(), "must not have leading or trailing whitespace");
    }
}

pub fn validate_new_pod(pod: Field) {
    let spec = pod.get("spec");
    spec.get("ephemeralContainers")
        .forbidden("cannot be set on create; use the ephemeralcontainers subresource");
    if spec.has("schedulingGates") {
        spec.get("nodeName").forbidden("cannot be set until all schedulingGates have been cleared");
    }
    annotations::validate_agreement_with_fields(pod);
}

fn validate_with_claims(pod: Field, claims: &[&str]) {
    let spec = pod.get("spec");
    annotations::validate(pod);
    let volumes = volume::validate_all(spec.get("volumes"), claims);
    container::validate_all(spec, &volumes);
    resources::validate_pod_level(spec);
    network::validate(spec);
    scheduling::validate(spec);
    security::validate_pod_level(spec);
    platform::validate(spec);

    spec.get("restartPolicy").required().one_of(&["Always", "OnFailure", "Never"]);
    spec.get("activeDeadlineSeconds").in_range(1..=i32::MAX.into());
    for name in ["serviceAccountName", "nodeName", "priorityClassName", "runtimeClassName"] {
        spec.get(name).format(names::dns_subdomain);
    }
    for gate in spec.get("readinessGates").items() {
        gate.get("conditionType").format(names::qualified_name);
    }
}
