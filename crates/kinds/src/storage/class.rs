//! StorageClasses and VolumeAttributesClasses.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{Problem, names};
use serde_json::Value;

use crate::{Column, Edit, Field, Part, Rules, formats};

const MAX_PARAMETER_BYTES: usize = 256 << 10;

pub struct StorageClass;

impl Rules for StorageClass {
    fn set_defaults(&self, class: &mut Value) {
        class.or_insert("reclaimPolicy", "Delete").or_insert("volumeBindingMode", "Immediate");
    }

    fn validate(&self, class: Field) {
        class.get("provisioner").required().format(provisioner);
        validate_parameters(class.get("parameters"));
        class.get("reclaimPolicy").unless_zero().one_of(&["Delete", "Retain"]);
        class.get("volumeBindingMode").one_of(&["Immediate", "WaitForFirstConsumer"]);
        let terms = class.get("allowedTopologies").unique_by(|term| {
            let expressions = term.get("matchLabelExpressions").items();
            let values = expressions
                .map(|one| (one.get("key").str(), one.get("values").strs().collect::<BTreeSet<_>>()));
            values.collect::<BTreeMap<_, _>>()
        });
        for expression in
            terms.items().flat_map(|term| term.get("matchLabelExpressions").unique("key").items())
        {
            expression.get("key").format(names::qualified_name);
            expression.get("values").required().unique_by(Field::str);
        }
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        forbid_changes(new, old, &["parameters", "provisioner", "reclaimPolicy"]);
        new.immutable_fields(old, &["volumeBindingMode"]);
    }

    fn warn(&self, class: Field) {
        let provisioner = class.get("provisioner");
        if provisioner.str().strip_prefix("kubernetes.io/").is_some_and(|plugin| plugin != "no-provisioner") {
            provisioner.warn(
                "stored, but Flyball has no such volume plugin and provisions nothing; use the class `local`",
            );
        }
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            Column::text_at("Provisioner", "provisioner", ""),
            Column::text_at("ReclaimPolicy", "reclaimPolicy", "Delete"),
            Column::text_at("VolumeBindingMode", "volumeBindingMode", "Immediate"),
            Column::new("AllowVolumeExpansion", "string", |class, _| {
                class.get("allowVolumeExpansion").is_true().into()
            }),
            Column::age(),
        ]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}

pub struct AttributesClass;

impl Rules for AttributesClass {
    fn validate(&self, class: Field) {
        class.get("driverName").required().format(provisioner);
        validate_parameters(class.get("parameters").required());
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        forbid_changes(new, old, &["driverName", "parameters"]);
    }

    fn warn(&self, class: Field) {
        class.warn("this VolumeAttributesClass is stored, but Flyball does not modify volumes; only a CSI driver's own controller can");
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::text_at("DriverName", "driverName", ""), Column::age()]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}

fn provisioner(name: &str) -> names::FormatResult {
    names::qualified_name(&name.to_lowercase())
}

fn validate_parameters(parameters: Field) {
    parameters.max_items(512).keys(|key| formats::require(!key.is_empty(), "a key may not be empty"));
    if parameters.entries().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_PARAMETER_BYTES {
        parameters.report(Problem::TooLong, format_args!("may not be more than {MAX_PARAMETER_BYTES} bytes"));
    }
}

fn forbid_changes(new: Field, old: Field, names: &[&str]) {
    for name in names.iter().filter(|name| new.get(name) != old.get(name)) {
        new.get(name).forbid(format_args!("updates to {name} are forbidden"));
    }
}
