//! ReplicaSets.

use serde_json::{Value, json};

use crate::{Column, Edit, Field, Part, Rules, Selectable, workload};

pub struct ReplicaSet;

impl Rules for ReplicaSet {
    fn set_defaults(&self, set: &mut Value) {
        set.ensure("spec").or_insert("replicas", 1);
        workload::set_template_defaults(set);
    }

    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        workload::stale_defaults(new, old)
    }

    fn drop_disabled_fields(&self, set: &mut Value) {
        workload::drop_disabled_fields(set);
    }

    fn initial_status(&self, _: Field) -> Value {
        json!({"replicas": 0})
    }

    fn validate(&self, set: Field) {
        set.at("spec.replicas").non_negative();
        workload::validate_spec(set.get("spec"), &[]);
    }

    fn validate_status(&self, new: Field, _: Field) {
        workload::validate_replica_counts(new.get("status"), &["fullyLabeledReplicas"]);
    }

    fn validate_update(&self, new: Field, old: Field, _: Part) {
        new.at("spec.selector").immutable(old.at("spec.selector"));
    }

    fn warn(&self, set: Field) {
        workload::warn(set);
    }

    fn columns(&self) -> Vec<Column> {
        workload::columns(workload::replica_columns())
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("status.replicas").or("0")]
    }

    fn counts_generations(&self) -> bool {
        true
    }
}
