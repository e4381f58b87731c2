//! OpenAPI v2, made from the parts of v3.
//!
//! Older clients validate objects by it. So what v2 cannot say of a schema is loosened until it refuses no valid object.

mod merge;
mod protobuf;

use serde_json::{Map, Value, json};

pub use self::{merge::merge, protobuf::encode};
use super::{
    KINDS, Served,
    components::{REFERENCE_PREFIX, reference, standard_properties},
    describe, info,
};

const OBJECT_META: &str = "io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta";
const PRESERVES_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

/// The document for the resources of each group and version.
pub fn document(versions: &[(&str, &[Served])]) -> Value {
    let (mut paths, mut definitions) = describe(versions);
    for definition in definitions.values_mut() {
        if definition[PRESERVES_UNKNOWN] == true && !definition[KINDS].is_null() {
            *definition = json!({ "type": "object", KINDS: definition[KINDS] });
        }
        convert_schema(definition);
    }
    for (key, part) in paths.values_mut().filter_map(Value::as_object_mut).flatten() {
        match part {
            Value::Object(operation) => convert_operation(operation),
            parameters if key == "parameters" => convert_parameters(parameters),
            _ => {}
        }
    }
    let mut document = json!({ "swagger": "2.0", "info": info() });
    document["paths"] = paths.into();
    document["definitions"] = definitions.into();
    document
}

fn convert_operation(operation: &mut Map<String, Value>) {
    let mut parameters = operation.remove("parameters").unwrap_or_default();
    convert_parameters(&mut parameters);
    if let (Some(mut body), Value::Array(parameters)) = (operation.remove("requestBody"), &mut parameters) {
        let (media_types, schema) = split_content(body["content"].take());
        parameters
            .push(json!({ "name": "body", "in": "body", "required": body["required"], "schema": schema }));
        operation.insert("consumes".into(), media_types);
    }
    operation.insert("parameters".into(), parameters);
    let responses = operation.get_mut("responses").and_then(Value::as_object_mut);
    for response in responses.into_iter().flat_map(Map::values_mut) {
        let (_, schema) = split_content(response["content"].take());
        *response = json!({ "description": response["description"], "schema": schema });
    }
    operation.insert("produces".into(), json!(["application/json"]));
}

fn convert_parameters(parameters: &mut Value) {
    for parameter in parameters.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        if let Some(Value::Object(schema)) = parameter.remove("schema") {
            parameter.extend(schema);
        }
    }
}

/// The media types, and the one schema that they share.
fn split_content(content: Value) -> (Value, Value) {
    let forms = content.as_object().into_iter().flatten();
    let mut schema = forms.clone().next().map_or_else(|| json!({}), |(_, form)| form["schema"].clone());
    convert_schema(&mut schema);
    (forms.map(|(media_type, _)| media_type.as_str()).collect(), schema)
}

fn convert_schema(schema: &mut Value) {
    let Value::Object(schema) = schema else { return };
    let is_set = |schema: &Map<_, _>, keyword: &str| schema.get(keyword) == Some(&Value::Bool(true));

    let wrapped = schema.get("allOf").and_then(|all| all[0].get("$ref"));
    if let Some(name) =
        wrapped.or(schema.get("$ref")).and_then(|it| it.as_str()?.strip_prefix(REFERENCE_PREFIX))
    {
        schema.insert("$ref".into(), format!("#/definitions/{name}").into());
    }
    // A quantity or an IntOrString. Clients take a number for a string.
    if schema.get("oneOf").is_some_and(|choices| choices[0].get("type").is_some()) {
        schema.insert("type".into(), "string".into());
    }
    if is_set(schema, "nullable") || is_set(schema, PRESERVES_UNKNOWN) {
        schema.retain(|keyword, _| !["items", "properties", "type"].contains(&keyword.as_str()));
    }
    // One list without items, or one reference that leads nowhere, and Go's clients refuse the whole document.
    if schema.contains_key("items") {
        schema.remove("additionalProperties");
    } else if schema.get("type").is_some_and(|form| form == "array") {
        schema.remove("type");
    }
    // A client would put a default in the object, and so come to own that field.
    schema.retain(|keyword, _| {
        !["allOf", "anyOf", "default", "not", "nullable", "oneOf"].contains(&keyword.as_str())
    });

    if let Some(Value::Array(mut required)) = schema.remove("required") {
        let field = |name: &Value| schema.get("properties")?.get(name.as_str()?);
        let nullable =
            |name: &Value| field(name).or(schema.get("additionalProperties"))?.get("nullable")?.as_bool();
        required.retain(|name| nullable(name) != Some(true));
        schema.extend((!required.is_empty()).then(|| ("required".into(), required.into())));
    }
    let is_embedded = is_set(schema, "x-kubernetes-embedded-resource");
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => {
                if is_embedded {
                    properties.extend(standard_properties(reference(OBJECT_META)));
                }
                properties.values_mut().for_each(convert_schema);
            }
            ("items" | "additionalProperties", element) => convert_schema(element),
            _ => {}
        }
    }
}
