//! The hooks by which a kind differs from the others. [`Definition`](crate::Definition) calls them.

use flyball_api::names;
use serde_json::{Value, json};

use crate::{Column, Field, Format, Selectable};

/// What an update writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    /// The object itself, also by way of `scale`.
    Object,
    Status,
    /// Another subresource that takes the whole object, such as `resize` or `finalize`.
    Other(&'a str),
}

/// Hooks that change an object leave it as Go would write it, with no empty `omitempty` field.
pub trait Rules: Send + Sync {
    /// Fills in what a client left out. Idempotent.
    fn set_defaults(&self, _object: &mut Value) {}

    /// JSON pointers to the defaults of `old` that do not suit the variant which `new` has chosen. Each is removed,
    /// before defaults are set, unless a manager owns it.
    fn stale_defaults(&self, _new: &Value, _old: &Value) -> Vec<String> {
        Vec::new()
    }

    /// Removes the fields that Kubernetes 1.34 keeps behind a closed feature gate.
    fn drop_disabled_fields(&self, _object: &mut Value) {}

    /// What replaces the status of a new object, if the kind has that subresource. Null removes it.
    fn initial_status(&self, _object: Field) -> Value {
        json!({})
    }

    /// Sets what the server decides about a new object, which has its name and uid by now.
    fn prepare_create(&self, _object: &mut Value) {}

    /// Carries over what this part may not change. With a status subresource, the old `status` (for
    /// [`Part::Object`]) or `spec` (for [`Part::Status`]) is in place already.
    fn prepare_update(&self, _new: &mut Value, _old: &Value, _part: Part) {}

    /// Whether an update of this part is one of the status, whose fields its writer then comes to own.
    fn writes_status(&self, part: Part) -> bool {
        part == Part::Status
    }

    fn name_format(&self) -> Format {
        names::dns_subdomain
    }

    /// What holds on a create and after an update of [`Part::Object`], the common metadata aside.
    fn validate(&self, _object: Field) {}

    /// What holds on a create only.
    fn validate_create(&self, _object: Field) {}

    /// What holds after an update of [`Part::Status`].
    fn validate_status(&self, _new: Field, _old: Field) {}

    /// What an update of any part but the status may change.
    fn validate_update(&self, _new: Field, _old: Field, _part: Part) {}

    /// Calls [`Field::warn`] on what is deprecated, suspicious, or stored without being acted on.
    fn warn(&self, _object: Field) {}

    /// The columns after `Name`.
    fn columns(&self) -> Vec<Column> {
        vec![Column::age()]
    }

    /// What a field selector may name besides `metadata.name` and `metadata.namespace`.
    fn selectable_fields(&self) -> Vec<Selectable> {
        Vec::new()
    }

    /// Whether objects have a `metadata.generation`.
    fn counts_generations(&self) -> bool {
        false
    }

    fn is_new_generation(&self, new: &Value, old: &Value) -> bool {
        new["spec"] != old["spec"]
    }

    /// Whether a replace of a missing object creates it.
    fn allows_create_on_update(&self) -> bool {
        false
    }

    /// Whether a replace may leave out `resourceVersion`.
    fn allows_unconditional_update(&self) -> bool {
        true
    }

    /// The seconds that an object stays after a delete; `None` for a kind without graceful deletion.
    fn grace_period(&self, _object: Field, _requested: Option<i64>) -> Option<i64> {
        None
    }

    /// Whether a deleted object stays in the store although its `metadata.finalizers` are gone.
    fn holds_back_removal(&self, _object: &Value) -> bool {
        false
    }

    /// Whether the garbage collector watches the kind. If not, a delete adds no finalizer for it to remove.
    fn is_garbage_collected(&self) -> bool {
        true
    }

    /// Whether a delete that names no propagation policy orphans the dependents.
    fn orphans_by_default(&self) -> bool {
        false
    }

    /// Whether a completed delete answers with the object, not with a `Status`.
    fn returns_deleted_object(&self) -> bool {
        false
    }
}
