//! The defaults of a pod's spec, and the fields that Kubernetes 1.34 keeps behind closed feature gates.

use std::{collections::HashSet, sync::LazyLock};

use regex::Regex;
use serde_json::{Value, json};

use super::{CONTAINER_LISTS, resources, volume};
use crate::Edit;

pub fn set_defaults(spec: &mut Value) {
    spec.or_replace_zero("dnsPolicy", "ClusterFirst")
        .or_replace_zero("restartPolicy", "Always")
        .or_replace_zero("schedulerName", "default-scheduler")
        .or_insert("securityContext", json!({}))
        .or_insert("terminationGracePeriodSeconds", 30);
    sync_service_account_fields(spec);
    for list in ["overhead", "resources.limits", "resources.requests"] {
        resources::round_to_millis(spec, list);
    }
    for list in CONTAINER_LISTS {
        spec.each_mut(list).for_each(set_container_defaults);
    }
    spec.each_mut("volumes").for_each(volume::set_defaults);
}

/// `serviceAccount` is an older name of `serviceAccountName`, which wins if they differ.
pub fn sync_service_account_fields(spec: &mut Value) {
    spec.or_insert("serviceAccountName", spec["serviceAccount"].clone());
    spec.set("serviceAccount", spec["serviceAccountName"].clone());
}

/// See [`Rules::stale_defaults`](crate::Rules::stale_defaults). `pointer` leads to the spec of a pod template.
pub fn stale_defaults(new: &Value, old: &Value, pointer: &str) -> Vec<String> {
    let Some((new, old)) = new.pointer(pointer).zip(old.pointer(pointer)) else { return Vec::new() };
    let mut stale = Vec::new();
    let has_changed = |field: &str| new[field] != old[field];
    match (has_changed("serviceAccountName"), has_changed("serviceAccount")) {
        (true, false) => stale.push(format!("{pointer}/serviceAccount")),
        // Whoever only drops the deprecated spelling means to keep the account.
        (false, true) if !new["serviceAccount"].is_null() => {
            stale.push(format!("{pointer}/serviceAccountName"))
        }
        _ => {}
    }
    for (index, volume) in new["volumes"].as_array().into_iter().flatten().enumerate() {
        let mut fields = volume.as_object().into_iter().flatten();
        if volume["emptyDir"] == json!({}) && fields.any(|(field, _)| field != "name" && field != "emptyDir")
        {
            stale.push(format!("{pointer}/volumes/{index}/emptyDir"));
        }
    }
    stale
}

pub fn drop_disabled_fields(spec: &mut Value) {
    spec.unset("hostnameOverride");
    drop_image_volumes(spec);
    for volume in spec.each_mut("volumes") {
        for source in volume.each_mut("projected.sources") {
            source.unset("clusterTrustBundle");
            source.unset("podCertificate");
        }
    }
    for list in CONTAINER_LISTS {
        for container in spec.each_mut(list) {
            container.unset("restartPolicyRules");
            if list != "initContainers" || container["restartPolicy"] != "Always" {
                container.unset("restartPolicy");
            }
            if container.unset("lifecycle.stopSignal").is_some() && container["lifecycle"] == json!({}) {
                container.unset("lifecycle");
            }
            container.each_mut("env").for_each(|variable| _ = variable.unset("valueFrom.fileKeyRef"));
        }
    }
}

/// The whole volume is removed, and its mounts too.
fn drop_image_volumes(spec: &mut Value) {
    let images = spec.each_mut("volumes").filter(|volume| !volume["image"].is_null());
    let names: HashSet<_> = images.map(|volume| volume["name"].clone()).collect();
    if names.is_empty() {
        return;
    }
    let drop_from = |holder: &mut Value, list| {
        let kept = holder.each_mut(list).filter(|item| !names.contains(&item["name"]));
        let kept: Vec<_> = kept.map(Value::take).collect();
        holder.set(list, (!kept.is_empty()).then_some(kept));
    };
    drop_from(spec, "volumes");
    for list in CONTAINER_LISTS {
        spec.each_mut(list).for_each(|container| drop_from(container, "volumeMounts"));
    }
}

fn set_container_defaults(container: &mut Value) {
    if container["imagePullPolicy"].is_null() {
        let floats = means_latest(container["image"].as_str().unwrap_or_default());
        container.set("imagePullPolicy", if floats { "Always" } else { "IfNotPresent" });
    }
    container
        .or_replace_zero("terminationMessagePath", "/dev/termination-log")
        .or_replace_zero("terminationMessagePolicy", "File");
    for port in container.each_mut("ports") {
        port.or_replace_zero("protocol", "TCP");
    }
    for reference in container.each_mut("env").filter_map(|variable| variable.at_mut("valueFrom.fieldRef")) {
        reference.or_replace_zero("apiVersion", "v1");
    }
    resources::round_to_millis(container, "resources.limits");
    resources::round_to_millis(container, "resources.requests");
    for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
        container.at_mut(probe).into_iter().for_each(set_probe_defaults);
    }
    for hook in ["lifecycle.postStart", "lifecycle.preStop"] {
        container.at_mut(hook).into_iter().for_each(set_handler_defaults);
    }
}

fn set_probe_defaults(probe: &mut Value) {
    probe
        .or_replace_zero("timeoutSeconds", 1)
        .or_replace_zero("periodSeconds", 10)
        .or_replace_zero("successThreshold", 1)
        .or_replace_zero("failureThreshold", 3);
    if let Some(grpc) = probe.at_mut("grpc") {
        grpc.or_insert("service", "");
    }
    set_handler_defaults(probe);
}

fn set_handler_defaults(handler: &mut Value) {
    if let Some(request) = handler.at_mut("httpGet") {
        request.or_replace_zero("path", "/").or_replace_zero("scheme", "HTTP");
    }
}

/// Whether `image` is a well-formed reference with the tag `latest`, or with neither tag nor digest.
fn means_latest(image: &str) -> bool {
    const MAX_NAME_BYTES: usize = 255;
    static LATEST: LazyLock<Regex> = LazyLock::new(|| {
        let label = "[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?";
        let registry = format!(r"(?:{label}(?:\.{label})*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?");
        let word = "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*";
        let digest = "@sha(?:256:[a-f0-9]{64}|384:[a-f0-9]{96}|512:[a-f0-9]{128})";
        Regex::new(&format!("^(?:{registry}/)?{word}(?:/{word})*(?::latest(?:{digest})?)?$"))
            .expect("a valid pattern")
    });
    let name = image.split_once(":latest").map_or(image, |(name, _)| name);
    let is_image_id = image.len() == 64 && image.bytes().all(|byte| byte.is_ascii_hexdigit());
    let implied = if name.contains('/') { "" } else { "library/" };
    implied.len() + name.len() <= MAX_NAME_BYTES && !is_image_id && LATEST.is_match(image)
}
