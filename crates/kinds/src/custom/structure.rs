//! What makes a schema structural: every field has one type, stated outside `allOf`, `anyOf`,
//! `oneOf` and `not`, which only narrow the values. Pruning, defaults and merging rely on that.

use std::collections::HashSet;

use flyball_cel::Budget;
use serde_json::{Value, json};

use super::node::{Node, SchemaType};
use crate::Field;

const EMBEDDED: &str = "x-kubernetes-embedded-resource";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
const PRESERVE_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const LIST_KEYS: &str = "x-kubernetes-list-map-keys";
const LIST_TYPE: &str = "x-kubernetes-list-type";
const MAP_TYPE: &str = "x-kubernetes-map-type";
const UNSUPPORTED: &[&str] = &[
    "$ref",
    "$schema",
    "id",
    "additionalItems",
    "definitions",
    "dependencies",
    "patternProperties",
    "uniqueItems",
];
const STRUCTURAL: &[&str] = &["type", "title", "description", "default", "nullable", "additionalProperties"];

/// The rules that validate defaults are charged to `budget`.
pub fn validate(schema: Field, compiled: &Node, has_status: bool, budget: &Budget) {
    schema.get("type").must(compiled.type_ == SchemaType::Object, "must be object at the root");
    schema.get("nullable").forbidden("nullable cannot be true at the root");
    if has_status {
        for keyword in ["allOf", "anyOf", "oneOf", "not", "enum", "default", "minProperties", "maxProperties"]
        {
            schema
                .get(keyword)
                .forbidden("not allowed at the root of the schema if the status subresource is enabled");
        }
    }
    let metadata = schema.at("properties.metadata");
    let only_names = metadata
        .get("properties")
        .entries()
        .all(|(name, one)| matches!(name, "name" | "generateName") && !one.has("default"));
    if !only_names || metadata.entries().any(|(keyword, _)| !matches!(keyword, "type" | "properties")) {
        metadata.forbid("must not specify anything other than name and generateName, but metadata is implicitly specified");
    }
    for name in ["apiVersion", "kind"] {
        schema
            .get("properties")
            .get(name)
            .get("default")
            .forbidden(format_args!("must not be set in top-level {name}"));
    }
    validate_resource(schema);
    validate_node(schema, compiled, budget);
}

fn validate_node(schema: Field, compiled: &Node, budget: &Budget) {
    validate_keywords(schema);
    let (kind, preserves_unknown) = (schema.get("type"), schema.get(PRESERVE_UNKNOWN));
    preserves_unknown.must(preserves_unknown.is_true(), "must be true or undefined");
    if compiled.type_ == SchemaType::IntOrString {
        for flag in [EMBEDDED, PRESERVE_UNKNOWN] {
            schema.get(flag).must(false, format_args!("must be false if {INT_OR_STRING} is true"));
        }
    } else if !preserves_unknown.is_true() || compiled.is_embedded {
        kind.required();
    }
    if compiled.is_embedded {
        kind.must(compiled.type_ == SchemaType::Object, format_args!("must be object if {EMBEDDED} is true"));
        if !preserves_unknown.is_true() {
            schema.get("properties").required();
        }
        validate_resource(schema);
    }
    if compiled.type_ == SchemaType::Array {
        schema.get("items").required();
    }
    if schema.has("properties") && !schema.get("additionalProperties").is_true() {
        schema
            .get("additionalProperties")
            .forbidden("additionalProperties and properties are mutual exclusive");
    }
    schema
        .get(MAP_TYPE)
        .one_of(&["atomic", "granular"])
        .must(compiled.type_ == SchemaType::Object, "is only for type object");
    validate_list_type(schema);
    validate_default(schema.get("default"), compiled, budget);
    branches(schema).for_each(|branch| validate_branch(branch, schema));

    for (name, node) in &compiled.properties {
        validate_node(schema.get("properties").key(name), node, budget);
    }
    let members = ["items", "additionalProperties"].map(|name| schema.get(name));
    if let Some((members, node)) =
        members.into_iter().find(|one| one.value().is_object()).zip(compiled.members.as_ref())
    {
        validate_node(members, node, budget);
    }
}

fn validate_keywords(schema: Field) {
    for keyword in UNSUPPORTED {
        schema.get(keyword).forbidden(format_args!("{keyword} is not supported"));
    }
    if schema.get("items").value().is_array() {
        schema.get("items").forbid("items must be a schema object and not an array");
    }
}

/// The root, or an embedded resource.
fn validate_resource(schema: Field) {
    schema.get("additionalProperties").forbidden("must not be used for a resource");
    for (name, wanted) in [("apiVersion", "string"), ("kind", "string"), ("metadata", "object")] {
        let declared = schema.get("properties").get(name);
        if declared.is_set() && declared.get("type").str() != wanted {
            declared.get("type").invalid(format_args!("must be {wanted}"));
        }
    }
}

fn validate_list_type(schema: Field) {
    let (items, keys, list_type) = (schema.get("items"), schema.get(LIST_KEYS), schema.get(LIST_TYPE));
    list_type
        .one_of(&["atomic", "set", "map"])
        .must(schema.get("type").str() == "array", "is only for type array");
    keys.must(list_type.str() == "map", format_args!("needs {LIST_TYPE} to be map"));
    if matches!(list_type.str(), "set" | "map") {
        items.get("nullable").forbidden("cannot be nullable in a set or a map");
    }
    match (list_type.str(), items.get("type").str()) {
        ("set", "object") if items.get(MAP_TYPE).str() != "atomic" => {
            items.get(MAP_TYPE).invalid("must be atomic in a set")
        }
        ("set", "array") => {
            _ = items.get(LIST_TYPE).must(items.get(LIST_TYPE).str() == "atomic", "must be atomic in a set")
        }
        ("map", "object") => {
            let required: HashSet<_> = items.get("required").strs().collect();
            for key in keys.required().unique_by(Field::str).items() {
                let property = items.get("properties").key(key.str());
                key.must(property.is_set(), "must be the name of a property of the items")
                    .must(!matches!(property.get("type").str(), "array" | "object"), "must name a scalar")
                    .must(!property.has("nullable"), "must not name a nullable property")
                    .must(
                        required.contains(key.str()) || property.has("default"),
                        "must be required or have a default",
                    );
            }
        }
        ("map", _) => {
            items.get("type").invalid(format_args!("must be object if the {LIST_TYPE} of its list is map"))
        }
        _ => {}
    }
}

fn validate_default(default: Field, node: &Node, budget: &Budget) {
    if default.must(!has_unknown_fields(default.value(), node), "must not have unknown fields").is_set() {
        node.validate(default, None, budget);
    }
}

fn has_unknown_fields(value: &Value, node: &Node) -> bool {
    match (value, &node.members) {
        (Value::Array(items), Some(item)) => {
            !node.preserves_unknown && items.iter().any(|one| has_unknown_fields(one, item))
        }
        (Value::Object(fields), _) => fields.iter().any(|(name, value)| match node.child(name) {
            _ if node.is_embedded && matches!(name.as_str(), "apiVersion" | "kind" | "metadata") => false,
            Some(child) => has_unknown_fields(value, child),
            None => !node.preserves_unknown,
        }),
        _ => false,
    }
}

fn branches(schema: Field<'_>) -> impl Iterator<Item = Field<'_>> {
    // The one place where a branch may state a type is in spelling out an integer or a string.
    let lists = ["allOf", "anyOf", "oneOf"].into_iter().map(move |keyword| (keyword, schema.get(keyword)));
    let lists = lists.filter(|(keyword, list)| {
        *keyword != "anyOf" || *list.value() != json!([{"type": "integer"}, {"type": "string"}])
    });
    lists.flat_map(|(_, list)| list.items()).chain(schema.get("not").present())
}

/// `outer` is the structural schema of the same value.
fn validate_branch(branch: Field, outer: Field) {
    validate_keywords(branch);
    for (keyword, argument) in branch.entries() {
        if STRUCTURAL.contains(&keyword) || keyword.starts_with("x-kubernetes-") {
            argument.forbid("must be undefined to be structural");
        }
    }
    branches(branch).for_each(|inner| validate_branch(inner, outer));
    let properties =
        branch.get("properties").entries().map(|(name, inner)| (inner, outer.get("properties").key(name)));
    for (inner, declared) in properties.chain(branch.get("items").present().zip(Some(outer.get("items")))) {
        validate_branch(inner, declared);
    }
}
