use expect_test::expect;
use flyball_manifests::diff::between;
use serde_json::json;

use super::*;

fn shown(before: Value, after: Value) -> String {
    render(&between(&before, &after), "", Palette::default())
}

#[test]
fn named_items_are_matched_and_bookkeeping_is_left_out() {
    let before = json!({
        "metadata": {"resourceVersion": "1", "generation": 1, "labels": {"app.io/tier": "web"}},
        "spec": {"replicas": 2, "args": ["a"], "containers": [
            {"name": "proxy", "image": "proxy:1"},
            {"name": "web", "image": "web:1", "env": [{"name": "A", "value": "1"}]},
        ]},
        "status": {"replicas": 2},
    });
    let after = json!({
        "metadata": {"resourceVersion": "2", "generation": 2, "managedFields": [{}]},
        "spec": {"replicas": 3, "args": ["a", "b"], "containers": [
            {"name": "web", "image": "web:2", "env": [{"name": "B", "value": ""}, {"name": "A", "value": "2"}]},
        ]},
    });
    expect![[r#"
        - metadata.labels[app.io/tier]: web
        ~ spec.args: ["a"] -> ["a","b"]
        - spec.containers[proxy]: {"image":"proxy:1","name":"proxy"}
        ~ spec.containers[web].env[A].value: "1" -> "2"
        + spec.containers[web].env[B]: {"name":"B","value":""}
        ~ spec.containers[web].image: web:1 -> web:2
        ~ spec.replicas: 2 -> 3
    "#]]
    .assert_eq(&shown(before, after));
}

#[test]
fn a_new_order_or_a_repeated_name_changes_the_whole_list() {
    let list = |names: [&str; 2]| json!({"env": names.map(|name| json!({"name": name}))});
    for names in [["b", "a"], ["a", "a"]] {
        let paths: Vec<_> = between(&list(["a", "b"]), &list(names)).into_iter().map(|it| it.path).collect();
        assert_eq!(paths, ["env"]);
    }
}

#[test]
fn text_shows_its_changed_lines_escaped() {
    let config = |text: &str| json!({"data": {"app.conf": text}});
    expect![[r#"
        ~ data[app.conf]:
            - port 80
            + port \u{1b}[2J
    "#]]
    .assert_eq(&shown(config("host a\nport 80\nlog on\n"), config("host a\nport \x1b[2J\nlog on\n")));
}

#[test]
fn a_secrets_values_are_hidden() {
    let secret = |value: &str| {
        let copies = json!({"kubectl.kubernetes.io/last-applied-configuration": value, "copy": value});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"annotations": copies}, "data": {"key": value}})
    };
    let changed = "~ data.key: (hidden)\n~ metadata.annotations.copy: (hidden)\n";
    assert_eq!(shown(secret("old"), secret("new")), changed);
    assert_eq!(shown(Value::Null, secret("new")), changed.replace('~', "+"));
}

#[test]
fn items_without_names_are_known_by_their_place() {
    let rules =
        |verbs: &[&str]| json!({"rules": verbs.iter().map(|it| json!({"verbs": [it]})).collect::<Value>()});
    let from_two = |verbs| shown(rules(&["get", "list"]), rules(verbs));
    assert_eq!(from_two(&["get", "watch"]), "~ rules[1].verbs: [\"list\"] -> [\"watch\"]\n");
    assert_eq!(from_two(&["watch", "get", "list"]), "+ rules[0]: {\"verbs\":[\"watch\"]}\n");
    assert_eq!(from_two(&["list"]), "- rules[0]: {\"verbs\":[\"get\"]}\n");
    assert!(from_two(&["get", "list", "list"]).starts_with("~ rules: "));
}

#[test]
fn long_values_are_shown_where_they_differ() {
    let value = |end: &str| json!({"a": "é".repeat(300) + end});
    let context = "é".repeat(CONTEXT_CHARS);
    assert_eq!(shown(value("1"), value("2")), format!("~ a: ...{context}1 -> ...{context}2\n"));
    assert_eq!(shown(Value::Null, value("")), format!("+ a: {}... (200 more bytes)\n", "é".repeat(200)));
}
