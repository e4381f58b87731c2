use serde_json::{Value, json};

use super::{Served, document, v2};

fn deployments<'a>() -> Served<'a> {
    Served {
        kind: "Deployment",
        plural: "deployments",
        namespaced: true,
        verbs: &["create", "delete", "get", "list", "patch", "update", "watch"],
        subresources: vec!["scale", "status"],
        custom_schema: None,
    }
}

fn assert_references_resolve(document: &Value, part: &Value) {
    if let Some(target) = part["$ref"].as_str() {
        assert!(document.pointer(&target[1..]).is_some_and(Value::is_object), "{target}");
    }
    let children = part.as_object().into_iter().flat_map(|fields| fields.values());
    children
        .chain(part.as_array().into_iter().flatten())
        .for_each(|child| assert_references_resolve(document, child));
}

#[test]
fn the_patch_operation_tells_kubectl_that_fields_are_validated() {
    let document = document("apps/v1", &[deployments()]);
    let patch = &document["paths"]["/apis/apps/v1/namespaces/{namespace}/deployments/{name}"]["patch"];
    assert_eq!(
        patch["x-kubernetes-group-version-kind"],
        json!({ "group": "apps", "version": "v1", "kind": "Deployment" })
    );
    let parameters = patch["parameters"].as_array().unwrap();
    assert!(
        parameters
            .iter()
            .any(|parameter| parameter["name"] == "fieldValidation" && parameter["in"] == "query")
    );
    assert!(patch["requestBody"]["content"]["application/strategic-merge-patch+json"].is_object());
    assert_eq!(document["paths"].as_object().unwrap().len(), 5);
}

#[test]
fn schemas_are_complete_with_merge_keys_and_descriptions() {
    let document = document("apps/v1", &[deployments()]);
    assert_references_resolve(&document, &document);
    let containers =
        &document["components"]["schemas"]["io.k8s.api.core.v1.PodSpec"]["properties"]["containers"];
    assert_eq!(containers["x-kubernetes-patch-merge-key"], "name");
    assert_eq!(containers["x-kubernetes-list-map-keys"], json!(["name"]));
    assert!(containers["description"].as_str().unwrap().contains("container"));
}

#[test]
fn every_builtin_kind_is_described() {
    for header in include_str!("../../table.txt").lines().filter(|line| !line.ends_with('*')) {
        let (Some((name, _)), Some((_, api_version))) =
            (header.split_once(' '), header.split_once("served="))
        else {
            continue;
        };
        let kind = name.rsplit('.').next().unwrap();
        let document = document(api_version, &[Served { kind, subresources: vec![], ..deployments() }]);
        assert_references_resolve(&document, &document);
        assert!(
            document["components"]["schemas"][format!("io.k8s.{name}")]["description"].is_string(),
            "{name}"
        );
    }
}

#[test]
fn a_custom_kind_gains_metadata_and_has_no_strategic_patch() {
    let schema =
        json!({ "type": "object", "properties": { "spec": { "type": "string", "description": "Mine" } } });
    let widgets = Served {
        kind: "Widget",
        plural: "widgets",
        namespaced: false,
        custom_schema: Some(&schema),
        ..deployments()
    };
    let document = document("example.com/v1", &[widgets]);
    assert_references_resolve(&document, &document);
    let widget = &document["components"]["schemas"]["com.example.v1.Widget"];
    assert_eq!(widget["x-kubernetes-group-version-kind"][0]["kind"], "Widget");
    assert_eq!(widget["properties"]["spec"], schema["properties"]["spec"]);
    assert!(widget["properties"]["metadata"]["allOf"].is_array());
    for field in ["apiVersion", "kind", "metadata"] {
        assert!(widget["properties"][field]["description"].is_string(), "{field}");
    }
    let patch_types =
        &document["paths"]["/apis/example.com/v1/widgets/{name}"]["patch"]["requestBody"]["content"];
    assert_eq!(patch_types.as_object().unwrap().len(), 3);
}

#[test]
fn v2_has_every_version_in_the_older_form() {
    let pods = Served { kind: "Pod", plural: "pods", subresources: vec!["log"], ..deployments() };
    let document = v2::document(&[("v1", &[pods]), ("apps/v1", &[deployments()])]);
    assert_references_resolve(&document, &document);
    let text = document.to_string();
    for keyword in ["allOf", "oneOf", "requestBody", "content", "default"] {
        assert!(!text.contains(&format!("\"{keyword}\":")), "{keyword}");
    }
    let spec = &document["definitions"]["io.k8s.api.core.v1.Pod"]["properties"]["spec"];
    assert!(spec["$ref"] == "#/definitions/io.k8s.api.core.v1.PodSpec" && spec["description"].is_string());
    let surge =
        &document["definitions"]["io.k8s.api.apps.v1.RollingUpdateDeployment"]["properties"]["maxSurge"];
    let surge = surge["$ref"].as_str().map_or(surge, |target| document.pointer(&target[1..]).unwrap());
    assert_eq!((&surge["type"], &surge["format"]), (&json!("string"), &json!("int-or-string")));
    let patch = &document["paths"]["/apis/apps/v1/namespaces/{namespace}/deployments/{name}"]["patch"];
    let dry_run = json!({ "name": "dryRun", "in": "query", "required": false, "type": "string" });
    assert!(patch["parameters"].as_array().unwrap().contains(&dry_run));
    assert!(patch["consumes"].as_array().unwrap().contains(&json!("application/strategic-merge-patch+json")));
}

/// Clients validate by this document, so it must refuse nothing that the server would take.
#[test]
fn v2_loosens_what_it_cannot_say_of_a_custom_kind() {
    let definition = |schema: Value| {
        let widgets =
            Served { kind: "Widget", plural: "widgets", custom_schema: Some(&schema), ..deployments() };
        let mut document = v2::document(&[("example.com/v1", &[widgets])]);
        assert_references_resolve(&document, &document);
        document["definitions"]["com.example.v1.Widget"].take()
    };
    let (text, open) = (json!({ "type": "string" }), "x-kubernetes-preserve-unknown-fields");
    for (spec, wanted) in [
        (json!({ "type": "string", "default": "a", "oneOf": [{ "pattern": "a" }], "not": {} }), text.clone()),
        (
            json!({ "type": "array", "x-kubernetes-int-or-string": true }),
            json!({ "x-kubernetes-int-or-string": true }),
        ),
        (json!({ "items": text, "additionalProperties": { "$ref": "#/x" } }), json!({ "items": text })),
        (json!({ "type": "array", "items": text, "nullable": true, "title": "T" }), json!({ "title": "T" })),
        (json!({ "type": "object", "properties": { "a": text }, open: true }), json!({ open: true })),
        (
            json!({ "x-kubernetes-int-or-string": true, "anyOf": [{ "type": "integer" }, text] }),
            json!({ "x-kubernetes-int-or-string": true }),
        ),
        (
            json!({ "required": ["not", "default"], "properties": { "not": { "nullable": true }, "default": text } }),
            json!({ "required": ["default"], "properties": { "not": {}, "default": text } }),
        ),
    ] {
        assert_eq!(definition(json!({ "properties": { "spec": spec } }))["properties"]["spec"], wanted);
    }
    let embedded =
        json!({ "type": "object", "x-kubernetes-embedded-resource": true, "properties": { "a": text } });
    let widget = definition(json!({ "properties": { "spec": embedded } }));
    assert_eq!(widget["properties"]["spec"]["properties"]["kind"], text);
    let widget = definition(json!({ "type": "object", open: true }));
    assert_eq!(widget.as_object().unwrap().keys().collect::<Vec<_>>(), ["type", super::KINDS]);
}
