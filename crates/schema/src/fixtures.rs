//! What the tests of several modules share.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::Schema;

pub fn pod() -> Schema {
    Schema::builtin("v1", "Pod").unwrap()
}

/// A custom kind with this schema for its `spec`.
pub fn custom(spec: Value) -> Schema {
    Schema::custom(&json!({ "type": "object", "properties": { "spec": spec } }))
}

pub fn conformed(schema: &Schema, mut object: Value) -> Value {
    schema.conform(&mut object).unwrap();
    object
}

/// A pod whose containers have these one-letter names.
pub fn pod_with(names: &str) -> Value {
    json!({ "spec": { "containers": containers(names) } })
}

pub fn containers(names: &str) -> Vec<Value> {
    names.chars().map(|name| json!({ "name": name })).collect()
}

pub fn container_names(pod: &Value) -> String {
    pod["spec"]["containers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|item| item["name"].as_str())
        .collect()
}

/// The same cases on every run.
pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(34), failure_persistence: None, ..ProptestConfig::default() }
}

/// Well-typed pods, from so few names that two of them overlap.
pub fn any_pod() -> impl Strategy<Value = Value> {
    let pairs = || prop::collection::btree_map("[a-c]", "[xy]", 0..3);
    let container = ("[xy]", pairs()).prop_map(|(image, env)| {
        let env: Value = env.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect();
        json!({ "image": image, "env": env })
    });
    let containers = prop::collection::btree_map("[a-d]", container, 0..4).prop_map(|containers| {
        let named = containers.into_iter().map(|(name, mut container)| {
            container["name"] = name.into();
            container
        });
        named.collect::<Vec<_>>()
    });
    let finalizers = prop::collection::btree_set("[a-c]", 0..3);
    (pairs(), finalizers, containers.prop_shuffle(), pairs()).prop_map(
        |(labels, finalizers, containers, nodes)| {
            json!({
                "metadata": { "labels": labels, "finalizers": finalizers },
                "spec": { "containers": containers, "nodeSelector": nodes },
            })
        },
    )
}

/// Objects of any shape, whose keys mean something to a pod's schema or to a patch.
pub fn any_object() -> impl Strategy<Value = Value> {
    const KEYS: &[&str] = &[
        "metadata",
        "managedFields",
        "annotations",
        "finalizers",
        "spec",
        "containers",
        "name",
        "$patch",
        "$retainKeys",
        "$setElementOrder/containers",
        "$deleteFromPrimitiveList/finalizers",
    ];
    let object =
        |values| prop::collection::vec((prop::sample::select(KEYS), values), 0..4).prop_map(Value::from_iter);
    let scalar =
        prop::sample::select(vec![json!(null), json!(1), json!("a"), json!("delete"), json!("replace")]);
    let value = scalar.prop_recursive(4, 40, 4, move |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from), object(inner)]
    });
    object(value.boxed())
}
