//! DaemonSets.

use flyball_api::well_known::annotations;
use serde_json::{Value, json};

use crate::{Column, Edit, Field, Part, Rules, pod_spec, workload};

pub struct DaemonSet;

impl Rules for DaemonSet {
    fn set_defaults(&self, set: &mut Value) {
        let spec = set.ensure("spec").or_insert("revisionHistoryLimit", 10);
        let strategy = spec.ensure("updateStrategy").or_replace_zero("type", "RollingUpdate");
        if strategy["type"] == "RollingUpdate" {
            strategy.ensure("rollingUpdate").or_insert("maxUnavailable", 1).or_insert("maxSurge", 0);
        }
        workload::set_template_defaults(set);
    }

    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        workload::stale_defaults(new, old)
    }

    fn drop_disabled_fields(&self, set: &mut Value) {
        workload::drop_disabled_fields(set);
    }

    fn initial_status(&self, _: Field) -> Value {
        json!({"currentNumberScheduled": 0, "numberMisscheduled": 0, "desiredNumberScheduled": 0, "numberReady": 0})
    }

    fn prepare_create(&self, set: &mut Value) {
        if let Some(generation) = template_generation(set) {
            set.ensure("metadata.annotations")
                .set(annotations::DAEMON_SET_TEMPLATE_GENERATION, generation.max(1).to_string());
        }
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, _: Part) {
        let changes = i64::from(new["spec"]["template"] != old["spec"]["template"]);
        let generation = template_generation(old).unwrap_or_default().saturating_add(changes);
        new.ensure("metadata.annotations")
            .set(annotations::DAEMON_SET_TEMPLATE_GENERATION, generation.to_string());
    }

    fn validate(&self, set: Field) {
        let generation = set.at("metadata.annotations").key(annotations::DAEMON_SET_TEMPLATE_GENERATION);
        generation.must(template_generation(set.value()).is_some(), "must be an integer");
        workload::validate_spec(set.get("spec"), &[]);
        set.at("spec.revisionHistoryLimit").non_negative();
        let strategy = set.at("spec.updateStrategy");
        if strategy.get("type").one_of(&["RollingUpdate", "OnDelete"]).str() == "RollingUpdate" {
            validate_rolling_update(strategy.get("rollingUpdate"));
        }
    }

    fn validate_status(&self, new: Field, old: Field) {
        workload::validate_counts(new.get("status"));
        workload::validate_collision_count(new, old);
    }

    fn validate_update(&self, new: Field, old: Field, _: Part) {
        new.at("spec.selector").immutable(old.at("spec.selector"));
    }

    fn warn(&self, set: Field) {
        pod_spec::warn(set.at("spec.template"));
    }

    fn columns(&self) -> Vec<Column> {
        workload::columns([
            Column::integer_at("Desired", "status.desiredNumberScheduled"),
            Column::integer_at("Current", "status.currentNumberScheduled"),
            Column::integer_at("Ready", "status.numberReady"),
            Column::integer_at("Up-to-date", "status.updatedNumberScheduled"),
            Column::integer_at("Available", "status.numberAvailable"),
            workload::labels_column("Node Selector", "spec.template.spec.nodeSelector"),
        ])
    }

    fn counts_generations(&self) -> bool {
        true
    }
}

/// Zero if it is absent, and `None` if it is not a number.
fn template_generation(set: &Value) -> Option<i64> {
    set["metadata"]["annotations"][annotations::DAEMON_SET_TEMPLATE_GENERATION]
        .as_str()
        .unwrap_or("0")
        .parse()
        .ok()
}

/// A node's old pod goes either before or after its new one comes.
fn validate_rolling_update(rolling: Field) {
    let [unavailable, surge] =
        ["maxUnavailable", "maxSurge"].map(|name| rolling.get(name).int_or_percent().at_most_100_percent());
    match (workload::is_none(unavailable), workload::is_none(surge)) {
        (false, false) => surge.invalid("may not be set when maxUnavailable is non-zero"),
        (true, true) if unavailable.is_set() => unavailable.missing("cannot be 0 when maxSurge is 0"),
        _ => {}
    }
}
