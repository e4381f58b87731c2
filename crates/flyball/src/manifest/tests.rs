use expect_test::expect;

use super::*;

fn read(text: &str) -> String {
    let mut manifests = Vec::new();
    match parse("a.yaml", text.as_bytes(), &mut manifests) {
        Ok(()) => manifests.iter().join("\n"),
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

#[test]
fn a_folder_gives_its_manifests_in_order_of_name() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("inner")).unwrap();
    std::os::unix::fs::symlink(folder.path(), folder.path().join("inner/loop.yaml")).unwrap();
    for name in ["b.YML", "a.json", "inner/c.yaml", "notes.txt"] {
        let manifest = format!("{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}}}");
        fs::write(folder.path().join(name), manifest).unwrap();
    }
    for (recursive, expected) in [(false, "a.json b.YML"), (true, "a.json b.YML inner/c.yaml")] {
        let manifests = Sources { files: vec![folder.path().into()], recursive }.read().unwrap();
        assert_eq!(manifests.iter().map(Manifest::name).join(" "), expected);
    }
}
