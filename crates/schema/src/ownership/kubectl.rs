//! Lets a user of `kubectl apply` move to `--server-side` or `flyball apply`, and back.
//!
//! Client-side apply keeps the last configuration in an annotation, and writes under another manager's name.

use flyball_api::{document, names::MAX_ANNOTATION_BYTES, well_known::annotations::LAST_APPLIED};
use serde_json::{Value, json};

use super::Writer;
use super::diff::Changes;
use super::field_set::FieldSet;
use super::managers::Managers;
use super::merge::named_fields;
use super::position::Position;
use crate::schema::Schema;

const MANAGER: &str = "kubectl";
const CLIENT_SIDE: &str = "kubectl-client-side-apply";
const FLYBALL_APPLY: &str = "flyball";

/// The fields that kubectl may take without conflict: those that are still as it applied them client-side.
pub fn fields_to_inherit(schema: &Schema, live: &Value, writer: &Writer) -> FieldSet {
    let inherit = || {
        let config = document::read_json(last_applied(live, writer)?.as_bytes()).ok()?.value;
        let mut conformed = config.clone();
        schema.conform(&mut conformed).ok()?;
        let mut fields = named_fields(Position::root(schema), &config).fields;
        fields.subtract(&Changes::between(schema, &conformed, live).all());
        Some(fields)
    };
    inherit().unwrap_or_default()
}

/// Takes from client-side apply all that it owns but its annotation, if the writer is `flyball apply`.
///
/// kubectl does that with a write of its own. Here it is part of the apply, so that a dry run shows which fields go.
pub fn take_over(managers: &mut Managers, writer: &Writer) -> FieldSet {
    let mut taken = FieldSet::default();
    let is_flyball_apply = writer.manager == FLYBALL_APPLY && writer.subresource.is_none();
    for entry in managers.0.iter_mut().filter(|entry| is_flyball_apply && entry.manager == CLIENT_SIDE) {
        let annotation = json!({"f:metadata": {"f:annotations": {".": {}, format!("f:{LAST_APPLIED}"): {}}}});
        let mut fields = entry.fields.clone();
        fields.subtract(&FieldSet::parse(annotation).unwrap_or_default());
        entry.fields.subtract(&fields);
        taken.add(fields);
    }
    taken
}

/// Keeps the annotation true if the object has it, or drops it if it no longer fits.
pub fn refresh_last_applied(object: &mut Value, config: &Value, writer: &Writer) {
    if last_applied(object, writer).is_none() {
        return;
    }
    let mut config = config.clone();
    if let Some(Value::Object(annotations)) = config.pointer_mut("/metadata/annotations") {
        annotations.remove(LAST_APPLIED);
    }
    if let Value::Object(annotations) = &mut object["metadata"]["annotations"] {
        annotations[LAST_APPLIED] = format!("{config}\n").into();
        let bytes: usize =
            annotations.iter().map(|(key, value)| key.len() + value.as_str().map_or(0, str::len)).sum();
        if bytes > MAX_ANNOTATION_BYTES {
            annotations.remove(LAST_APPLIED);
        }
    }
}

fn last_applied<'a>(object: &'a Value, writer: &Writer) -> Option<&'a str> {
    let annotation = object["metadata"]["annotations"][LAST_APPLIED].as_str();
    annotation.filter(|text| [MANAGER, FLYBALL_APPLY].contains(&writer.manager) && !text.is_empty())
}
