//! Deployments.

use serde_json::Value;

use crate::{Column, Edit, Field, Part, Rules, workload};

pub struct Deployment;

impl Rules for Deployment {
    fn set_defaults(&self, deployment: &mut Value) {
        let spec = deployment.ensure("spec");
        spec.or_insert("replicas", 1)
            .or_insert("revisionHistoryLimit", 10)
            .or_insert("progressDeadlineSeconds", 600);
        let strategy = spec.ensure("strategy").or_replace_zero("type", "RollingUpdate");
        if strategy["type"] == "RollingUpdate" {
            strategy.ensure("rollingUpdate").or_insert("maxUnavailable", "25%").or_insert("maxSurge", "25%");
        }
        workload::set_template_defaults(deployment);
    }

    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        workload::stale_defaults(new, old)
    }

    fn drop_disabled_fields(&self, deployment: &mut Value) {
        workload::drop_disabled_fields(deployment);
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        if part == Part::Status {
            new.ensure("metadata").copy_from(&old["metadata"], "labels");
        }
    }

    fn validate(&self, deployment: Field) {
        let spec = deployment.get("spec");
        workload::validate_spec(spec, &[]);
        spec.get("replicas").non_negative();
        spec.get("revisionHistoryLimit").non_negative();
        let deadline = spec.get("progressDeadlineSeconds").non_negative();
        deadline
            .must(deadline.int() > spec.get("minReadySeconds").int(), "must be greater than minReadySeconds");
        validate_strategy(spec.get("strategy"));
    }

    fn validate_status(&self, new: Field, old: Field) {
        workload::validate_replica_counts(new.get("status"), &["updatedReplicas"]);
        workload::validate_collision_count(new, old);
    }

    fn validate_update(&self, new: Field, old: Field, _: Part) {
        new.at("spec.selector").immutable(old.at("spec.selector"));
    }

    fn warn(&self, deployment: Field) {
        workload::warn(deployment);
    }

    fn columns(&self) -> Vec<Column> {
        workload::columns([
            workload::ready_column(),
            Column::integer_at("Up-to-date", "status.updatedReplicas").declared_as_text(),
            Column::integer_at("Available", "status.availableReplicas").declared_as_text(),
        ])
    }

    fn counts_generations(&self) -> bool {
        true
    }

    /// Annotations count, because they are copied to the ReplicaSets.
    fn is_new_generation(&self, new: &Value, old: &Value) -> bool {
        new["spec"] != old["spec"] || new["metadata"]["annotations"] != old["metadata"]["annotations"]
    }
}

fn validate_strategy(strategy: Field) {
    let rolling = strategy.get("rollingUpdate");
    if strategy.get("type").one_of(&["Recreate", "RollingUpdate"]).str() == "Recreate" {
        rolling.forbidden("may not be specified when strategy `type` is 'Recreate'");
        return;
    }
    let surge = rolling.get("maxSurge").int_or_percent();
    let unavailable = rolling.get("maxUnavailable").int_or_percent().at_most_100_percent();
    unavailable.must(
        !workload::is_none(unavailable) || !workload::is_none(surge),
        "may not be 0 when `maxSurge` is 0",
    );
}
