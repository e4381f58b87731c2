use flyball_api::well_known::annotations::LAST_APPLIED;
use serde_json::{Value, json};

use super::merge::without_change;

#[test]
fn only_what_a_change_changed_is_reverted() {
    let var = |name: &str, value: i32| json!({"name": name, "value": value});
    let taint = |key: &str| json!({"key": key});
    let cases: [([Value; 4], &[&str]); 8] = [
        // Before, after, live, and the outcome.
        (
            [
                json!({"a": 1, "b": 1}),
                json!({"a": 2, "b": 1}),
                json!({"a": 2, "b": 5}),
                json!({"a": 1, "b": 5}),
            ],
            &[],
        ),
        ([json!({"a": 1}), json!({"a": 2, "b": 2}), json!({"a": 3, "b": 2}), json!({"a": 3})], &["spec.a"]),
        ([Value::Null, json!({"a": 1}), json!({"a": 1, "b": 1}), json!({"b": 1})], &[]),
        (
            [
                json!([var("a", 1), var("b", 1), var("c", 1)]),
                json!([var("a", 2), var("c", 1), var("d", 1)]),
                json!([var("e", 1), var("a", 2), var("c", 7), var("d", 1)]),
                json!([var("e", 1), var("a", 1), var("b", 1), var("c", 7)]),
            ],
            &[],
        ),
        ([json!([]), json!([var("a", 1)]), json!([var("a", 2)]), json!([var("a", 2)])], &["spec[a]"]),
        ([json!([var("a", 1)]), json!([var("a", 2)]), json!([]), json!([])], &["spec[a]"]),
        ([Value::Null, json!([taint("a")]), json!([taint("a"), taint("b")]), json!([taint("b")])], &[]),
        (
            [json!(["-n", "1"]), json!(["-n", "2"]), json!(["-n", "2", "-v"]), json!(["-n", "2", "-v"])],
            &["spec"],
        ),
    ];
    for (specs, changed_again) in cases {
        let [before, after, live, expected] = specs.map(|spec| json!({"metadata": {}, "spec": spec}));
        let reverted = without_change(&before, &after, &live);
        assert_eq!(reverted.object, expected);
        assert_eq!(reverted.changed_again, changed_again);
    }
}

#[test]
fn kubectls_copy_goes_back_with_the_fields_and_the_clusters_annotations_stay() {
    let state = |size: i32, applied: &str, revision: &str| {
        let annotations = json!({LAST_APPLIED: applied, "deployment.kubernetes.io/revision": revision});
        json!({"metadata": {"annotations": annotations}, "spec": {"size": size}})
    };
    let (before, after) = (state(1, "one", "1"), state(2, "two", "2"));
    for (live, expected, changed_again) in [
        (state(2, "two", "3"), state(1, "one", "3"), 0),
        (state(2, "later", "3"), state(1, "later", "3"), 0),
        (state(5, "two", "3"), state(5, "two", "3"), 1),
    ] {
        let reverted = without_change(&before, &after, &live);
        assert_eq!((reverted.object, reverted.changed_again.len()), (expected, changed_again));
    }
}
