//! From the JSON Schema of a Rust type to a structural one, in which every value has one type and
//! alternatives only narrow it.
//!
//! What cannot be said that way is loosened, never tightened: the API server accepts and keeps all
//! that the Rust type can hold.

#[cfg(test)]
mod tests;

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Map, Value, json};

type Node = Map<String, Value>;

const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
/// These, and the `x-kubernetes-` extensions, mean the same in both dialects.
const SHARED: &str = "description default enum format pattern required minimum maximum multipleOf \
    minLength maxLength minItems maxItems minProperties maxProperties";

/// The schema of a `T`, as a CustomResourceDefinition takes it.
pub fn structural<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    convert(settings.into_generator().into_root_schema_for::<T>().as_value()).into()
}

/// A recursive type has a `$ref`, which becomes a value of any type.
fn convert(source: &Value) -> Node {
    let mut node = shape(source);
    for (keyword, value) in source.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        if SHARED.split_whitespace().any(|shared| shared == keyword) || keyword.starts_with("x-kubernetes-") {
            node.insert(keyword.clone(), value.clone());
        }
    }
    if let Some(only) = source.get("const") {
        node.insert("enum".into(), json!([only]));
    }
    for (exclusive, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if let Some(limit) = source.get(exclusive) {
            node.extend([(bound.into(), limit.clone()), (exclusive.into(), true.into())]);
        }
    }
    widen_integer_format(&mut node);
    for part in list(&source["allOf"]) {
        merge_into(&mut node, convert(part));
    }
    for keyword in ["oneOf", "anyOf"] {
        if let Some(alternatives) = source[keyword].as_array() {
            merge_into(&mut node, either(keyword, alternatives));
        }
    }
    finish(node)
}

/// The type of a value, and the schemas of its members.
fn shape(source: &Value) -> Node {
    let mut types: Vec<_> =
        list(&source["type"]).chain([&source["type"]]).filter_map(Value::as_str).collect();
    let mut node = Node::new();
    if types.contains(&"null") {
        node.insert("nullable".into(), true.into());
        types.retain(|one| *one != "null");
    }
    let [one] = types[..] else { return node };
    node.insert("type".into(), one.into());
    if one == "array" {
        let items = list(&source["prefixItems"]).chain(source.get("items"));
        node.insert("items".into(), finish(items.map(convert).reduce(union).unwrap_or_default()).into());
    } else if one == "object" {
        let by_pattern = source["patternProperties"].as_object().into_iter().flat_map(Map::values);
        let others = by_pattern.chain(source.get("additionalProperties")).find(|others| **others != false);
        if let Some(fields) = source["properties"].as_object() {
            let fields = fields.iter().map(|(name, field)| (name.clone(), Value::from(convert(field))));
            node.insert("properties".into(), fields.collect());
        }
        node.extend(others.map(|others| ("additionalProperties".into(), convert(others).into())));
    }
    node
}

/// The API knows only `int32` and `int64`.
fn widen_integer_format(node: &mut Node) {
    match node.get("format").and_then(Value::as_str) {
        Some("int8" | "int16" | "uint8" | "uint16") => node["format"] = "int32".into(),
        Some("uint32") => {
            node["format"] = "int64".into();
            node.entry("maximum").or_insert(u32::MAX.into());
        }
        Some("int" | "uint" | "uint64" | "int128" | "uint128") => node["format"] = "int64".into(),
        _ => {}
    }
}

/// One schema for all the variants of an enum. Objects keep, under `keyword`, what tells them apart.
fn either(keyword: &str, alternatives: &[Value]) -> Node {
    let (nulls, values): (Vec<_>, Vec<_>) = alternatives.iter().partition(|one| one["type"] == "null");
    let variants: Vec<_> = values.into_iter().map(convert).collect();
    let discriminators: Vec<_> = variants.iter().map(discriminators).collect();
    let mut node = variants.into_iter().reduce(union).unwrap_or_default();
    if discriminators.len() > 1 && has_type(&node, "object") {
        node.insert(keyword.into(), discriminators.into());
    }
    if !nulls.is_empty() {
        node.insert("nullable".into(), true.into());
    }
    node
}

/// The fields that a variant requires, and the value of its tag.
fn discriminators(variant: &Node) -> Value {
    let mut discriminators = json!({});
    if let Some(required) = variant.get("required") {
        discriminators["required"] = required.clone();
    }
    for (name, field) in variant.get("properties").and_then(Value::as_object).into_iter().flatten() {
        if let Some(values) = field.get("enum").filter(|values| list(values).count() == 1) {
            discriminators["properties"][name]["enum"] = values.clone();
        }
    }
    discriminators
}

/// A schema that accepts whatever either does.
fn union(mut a: Node, mut b: Node) -> Node {
    let mut both =
        Node::from_iter(a.remove("nullable").or(b.remove("nullable")).map(|it| ("nullable".into(), it)));
    if a.get("type") != b.get("type") || a.contains_key(INT_OR_STRING) != b.contains_key(INT_OR_STRING) {
        let fits =
            |node| has_type(node, "integer") || has_type(node, "string") || node.contains_key(INT_OR_STRING);
        both.insert(if fits(&a) && fits(&b) { INT_OR_STRING } else { KEEPS_UNKNOWN }.into(), true.into());
        return both;
    }
    let is_open = |node: &Node| node.contains_key("additionalProperties") || node.contains_key(KEEPS_UNKNOWN);
    if is_open(&a) || is_open(&b) {
        both.insert(KEEPS_UNKNOWN.into(), true.into());
        both.extend(a.remove_entry("type").filter(|(_, one)| one == "object"));
        return both;
    }
    for (keyword, ours) in a {
        let merged = match (keyword.as_str(), ours, b.remove(&keyword)) {
            ("properties", Value::Object(ours), Some(Value::Object(theirs))) => {
                union_of_fields(ours, theirs).into()
            }
            ("items", Value::Object(ours), Some(Value::Object(theirs))) => union(ours, theirs).into(),
            ("enum", ours, Some(theirs)) => {
                list(&ours).chain(list(&theirs).filter(|one| !has(&ours, one))).cloned().collect()
            }
            ("required", ours, Some(theirs)) => {
                list(&ours).filter(|one| has(&theirs, one)).cloned().collect()
            }
            (_, ours, Some(theirs)) if ours == theirs => ours,
            _ => continue,
        };
        if merged != json!([]) {
            both.insert(keyword, merged);
        }
    }
    both
}

/// Drops defaults, because the server would apply one variant's default to the other variants too.
fn union_of_fields(ours: Node, theirs: Node) -> Node {
    let mut fields = Node::new();
    for (name, field) in ours.into_iter().chain(theirs) {
        let Value::Object(mut field) = field else { continue };
        field.remove("default");
        if let Some(Value::Object(existing)) = fields.remove(&name) {
            field = union(existing, field);
        }
        fields.insert(name, field.into());
    }
    fields
}

/// Adds what also holds of the same value, such as the fields that are flattened into a struct.
fn merge_into(node: &mut Node, more: Node) {
    for (keyword, value) in more {
        match (keyword.as_str(), node.get_mut(&keyword), value) {
            ("properties", Some(Value::Object(fields)), Value::Object(more)) => fields.extend(more),
            ("required", Some(Value::Array(names)), Value::Array(more)) => names.extend(more),
            (_, Some(_), _) => {}
            (_, None, value) => drop(node.insert(keyword, value)),
        }
    }
}

/// Keeps the server from pruning what the schema cannot describe, or refusing a null that it allows.
fn finish(mut node: Node) -> Node {
    let is_undescribed = match (node.contains_key("properties"), node.contains_key("additionalProperties")) {
        (true, true) => node.remove("additionalProperties").is_some(),
        (false, false) if node.contains_key("type") => has_type(&node, "object"),
        (false, false) => !node.contains_key(INT_OR_STRING),
        _ => false,
    };
    if is_undescribed {
        node.insert(KEEPS_UNKNOWN.into(), true.into());
    }
    if node.contains_key("nullable")
        && let Some(Value::Array(values)) = node.get_mut("enum")
        && !values.contains(&Value::Null)
    {
        values.push(Value::Null);
    }
    node
}

fn has_type(node: &Node, name: &str) -> bool {
    node.get("type").is_some_and(|one| one == name)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn has(values: &Value, value: &Value) -> bool {
    list(values).any(|one| one == value)
}
