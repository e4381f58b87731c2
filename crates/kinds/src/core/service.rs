//! Services. The API server allocates addresses and node ports, and keeps them across updates; here
//! they are dropped when a new type has no use for them.

mod validation;

use std::collections::HashSet;

use flyball_api::services::DEFAULT_AFFINITY_SECONDS;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::cells::{self, NONE};
use crate::{Column, Edit, Field, Format, Part, Rules, Selectable, address};

pub use self::validation::{PROTOCOLS, validate_balancer_address, validate_named_ports};

pub struct Service;

/// The addresses and ports that a Service of this type needs.
#[derive(Clone, Copy)]
struct TypeNeeds {
    cluster_ip: bool,
    node_ports: bool,
    balancer: bool,
    external_policy: bool,
    health_port: bool,
}

impl TypeNeeds {
    fn of(spec: &Value) -> Self {
        let balancer = spec["type"] == "LoadBalancer";
        let node_ports = balancer || spec["type"] == "NodePort";
        Self {
            cluster_ip: spec["type"] != "ExternalName",
            node_ports,
            balancer,
            external_policy: node_ports || spec["type"] == "ClusterIP" && !spec["externalIPs"][0].is_null(),
            health_port: balancer && spec["externalTrafficPolicy"] == "Local",
        }
    }
}

impl Rules for Service {
    fn set_defaults(&self, service: &mut Value) {
        let spec = service.ensure("spec");
        spec.or_replace_zero("type", "ClusterIP").or_replace_zero("sessionAffinity", "None");
        if spec["sessionAffinity"] == "None" {
            spec.unset("sessionAffinityConfig");
        } else if spec["sessionAffinity"] == "ClientIP" {
            spec.ensure("sessionAffinityConfig.clientIP")
                .or_insert("timeoutSeconds", DEFAULT_AFFINITY_SECONDS);
        }
        for port in spec.each_mut("ports") {
            let number = port["port"].clone();
            port.or_replace_zero("protocol", "TCP").or_replace_zero("targetPort", number);
        }
        let needs = TypeNeeds::of(spec);
        if needs.external_policy {
            spec.or_replace_zero("externalTrafficPolicy", "Cluster");
        }
        if needs.cluster_ip {
            spec.or_insert("internalTrafficPolicy", "Cluster");
        }
        if needs.balancer {
            spec.or_insert("allocateLoadBalancerNodePorts", true);
            for point in
                service.each_mut("status.loadBalancer.ingress").filter(|point| point["ip"].is_string())
            {
                point.or_insert("ipMode", "VIP");
            }
        }
    }

    /// A headless Service has both IP families for as long as it selects no pods.
    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        let (new, old) = (&new["spec"], &old["spec"]);
        if old["clusterIP"] == "None" && old["selector"].is_null() && !new["selector"].is_null() {
            return vec!["/spec/ipFamilyPolicy".into(), "/spec/ipFamilies".into()];
        }
        Vec::new()
    }

    fn initial_status(&self, _service: Field) -> Value {
        json!({"loadBalancer": {}})
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        if part == Part::Object {
            drop_unneeded(new.ensure("spec"), &old["spec"]);
            if !TypeNeeds::of(&new["spec"]).balancer {
                new.ensure("status").set("loadBalancer", json!({}));
            }
        }
    }

    fn name_format(&self) -> Format {
        flyball_api::names::dns_1035_label
    }

    fn validate(&self, service: Field) {
        validation::validate(service);
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        validation::validate_update(new.get("spec"), old.get("spec"));
    }

    fn validate_status(&self, new: Field, _old: Field) {
        validation::validate_status(new);
    }

    fn warn(&self, service: Field) {
        let spec = service.get("spec");
        let (is_headless, is_alias) =
            (spec.get("clusterIP").str() == "None", spec.get("type").str() == "ExternalName");
        for (name, is_ignored, why) in [
            ("externalIPs", is_headless || is_alias, "the Service has no cluster IP"),
            ("loadBalancerIP", is_headless, "the Service is headless"),
            ("sessionAffinityConfig", is_headless, "the Service is headless"),
            ("externalName", !is_alias, "the type is not ExternalName"),
            ("trafficDistribution", true, "Flyball spreads traffic over all ready endpoints"),
        ] {
            if is_ignored && spec.has(name) {
                spec.get(name).warn(format_args!("ignored, because {why}"));
            }
        }
        let addresses =
            ["clusterIPs", "externalIPs", "loadBalancerSourceRanges"].map(|name| spec.get(name).items());
        addresses.into_iter().flatten().for_each(address::warn_if_ambiguous);
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            Column::text_at("Type", "spec.type", ""),
            Column::text_at("Cluster-IP", "spec.clusterIP", NONE),
            Column::text("External-IP", external_addresses),
            Column::text("Port(s)", |service| {
                cells::or(service.at("spec.ports").items().map(port).join(","), NONE)
            }),
            Column::age(),
            Column::text("Selector", |service| cells::or(service.at("spec.selector").map_selector(), NONE))
                .wide(),
        ]
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("spec.clusterIP"), Selectable::at("spec.type")]
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}

fn node_ports(spec: &Value) -> HashSet<i64> {
    spec["ports"].as_array().into_iter().flatten().filter_map(|port| port["nodePort"].as_i64()).collect()
}

/// Drops what the old type needed and the new one does not, unless the client has just changed it.
fn drop_unneeded(spec: &mut Value, old: &Value) {
    let (needs, needed) = (TypeNeeds::of(spec), TypeNeeds::of(old));
    let cluster_ip = ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy", "internalTrafficPolicy"];
    for (was_needed, is_needed, names) in [
        (needed.cluster_ip, needs.cluster_ip, &cluster_ip[..]),
        (needed.balancer, needs.balancer, &["allocateLoadBalancerNodePorts", "loadBalancerClass"]),
        (needed.external_policy, needs.external_policy, &["externalTrafficPolicy"]),
        (needed.health_port, needs.health_port, &["healthCheckNodePort"]),
    ] {
        for name in names {
            if was_needed && !is_needed && spec[name] == old[name] {
                spec.unset(name);
            }
        }
    }
    if needed.node_ports && !needs.node_ports && node_ports(spec).is_subset(&node_ports(old)) {
        spec.each_mut("ports").for_each(|port| _ = port.unset("nodePort"));
    }
}

fn external_addresses(service: Field) -> String {
    let mut given = service.at("spec.externalIPs").strs();
    match service.at("spec.type").str() {
        "ExternalName" => service.at("spec.externalName").str().into(),
        "LoadBalancer" => cells::or(cells::balancer_addresses(service).chain(given).join(","), "<pending>"),
        _ => cells::or(given.join(","), NONE),
    }
}

fn port(port: Field) -> String {
    let (number, protocol) = (port.get("port").int(), port.get("protocol").str());
    match port.get("nodePort").as_int() {
        Some(node_port) => format!("{number}:{node_port}/{protocol}"),
        None => format!("{number}/{protocol}"),
    }
}
