//! Reading and editing objects that conform to their schema, where whatever is absent counts as empty.

use flyball_kinds::Edit;
pub use flyball_kinds::json::{at, containers, items, text};
use jiff::Timestamp;
use serde_json::Value;

/// Whether the condition is there and true.
pub fn has_condition(object: &Value, type_: &str) -> bool {
    items(&object["status"]["conditions"]).iter().any(|it| it["type"] == type_ && it["status"] == "True")
}

/// Adds or replaces a condition. It keeps its time of transition unless its status changes.
pub fn set_condition(object: &mut Value, mut condition: Value, now: Timestamp) {
    let conditions = list_mut(object.ensure("status"), "conditions");
    condition["lastTransitionTime"] = time(now);
    match conditions.iter_mut().find(|known| known["type"] == condition["type"]) {
        Some(known) => {
            if known["status"] == condition["status"] {
                condition["lastTransitionTime"] = known["lastTransitionTime"].take();
            }
            *known = condition;
        }
        None => conditions.push(condition),
    }
}

/// Sets an entry of the annotations at `path`. Null removes it.
pub fn annotate(object: &mut Value, path: &str, key: &str, value: Value) {
    if at(object, path)[key] != value && *object.ensure(path).set(key, value) == serde_json::json!({}) {
        object.unset(path);
    }
}

/// Adds a finalizer that is not there yet.
pub fn add_finalizer(object: &mut Value, finalizer: &str) {
    let finalizers = list_mut(object.ensure("metadata"), "finalizers");
    if !finalizers.iter().any(|held| held == finalizer) {
        finalizers.push(finalizer.into());
    }
}

pub fn remove_finalizer(object: &mut Value, finalizer: &str) {
    let kept: Vec<_> =
        items(&object["metadata"]["finalizers"]).iter().filter(|it| *it != finalizer).cloned().collect();
    let kept = if kept.is_empty() { Value::Null } else { kept.into() };
    object.ensure("metadata").set("finalizers", kept);
}

/// The list in a field of an object, which is made if it is absent.
pub fn list_mut<'a>(object: &'a mut Value, name: &str) -> &'a mut Vec<Value> {
    let field = &mut object[name];
    if !field.is_array() {
        *field = Value::Array(Vec::new());
    }
    field.as_array_mut().expect("the field was just made a list")
}

/// In whole seconds, as most times of the API are.
pub fn time(time: Timestamp) -> Value {
    format!("{time:.0}").into()
}

/// Removes these entries of the map at `path`.
pub fn remove_entries(object: &mut Value, path: &str, names: &[&str]) {
    if let Some(Value::Object(entries)) = object.at_mut(path) {
        entries.retain(|name, _| !names.contains(&name.as_str()));
    }
}
