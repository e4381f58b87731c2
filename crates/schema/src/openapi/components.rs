//! The schemas of a document. Each method adds one, with all that it uses, and returns a reference to it.

use serde_json::{Map, Value, json};

use super::{KINDS, Subject, descriptions, group_version_kind};
use crate::schema::{Field, Form, Node, Parts, Schema};
use crate::table;

pub const REFERENCE_PREFIX: &str = "#/components/schemas/";

#[derive(Default)]
pub struct Components(Map<String, Value>);

impl Components {
    pub fn finish(mut self) -> Map<String, Value> {
        descriptions::add_to(&mut self.0);
        self.0
    }

    pub fn kind(&mut self, schema: &Schema, api_version: &str, kind: &str) -> Value {
        let reference = self.builtin(schema);
        self.0[name_of(&reference)][KINDS] = json!([group_version_kind(api_version, kind)]);
        reference
    }

    pub fn custom(&mut self, api_version: &str, kind: &str, open_api: &Value) -> Value {
        let (group, version) = api_version.split_once('/').unwrap_or_default();
        let name: Vec<&str> = group.rsplit('.').chain([version, kind]).collect();
        let schema = open_api.as_object().cloned().unwrap_or_default();
        self.resource(&name.join("."), schema, "ObjectMeta", group_version_kind(api_version, kind))
    }

    pub fn list(&mut self, item: &Subject) -> Value {
        let mut kind = item.kind.clone();
        kind["kind"] = format!("{}List", kind["kind"].as_str().unwrap_or_default()).into();
        let schema = Map::from_iter([
            ("required".to_owned(), json!(["items"])),
            ("properties".to_owned(), json!({ "items": { "type": "array", "items": item.schema } })),
        ]);
        self.resource(&format!("{}List", name_of(&item.schema)), schema, "ListMeta", kind)
    }

    /// Completes `schema` with what every resource has.
    fn resource(
        &mut self,
        name: &str,
        mut schema: Map<String, Value>,
        metadata: &'static str,
        kind: Value,
    ) -> Value {
        if let Value::Object(properties) = schema.entry("properties").or_insert(json!({})) {
            let metadata = self.builtin(&table::meta(metadata));
            properties.extend(standard_properties(metadata));
        }
        schema.insert("type".to_owned(), "object".into());
        schema.insert(KINDS.to_owned(), json!([kind]));
        // A custom kind can be given the name of a built-in type, which it must not replace.
        self.0.entry(name).or_insert(schema.into());
        reference(name)
    }

    /// A type without a name is returned itself.
    pub fn builtin(&mut self, schema: &Schema) -> Value {
        let Some(name) = schema.node().name else { return self.definition(schema.node()) };
        let full_name = format!("io.k8s.{name}");
        if !self.0.contains_key(&full_name) {
            // Reserved first, since a type may contain itself.
            self.0.insert(full_name.clone(), Value::Null);
            self.0[&full_name] = self.definition(table::named(name).node());
        }
        reference(&full_name)
    }

    fn definition(&mut self, node: &Node) -> Value {
        let formatted = |name, format| json!({ "type": name, "format": format });
        let mut definition = match node.form {
            Form::Bool => json!({ "type": "boolean" }),
            Form::String => json!({ "type": "string" }),
            Form::Bytes => formatted("string", "byte"),
            Form::Double => formatted("number", "double"),
            Form::Int32 => formatted("integer", "int32"),
            Form::Int64 => formatted("integer", "int64"),
            Form::Time | Form::MicroTime => formatted("string", "date-time"),
            Form::IntOrString => {
                json!({ "format": "int-or-string", "oneOf": [{ "type": "integer" }, { "type": "string" }] })
            }
            Form::Quantity => json!({ "oneOf": [{ "type": "string" }, { "type": "number" }] }),
            Form::Raw | Form::Union | Form::Custom => return json!({}),
            Form::List => json!({ "type": "array", "x-kubernetes-list-type": "atomic" }),
            Form::Map => json!({ "type": "object" }),
            Form::Struct => self.structure(node),
        };
        for (keyword, element) in [("items", &node.items), ("additionalProperties", &node.values)] {
            if let Some(element) = element {
                definition[keyword] = self.builtin(element);
            }
        }
        match &node.parts {
            Parts::Fields => {}
            Parts::Whole => definition["x-kubernetes-map-type"] = "atomic".into(),
            Parts::Set => definition["x-kubernetes-list-type"] = "set".into(),
            Parts::Keyed(keys) => {
                definition["x-kubernetes-list-type"] = "map".into();
                definition["x-kubernetes-list-map-keys"] = json!(keys);
            }
        }
        definition
    }

    fn structure(&mut self, node: &Node) -> Value {
        let properties: Value =
            node.fields.iter().map(|field| (field.name.as_str(), self.property(field))).collect();
        let mut structure = json!({ "type": "object", "properties": properties });
        let required: Vec<_> =
            node.fields.iter().filter(|field| field.tags.required).map(|field| &field.name).collect();
        if !required.is_empty() {
            structure["required"] = json!(required);
        }
        structure
    }

    fn property(&mut self, Field { schema, tags, .. }: &Field) -> Value {
        let mut property = self.builtin(schema);
        if schema.node().name.is_some() {
            // OpenAPI 3.0 ignores whatever stands beside a reference.
            property = json!({ "allOf": [property] });
        }
        for (keyword, value) in [
            ("default", tags.default.clone()),
            ("x-kubernetes-patch-strategy", tags.patch_strategy.map(Value::from)),
            ("x-kubernetes-patch-merge-key", tags.merge_key.map(Value::from)),
        ] {
            if let Some(value) = value {
                property[keyword] = value;
            }
        }
        if let Some(choices) = tags.choices {
            let text = match schema.node().form {
                Form::List => &mut property["items"],
                Form::Map => &mut property["additionalProperties"],
                _ => &mut property,
            };
            text["enum"] = choices.split('|').collect();
        }
        property
    }
}

/// What every resource has. `metadata` is a reference.
pub fn standard_properties(metadata: Value) -> [(String, Value); 3] {
    [
        ("apiVersion".into(), json!({ "type": "string" })),
        ("kind".into(), json!({ "type": "string" })),
        ("metadata".into(), json!({ "allOf": [metadata] })),
    ]
}

pub fn reference(name: &str) -> Value {
    json!({ "$ref": format!("{REFERENCE_PREFIX}{name}") })
}

fn name_of(reference: &Value) -> &str {
    reference["$ref"].as_str().and_then(|target| target.strip_prefix(REFERENCE_PREFIX)).unwrap_or_default()
}
