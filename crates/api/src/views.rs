//! Merge patches that are made from a view: a type that holds only some fields of its kind.
//!
//! A merge patch replaces a list whole, which would erase the fields of its items that the view lacks. So the
//! writer also sends those lists as it saw them, and only what it changed in them is applied.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value};

/// The fields that tell the items of Kubernetes' lists apart, the most specific first.
const IDENTIFIERS: [&str; 9] =
    ["uid", "mountPath", "name", "type", "key", "containerPort", "port", "ip", "topologyKey"];

/// The lists of objects in `seen` that `patch` replaces, each at its path. `None` if there are none.
pub fn replaced_lists(seen: &Value, patch: &Value) -> Option<Value> {
    let has_objects = |items: &[Value]| items.iter().any(Value::is_object);
    match (seen, patch) {
        (Value::Array(old), Value::Array(new)) => {
            (has_objects(old) && has_objects(new)).then(|| seen.clone())
        }
        (Value::Object(seen), Value::Object(patch)) => {
            let within = |(name, patch): (&String, _)| {
                replaced_lists(seen.get(name)?, patch).map(|lists| (name.clone(), lists))
            };
            let lists: Map<_, _> = patch.iter().filter_map(within).collect();
            (!lists.is_empty()).then(|| lists.into())
        }
        _ => None,
    }
}

/// Gives the items of the lists in `patch` all that they have in `live` and lacked in [`seen`](replaced_lists).
pub fn keep_unseen(patch: &mut Value, seen: &Value, live: &Value) {
    match patch {
        Value::Object(fields) if seen.is_object() => {
            fields.iter_mut().for_each(|(name, patch)| keep_unseen(patch, &seen[name], &live[name]))
        }
        Value::Array(_) => *patch = rebase(seen, patch, live),
        _ => {}
    }
}

/// `live`, with the changes that turned `seen` into `edited`.
fn rebase(seen: &Value, edited: &Value, live: &Value) -> Value {
    match (seen, edited, live) {
        (Value::Object(seen), Value::Object(edited), Value::Object(live)) => {
            let mut merged = live.clone();
            for name in edited.keys().chain(seen.keys().filter(|name| !edited.contains_key(*name))) {
                match [seen, edited, live].map(|fields| fields.get(name).unwrap_or(&Value::Null)) {
                    [seen, edited, _] if seen == edited => {}
                    [_, Value::Null, _] => drop(merged.remove(name)),
                    [seen, edited, live] => drop(merged.insert(name.clone(), rebase(seen, edited, live))),
                }
            }
            merged.into()
        }
        (Value::Array(seen), Value::Array(edited), Value::Array(live)) => {
            let origins = Pairing::new(edited, seen).by(Some).finish();
            let stored = Pairing::new(seen, live).finish();
            let item = |(edited, origin): (&Value, Option<usize>)| match origin
                .and_then(|origin| Some((&seen[origin], &live[stored[origin]?])))
            {
                Some((seen, live)) => rebase(seen, edited, live),
                None => edited.clone(),
            };
            edited.iter().zip(origins).map(item).collect()
        }
        _ => edited.clone(),
    }
}

/// Finds for each item of a list the item of another that it comes from, in linear time.
struct Pairing<'a> {
    items: &'a [Value],
    others: &'a [Value],
    /// For each item, a position among the others.
    partners: Vec<Option<usize>>,
    is_taken: Vec<bool>,
}

impl<'a> Pairing<'a> {
    fn new(items: &'a [Value], others: &'a [Value]) -> Self {
        Self { items, others, partners: vec![None; items.len()], is_taken: vec![false; others.len()] }
    }

    /// Pairs, in order, those that are left and have equal keys.
    fn by(mut self, key: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        let mut free = HashMap::<_, VecDeque<_>>::new();
        for (position, other) in self.others.iter().enumerate() {
            if let Some(key) = key(other).filter(|_| !self.is_taken[position]) {
                free.entry(key).or_default().push_back(position);
            }
        }
        for (item, partner) in self.items.iter().zip(&mut self.partners) {
            if partner.is_none()
                && let Some(position) = key(item).and_then(|key| free.get_mut(key)?.pop_front())
            {
                (*partner, self.is_taken[position]) = (Some(position), true);
            }
        }
        self
    }

    /// Pairs the rest by their identifiers, and then by position. An item that has an identifier counts as
    /// renamed only if it is in the same place in a list of the same length.
    fn finish(mut self) -> Vec<Option<usize>> {
        for field in IDENTIFIERS {
            self = self.by(|item| identifier(item, field));
        }
        if self.items.len() == self.others.len() {
            for (position, partner) in self.partners.iter_mut().enumerate() {
                if partner.is_none() && !self.is_taken[position] {
                    (*partner, self.is_taken[position]) = (Some(position), true);
                }
            }
        }
        let is_nameless = |item| IDENTIFIERS.iter().all(|field| identifier(item, field).is_none());
        self.by(|item| is_nameless(item).then_some(&Value::Null)).partners
    }
}

/// A view shows a field that is absent as empty.
fn identifier<'a>(item: &'a Value, field: &str) -> Option<&'a Value> {
    item.get(field).filter(|value| !value.is_null() && *value != "")
}
