//! Writes one type as a block of the table.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::go::{GoField, Sources};
use super::reference;

pub fn block(name: &str, schema: &Value, sources: &mut Sources) -> Result<String> {
    let (package, type_name) = name.rsplit_once('.').context("the name has no package")?;
    if let Some(form) = special_form(type_name) {
        return Ok(format!("{name} {form}\n"));
    }
    let mut header = vec![name.to_owned(), "struct".to_owned()];
    header.extend(schema["x-kubernetes-map-type"].as_str().map(str::to_owned));
    header.extend(api_version(schema).map(|version| format!("served={version}")));

    let mut lines = vec![header.join(" ")];
    let go_fields = sources.fields(package, type_name)?;
    for (field, property) in schema["properties"].as_object().into_iter().flatten() {
        let type_meta = GoField::TYPE_META;
        let go = match go_fields.get(field) {
            Some(go) => go,
            None if matches!(field.as_str(), "apiVersion" | "kind") => &type_meta,
            None => bail!("the Go sources lack the field {field}"),
        };
        let required = strings(&schema["required"]).contains(&field.as_str());
        lines.push(format!("  {field} {}", describe_field(package, property, go, required)?));
    }
    Ok(lines.join("\n") + "\n")
}

/// The types whose JSON form Go writes by hand.
fn special_form(type_name: &str) -> Option<&'static str> {
    Some(match type_name {
        "FieldsV1" | "JSON" | "RawExtension" => "raw",
        "IntOrString" => "int-or-string",
        "MicroTime" => "micro-time",
        "Quantity" => "quantity",
        "Time" => "time",
        "JSONSchemaPropsOrArray" => "union\n  other []JSONSchemaProps 2\n  schema *JSONSchemaProps 1",
        "JSONSchemaPropsOrBool" => "union\n  other bool 1\n  schema *JSONSchemaProps 2",
        "JSONSchemaPropsOrStringArray" => "union\n  other []string 2\n  schema *JSONSchemaProps 1",
        _ => return None,
    })
}

fn api_version(schema: &Value) -> Option<String> {
    let [only] = schema["x-kubernetes-group-version-kind"].as_array()?.as_slice() else {
        return Some("*".to_owned());
    };
    Some(match (only["group"].as_str()?, only["version"].as_str()?) {
        ("", version) => version.to_owned(),
        (group, version) => format!("{group}/{version}"),
    })
}

fn describe_field(package: &str, property: &Value, go: &GoField, required: bool) -> Result<String> {
    let pointer = if go.pointer { "*" } else { "" };
    let numbers: Vec<String> = go.numbers.iter().map(u32::to_string).collect();
    let numbers = if numbers.is_empty() { "-".to_owned() } else { numbers.join(".") };
    let mut words = vec![format!("{pointer}{}", type_of(package, property)?), numbers];

    // Go's `omitempty` has no effect on a struct that is held by value.
    let always = !go.omit_zero && (!go.omit_empty || (!go.pointer && reference(property).is_some()));
    words.extend(always.then(|| "always".to_owned()));
    words.extend(required.then(|| "required".to_owned()));

    let extension = |name: &str| &property[format!("x-kubernetes-{name}")];
    words.extend(extension("map-type").as_str().map(str::to_owned));
    match extension("list-type").as_str() {
        Some("set") => words.push("set".to_owned()),
        Some("map") => words.push(format!("keys={}", strings(extension("list-map-keys")).join(","))),
        _ => {}
    }
    words.extend(extension("patch-strategy").as_str().map(|strategy| format!("patch={strategy}")));
    words.extend(extension("patch-merge-key").as_str().map(|key| format!("merge-key={key}")));

    // A field that is always written reports its zero value as a default, which says nothing new.
    words.extend(property.get("default").filter(|_| !always).map(|default| format!("default={default}")));
    let element = property.get("items").or(property.get("additionalProperties")).unwrap_or(property);
    words.extend(element.get("enum").map(|choices| format!("enum={}", strings(choices).join("|"))));
    Ok(words.join(" "))
}

fn type_of(package: &str, schema: &Value) -> Result<String> {
    if let Some(name) = reference(schema) {
        let local = name.strip_prefix(package).and_then(|rest| rest.strip_prefix('.'));
        return Ok(local.unwrap_or(name).to_owned());
    }
    Ok(match (schema["type"].as_str(), schema["format"].as_str()) {
        (Some("array"), _) => format!("[]{}", type_of(package, &schema["items"])?),
        (Some("object"), _) => format!("{{}}{}", type_of(package, &schema["additionalProperties"])?),
        (Some("boolean"), _) => "bool".to_owned(),
        (Some("string"), None) => "string".to_owned(),
        (Some("string"), Some("byte")) => "bytes".to_owned(),
        (Some("integer" | "number"), Some(format)) => format.to_owned(),
        _ => bail!("the table has no type for {schema}"),
    })
}

fn strings(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}
