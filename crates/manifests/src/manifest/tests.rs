use expect_test::expect;

use super::*;

fn read(text: &str) -> String {
    match Manifest::parse("a.yaml", text.as_bytes(), &mut Vec::new()) {
        Ok(manifests) => manifests.iter().join("\n"),
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn lists_are_unpacked() {
    let text = "---
kind: List
items:
- {apiVersion: v1, kind: Pod, metadata: {name: a}}
- {apiVersion: v1, kind: SecretList, items: [{metadata: {name: b}}]}
---
{kind: List, items: null}
---
{apiVersion: example.com/v1, kind: AllowList, metadata: {name: c}}
";
    expect![[r#"
        a.yaml, line 2, items[0] (Pod a)
        a.yaml, line 2, items[1], items[0] (Secret b)
        a.yaml, line 9 (AllowList c)"#]]
    .assert_eq(&read(text));
}

#[test]
fn errors_name_the_file_the_line_and_the_cause() {
    let texts = [
        "kind: Pod\nmetadata: a: b",
        "\n- kind: Pod",
        "apiVersion: v1",
        "kind: Pod",
        "{apiVersion: v1, kind: Pod, metadata: 3}",
        "{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: no}}",
        "{kind: List, items: [{}]}",
        "{kind: List, items: {}}",
    ];
    expect![[r#"
        a.yaml, line 2: mapping values are not allowed in this context (column 12)
        a.yaml, line 2: expected an object with apiVersion, kind and metadata
        a.yaml, line 1: kind is missing
        a.yaml, line 1: apiVersion is missing
        a.yaml, line 1: metadata.name is missing
        a.yaml, line 1: metadata.namespace must be text, but reads as false; put it in quotes
        a.yaml, line 1, items[0]: kind is missing
        a.yaml, line 1: items must be a list"#]]
    .assert_eq(&texts.map(read).join("\n"));
}
