//! The fields in which two states of an object differ.
//!
//! Status and the server's bookkeeping are left out. No [`Change`] holds a Secret's values.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Serialize;
use serde_json::Value;

const IGNORED_PATHS: [&str; 16] = [
    "apiVersion",
    "kind",
    "status",
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "metadata.resourceVersion",
    "metadata.generation",
    "metadata.creationTimestamp",
    "metadata.managedFields",
    "metadata.annotations[deployment.kubernetes.io/revision]",
    "metadata.annotations[deprecated.daemonset.template.generation]",
    "metadata.annotations[flyball/config-digests]",
    "metadata.annotations[flyball/failed-restart]",
    "metadata.annotations[flyball/last-available]",
    "metadata.annotations[kubectl.kubernetes.io/last-applied-configuration]",
];
/// The fields of a Secret whose entries are hidden. Deployment tools copy whole manifests into annotations.
const SECRET_PATHS: [&str; 3] = ["data", "stringData", "metadata.annotations"];
pub const HIDDEN: &str = "(hidden)";

/// A field that was added, removed or given another value.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    /// Such as `spec.containers[web].image` or `data[app.conf]`.
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Value>,
}

/// In the order of the fields' names. Null stands for an object that does not exist.
pub fn between(before: &Value, after: &Value) -> Vec<Change> {
    let is_secret = [before, after].iter().any(|it| it["kind"] == "Secret" && it["apiVersion"] == "v1");
    let mut comparison = Comparison { is_secret, changes: Vec::new() };
    comparison.compare(String::new(), before, after);
    comparison.changes
}

struct Comparison {
    is_secret: bool,
    changes: Vec<Change>,
}

impl Comparison {
    fn compare(&mut self, path: String, before: &Value, after: &Value) {
        if before == after || IGNORED_PATHS.contains(&path.as_str()) {
            return;
        }
        let is_map = |value: &Value| value.is_object() || value.is_null();
        let fields = [before, after].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys());
        let fields: BTreeSet<_> = fields.collect();
        if is_map(before) && is_map(after) && !fields.is_empty() {
            for field in fields {
                self.compare(field_path(&path, field), &before[field], &after[field]);
            }
        } else if let Some(items) = pair_by_name(before, after).or_else(|| pair_by_index(before, after)) {
            for (name, before, after) in items {
                let path = format!("{path}[{name}]");
                if before.is_null() || after.is_null() {
                    self.note(path, before, after);
                } else {
                    self.compare(path, before, after);
                }
            }
        } else {
            self.note(path, before, after);
        }
    }

    fn note(&mut self, path: String, before: &Value, after: &Value) {
        let is_hidden = self.is_secret && SECRET_PATHS.iter().any(|field| path.starts_with(field));
        let shown =
            |value: &Value| (!value.is_null()).then(|| if is_hidden { HIDDEN.into() } else { value.clone() });
        self.changes.push(Change { before: shown(before), after: shown(after), path });
    }
}

fn field_path(parent: &str, field: &str) -> String {
    let is_word = !field.is_empty() && field.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
    match (parent, is_word) {
        ("", true) => field.into(),
        (_, true) => format!("{parent}.{field}"),
        (_, false) => format!("{parent}[{field}]"),
    }
}

/// The items of two lists side by side, each with what it is known by, and with null for a missing one.
type Pairs<'a> = Vec<(String, &'a Value, &'a Value)>;

/// `None` unless every item has a name of its own and those in both lists keep their order, which matters
/// among variables and init containers.
fn pair_by_name<'a>(before: &'a Value, after: &'a Value) -> Option<Pairs<'a>> {
    let named = |list: &'a Value| {
        let items = if list.is_null() { &[][..] } else { list.as_array()?.as_slice() };
        let in_order: Vec<_> =
            items.iter().map(|item| Some((item["name"].as_str()?, item))).collect::<Option<_>>()?;
        let by_name: HashMap<_, _> = in_order.iter().copied().collect();
        (by_name.len() == in_order.len()).then_some((in_order, by_name))
    };
    let ((old, old_by_name), (new, new_by_name)) = (named(before)?, named(after)?);
    let kept = old.iter().map(|item| item.0).filter(|name| new_by_name.contains_key(name));
    if !kept.eq(new.iter().map(|item| item.0).filter(|name| old_by_name.contains_key(name))) {
        return None;
    }
    let known = old.iter().map(|&(name, item)| (name, item, *new_by_name.get(name).unwrap_or(&&Value::Null)));
    let added = new.iter().filter(|(name, _)| !old_by_name.contains_key(name));
    let pairs = known.chain(added.map(|&(name, item)| (name, &Value::Null, item)));
    let pairs: Pairs = pairs.map(|(name, before, after)| (name.into(), before, after)).collect();
    (!pairs.is_empty()).then_some(pairs)
}

/// For objects that have no names, such as rules and tolerations. Unless the lists are equally long, an item
/// that is not in both counts as removed or added.
fn pair_by_index<'a>(before: &'a Value, after: &'a Value) -> Option<Pairs<'a>> {
    let (old, new) = (before.as_array()?, after.as_array()?);
    if !old.iter().chain(new).all(|item| item.is_object() && item["name"].is_null()) {
        return None;
    }
    if old.len() == new.len() {
        return Some(old.iter().zip(new).enumerate().map(|(at, (a, b))| (at.to_string(), a, b)).collect());
    }
    let missing = |items: &'a [Value], others: &'a [Value]| {
        let others: HashSet<_> = others.iter().collect();
        items.iter().enumerate().filter(move |(_, item)| !others.contains(item))
    };
    let removed = missing(old, new).map(|(at, item)| (at.to_string(), item, &Value::Null));
    let added = missing(new, old).map(|(at, item)| (at.to_string(), &Value::Null, item));
    Some(removed.chain(added).collect::<Pairs>()).filter(|pairs| !pairs.is_empty())
}
