//! `pods/resize`: changing the CPU and memory of containers in place.

use serde_json::Value;

use super::status::qos_class;
use crate::{Edit, Field, pod_spec::is_sidecar};

const LISTS: [&str; 2] = ["containers", "initContainers"];

/// Takes over the resources, or a whole list that no longer lines up, which [`validate`] then refuses.
pub fn copy_resources(spec: &mut Value, sent: &Value) {
    for list in LISTS {
        let wanted = sent[list].as_array().map_or(&[][..], Vec::as_slice);
        if !spec
            .each_mut(list)
            .map(|container| &container["name"])
            .eq(wanted.iter().map(|other| &other["name"]))
        {
            spec.copy_from(sent, list);
        }
        for (container, wanted) in spec.each_mut(list).zip(wanted) {
            container.copy_from(wanted, "resources").copy_from(wanted, "resizePolicy");
        }
    }
}

pub fn validate(pod: Field, old: Field) {
    let spec = pod.get("spec");
    if let Some(why) = why_not_resizable(old) {
        return spec.forbid(why);
    }
    if qos_class(spec) != qos_class(old.get("spec")) {
        spec.forbid("Pod QOS Class may not change as a result of resizing");
    }
    for list in LISTS {
        let (containers, before) = (spec.get(list).items(), old.get("spec").get(list).items());
        if !containers.clone().map(|now| now.get("name")).eq(before.clone().map(|then| then.get("name"))) {
            return spec
                .get(list)
                .forbid("containers may not be added, removed, renamed or reordered on resize");
        }
        for (now, then) in containers.zip(before) {
            if list == "containers" || is_sidecar(now) {
                validate_change(now.get("resources"), then.get("resources"));
            } else if now != then {
                now.forbid("resources for non-sidecar init containers are immutable");
            }
        }
    }
}

fn why_not_resizable(pod: Field) -> Option<&'static str> {
    let running =
        pod.at("status.containerStatuses").items().find(|status| status.at("state.running").is_set());
    // A node shows that it can resize by reporting resources. Ours leave them out for a pod that has none, and for
    // a simulated container.
    let lacks_support = |status: Field| {
        !status.has("resources")
            && !status.get("containerID").str().starts_with("simulated://")
            && qos_class(pod.get("spec")) != "BestEffort"
    };
    if pod.at("spec.os.name").str() == "windows" {
        Some("windows pods cannot be resized")
    } else if !pod.at("spec.resources").is_empty() {
        Some("pods with pod-level resources cannot be resized")
    } else if running.is_some_and(lacks_support) {
        Some("Pod running on node without support for resize")
    } else {
        None
    }
}

fn validate_change(now: Field, then: Field) {
    now.get("claims").immutable(then.get("claims"));
    for list in ["requests", "limits"] {
        let (now, then) = (now.get(list), then.get(list));
        for (name, _) in now.entries().chain(then.entries()) {
            if !now.key(name).is_set() {
                now.forbid(format_args!("resource {list} cannot be removed"));
            } else if !matches!(name, "cpu" | "memory")
                && now.key(name).quantity() != then.key(name).quantity()
            {
                now.key(name).forbid("only cpu and memory resources are mutable");
            }
        }
    }
}
