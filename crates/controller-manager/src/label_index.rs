//! Finds the objects whose selectors may match a pod, without trying every one in its namespace.

use flyball_api::{Kind, Meta, Selector, SmolStr};
use flyball_control_loop::{Index, Snapshot};

/// The terms for an index of selecting objects. Any one required label will do, since a match has them all.
pub fn terms(selecting: &Meta, selector: Option<Selector>) -> Vec<SmolStr> {
    let filed = |selector: Selector| term(&selecting.namespace, selector.required_labels().last());
    Vec::from_iter(selector.map(filed))
}

/// The objects of such an index that may select `selected`.
pub fn candidates<'a, K: Kind>(
    cluster: &'a Snapshot,
    index: &'static Index<K>,
    selected: &Meta,
) -> Vec<&'a K> {
    let labels = selected.labels.iter().map(Some).chain([None]);
    labels.flat_map(|label| cluster.indexed(index, &term(&selected.namespace, label))).collect()
}

fn term(namespace: &str, label: Option<(&SmolStr, &SmolStr)>) -> SmolStr {
    let (key, value) = label.map_or(("", ""), |(key, value)| (key.as_str(), value.as_str()));
    [namespace, "/", key, "=", value].into_iter().collect()
}
