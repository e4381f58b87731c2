//! The three walks of an apply: what a configuration names, merging it in, and removing what was given up.

use std::collections::{HashMap, HashSet};
use std::mem;

use serde_json::{Map, Value};

use super::field_set::{Branch, FieldSet};
use super::place::{KEYLESS, Place, field_step};

/// The paths that `config` names.
pub fn named_fields(place: Place, config: &Value) -> Named {
    let mut named = Named::default();
    for (name, value) in place.fields(config).into_iter().flatten() {
        let inner = place.field(name);
        // A declared field that merely leads to others is nobody's.
        let member =
            !inner.divides(value) || !place.declares(name) || value.as_object().is_some_and(Map::is_empty);
        named.insert(&field_step(name), member, false, named_fields(inner, value));
    }
    for item in place.items(config).into_iter().flatten() {
        let step = place.item_step(item);
        let ambiguous = step == KEYLESS || named.fields.root().step(&step).is_some();
        named.insert(&step, true, ambiguous, named_fields(place.item(), item));
    }
    named
}

#[derive(Default)]
pub struct Named {
    pub fields: FieldSet,
    /// The list items that have no key, or the key of another.
    pub ambiguous: FieldSet,
}

impl Named {
    fn insert(&mut self, step: &str, member: bool, ambiguous: bool, below: Self) {
        self.fields.insert(|| step.to_owned(), member, below.fields);
        self.ambiguous.insert(|| step.to_owned(), ambiguous, below.ambiguous);
    }
}

pub fn merge(place: Place, target: &mut Value, config: &Value) {
    let divides = place.divides(target);
    match (target, config) {
        (Value::Object(fields), Value::Object(config)) if divides => {
            for (name, value) in config {
                merge(place.field(name), fields.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(items), Value::Array(config)) if divides => {
            *items = merge_items(place, mem::take(items), config);
        }
        (_, Value::Null) if divides => {}
        (target, _) => *target = config.clone(),
    }
}

/// Applied items come in the applied order. The others keep theirs, and stay ahead of the applied item that
/// they were ahead of where they can.
fn merge_items(place: Place, live: Vec<Value>, config: &[Value]) -> Vec<Value> {
    let steps: Vec<String> = config.iter().map(|item| place.item_step(item)).collect();
    let applied: HashSet<&String> = steps.iter().collect();
    let mut others = Vec::new();
    let mut shared: HashMap<String, (usize, Value)> = HashMap::new();
    for (position, item) in live.into_iter().enumerate() {
        let step = place.item_step(&item);
        if applied.contains(&step) {
            // Duplicates give way to the applied item.
            shared.entry(step).and_modify(|(_, first)| *first = Value::Null).or_insert((position, item));
        } else {
            others.push((position, item));
        }
    }

    let mut shared_positions =
        steps.iter().filter_map(|step| Some(shared.get(step)?.0)).collect::<Vec<_>>().into_iter();
    let mut others = others.into_iter().peekable();
    let mut merged = Vec::new();
    let (mut previous, mut next) = (None, shared_positions.next());
    for (step, applied) in steps.iter().zip(config) {
        // Once the applied order departs from the live one, all the other items go first.
        let limit = next.filter(|_| previous < next).unwrap_or(usize::MAX);
        merged.extend(
            std::iter::from_fn(|| others.next_if(|(position, _)| *position < limit)).map(|(_, item)| item),
        );
        let mut item = Value::Null;
        if let Some((_, live)) = shared.remove(step) {
            (item, previous, next) = (live, next, shared_positions.next());
        }
        merge(place.item(), &mut item, applied);
        merged.push(item);
    }
    merged.extend(others.map(|(_, item)| item));
    merged
}

/// Removes what a manager applied `before` and nobody has `owned` since.
pub fn release(place: Place, value: &mut Value, before: Branch, owned: Option<Branch>) {
    let follow = |step: &str| Some((before.step(step)?, owned.and_then(|owned| owned.step(step))));
    if !place.divides(value) {
        return;
    }
    match value {
        Value::Object(fields) => fields.retain(|name, value| {
            let Some((before, owned)) = follow(&field_step(name)) else { return true };
            release(place.field(name), value, before, owned);
            owned.is_some() || !(before.is_member() || place.declares(name))
        }),
        Value::Array(items) => items.retain_mut(|item| {
            let Some((before, owned)) = follow(&place.item_step(item)) else { return true };
            release(place.item(), item, before, owned);
            owned.is_some_and(Branch::is_member) || !before.is_member()
        }),
        _ => {}
    }
}
