//! Taking one change out of an object that may have changed further since.

use std::collections::{BTreeSet, HashMap};

use flyball_api::rollouts::{CONFIG_DIGESTS, FAILED_RESTART, LAST_AVAILABLE, RESTARTED};
use flyball_api::well_known::annotations::{
    DAEMON_SET_TEMPLATE_GENERATION, DEPLOYMENT_REVISION, LAST_APPLIED,
};
use flyball_kinds::Edit;
use serde_json::Value;

use crate::json::{annotate, at};

const OWN: &str = "metadata.annotations";
const TEMPLATE: &str = "spec.template.metadata.annotations";
/// The annotations that change along with an edit and are not its author's, each with its path.
const BOOKKEEPING: [(&str, &str); 8] = [
    (OWN, CONFIG_DIGESTS),
    (OWN, FAILED_RESTART),
    (OWN, flyball_api::kinds::CronJob::SCHEDULE_SET),
    (OWN, LAST_APPLIED),
    (OWN, LAST_AVAILABLE),
    (OWN, DEPLOYMENT_REVISION),
    (OWN, DAEMON_SET_TEMPLATE_GENERATION),
    (TEMPLATE, RESTARTED),
];

/// What the server sets, whatever a write says.
const SERVER_METADATA: [&str; 6] =
    ["uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "managedFields"];

pub struct Reverted {
    pub object: Value,
    /// The fields that the change touched and that have changed again. They stay as they are.
    pub changed_again: Vec<String>,
}

/// `live`, less the change that turned `before` into `after`.
pub fn without_change(before: &Value, after: &Value, live: &Value) -> Reverted {
    let mut changed_again = Vec::new();
    let mut object = merge("", [&authored(before, live), &authored(after, live), live], &mut changed_again);
    // kubectl's next apply goes by this copy to tell which fields to remove.
    let [old, new, present] = [before, after, live].map(|state| &at(state, OWN)[LAST_APPLIED]);
    if object != *live && old != new && new == present {
        annotate(&mut object, OWN, LAST_APPLIED, old.clone());
    }
    Reverted { object, changed_again }
}

/// Whether a change holds nothing that could be reverted.
pub fn is_bookkeeping(before: &Value, after: &Value) -> bool {
    authored(before, after) == authored(after, after)
}

pub fn is_restart(before: &Value, after: &Value) -> bool {
    at(before, TEMPLATE)[RESTARTED] != at(after, TEMPLATE)[RESTARTED]
}

/// A state that differs from others only in what its author wrote.
fn authored(state: &Value, live: &Value) -> Value {
    let mut state = state.clone();
    for field in SERVER_METADATA {
        state.ensure("metadata").copy_from(&live["metadata"], field);
    }
    for (path, key) in BOOKKEEPING {
        annotate(&mut state, path, key, Value::Null);
    }
    state
}

/// Null stands for a value that is absent.
fn merge(path: &str, states: [&Value; 3], changed_again: &mut Vec<String>) -> Value {
    let [before, after, live] = states;
    if before == after || before == live {
        return live.clone();
    } else if after == live {
        return before.clone();
    }
    let merged = match live {
        Value::Object(_) => merge_fields(path, states, changed_again),
        Value::Array(_) => merge_items(path, states, changed_again),
        _ => None,
    };
    merged.unwrap_or_else(|| {
        changed_again.push(path.into());
        live.clone()
    })
}

fn merge_fields(path: &str, states: [&Value; 3], changed_again: &mut Vec<String>) -> Option<Value> {
    let [before, after, live] = states;
    if !states.iter().all(|state| state.is_object() || state.is_null()) {
        return None;
    }
    let names = [before, after].into_iter().filter_map(Value::as_object).flat_map(|fields| fields.keys());
    let mut merged = live.clone();
    for name in names.collect::<BTreeSet<_>>().into_iter().filter(|&name| before[name] != after[name]) {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        merged.set(name, merge(&path, states.map(|state| &state[name]), changed_again));
    }
    Some(merged)
}

/// An item is known by its name. An object without one is known by all of its contents. Nothing, for a list
/// in which that does not tell items apart, or of plain values, such as arguments, where position matters.
fn merge_items(path: &str, states: [&Value; 3], changed_again: &mut Vec<String>) -> Option<Value> {
    let (before, after, live) = (Items::of(states[0])?, Items::of(states[1])?, Items::of(states[2])?);
    let mut merge_item = |id: &Value| {
        let states = [before.get(id), after.get(id), live.get(id)];
        let path = format!("{path}[{}]", id.as_str().unwrap_or_default());
        // Part of an item is no item.
        if states.iter().any(|state| state.is_null()) && !all_but_one_agree(states) {
            changed_again.push(path);
            return states[2].clone();
        }
        merge(&path, states, changed_again)
    };
    // What the change removed comes back behind the item that it followed, since order may matter.
    let (mut returning, mut anchor) = (HashMap::<Option<&Value>, Vec<&Value>>::new(), None);
    for &id in &before.order {
        if live.get(id).is_null() {
            returning.entry(anchor).or_default().push(id);
        } else {
            anchor = Some(id);
        }
    }
    let mut merged = Vec::new();
    for anchor in [None].into_iter().chain(live.order.iter().copied().map(Some)) {
        let ids = anchor.into_iter().chain(returning.remove(&anchor).unwrap_or_default());
        merged.extend(ids.map(&mut merge_item).filter(|item| !item.is_null()));
    }
    Some(merged.into())
}

fn all_but_one_agree([a, b, c]: [&Value; 3]) -> bool {
    a == b || b == c || a == c
}

struct Items<'a> {
    order: Vec<&'a Value>,
    by_id: HashMap<&'a Value, &'a Value>,
}

impl<'a> Items<'a> {
    fn of(list: &'a Value) -> Option<Self> {
        let items = if list.is_null() { &[][..] } else { list.as_array()?.as_slice() };
        let order: Vec<&Value> =
            items.iter().map(|item| if item["name"].is_string() { &item["name"] } else { item }).collect();
        let by_id: HashMap<_, _> = order.iter().copied().zip(items).collect();
        (by_id.len() == items.len() && items.iter().all(Value::is_object)).then_some(Self { order, by_id })
    }

    fn get(&self, id: &Value) -> &'a Value {
        self.by_id.get(id).copied().unwrap_or(&Value::Null)
    }
}
