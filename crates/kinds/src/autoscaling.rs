//! HorizontalPodAutoscalers, which are stored as `autoscaling/v2`.

mod targets;
#[cfg(test)]
mod tests;
mod v1;

use flyball_api::{Resource, Scope::Namespaced, names};
use serde_json::{Value, json};

use crate::{Column, Definition, Edit, Field, Rules};

const fn resource(api_version: &'static str) -> Resource {
    Resource::new(api_version, "HorizontalPodAutoscaler", "horizontalpodautoscalers.autoscaling", Namespaced)
}

/// Each type of metric, and the field that describes one.
const SOURCES: [(&str, &str); 5] = [
    ("ContainerResource", "containerResource"),
    ("External", "external"),
    ("Object", "object"),
    ("Pods", "pods"),
    ("Resource", "resource"),
];

pub fn definitions() -> Vec<Definition> {
    let (stored, old) = (resource("autoscaling/v2"), resource("autoscaling/v1"));
    let versions = [
        Definition::new(stored.clone(), Autoscaler),
        Definition::new(old, v1::Autoscaler).view(v1::View(stored)),
    ];
    versions.map(|version| version.short_name("hpa").category("all").with_status()).into()
}

struct Autoscaler;

impl Rules for Autoscaler {
    fn set_defaults(&self, autoscaler: &mut Value) {
        let spec = autoscaler.ensure("spec");
        spec.or_insert("minReplicas", 1).or_insert("metrics", vec![cpu_target(80)]);
        let Some(behavior) = spec.at_mut("behavior") else { return };
        let policy = |kind, value| json!({"type": kind, "value": value, "periodSeconds": 15});
        behavior.ensure("scaleUp").or_insert("stabilizationWindowSeconds", 0);
        for (direction, policies) in [
            ("scaleUp", vec![policy("Pods", 4), policy("Percent", 100)]),
            ("scaleDown", vec![policy("Percent", 100)]),
        ] {
            // Kubernetes drops a tolerance unless a feature gate is turned on.
            behavior
                .ensure(direction)
                .or_insert("selectPolicy", "Max")
                .or_insert("policies", policies)
                .unset("tolerance");
        }
    }

    fn initial_status(&self, _autoscaler: Field) -> Value {
        json!({"desiredReplicas": 0, "currentMetrics": null})
    }

    fn validate(&self, autoscaler: Field) {
        let spec = autoscaler.get("spec");
        let least = spec.get("minReplicas");
        least.at_least(1);
        spec.get("maxReplicas").positive().at_least(least.int());
        let target = spec.get("scaleTargetRef");
        validate_reference(target);
        let has_group =
            target.get("apiVersion").str().split_once('/').is_some_and(|(group, _)| !group.is_empty());
        if !has_group && target.get("kind").str() != "ReplicationController" {
            target.get("apiVersion").invalid("apiVersion must specify API group");
        }
        spec.get("metrics").items().for_each(validate_metric);
        for (_, rules) in spec.get("behavior").entries() {
            rules.get("stabilizationWindowSeconds").in_range(0..=3600);
            rules.get("selectPolicy").one_of(&["Disabled", "Max", "Min"]);
            for policy in rules.get("policies").required().items() {
                policy.get("type").one_of(&["Percent", "Pods"]);
                policy.get("value").positive();
                policy.get("periodSeconds").in_range(1..=1800);
            }
        }
    }

    fn validate_status(&self, new: Field, _old: Field) {
        new.at("status.currentReplicas").non_negative();
        new.at("status.desiredReplicas").non_negative();
    }

    fn columns(&self) -> Vec<Column> {
        columns(targets::summary)
    }
}

fn columns(targets: fn(Field) -> String) -> Vec<Column> {
    let reference = |autoscaler: Field| {
        let target = autoscaler.at("spec.scaleTargetRef");
        format!("{}/{}", target.get("kind").str(), target.get("name").str())
    };
    let number = |name, path: &'static str| {
        Column::new(name, "string", move |autoscaler, _| autoscaler.at(path).int().into())
    };
    vec![
        Column::text("Reference", reference),
        Column::text("Targets", targets),
        Column::text("MinPods", |autoscaler| {
            crate::cells::scalar(autoscaler.at("spec.minReplicas"), crate::cells::UNSET)
        }),
        number("MaxPods", "spec.maxReplicas"),
        number("Replicas", "status.currentReplicas"),
        Column::age(),
    ]
}

fn cpu_target(percent: i64) -> Value {
    json!({"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": percent}}})
}

fn validate_reference(reference: Field) {
    reference.get("kind").required().format(names::path_segment);
    reference.get("name").required().format(names::path_segment);
    let api_version = reference.get("apiVersion");
    api_version
        .must(api_version.str().matches('/').count() <= 1, "expected a group and a version, such as apps/v1");
}

fn validate_metric(metric: Field) {
    let kind = metric.get("type").required().one_of(&SOURCES.map(|(kind, _)| kind));
    for (owner, name) in SOURCES {
        let source = metric.get(name);
        match source.present() {
            Some(source) if owner == kind.str() => validate_source(name, source),
            None if owner == kind.str() => {
                source.missing("must populate information for the given metric source")
            }
            _ => _ = source.forbidden("must populate the given metric source only"),
        }
    }
}

fn validate_source(name: &str, source: Field) {
    let target = source.get("target");
    target.get("type").required().one_of(&["Utilization", "Value", "AverageValue"]);
    ["value", "averageValue", "averageUtilization"]
        .into_iter()
        .for_each(|amount| _ = target.get(amount).positive());
    match name {
        "resource" | "containerResource" => {
            target.exactly_one_of(&["averageUtilization", "averageValue"], "target amount");
            let resource = source.get("name").required();
            if name == "containerResource" {
                resource.format(crate::pod_spec::resources::container_resource_name);
                source.get("container").required().format(names::dns_label);
            }
            return;
        }
        "external" => _ = target.exactly_one_of(&["value", "averageValue"], "target amount"),
        "object" if target.has("value") => {}
        _ => _ = target.get("averageValue").required(),
    }
    source.key("describedObject").present().into_iter().for_each(validate_reference);
    source.at("metric.name").required().format(names::path_segment);
}
