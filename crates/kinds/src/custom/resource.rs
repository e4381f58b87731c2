//! The rules of one version of a custom kind.

use flyball_api::Resource;
use flyball_cel::{Budget, Compiler, formats::Time};
use jiff::Timestamp;
use serde_json::Value;

use super::json_path::JsonPath;
use super::node::Node;
use super::rule;
use crate::{Column, Edit, Field, Part, Rules, Scale, Selectable};

pub struct CustomKind {
    schema: Node,
    scale: Option<Scale>,
    columns: Vec<Column>,
    selectable: Vec<Selectable>,
    deprecation: Option<String>,
}

impl CustomKind {
    pub fn new(resource: &Resource, version: Field, scale: Option<Scale>, compiler: &mut Compiler) -> Self {
        let columns = match version.get("additionalPrinterColumns") {
            none if none.is_empty() => vec![column("Age", "date", ".metadata.creationTimestamp")],
            declared => declared.items().map(declared_column).collect(),
        };
        let paths = version
            .get("selectableFields")
            .items()
            .filter_map(|field| rule::field_names(field.get("jsonPath").str()));
        let deprecation =
            version.get("deprecated").is_true().then(|| match version.get("deprecationWarning").as_str() {
                Some(warning) => warning.to_owned(),
                None => format!("{} {} is deprecated", resource.api_version, resource.kind),
            });
        Self {
            schema: Node::root(version.at("schema.openAPIV3Schema"), compiler),
            selectable: paths.map(|names| Selectable::at(&names.join("."))).collect(),
            scale,
            columns,
            deprecation,
        }
    }

    fn check(&self, new: Field, old: Option<&Value>) {
        self.schema.validate(new, old, &Budget::default());
        let Some(scale) = &self.scale else { return };
        for replicas in [new.at(&scale.spec_replicas), new.at(&scale.status_replicas)] {
            replicas.must(replicas.as_int().is_some(), "must be an integer").in_range(0..=i32::MAX.into());
        }
        if let Some(selector) = scale.selector.as_ref().map(|path| new.at(path)) {
            selector.must(selector.as_str().is_some(), "must be a string");
        }
    }
}

impl Rules for CustomKind {
    fn initial_status(&self, _object: Field) -> Value {
        self.schema.properties.get("status").map(|status| status.default.clone()).unwrap_or_default()
    }

    /// A write of the status changes nothing else, not even a label.
    fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        if part == Part::Status {
            let mut written = std::mem::replace(new, old.clone());
            new.set("status", written.unset("status"));
            new.ensure("metadata").copy_from(&written["metadata"], "managedFields");
        }
    }

    fn validate_create(&self, object: Field) {
        self.check(object, None);
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        self.check(new, Some(old.value()));
    }

    fn validate_status(&self, new: Field, old: Field) {
        self.check(new, Some(old.value()));
    }

    fn warn(&self, object: Field) {
        self.deprecation.iter().for_each(|warning| object.warn(warning));
    }

    fn columns(&self) -> Vec<Column> {
        self.columns.clone()
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        self.selectable.clone()
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn is_new_generation(&self, new: &Value, old: &Value) -> bool {
        let mut names = [new, old].into_iter().filter_map(Value::as_object).flat_map(|fields| fields.keys());
        names.any(|name| name != "metadata" && name != "apiVersion" && new.get(name) != old.get(name))
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}

fn declared_column(declared: Field) -> Column {
    let text = |name| declared.get(name).str();
    let mut column = column(text("name"), text("type"), text("jsonPath"));
    column.format = text("format").into();
    column.description = text("description").into();
    column.priority = declared.get("priority").int().try_into().unwrap_or_default();
    column
}

fn column(name: &str, data_type: &str, path: &str) -> Column {
    let (path, shown_as) = (JsonPath::parse(path), data_type.to_owned());
    Column::new(name, data_type, move |object, now| {
        let found = path.as_ref().and_then(|path| path.first(object.value()));
        found.map_or(Value::Null, |value| cell(&shown_as, value, now))
    })
}

fn cell(data_type: &str, value: &Value, now: Timestamp) -> Value {
    match (data_type, value) {
        ("string", Value::String(_)) | ("number", Value::Number(_)) | ("boolean", Value::Bool(_)) => {
            value.clone()
        }
        ("string", other) if !other.is_null() => other.to_string().into(),
        ("integer", _) => value.as_i64().or(value.as_f64().map(|number| number as i64)).into(),
        ("date", Value::String(text)) => Time::parse(text)
            .map_or_else(|| "<invalid>".into(), |then| Column::elapsed(then.nearest_timestamp(), now))
            .into(),
        _ => Value::Null,
    }
}
