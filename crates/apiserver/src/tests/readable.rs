//! What is accepted can be read back, by the server and by the daemons.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

const RESERVED_KEY: &str = "$serde_json::private::RawValue";

#[tokio::test(start_paused = true)]
async fn a_patch_cannot_make_the_reserved_key() {
    let cluster = Cluster::start().await;
    let mut definition = custom::definition("notes", "Note");
    let spec = "/spec/versions/0/schema/openAPIV3Schema/properties/spec";
    definition.pointer_mut(spec).unwrap()["x-kubernetes-preserve-unknown-fields"] = true.into();
    cluster.create("customresourcedefinitions.apiextensions.k8s.io", definition).await.unwrap();
    let path = "notes.example.com@v1 one";
    let created = cluster.create(path, json!({"spec": {}})).await.unwrap();
    let patch = json!([{"op": "add", "path": format!("/spec/{RESERVED_KEY}"), "value": 1}]);
    assert_eq!(refusal(cluster.patch_as(PatchType::Json, path, patch).await), ErrorReason::BadRequest);
    assert_eq!(cluster.get(path).await.unwrap(), created);
}

/// `serde_json` would judge the text under the key, which is not what any other reader sees.
#[tokio::test(start_paused = true)]
async fn json_inside_a_field_is_not_unwrapped() {
    let cluster = Cluster::start().await;
    let wrapped = json!({RESERVED_KEY: "{}"});
    let data = json!({".dockerconfigjson": BASE64_STANDARD.encode(json!({"auths": wrapped}).to_string())});
    let secret = json!({"type": "kubernetes.io/dockerconfigjson", "data": data});
    assert_eq!(refusal(cluster.create("secrets one", secret).await), ErrorReason::Invalid);

    let mut tolerant = pod(json!({}));
    let tolerations = json!([{RESERVED_KEY: r#"{"operator": "Exists"}"#}]).to_string();
    tolerant["metadata"]["annotations"]["scheduler.alpha.kubernetes.io/tolerations"] = tolerations.into();
    assert_eq!(refusal(cluster.create("pods one", tolerant).await), ErrorReason::Invalid);
}

#[tokio::test(start_paused = true)]
async fn a_status_has_the_times_that_daemons_need() {
    let cluster = Cluster::start().await;
    let path = "poddisruptionbudgets.policy one";
    let mut budget = cluster.create(path, json!({})).await.unwrap();
    budget["status"] = json!({"disruptedPods": {"a": null}});
    assert_eq!(refusal(cluster.replace(&format!("{path} status"), budget).await), ErrorReason::Invalid);

    let mut service = cluster.create("services one", kinds::sample("services")).await.unwrap();
    service["status"] = json!({"conditions": [{"type": "A", "status": "True"}]});
    let stored = cluster.replace("services one status", service).await.unwrap();
    serde_json::from_value::<flyball_api::kinds::Service>(stored).unwrap();
}
