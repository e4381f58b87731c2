//! The classes that a pod may name: PriorityClass and RuntimeClass.

use flyball_api::{Resource, Scope::Cluster, names};
use serde_json::Value;

use crate::pod_spec::{resources, validate_tolerations};
use crate::{Column, Definition, Edit, Field, Part, Rules};

const SYSTEM_CLASSES: [(&str, i64); 2] =
    [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];
const MAX_USER_PRIORITY: i64 = 1_000_000_000;

pub fn definitions() -> Vec<Definition> {
    let priority =
        Resource::new("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses.scheduling.k8s.io", Cluster);
    let runtime = Resource::new("node.k8s.io/v1", "RuntimeClass", "runtimeclasses.node.k8s.io", Cluster);
    vec![Definition::new(priority, PriorityClass).short_name("pc"), Definition::new(runtime, RuntimeClass)]
}

struct PriorityClass;

impl Rules for PriorityClass {
    fn set_defaults(&self, class: &mut Value) {
        class.or_insert("preemptionPolicy", "PreemptLowerPriority");
    }

    fn validate(&self, class: Field) {
        let (name, value) = (class.at("metadata.name"), class.get("value"));
        if !name.str().starts_with("system-") {
            if value.int() > MAX_USER_PRIORITY {
                value.forbid(format_args!(
                    "maximum allowed value of a user defined priority is {MAX_USER_PRIORITY}"
                ));
            }
        } else if !SYSTEM_CLASSES.contains(&(name.str(), value.int())) || class.get("globalDefault").is_true()
        {
            name.forbid("priority class names with 'system-' prefix are reserved for system use only");
        }
        class.get("preemptionPolicy").required().one_of(&["PreemptLowerPriority", "Never"]);
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        if new.get("value") != old.get("value") {
            new.get("value").forbid("may not be changed in an update");
        }
        new.immutable_fields(old, &["preemptionPolicy"]);
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            Column::integer_at("Value", "value"),
            Column::boolean_at("Global-Default", "globalDefault"),
            Column::age(),
            Column::text_at("PreemptionPolicy", "preemptionPolicy", ""),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }
}

struct RuntimeClass;

impl Rules for RuntimeClass {
    fn validate(&self, class: Field) {
        class.get("handler").format(names::dns_label);
        resources::validate_overhead(class.at("overhead.podFixed"));
        class.at("scheduling.nodeSelector").labels();
        let identity = ["key", "operator", "value", "effect"];
        validate_tolerations(
            class.at("scheduling.tolerations").unique_by(|one| identity.map(|name| one.get(name).str())),
        );
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        new.immutable_fields(old, &["handler"]);
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::text_at("Handler", "handler", ""), Column::age()]
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::assert_invalid_fields;

    #[test]
    fn the_highest_priorities_are_the_systems() {
        assert_invalid_fields(
            "{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, value: 1}",
            &[
                ("value: 2000001000", "value"),
                ("metadata: {name: system-mine}", "metadata.name"),
                ("{metadata: {name: system-node-critical}, value: 2000001000}", ""),
            ],
            &[("value: 2", "value")],
        );
    }

    #[test]
    fn a_runtime_class_keeps_its_handler() {
        let class = "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, handler: a}";
        assert_invalid_fields(class, &[("handler: A", "handler")], &[("handler: b", "handler")]);
    }
}
