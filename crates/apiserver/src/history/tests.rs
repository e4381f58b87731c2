use serde_json::{Value, json};

use super::{delta, redaction::outline, revert::revert};
use crate::access::sealed::LAST_APPLIED;

#[test]
fn a_delta_is_small_and_gives_the_text_back() {
    let texts = ["", "\n", "a", "aa", "aba", "1 2 \né\n", "1 2 \nè\n\nmore", "x\n{\"a\":1}\n[]"];
    for (before, after) in itertools::iproduct!(texts, texts) {
        let mut written = Vec::new();
        delta::write(before.as_bytes(), after.as_bytes(), &mut written);
        assert_eq!(delta::apply(before.as_bytes(), &written).unwrap(), after.as_bytes(), "{before:?}");
    }
    let (long, mut written) = ("x".repeat(1000), Vec::new());
    delta::write(format!("{long}1{long}").as_bytes(), format!("{long}2{long}").as_bytes(), &mut written);
    assert_eq!(written, b"1000 1000 2\n");
    for damaged in ["", "9 0 \n", "0 9 \n", "0\n", "x 0 \n"] {
        assert_eq!(delta::apply(b"short", damaged.as_bytes()), None, "{damaged:?}");
    }
}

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
    for (specs, overtaken) in cases {
        let [before, after, live, expected] = specs.map(|spec| json!({"metadata": {}, "spec": spec}));
        let reverted = revert(&before, &after, &live);
        assert_eq!(reverted.object, expected);
        assert_eq!(reverted.overtaken, overtaken);
    }
}

#[test]
fn kubectls_copy_goes_back_with_the_fields_and_the_clusters_annotations_stay() {
    let state = |size: i32, applied: &str, revision: &str| {
        let annotations = json!({LAST_APPLIED: applied, "deployment.kubernetes.io/revision": revision});
        json!({"metadata": {"annotations": annotations}, "spec": {"size": size}})
    };
    let (before, after) = (state(1, "one", "1"), state(2, "two", "2"));
    for (live, expected, overtaken) in [
        (state(2, "two", "3"), state(1, "one", "3"), 0),
        (state(2, "later", "3"), state(1, "later", "3"), 0),
        (state(5, "two", "3"), state(5, "two", "3"), 1),
    ] {
        let reverted = revert(&before, &after, &live);
        assert_eq!((reverted.object, reverted.overtaken.len()), (expected, overtaken));
    }
}

#[test]
fn an_outline_names_a_lists_item_only_if_the_object_still_has_it() {
    let var = |name: &str, value: &str| json!({"name": name, "value": value});
    let before = json!({"args": ["old"], "env": [var("kept", "1"), var("same", "1"), var("removed", "1")]});
    let after = json!({"args": ["new"], "env": [var("kept", "2"), var("same", "1")]});
    let expected = [
        json!({"args": "(hidden)", "env": [var("kept", "(hidden)"), var("(hidden 1)", "(hidden)")]}),
        json!({"args": "(hidden, new)", "env": [var("kept", "(hidden, new)")]}),
    ];
    assert_eq!(outline([&before, &after], &after), expected);
}
