//! What is valid in a pod but will not do what its author means: because Flyball does not act on it,
//! because it is deprecated, or because it looks like a mistake.

use std::collections::HashSet;

use flyball_api::placement::{ARCH_LABEL, OS_LABEL, REGION_LABEL, ZONE_LABEL};

use super::{
    all_containers,
    annotations::{APPARMOR_PREFIX, SECCOMP_POD, SECCOMP_PREFIX},
    platform, scheduling, volume_source,
};
use crate::Field;

const DEPRECATED_NODE_LABELS: [(&str, &str); 6] = [
    ("beta.kubernetes.io/arch", ARCH_LABEL),
    ("beta.kubernetes.io/os", OS_LABEL),
    ("beta.kubernetes.io/instance-type", "node.kubernetes.io/instance-type"),
    ("failure-domain.beta.kubernetes.io/region", REGION_LABEL),
    ("failure-domain.beta.kubernetes.io/zone", ZONE_LABEL),
    ("node-role.kubernetes.io/master", "node-role.kubernetes.io/control-plane"),
];

/// `pod` is a Pod or a template.
pub fn warn(pod: Field) {
    let spec = pod.get("spec");
    warn_of_the_unsupported(spec);
    warn_of_annotations(pod.at("metadata.annotations"));
    warn_of_placement(spec);
    warn_of_ports(spec);
    all_containers(spec).for_each(warn_of_container);
    warn_of_repeats(spec.get("imagePullSecrets"), "name");
    warn_of_repeats(spec.get("hostAliases"), "ip");
    for secret in spec.get("imagePullSecrets").items().filter(|secret| !secret.has("name")) {
        secret.get("name").warn("invalid empty name");
    }
    if spec.get("terminationGracePeriodSeconds").int() < 0 {
        spec.get("terminationGracePeriodSeconds").warn("a negative value counts as 1");
    }
}

fn warn_of_the_unsupported(spec: Field) {
    for volume in spec.get("volumes").items() {
        volume_source::warn(volume);
        if let Some(repository) = volume.get("gitRepo").present() {
            repository
                .warn("stored, but Flyball cannot mount it; clone into an emptyDir from an init container");
        }
    }
    if let Some(claims) = spec.get("resourceClaims").present() {
        claims.warn("stored, but Flyball has no dynamic resource allocation and assigns no devices");
    }
    let os = spec.at("os.name").present().filter(|name| name.str() == "windows");
    for field in platform::windows_options(spec).chain(os) {
        field.warn("stored, but Flyball has no Windows nodes");
    }
}

fn warn_of_annotations(annotations: Field) {
    for (key, annotation) in annotations.entries() {
        if key == SECCOMP_POD || key.starts_with(SECCOMP_PREFIX) {
            annotation.warn(r#"has no effect; use the "seccompProfile" field instead"#);
        } else if key.starts_with(APPARMOR_PREFIX) {
            annotation.warn(r#"deprecated; use the "appArmorProfile" field instead"#);
        } else if key == "scheduler.alpha.kubernetes.io/critical-pod" {
            annotation.warn(r#"has no effect; use the "priorityClassName" field instead"#);
        }
    }
}

fn warn_of_placement(spec: Field) {
    let node_affinity = spec.at("affinity.nodeAffinity");
    let required =
        node_affinity.at("requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms").items();
    let preferred = node_affinity.get("preferredDuringSchedulingIgnoredDuringExecution").items();
    let terms = required.chain(preferred.map(|weighted| weighted.get("preference")));
    let spread = spec.get("topologySpreadConstraints").items();
    let keys =
        terms.flat_map(|term| term.get("matchExpressions").items()).map(|expression| expression.get("key"));
    let keys = keys.chain(spread.clone().map(|constraint| constraint.get("topologyKey")));
    for (label, field) in spec.get("nodeSelector").entries().chain(keys.map(|key| (key.str(), key))) {
        if let Some((_, successor)) =
            DEPRECATED_NODE_LABELS.iter().find(|(deprecated, _)| *deprecated == label)
        {
            field.warn(format_args!("{label} is deprecated; use {successor:?} instead"));
        }
    }
    for term in spread.chain(scheduling::pod_affinity_terms(spec)).filter(|term| !term.has("labelSelector")) {
        term.get("labelSelector").warn("a null labelSelector results in matching no pod");
    }
}

fn warn_of_ports(spec: Field) {
    let (mut numbers, mut names) = (HashSet::new(), HashSet::new());
    for port in all_containers(spec).flat_map(|container| container.get("ports").items()) {
        let [number, host_port] = ["containerPort", "hostPort"].map(|name| port.get(name).int());
        if !numbers.insert((number, host_port, port.get("protocol").str(), port.get("hostIP").str())) {
            port.warn("duplicate port definition");
        }
        if port.has("name") && !names.insert(port.get("name").str()) {
            port.warn("duplicate port name; Services and probes will find only the first");
        }
        if port.has("hostIP") && host_port == 0 {
            port.warn("hostIP set without hostPort");
        }
    }
}

fn warn_of_container(container: Field) {
    for list in [container.at("resources.limits"), container.at("resources.requests")] {
        for amount in [list.key("memory"), list.key("ephemeral-storage")] {
            if amount.quantity().is_some_and(|bytes| !bytes.is_whole()) {
                amount.warn(format_args!(
                    "fractional byte value {:?} is invalid, must be an integer",
                    amount.str()
                ));
            }
        }
    }
    // A variable may be redefined on purpose, in terms of itself or after another one has read it.
    let mut unread = HashSet::new();
    for variable in container.get("env").items() {
        for reference in
            variable.get("value").str().split("$(").skip(1).filter_map(|rest| rest.split_once(')'))
        {
            unread.remove(reference.0);
        }
        let name = variable.get("name").str();
        if !unread.insert(name) {
            variable.warn(format_args!(
                "hides previous definition of {name:?}, which may be dropped when using apply"
            ));
        }
    }
}

fn warn_of_repeats<'a>(list: Field<'a>, key: &'a str) {
    let mut seen = HashSet::new();
    for field in list.items().map(|item| item.get(key)).filter(|field| !seen.insert(field.str())) {
        field.warn(format_args!("duplicate {key} {:?}", field.str()));
    }
}
