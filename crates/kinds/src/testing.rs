//! Drives a kind as the API server does, for table tests. Objects and patches are written in YAML.

use flyball_api::{FieldErrors, document::read_yaml};
use flyball_schema::{Patch, Schema};
use itertools::Itertools;
use serde_json::Value;

use crate::{Definition, Edit, Part, builtin};

pub fn yaml(text: &str) -> Value {
    read_yaml(text.as_bytes()).unwrap_or_else(|error| panic!("{error} in {text}")).value
}

/// Applies a merge patch, which replaces lists whole.
pub fn patched(object: &Value, patch: &str) -> Value {
    let mut object = object.clone();
    Patch::Merge(yaml(patch)).apply(&schema_of(&object), &mut object).unwrap();
    object
}

pub fn definition_of(object: &Value) -> Definition {
    let serves = |definition: &Definition| {
        object["apiVersion"] == *definition.resource.api_version
            && object["kind"] == *definition.resource.kind
    };
    builtin().into_iter().find(serves).expect("the kind is built in")
}

/// The object as it would be stored, named `one` unless it has a name.
pub fn create(object: &Value) -> Result<Value, FieldErrors> {
    let (definition, mut object) = decode(object);
    let metadata = object.ensure("metadata").or_insert("name", "one").set("uid", "uid-1");
    metadata.set("creationTimestamp", "2025-01-01T00:00:00Z");
    metadata.or_insert("namespace", definition.resource.is_namespaced().then_some("default"));
    definition.prepare_create(&mut object);
    definition.validate_create(&object)?;
    Ok(assert_idempotent(object))
}

pub fn update(old: &Value, patch: &str, part: Part) -> Result<Value, FieldErrors> {
    let (definition, mut new) = decode(&patched(old, patch));
    definition.prepare_update(&mut new, old, part);
    definition.validate_update(&new, old, part)?;
    Ok(assert_idempotent(new))
}

/// The invalid fields, separated by spaces; nothing for a write that was accepted.
pub fn invalid_fields(outcome: Result<Value, FieldErrors>) -> String {
    outcome.err().into_iter().flatten().map(|error| error.field).unique().join(" ")
}

pub fn warnings(object: &Value) -> Vec<String> {
    definition_of(object).warnings(&create(object).unwrap(), None)
}

/// The row of `kubectl get -o wide`, an hour after [`create`].
pub fn row(object: &Value) -> String {
    let cells = definition_of(object).cells(object, "2025-01-01T01:00:00Z".parse().unwrap());
    cells.iter().map(|cell| cell.as_str().map_or_else(|| cell.to_string(), String::from)).join(" | ")
}

fn schema_of(object: &Value) -> Schema {
    Schema::builtin(object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap()).unwrap()
}

fn decode(object: &Value) -> (Definition, Value) {
    let (definition, mut object) = (definition_of(object), object.clone());
    let unknown = schema_of(&object).conform(&mut object).unwrap();
    assert!(unknown.is_empty(), "{}", unknown.iter().join(", "));
    definition.rules.set_defaults(&mut object);
    (definition, object)
}

/// Writing a stored object back must not change it.
fn assert_idempotent(object: Value) -> Value {
    assert_eq!(decode(&object).1, object);
    object
}

/// Checks which fields are invalid when each patch is made to `object`, before and after it is stored.
#[track_caller]
pub fn assert_invalid_fields(object: &str, creates: &[(&str, &str)], updates: &[(&str, &str)]) {
    let stored = create(&yaml(object)).unwrap();
    for (patch, fields) in creates {
        assert_eq!(invalid_fields(create(&patched(&yaml(object), patch))), *fields, "create with {patch}");
    }
    for (patch, fields) in updates {
        let part = if patch.starts_with("status") { Part::Status } else { Part::Object };
        assert_eq!(invalid_fields(update(&stored, patch, part)), *fields, "update with {patch}");
    }
}

pub fn stored(object: &str) -> Value {
    create(&yaml(object)).unwrap()
}
