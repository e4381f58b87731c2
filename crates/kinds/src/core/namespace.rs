//! Namespaces, whose `spec.finalizers` change only through `finalize`.

use flyball_api::{names, well_known::finalizers};
use serde_json::{Value, json};

use crate::{Column, Edit, Field, Format, Part, Rules, Selectable};

pub struct Namespace;

impl Rules for Namespace {
    fn holds_back_removal(&self, namespace: &Value) -> bool {
        !crate::json::items(&namespace["spec"]["finalizers"]).is_empty()
    }

    fn set_defaults(&self, namespace: &mut Value) {
        if let Some(name) = namespace["metadata"].get("name").cloned() {
            namespace.ensure("metadata.labels").set("kubernetes.io/metadata.name", name);
        }
        namespace.ensure("status").or_replace_zero("phase", "Active");
    }

    fn initial_status(&self, _namespace: Field) -> Value {
        json!({"phase": "Active"})
    }

    fn prepare_create(&self, namespace: &mut Value) {
        // A generated name was not there yet for the label.
        self.set_defaults(namespace);
        let mut finalizers = namespace["spec"]["finalizers"].as_array().cloned().unwrap_or_default();
        if !finalizers.contains(&finalizers::KUBERNETES.into()) {
            finalizers.push(finalizers::KUBERNETES.into());
        }
        namespace.ensure("spec").set("finalizers", finalizers);
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        new.copy_from(old, if part == Part::Other("finalize") { "status" } else { "spec" });
    }

    fn name_format(&self) -> Format {
        names::dns_label
    }

    fn validate(&self, namespace: Field) {
        for finalizer in namespace.at("spec.finalizers").items() {
            let name = finalizer.str();
            let is_known = name.contains('/')
                || [finalizers::KUBERNETES, finalizers::ORPHAN, finalizers::FOREGROUND].contains(&name);
            finalizer
                .format(names::qualified_name)
                .must(is_known, "name is neither standard nor fully qualified");
        }
    }

    fn validate_update(&self, new: Field, _old: Field, _part: Part) {
        self.validate(new);
    }

    fn validate_status(&self, new: Field, _old: Field) {
        let (phase, when) = match new.at("metadata.deletionTimestamp").is_set() {
            true => ("Terminating", "once"),
            false => ("Active", "until"),
        };
        let given = new.at("status.phase");
        given.must(
            given.str() == phase,
            format_args!("may only be '{phase}' {when} the namespace is deleted"),
        );
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::text_at("Status", "status.phase", ""), Column::age()]
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("status.phase")]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}
