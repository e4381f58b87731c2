//! The part of an apply that concerns other versions of the kind, in which a field may have another path.
//!
//! The caller converts between versions, since that may take a webhook.

use std::collections::HashMap;

use serde_json::Value;

use super::apply::{all_owned, refuse_conflicts};
use super::field_set::{Branch, FieldSet};
use super::managers::{Managers, Operation};
use super::merge::{Ownership, release};
use super::position::{Position, field_step};
use super::{ApplyError, Writer, managed_fields, take_managed_fields};
use crate::schema::Schema;

/// What a manager applied the last time, if that was in another version than it uses now.
///
/// An apply cannot see that the manager has dropped a field whose path differs. So the applied object is converted
/// to the earlier version, [pruned](Self::prune) there, converted back, and [merged](Schema::keep_owned).
pub struct EarlierApply {
    pub api_version: String,
    fields: FieldSet,
}

impl EarlierApply {
    pub fn of(live: &Value, writer: &Writer) -> Option<Self> {
        let entry = Managers::stored(managed_fields(live)).take(Operation::Apply, writer);
        (entry.api_version != writer.api_version)
            .then_some(Self { api_version: entry.api_version, fields: entry.fields })
    }

    /// Removes the fields that no manager of `applied` owns under the same path from `converted`, which is `applied`
    /// in the earlier version. That version has this `schema`. Returns whether there were any.
    pub fn prune(&self, schema: &Schema, converted: &mut Value, applied: &Value) -> bool {
        let (owned, before) = (owned_in(applied), converted.clone());
        let ownership = Ownership { before: self.fields.root(), owned: Some(owned.root()), nulls: None };
        release(Position::root(schema), converted, ownership);
        *converted != before
    }
}

impl Schema {
    /// Makes `applied` equal to `pruned`, except in the fields that a manager owns.
    pub fn keep_owned(&self, applied: &mut Value, pruned: &Value) -> Result<(), ApplyError> {
        let (owned, managers) = (owned_in(applied), Managers::stored(&take_managed_fields(applied)));
        replace_unowned(Position::root(self), applied, pruned, owned.root());
        self.conform(applied)?;
        managers.store_in(applied);
        Ok(())
    }

    /// Completes an apply that has made `object`, for the managers of another version, whose paths may differ.
    /// This is that version's schema, and `old` and `new` are the object in that version.
    pub fn apply_in_version(
        &self,
        api_version: &str,
        (old, new): (&Value, &Value),
        object: &mut Value,
        writer: &Writer,
        force: bool,
    ) -> Result<(), ApplyError> {
        let changed = self.changes(old, new, writer.scope).all();
        let mut managers = Managers::stored(managed_fields(object));
        let own = managers.take(Operation::Apply, writer);
        let mut theirs =
            Managers(managers.0.extract_if(.., |entry| entry.api_version == api_version).collect());
        if !force {
            refuse_conflicts(&theirs, &changed)?;
        }
        theirs.disown(&changed);
        managers.0.extend(theirs.0.into_iter().chain([own]));
        take_managed_fields(object);
        managers.store_in(object);
        Ok(())
    }
}

fn owned_in(object: &Value) -> FieldSet {
    all_owned(&Managers::stored(managed_fields(object)), &FieldSet::default())
}

fn replace_unowned(position: Position, value: &mut Value, pruned: &Value, owned: Branch) {
    // Returns whether the part stays.
    let visit = |position, step: &str, part: &mut Value, pruned: Option<&Value>| {
        match (owned.step(step), pruned) {
            (Some(owned), _) => replace_unowned(position, part, pruned.unwrap_or(&Value::Null), owned),
            (None, Some(pruned)) => part.clone_from(pruned),
            (None, None) => return false,
        }
        true
    };
    let divides = position.divides(value);
    match value {
        Value::Object(fields) if divides => {
            fields.retain(|name, field| {
                visit(position.field(name), &field_step(name), field, pruned.get(name))
            });
        }
        Value::Array(items) if divides => {
            let pruned = pruned.as_array().into_iter().flatten();
            let pruned: HashMap<_, _> = pruned.map(|item| (position.item_step(item), item)).collect();
            items.retain_mut(|item| {
                let step = position.item_step(item);
                visit(position.item(), &step, item, pruned.get(&step).copied())
            });
        }
        _ => {}
    }
}
