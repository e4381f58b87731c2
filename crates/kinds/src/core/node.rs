//! Nodes. A new one keeps its status, since that is how an agent registers.

use std::collections::HashSet;

use flyball_api::names;
use itertools::Itertools;
use serde_json::Value;

use super::resource_list;
use crate::cells::{self, NONE};
use crate::pod_spec::resources::round_to_millis;
use crate::{Column, Edit, Field, Part, Rules, Selectable, address};

pub struct Node;

impl Rules for Node {
    fn set_defaults(&self, node: &mut Value) {
        align_ranges(node.ensure("spec"));
        let status = node.ensure("status");
        ["capacity", "allocatable"].into_iter().for_each(|list| round_to_millis(status, list));
        let capacity = status["capacity"].clone();
        status.or_insert("allocatable", capacity);
    }

    fn initial_status(&self, node: Field) -> Value {
        node.get("status").value().clone()
    }

    fn drop_disabled_fields(&self, node: &mut Value) {
        node.unset("spec.configSource");
        node.unset("status.config");
    }

    fn validate(&self, node: Field) {
        validate_taints(node.at("spec.taints"));
        let ranges = node.at("spec.podCIDRs").each_has_format(address::cidr);
        let families = ranges.strs().filter_map(address::parse_cidr).map(|range| range.addr().is_ipv4());
        ranges
            .must(families.into_iter().all_unique(), "may specify no more than one CIDR for each IP family");
        for list in ["status.capacity", "status.allocatable"] {
            resource_list::validate_amounts(node.at(list));
        }
        node.at("status.nodeInfo.swap.capacity").positive();
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        for path in ["spec.podCIDRs", "spec.providerID"] {
            if old.at(path).is_set() && new.at(path) != old.at(path) {
                new.at(path).forbid("may not change once it is set");
            }
        }
        new.at("spec.externalID").immutable(old.at("spec.externalID"));
    }

    fn validate_status(&self, new: Field, _old: Field) {
        self.validate(new);
        new.at("status.addresses")
            .unique_by(|address| (address.get("type").str(), address.get("address").str()));
    }

    fn warn(&self, node: Field) {
        if node.get("spec").has("externalID") {
            node.at("spec.externalID").warn("this field is deprecated, and nothing reads it");
        }
        node.at("spec.podCIDRs").items().for_each(address::warn_if_ambiguous);
    }

    fn columns(&self) -> Vec<Column> {
        let address = |name, kind: &'static str| {
            Column::text(name, move |node| {
                let found =
                    node.at("status.addresses").items().find(|address| address.get("type").str() == kind);
                found.map_or(NONE, |address| address.get("address").str()).into()
            })
        };
        vec![
            Column::text("Status", readiness),
            Column::text("Roles", roles),
            Column::age(),
            Column::text_at("Version", "status.nodeInfo.kubeletVersion", ""),
            address("Internal-IP", "InternalIP").wide(),
            address("External-IP", "ExternalIP").wide(),
            Column::text_at("OS-Image", "status.nodeInfo.osImage", "<unknown>").wide(),
            Column::text_at("Kernel-Version", "status.nodeInfo.kernelVersion", "<unknown>").wide(),
            Column::text_at("Container-Runtime", "status.nodeInfo.containerRuntimeVersion", "<unknown>")
                .wide(),
        ]
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("spec.unschedulable").or("false")]
    }
}

/// `podCIDR` is the first of `podCIDRs`, and wins where they differ.
fn align_ranges(spec: &mut Value) {
    match spec["podCIDR"].clone() {
        Value::Null => spec.set("podCIDR", spec["podCIDRs"][0].clone()),
        range if range != spec["podCIDRs"][0] => spec.set("podCIDRs", vec![range]),
        _ => spec,
    };
}

fn validate_taints(taints: Field) {
    let mut seen = HashSet::new();
    for taint in taints.items() {
        taint.get("key").format(names::qualified_name);
        taint.get("value").format(names::label_value);
        taint.get("effect").required().one_of(&["NoSchedule", "PreferNoSchedule", "NoExecute"]);
        if !seen.insert((taint.get("key").str(), taint.get("effect").str())) {
            taint.duplicate();
        }
    }
}

fn readiness(node: Field) -> String {
    let ready =
        node.at("status.conditions").items().rfind(|condition| condition.get("type").str() == "Ready");
    let state = ready
        .map_or("Unknown", |ready| if ready.get("status").str() == "True" { "Ready" } else { "NotReady" });
    [state, if node.at("spec.unschedulable").is_true() { ",SchedulingDisabled" } else { "" }].concat()
}

fn roles(node: Field) -> String {
    let roles = node.at("metadata.labels").entries().filter_map(|(key, value)| match key {
        "kubernetes.io/role" => value.as_str(),
        _ => key.strip_prefix("node-role.kubernetes.io/"),
    });
    cells::or(roles.filter(|role| !role.is_empty()).sorted().dedup().join(","), NONE)
}
