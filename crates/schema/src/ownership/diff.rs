//! Finds the paths at which two objects differ, in one walk that skips whatever is equal.

use std::collections::BTreeMap;

use serde_json::Value;

use super::field_set::FieldSet;
use super::position::{Position, field_step};
use crate::schema::Schema;

#[derive(Default)]
pub struct Changes {
    /// Added or given another value.
    pub written: FieldSet,
    pub removed: FieldSet,
}

impl Changes {
    pub fn between(schema: &Schema, old: &Value, new: &Value) -> Self {
        Self::below(Position::root(schema), old, new)
    }

    pub fn all(mut self) -> FieldSet {
        self.written.add(self.removed);
        self.written
    }

    fn below(position: Position, old: &Value, new: &Value) -> Self {
        let mut changes = Self::default();
        changes.compare_fields(position, old, new);
        changes.compare_items(position, old, new);
        changes
    }

    fn compare_fields(&mut self, position: Position, old: &Value, new: &Value) {
        let (old, new) = (position.fields(old), position.fields(new));
        for (name, after) in new.into_iter().flatten() {
            let before = old.and_then(|old| old.get(name));
            if before != Some(after) {
                self.record(|| field_step(name), position.field(name), before, Some(after));
            }
        }
        for (name, before) in old.into_iter().flatten() {
            if !new.is_some_and(|new| new.contains_key(name)) {
                self.record(|| field_step(name), position.field(name), Some(before), None);
            }
        }
    }

    fn compare_items(&mut self, position: Position, old: &Value, new: &Value) {
        let mut by_step: BTreeMap<String, [Vec<&Value>; 2]> = BTreeMap::new();
        for (side, list) in [old, new].into_iter().enumerate() {
            for item in position.items(list).into_iter().flatten() {
                by_step.entry(position.item_step(item)).or_default()[side].push(item);
            }
        }
        for (step, [before, after]) in by_step.into_iter().filter(|(_, [before, after])| before != after) {
            if before.len() <= 1 && after.len() <= 1 {
                self.record(
                    || step.clone(),
                    position.item(),
                    before.first().copied(),
                    after.first().copied(),
                );
            } else {
                // Items that share a key, as environment variables may, are owned together and have no parts.
                let [old, new] = [&before, &after].map(|items| match items[..] {
                    [only] => only,
                    _ => &Value::Null,
                });
                let below = Self::below(position.item(), old, new);
                self.written.insert(|| step.clone(), !after.is_empty(), below.written);
                self.removed.insert(|| step, after.is_empty(), below.removed);
            }
        }
    }

    /// Records a part that is known to differ.
    fn record(
        &mut self,
        step: impl Fn() -> String,
        position: Position,
        old: Option<&Value>,
        new: Option<&Value>,
    ) {
        let below = Self::below(position, old.unwrap_or(&Value::Null), new.unwrap_or(&Value::Null));
        let is_leaf = |value: &Value| !value.is_null() && !position.divides(value);
        let written = new.is_some_and(|new| old.is_none_or(|old| is_leaf(old) || is_leaf(new)));
        self.written.insert(&step, written, below.written);
        self.removed.insert(&step, new.is_none(), below.removed);
    }
}
