//! Which manager owns which field: `metadata.managedFields`, and server-side apply on top of it.
//!
//! An ordinary write takes the fields that it changes. An apply owns exactly the fields that it names, and may
//! not change another manager's without force. A path means the same in every version of a kind; where versions
//! differ, `versions` finds the remaining conflicts and dropped fields.

mod apply;
mod diff;
mod field_set;
mod kubectl;
mod managers;
mod merge;
mod position;
#[cfg(test)]
mod tests;
mod versions;

use jiff::Timestamp;
use serde_json::{Map, Value};

pub use self::apply::{ApplyError, Conflict};
use self::diff::Changes;
use self::field_set::{Branch, FieldSet};
use self::managers::Managers;
use self::position::{Position, field_step};
pub use self::versions::EarlierApply;
use crate::schema::Schema;

const MANAGED_FIELDS: &str = "managedFields";

/// Who makes a write, and how.
#[derive(Clone, Copy, Debug)]
pub struct Writer<'a> {
    pub manager: &'a str,
    /// The version in which the object is written.
    pub api_version: &'a str,
    /// A write to `scale` is recorded as a write to the scaled object, with this set.
    pub subresource: Option<&'a str>,
    pub scope: Scope,
    pub now: Timestamp,
}

/// The fields that a write can come to own. The caller discards its changes to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    AllButStatus,
    Status,
}

impl Scope {
    /// Removes what is out of scope, and what only the server sets.
    fn restrict(self, fields: &mut FieldSet) {
        const SERVER_METADATA: &[&str] = &[
            "f:creationTimestamp",
            "f:generation",
            "f:managedFields",
            "f:name",
            "f:namespace",
            "f:resourceVersion",
            "f:selfLink",
            "f:uid",
        ];
        fields.retain_steps(|step| match step {
            "f:apiVersion" | "f:kind" => false,
            "f:status" => self != Self::AllButStatus,
            _ => self != Self::Status,
        });
        if let Some(mut metadata) = fields.take_below("f:metadata") {
            metadata.retain_steps(|step| !SERVER_METADATA.contains(&step));
            fields.insert(|| "f:metadata".to_owned(), false, metadata);
        }
    }
}

impl Schema {
    /// Sets the `managedFields` of `new`, which is conformed and is about to be created or to replace `live`.
    ///
    /// A client may rewrite the entries, or reset them with `[{}]`, but not through a subresource. An object
    /// without entries stays untracked until its first apply.
    pub fn track(&self, live: Option<&Value>, new: &mut Value, writer: &Writer) {
        let sent = take_managed_fields(new);
        let stored = live.map_or(&Value::Null, managed_fields);
        let trusted = writer.subresource.is_none() || sent == *stored;
        let mut managers =
            trusted.then(|| Managers::parse(sent)).flatten().unwrap_or_else(|| Managers::stored(stored));
        match live {
            Some(_) if managers.is_empty() => return,
            Some(live) => managers.record_update(self.changes(live, new, writer.scope), writer),
            None => managers.record_update(self.changes(&self.blank(), new, writer.scope), writer),
        }
        managers.store_in(new);
    }

    /// Whether `object` has a value at the JSON pointer in which no manager owns anything. Of an untracked object,
    /// that is not known.
    pub fn is_unowned(&self, object: &Value, pointer: &str) -> bool {
        let managers = Managers::stored(managed_fields(object));
        let mut branches: Vec<Branch> = managers.0.iter().map(|entry| entry.fields.root()).collect();
        let (mut position, mut value) = (Position::root(self), object);
        for token in pointer.split('/').skip(1) {
            if !position.divides(value) {
                break;
            }
            let item = token.parse().ok().and_then(|index: usize| value.get(index));
            let step;
            (step, position, value) = match item {
                Some(item) => (position.item_step(item), position.item(), item),
                None => (field_step(token), position.field(token), &value[token]),
            };
            branches = branches.into_iter().filter_map(|branch| branch.step(&step)).collect();
        }
        // Whoever has applied `null` or `{}` owns the block, but none of its defaults.
        let has_parts = position.divides(value) && !merge::is_empty(value);
        !managers.is_empty()
            && !value.is_null()
            && branches.iter().all(|branch| has_parts && branch.is_leaf())
    }

    fn changes(&self, old: &Value, new: &Value, scope: Scope) -> Changes {
        let mut changes = Changes::between(self, old, new);
        scope.restrict(&mut changes.written);
        scope.restrict(&mut changes.removed);
        changes
    }

    /// What an object is compared with when it is created. It has the fields that Go always writes, so that
    /// nobody owns `spec` as such, but none of a custom schema's defaults.
    fn blank(&self) -> Value {
        let mut blank = Value::Object(Map::new());
        if self.node().name.is_some() {
            self.conform(&mut blank).expect("zero values have the right types");
        }
        blank
    }
}

/// Whether storing `new` would change nothing but the times in `managedFields`.
pub fn is_unchanged(live: &Value, new: &Value) -> bool {
    equal_but_for("metadata", live, new)
        && equal_but_for(MANAGED_FIELDS, &live["metadata"], &new["metadata"])
        && managers::equal_but_for_times(managed_fields(live), managed_fields(new))
}

fn equal_but_for(ignored: &str, a: &Value, b: &Value) -> bool {
    let (Value::Object(a), Value::Object(b)) = (a, b) else { return a == b };
    a.iter().filter(|(name, _)| *name != ignored).eq(b.iter().filter(|(name, _)| *name != ignored))
}

fn managed_fields(object: &Value) -> &Value {
    &object["metadata"][MANAGED_FIELDS]
}

fn take_managed_fields(object: &mut Value) -> Value {
    let metadata = object.get_mut("metadata").and_then(Value::as_object_mut);
    metadata.and_then(|metadata| metadata.remove(MANAGED_FIELDS)).unwrap_or_default()
}
