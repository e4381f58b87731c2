//! The two states of an update, without the values that a caller may not see.

use std::collections::{BTreeSet, HashMap};

use flyball_api::ResourceId;
use flyball_kinds::Edit;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::json::{at, items};
use crate::registry::SECRETS;

const HIDDEN: &str = "(hidden)";
const HIDDEN_AND_NEW: &str = "(hidden, new)";
/// Where a Secret has its values. Deployment tools copy whole manifests into annotations.
const CONFIDENTIAL: [&str; 2] = ["data", "metadata.annotations"];

/// For those who may change the object. Of a Secret's values, it tells only which have changed.
pub fn without_secrets(resource: &ResourceId, [mut before, mut after]: [Value; 2]) -> [Value; 2] {
    for object in [&mut before, &mut after] {
        object.unset("metadata.managedFields");
    }
    if *resource == SECRETS {
        for path in CONFIDENTIAL {
            let old = at(&before, path);
            for (name, value) in after.at_mut(path).and_then(Value::as_object_mut).into_iter().flatten() {
                *value = if old[name.as_str()] == *value { HIDDEN } else { HIDDEN_AND_NEW }.into();
            }
            before.each_mut(path).for_each(|value| *value = HIDDEN.into());
        }
        before.set("kind", "Secret");
        after.set("kind", "Secret");
    }
    [before, after]
}

/// For those who may only read it: the fields that differ, with placeholders. Null stands for what is absent.
///
/// The name of a list's item is a value, so it is shown only if `live`, which the caller can read, has it.
pub fn outline(states: [&Value; 2], live: &Value) -> [Value; 2] {
    let [before, after] = states;
    if before == after {
        return [Value::Null, Value::Null];
    }
    outline_fields(states, live).or_else(|| outline_items(states, live)).unwrap_or_else(|| {
        [(before, HIDDEN), (after, HIDDEN_AND_NEW)]
            .map(|(state, placeholder)| json!((!state.is_null()).then_some(placeholder)))
    })
}

fn outline_fields(states: [&Value; 2], live: &Value) -> Option<[Value; 2]> {
    let names: BTreeSet<_> =
        states.iter().filter_map(|state| state.as_object()).flat_map(|it| it.keys()).collect();
    if names.is_empty() || !states.iter().all(|state| state.is_object() || state.is_null()) {
        return None;
    }
    let mut outlines = states.map(|state| if state.is_null() { Value::Null } else { json!({}) });
    for name in names {
        for (whole, part) in outlines.iter_mut().zip(outline(states.map(|state| &state[name]), &live[name])) {
            whole.set(name, part);
        }
    }
    Some(outlines)
}

/// Nothing, unless these are lists whose items differ and have names of their own.
fn outline_items(states: [&Value; 2], live: &Value) -> Option<[Value; 2]> {
    let (by_names, live) = ([by_name(states[0])?, by_name(states[1])?], by_name(live).unwrap_or_default());
    let names =
        states.iter().flat_map(|state| items(state)).filter_map(|item| item["name"].as_str()).unique();
    let (mut outlines, mut unnamed) = ([Vec::new(), Vec::new()], 0);
    for name in names {
        let versions = by_names.each_ref().map(|items| *items.get(name).unwrap_or(&&Value::Null));
        if versions[0] == versions[1] {
            continue;
        }
        let (shown, present) = live.get(name).map(|&item| (name.to_owned(), item)).unwrap_or_else(|| {
            unnamed += 1;
            (format!("(hidden {unnamed})"), &Value::Null)
        });
        for (list, mut item) in outlines.iter_mut().zip(outline(versions, present)) {
            item.set("name", shown.as_str());
            list.extend((!item.is_null()).then_some(item));
        }
    }
    outlines.iter().any(|list| !list.is_empty()).then(|| outlines.map(Value::from))
}

fn by_name(list: &Value) -> Option<HashMap<&str, &Value>> {
    let items = if list.is_null() { &[][..] } else { list.as_array()?.as_slice() };
    let named: HashMap<_, _> =
        items.iter().map(|item| Some((item["name"].as_str()?, item))).collect::<Option<_>>()?;
    (named.len() == items.len()).then_some(named)
}
