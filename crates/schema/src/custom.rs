//! Compiles a CustomResourceDefinition's `openAPIV3Schema`. Only its structure counts here: what constrains
//! values is read by validation.

use serde_json::Value;

use crate::schema::{DefaultValue, Field, Node, Parts, Schema, Tags};
use crate::table;

impl Schema {
    /// The schema of a custom kind. Whatever is malformed in `open_api` is taken as absent.
    pub fn custom(open_api: &Value) -> Self {
        let mut root = compile(open_api);
        declare_resource_fields(&mut root);
        // Metadata is owned field by field, whatever the definition asks for.
        Node { parts: Parts::Fields, default: None, ..root }.into()
    }
}

fn compile(open_api: &Value) -> Node {
    let properties = open_api["properties"].as_object().into_iter().flatten();
    let mut node = Node {
        fields: properties.map(|(name, property)| field(name, compile(property).into())).collect(),
        items: open_api.get("items").map(|items| compile(items).into()),
        values: match &open_api["additionalProperties"] {
            Value::Bool(_) => Some(Node { nullable: true, ..Node::default() }.into()),
            values @ Value::Object(_) => Some(compile(values).into()),
            _ => None,
        },
        parts: parts(open_api),
        nullable: open_api["nullable"] == true,
        preserves_unknown: open_api["x-kubernetes-preserve-unknown-fields"] == true,
        default: Some(&open_api["default"])
            .filter(|value| !value.is_null())
            .map(|value| DefaultValue { value: value.clone(), bytes: value.to_string().len() }),
        ..Node::default()
    };
    let defaulted = node.fields.iter().filter(|field| field.schema.node().default.is_some());
    node.defaulted = defaulted.map(|field| (field.name.clone(), field.schema.clone())).collect();
    if open_api["x-kubernetes-embedded-resource"] == true {
        declare_resource_fields(&mut node);
    }
    node
}

fn parts(open_api: &Value) -> Parts {
    match open_api["x-kubernetes-list-type"].as_str() {
        Some("set") => Parts::Set,
        Some("map") => {
            let keys = open_api["x-kubernetes-list-map-keys"].as_array().into_iter().flatten();
            Parts::Keyed(keys.filter_map(Value::as_str).map(Into::into).collect())
        }
        _ if open_api["x-kubernetes-map-type"] == "atomic" => Parts::Whole,
        _ => Parts::Fields,
    }
}

/// Gives a resource the fields that every kind has. Its own `apiVersion` and `kind` stay, for their defaults.
fn declare_resource_fields(node: &mut Node) {
    node.fields.retain(|field| field.name != "metadata");
    node.fields.push(field("metadata", table::meta("ObjectMeta")));
    node.fields.extend(["apiVersion", "kind"].map(|name| field(name, table::named("string"))));
    node.fields.sort_by(|a, b| a.name.cmp(&b.name));
    node.fields.dedup_by(|later, earlier| later.name == earlier.name);
}

fn field(name: &str, schema: Schema) -> Field {
    Field { name: name.into(), schema, tags: Tags::default() }
}
