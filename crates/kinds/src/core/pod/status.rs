//! A pod's status: how it starts, and what a node may report.

use std::collections::{HashMap, HashSet};

use flyball_api::{Quantity, names};
use serde_json::{Value, json};

use crate::{Edit, Field, formats, pod_spec};

const STATUS_LISTS: [&str; 3] = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];

pub fn initial(pod: Field) -> Value {
    let mut status = json!({"phase": "Pending", "qosClass": qos_class(pod.get("spec"))});
    if pod.at("spec.schedulingGates").is_set() {
        status["conditions"] = json!([{
            "type": "PodScheduled",
            "status": "False",
            "reason": "SchedulingGated",
            "message": "Scheduling is blocked due to non-empty scheduling gates",
            "lastProbeTime": null,
            "lastTransitionTime": pod.at("metadata.creationTimestamp").value(),
        }]);
    }
    status
}

pub fn is_finished(pod: Field) -> bool {
    matches!(pod.at("status.phase").str(), "Succeeded" | "Failed")
}

pub fn qos_class(spec: Field) -> &'static str {
    let holders: Vec<_> = match spec.get("resources") {
        own if own.is_empty() => {
            spec.get("containers").items().chain(spec.get("initContainers").items()).collect()
        }
        _ => vec![spec],
    };
    let amounts = holders.into_iter().flat_map(|holder| {
        let amount =
            move |list, name| holder.get("resources").get(list).key(name).quantity().unwrap_or_default();
        ["cpu", "memory"].map(|name| (amount("requests", name), amount("limits", name)))
    });
    if amounts.clone().all(|(request, limit)| request.is_zero() && limit.is_zero()) {
        "BestEffort"
    } else if amounts.clone().all(|(request, limit)| request == limit && limit > Quantity::ZERO) {
        "Guaranteed"
    } else {
        "Burstable"
    }
}

/// `podIP` is the first of `podIPs`, and wins if they differ.
pub fn mirror_pod_ip(status: &mut Value) {
    let first = status["podIPs"][0]["ip"].clone();
    status.or_insert("podIP", first.clone());
    if status["podIP"] != first {
        status.set("podIPs", json!([{"ip": status["podIP"]}]));
    }
}

pub fn drop_disabled_fields(status: &mut Value) {
    status.unset("extendedResourceClaimStatus");
    for list in STATUS_LISTS {
        for container in status.each_mut(list) {
            container.unset("stopSignal");
            container.unset("allocatedResourcesStatus");
        }
    }
}

/// Keeps what a client that writes the status may not change, or may be too old to know.
pub fn carry_over(new: &mut Value, old: &Value) {
    new.ensure("metadata").copy_from(&old["metadata"], "ownerReferences");
    for name in ["qosClass", "observedGeneration"] {
        new.ensure("status").or_insert(name, old["status"][name].clone());
    }
    let conditions = old["status"]["conditions"].as_array().into_iter().flatten();
    let observed: HashMap<_, _> =
        conditions.map(|old| (old["type"].as_str(), &old["observedGeneration"])).collect();
    for condition in new.each_mut("status.conditions") {
        let generation = observed.get(&condition["type"].as_str()).map(|&generation| generation.clone());
        condition.or_insert("observedGeneration", generation);
    }
}

pub fn validate(pod: Field, old: Field) {
    let (status, before) = (pod.get("status"), old.get("status"));
    status.get("qosClass").immutable(before.get("qosClass"));
    status.get("observedGeneration").non_negative();
    status.get("nominatedNodeName").format(names::dns_subdomain);
    for condition in status.get("conditions").items() {
        condition.get("type").format(names::qualified_name);
        condition.get("observedGeneration").non_negative();
    }
    validate_addresses(status.get("podIPs"));
    validate_addresses(status.get("hostIPs"));
    if let Some(first) = status.get("hostIPs").items().next() {
        first.get("ip").must(first.get("ip") == status.get("hostIP"), "must be equal to `hostIP`");
    }
    let claims: HashSet<_> =
        pod.at("spec.resourceClaims").items().map(|claim| claim.get("name").str()).collect();
    for claim in status.get("resourceClaimStatuses").unique("name").items() {
        claim
            .get("name")
            .must(claims.contains(claim.get("name").str()), "must be one of spec.resourceClaims");
        claim.get("resourceClaimName").format(names::dns_subdomain);
    }
    validate_ended_containers_stay_ended(pod, before);
}

fn validate_addresses(list: Field) {
    let addresses = list.items().map(|entry| entry.get("ip").required().format(formats::ip));
    let is_v4: Vec<_> =
        addresses.filter_map(|ip| Some(formats::parse_ip(ip.str())?.to_canonical().is_ipv4())).collect();
    list.must(
        matches!(is_v4[..], [] | [_] | [true, false] | [false, true]),
        "may specify no more than one IP for each IP family",
    );
}

fn validate_ended_containers_stay_ended(pod: Field, before: Field) {
    let init_containers = pod.at("spec.initContainers").items();
    let sidecars: HashSet<_> = init_containers
        .filter(|init| pod_spec::is_sidecar(*init))
        .map(|init| init.get("name").str())
        .collect();
    for list in STATUS_LISTS {
        let policy =
            if list == "ephemeralContainerStatuses" { "Never" } else { pod.at("spec.restartPolicy").str() };
        let is_over = |status: &Field| {
            let end = status.at("state.terminated");
            end.is_set() && (policy == "Never" || policy == "OnFailure" && end.get("exitCode").int() == 0)
        };
        let over: HashSet<_> =
            before.get(list).items().filter(is_over).map(|status| status.get("name").str()).collect();
        for status in pod.get("status").get(list).items() {
            let name = status.get("name").str();
            if over.contains(name) && !sidecars.contains(name) && !status.at("state.terminated").is_set() {
                status.get("state").forbid("may not be transitioned to non-terminated state");
            }
        }
    }
}
