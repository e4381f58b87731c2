//! The steps of an apply: finding the fields that a configuration names, merging them in, and pruning those that
//! its manager has dropped.

use std::collections::{HashMap, HashSet};
use std::mem;

use serde_json::{Map, Value};

use super::field_set::{Branch, FieldSet};
use super::position::{KEYLESS, Position, field_step};

/// The paths that `config` names.
pub fn named_fields(position: Position, config: &Value) -> Named {
    let mut named = Named::default();
    for (name, value) in position.fields(config).into_iter().flatten() {
        let inner = position.field(name);
        // Nobody owns a declared field that only contains others.
        let member =
            !inner.divides(value) || !position.declares(name) || value.as_object().is_some_and(Map::is_empty);
        let (step, below) = (field_step(name), named_fields(inner, value));
        named.fields.insert(|| step.clone(), member, below.fields);
        named.nulls.insert(|| step.clone(), value.is_null(), below.nulls);
        named.ambiguous.insert(|| step, false, below.ambiguous);
    }
    for item in position.items(config).into_iter().flatten() {
        let step = position.item_step(item);
        let ambiguous = step == KEYLESS || named.fields.root().step(&step).is_some();
        let below = named_fields(position.item(), item);
        named.fields.insert(|| step.clone(), true, below.fields);
        named.nulls.insert(|| step.clone(), false, below.nulls);
        named.ambiguous.insert(|| step, ambiguous, below.ambiguous);
    }
    named
}

#[derive(Default)]
pub struct Named {
    pub fields: FieldSet,
    /// The fields that are given as `null`.
    pub nulls: FieldSet,
    /// The list items that have no key, or the key of another.
    pub ambiguous: FieldSet,
}

/// Merges in `config`, whose manager has applied the paths `before`.
pub fn merge(position: Position, target: &mut Value, config: &Value, before: Option<Branch>) {
    let divides = position.divides(target);
    match (target, config) {
        (Value::Object(fields), Value::Object(config)) if divides => {
            for (name, value) in config {
                let (inner, before) =
                    (position.field(name), before.and_then(|it| it.step(&field_step(name))));
                // Applying `{}` has removed this block. Adding it the second time would roll out a workload again.
                let was_emptied = inner.is_builtin() && inner.divides(value) && is_empty(value);
                if !(was_emptied && before.is_some_and(Branch::is_leaf) && !fields.contains_key(name)) {
                    merge(inner, fields.entry(name).or_insert(Value::Null), value, before);
                }
            }
        }
        (Value::Array(items), Value::Array(config)) if divides => {
            *items = merge_items(position, mem::take(items), config, before);
        }
        // The parts may be other managers', so `release` decides on them.
        (target, Value::Null) if divides && !is_empty(target) => {}
        (target, _) => *target = config.clone(),
    }
}

pub fn is_empty(value: &Value) -> bool {
    value.as_object().is_some_and(Map::is_empty) || value.as_array().is_some_and(Vec::is_empty)
}

/// Applied items come in the applied order. The others keep theirs, and stay ahead of the applied item that
/// they were ahead of where they can.
fn merge_items(position: Position, live: Vec<Value>, config: &[Value], before: Option<Branch>) -> Vec<Value> {
    let steps: Vec<String> = config.iter().map(|item| position.item_step(item)).collect();
    let applied: HashSet<&String> = steps.iter().collect();
    let mut others = Vec::new();
    let mut shared: HashMap<String, (usize, Value)> = HashMap::new();
    for (index, item) in live.into_iter().enumerate() {
        let step = position.item_step(&item);
        if applied.contains(&step) {
            // The applied item replaces all items with its key.
            shared.entry(step).and_modify(|(_, first)| *first = Value::Null).or_insert((index, item));
        } else {
            others.push((index, item));
        }
    }

    let mut shared_indexes =
        steps.iter().filter_map(|step| Some(shared.get(step)?.0)).collect::<Vec<_>>().into_iter();
    let mut others = others.into_iter().peekable();
    let mut merged = Vec::new();
    let (mut previous, mut next) = (None, shared_indexes.next());
    for (step, applied) in steps.iter().zip(config) {
        // Once the applied order departs from the live one, all the other items go first.
        let limit = next.filter(|_| previous < next).unwrap_or(usize::MAX);
        merged
            .extend(std::iter::from_fn(|| others.next_if(|(index, _)| *index < limit)).map(|(_, item)| item));
        let mut item = Value::Null;
        if let Some((_, live)) = shared.remove(step) {
            (item, previous, next) = (live, next, shared_indexes.next());
        }
        merge(position.item(), &mut item, applied, before.and_then(|before| before.step(step)));
        merged.push(item);
    }
    merged.extend(others.map(|(_, item)| item));
    merged
}

/// Who owns a value and its parts.
#[derive(Clone, Copy)]
pub struct Ownership<'a> {
    /// What the applying manager applied the last time.
    pub before: Branch<'a>,
    /// What it applies now, and what the others own.
    pub owned: Option<Branch<'a>>,
    /// What it applies as `null`.
    pub nulls: Option<Branch<'a>>,
}

impl Ownership<'_> {
    fn step(self, step: &str) -> Option<Self> {
        Some(Self {
            before: self.before.step(step)?,
            owned: self.owned.and_then(|owned| owned.step(step)),
            nulls: self.nulls.and_then(|nulls| nulls.step(step)),
        })
    }
}

/// Removes what a manager applied before and nobody has owned since.
pub fn release(position: Position, value: &mut Value, ownership: Ownership) {
    if !position.divides(value) {
        return;
    }
    match value {
        Value::Object(fields) => fields.retain(|name, value| {
            let Some(ownership) = ownership.step(&field_step(name)) else { return true };
            release_field(position.field(name), value, ownership);
            ownership.owned.is_some() || !(ownership.before.is_member() || position.declares(name))
        }),
        Value::Array(items) => items.retain_mut(|item| {
            let Some(ownership) = ownership.step(&position.item_step(item)) else { return true };
            release(position.item(), item, ownership);
            ownership.owned.is_some_and(Branch::is_member) || !ownership.before.is_member()
        }),
        _ => {}
    }
}

/// A block that loses its last part becomes `null`, unless a custom object is given `{}`, which may mean something.
/// A struct that is given as `null` takes its defaults with it, as it would if it were left out.
fn release_field(position: Position, value: &mut Value, ownership: Ownership) {
    if !position.divides(value) || ownership.before.is_leaf() {
        return;
    }
    let had_parts = !is_empty(value);
    release(position, value, ownership);
    let is_nulled = ownership.nulls.is_some_and(Branch::is_member);
    let is_emptied = had_parts && is_empty(value) && (is_nulled || position.is_builtin());
    if is_emptied || is_nulled && position.is_struct() && ownership.owned.is_some_and(Branch::is_leaf) {
        *value = Value::Null;
    }
}
