use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Patch, PatchError};
use crate::Schema;
use crate::fixtures::{any_object, any_pod, conformed, container_names, containers, pod, pod_with, seeded};

fn patched(mut object: Value, patch: Patch) -> Result<Value, PatchError> {
    patch.apply(&pod(), &mut object).map(|()| object)
}

fn strategic(object: Value, patch: Value) -> Value {
    patched(object, Patch::Strategic(patch)).unwrap()
}

#[test]
fn json_patch_is_as_lenient_as_in_kubernetes() {
    let patch = json!([
        { "op": "test", "path": "/missing", "value": null },
        { "op": "replace", "path": "/missing", "value": 1 },
        { "op": "add", "path": "/nothing" },
        { "op": "remove", "path": "/list/-1" },
        { "op": "add", "path": "/list/-1", "value": 4 },
        { "op": "add", "path": "/list/-", "value": 5 },
    ]);
    let result = patched(json!({ "list": [1, 2, 3] }), Patch::Json(patch));
    assert_eq!(result, Ok(json!({ "missing": 1, "nothing": null, "list": [1, 2, 4, 5] })));
}

#[test]
fn json_patch_tells_malformed_from_failed() {
    let result = |patch| patched(json!({ "a": [] }), Patch::Json(patch));
    for patch in [json!({}), json!([1])] {
        assert!(matches!(result(patch), Err(PatchError::Malformed(_))));
    }
    for (op, path) in
        [("test", "/a"), ("test", "/b/c"), ("remove", "/b"), ("remove", "/a/-1"), ("add", "a"), ("zap", "")]
    {
        assert!(
            matches!(result(json!([{ "op": op, "path": path }])), Err(PatchError::Failed(_))),
            "{op} {path}"
        );
    }
}

#[test]
fn json_patch_is_bounded() {
    let repeat = |operation: Value, times| vec![operation; times];
    let nest = (1..200).map(|depth| json!({ "op": "add", "path": "/b".repeat(depth), "value": {} }));
    for (operations, limit) in [
        (repeat(json!({ "op": "test", "path": "/b" }), 10_001), "operations"),
        (repeat(json!({ "op": "copy", "from": "/a", "path": "/a/-" }), 50), "bytes copied or moved"),
        (repeat(json!({ "op": "add", "path": "/a/0" }), 300), "list items shifted"),
        (nest.collect(), "levels of nesting"),
    ] {
        let error = patched(json!({ "a": vec![0; 100_000] }), Patch::Json(operations.into())).unwrap_err();
        assert!(matches!(&error, PatchError::TooLarge(message) if message.ends_with(limit)), "{error}");
    }
}

#[test]
fn merge_patch_replaces_lists_and_must_be_an_object() {
    assert_eq!(patched(pod_with("ab"), Patch::Merge(pod_with("c"))), Ok(pod_with("c")));
    assert!(matches!(patched(pod_with("ab"), Patch::Merge(json!([]))), Err(PatchError::Malformed(_))));
}

#[test]
fn strategic_patch_merges_keyed_lists_and_replaces_others() {
    let object =
        json!({ "spec": { "containers": [{ "name": "a", "image": "1", "args": ["x"], "tty": true }] } });
    let patch = json!({ "spec": { "containers": [{ "name": "a", "args": ["y"], "tty": null }] } });
    assert_eq!(
        strategic(object, patch)["spec"]["containers"],
        json!([{ "name": "a", "image": "1", "args": ["y"] }])
    );
}

#[test]
fn strategic_patch_orders_items_as_kubernetes_does() {
    for (live, patch, order, result) in [
        ("abc", "x", None, "xabc"),
        ("abc", "bx", None, "abxc"),
        ("abc", "ca", None, "bca"),
        ("acd", "", Some("dac"), "dac"),
        ("asbt", "x", Some("abx"), "asbxt"),
        ("asbt", "", Some("ba"), "sbat"),
    ] {
        let mut patch = pod_with(patch);
        if let Some(order) = order {
            patch["spec"]["$setElementOrder/containers"] = containers(order).into();
        }
        assert_eq!(container_names(&strategic(pod_with(live), patch)), result);
    }
}

#[test]
fn an_item_that_kubectl_renames_follows_those_that_others_added() {
    let spec = json!({
        "$setElementOrder/containers": containers("x"),
        "containers": [{ "name": "x" }, { "name": "a", "$patch": "delete" }],
    });
    assert_eq!(container_names(&strategic(pod_with("as"), json!({ "spec": spec }))), "sx");
}

#[test]
fn strategic_directives() {
    let object = json!({
        "metadata": { "finalizers": ["a", "b"], "labels": { "a": "1" } },
        "spec": { "containers": containers("ab"), "volumes": [{ "name": "v", "emptyDir": {} }] },
    });
    for (parent, patch, field, result) in [
        ("metadata", json!({ "finalizers": ["z", "b"] }), "finalizers", json!(["z", "a", "b"])),
        ("metadata", json!({ "$deleteFromPrimitiveList/finalizers": ["a"] }), "finalizers", json!(["b"])),
        ("metadata", json!({ "$setElementOrder/finalizers": ["b", "a"] }), "finalizers", json!(["b", "a"])),
        ("metadata", json!({ "labels": { "$patch": "replace", "b": "2" } }), "labels", json!({ "b": "2" })),
        ("metadata", json!({ "labels": { "$patch": "delete" } }), "labels", json!({})),
        ("metadata", json!({ "annotations": { "a": null, "b": "2" } }), "annotations", json!({ "b": "2" })),
        ("spec", json!({ "affinity": { "$patch": "delete" } }), "affinity", json!(null)),
        (
            "spec",
            json!({ "containers": [{ "name": "a", "$patch": "delete" }] }),
            "containers",
            json!(containers("b")),
        ),
        (
            "spec",
            json!({ "containers": [{ "name": "c" }, { "$patch": "replace" }] }),
            "containers",
            json!(containers("c")),
        ),
        (
            "spec",
            json!({ "volumes": [{ "name": "v", "secret": {}, "$retainKeys": ["name", "secret"] }] }),
            "volumes",
            json!([{ "name": "v", "secret": {} }]),
        ),
    ] {
        assert_eq!(strategic(object.clone(), json!({ parent: patch }))[parent][field], result, "{patch}");
    }
}

#[test]
fn a_disruption_budgets_selector_is_replaced_whole() {
    let budget = |label: &str| json!({ "spec": { "selector": { "matchLabels": { label: "1" } } } });
    let mut object = budget("old");
    let schema = Schema::builtin("policy/v1", "PodDisruptionBudget").unwrap();
    Patch::Strategic(budget("new")).apply(&schema, &mut object).unwrap();
    assert_eq!(object, budget("new"));
}

#[test]
fn strategic_patch_may_repeat_an_item_within_bounds() {
    let live = json!({ "spec": { "containers": [{ "name": "a", "args": ["x".repeat(1 << 20)] }] } });
    assert_eq!(strategic(live.clone(), pod_with("aa")), live);
    assert!(matches!(patched(live, Patch::Strategic(pod_with("aaaaa"))), Err(PatchError::TooLarge(_))));
}

#[test]
fn malformed_strategic_patches_are_refused() {
    for spec in [
        json!({ "$patch": "merge" }),
        json!({ "containers": [{ "image": "no name" }] }),
        json!({ "containers": [{ "$patch": "delete" }] }),
        json!({ "$retainKeys": ["containers"], "hostname": "a" }),
        json!({ "$setElementOrder/containers": 1 }),
        json!({ "$setElementOrder/containers": containers("ab"), "containers": containers("ba") }),
    ] {
        let result = patched(pod_with("ab"), Patch::Strategic(json!({ "spec": spec })));
        assert!(matches!(result, Err(PatchError::Malformed(_))), "{spec}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn json_patch_of_a_difference_gives_the_target(from in any_pod(), to in any_pod()) {
        let patch = json!(json_patch::diff(&from, &to));
        prop_assert_eq!(patched(from, Patch::Json(patch)), Ok(to));
    }

    #[test]
    fn strategic_patch_is_idempotent_and_loses_no_item(live in any_pod(), patch in any_pod()) {
        let once = strategic(live.clone(), patch.clone());
        let (names, patched_names) = (container_names(&once), container_names(&patch));
        prop_assert!(container_names(&live).chars().all(|name| names.matches(name).count() == 1));
        prop_assert_eq!(names.replace(|name| !patched_names.contains(name), ""), patched_names);
        prop_assert_eq!(strategic(once.clone(), patch), once);
    }

    #[test]
    fn no_directive_reaches_a_conformed_object(live in any_pod(), patch in any_object()) {
        if let Ok(mut object) = patched(conformed(&pod(), live), Patch::Strategic(patch)) {
            let unknown = pod().conform(&mut object).unwrap_or_default();
            prop_assert!(unknown.iter().all(|field| !field.0.contains('$')), "{unknown:?}");
        }
    }
}
