use serde_json::json;

use super::{delta, redaction::outline};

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
