//! PodTemplates.

use serde_json::Value;

use crate::{Column, Edit, Field, Rules, pod_spec, workload};

pub struct PodTemplate;

impl Rules for PodTemplate {
    fn set_defaults(&self, object: &mut Value) {
        pod_spec::set_defaults(object.ensure("template.spec"));
    }

    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        pod_spec::stale_defaults(new, old, "/template/spec")
    }

    fn drop_disabled_fields(&self, object: &mut Value) {
        pod_spec::drop_disabled_fields(object.ensure("template.spec"));
    }

    fn validate(&self, object: Field) {
        pod_spec::validate_template(object.get("template"));
    }

    fn warn(&self, object: Field) {
        pod_spec::warn(object.get("template"));
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            workload::containers_column("Containers", "template", "name"),
            workload::containers_column("Images", "template", "image"),
            workload::labels_column("Pod Labels", "template.metadata.labels"),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn is_new_generation(&self, new: &Value, old: &Value) -> bool {
        new["template"] != old["template"]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}
