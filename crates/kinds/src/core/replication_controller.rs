//! ReplicationControllers: the predecessor of ReplicaSets, with a plain map as the selector.

use serde_json::{Value, json};

use crate::{Column, Edit, Field, Rules, Selectable, pod_spec, workload};

pub struct ReplicationController;

impl Rules for ReplicationController {
    fn set_defaults(&self, controller: &mut Value) {
        let labels = controller["spec"]["template"]["metadata"]["labels"].clone();
        controller.ensure("metadata").or_insert("labels", labels.clone());
        controller.ensure("spec").or_insert("selector", labels).or_insert("replicas", 1);
        controller.at_mut("spec.template.spec").into_iter().for_each(pod_spec::set_defaults);
    }

    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        pod_spec::stale_defaults(new, old, "/spec/template/spec")
    }

    fn drop_disabled_fields(&self, controller: &mut Value) {
        controller.at_mut("spec.template.spec").into_iter().for_each(pod_spec::drop_disabled_fields);
    }

    fn initial_status(&self, _: Field) -> Value {
        json!({"replicas": 0})
    }

    fn validate(&self, controller: Field) {
        let spec = controller.get("spec");
        spec.get("replicas").non_negative();
        workload::validate_long_running_pods(spec, Some(spec.get("selector").required().map_selector()), &[]);
    }

    fn validate_status(&self, new: Field, _: Field) {
        workload::validate_replica_counts(new.get("status"), &["fullyLabeledReplicas"]);
    }

    fn warn(&self, controller: Field) {
        workload::warn(controller);
    }

    fn columns(&self) -> Vec<Column> {
        let selector = workload::labels_column("Selector", "spec.selector").wide();
        [workload::replica_columns(), workload::template_columns("spec.template"), vec![selector]].concat()
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("status.replicas").or("0")]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn orphans_by_default(&self) -> bool {
        true
    }
}
