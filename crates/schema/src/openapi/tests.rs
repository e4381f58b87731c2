use serde_json::{Value, json};

use super::{Served, document};

const DEPLOYMENTS: Served = Served {
    kind: "Deployment",
    plural: "deployments",
    namespaced: true,
    verbs: &["create", "delete", "get", "list", "patch", "update", "watch"],
    subresources: &["scale", "status"],
    custom_schema: None,
};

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
    let document = document("apps/v1", &[DEPLOYMENTS]);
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
    let document = document("apps/v1", &[DEPLOYMENTS]);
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
        let document = document(api_version, &[Served { kind, subresources: &[], ..DEPLOYMENTS }]);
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
        ..DEPLOYMENTS
    };
    let document = document("example.com/v1", &[widgets]);
    assert_references_resolve(&document, &document);
    let widget = &document["components"]["schemas"]["com.example.v1.Widget"];
    assert_eq!(widget["x-kubernetes-group-version-kind"][0]["kind"], "Widget");
    assert_eq!(widget["properties"]["spec"], schema["properties"]["spec"]);
    assert!(widget["properties"]["metadata"]["allOf"].is_array());
    let patch_types =
        &document["paths"]["/apis/example.com/v1/widgets/{name}"]["patch"]["requestBody"]["content"];
    assert_eq!(patch_types.as_object().unwrap().len(), 3);
}
