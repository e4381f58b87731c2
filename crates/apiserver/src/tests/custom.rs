use super::watches::{batches, changes_seen};
use super::*;
use crate::json::has_condition;

const WIDGETS: &str = "widgets.example.com";
const DEFINITION: &str = "customresourcedefinitions.apiextensions.k8s.io widgets.example.com";

/// With the versions v1, which is stored, and v2.
pub fn definition(plural: &str, kind: &str) -> Value {
    let fields = json!({"type": "object", "properties": {"size": {"type": "integer"}}});
    let schema =
        json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": fields, "status": fields}}});
    let version = |name, storage| {
        let scale = json!({"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"});
        json!({
            "name": name, "served": true, "storage": storage, "schema": schema,
            "subresources": {"status": {}, "scale": scale}, "selectableFields": [{"jsonPath": ".spec.size"}],
        })
    };
    json!({
        "metadata": {"name": format!("{plural}.example.com")},
        "spec": {
            "group": "example.com", "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
            "versions": [version("v1", true), version("v2", false)],
        },
    })
}

pub async fn define(cluster: &Cluster) -> Value {
    cluster.create(DEFINITION, definition("widgets", "Widget")).await.unwrap()
}

async fn edit_definition(cluster: &Cluster, path: &str, value: Value) {
    let patch = json!(
        [0, 1].map(|n| json!({"op": "add", "path": format!("/spec/versions/{n}/{path}"), "value": value}))
    );
    cluster.patch_as(PatchType::Json, DEFINITION, patch).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_kind_is_served_from_the_revision_that_defines_it() {
    let cluster = Cluster::start().await;
    let mut everything = cluster.watch([Selection::all("*")], WatchStart::Now).await;
    batches(&mut everything).await;
    let defined = define(&cluster).await;
    assert!(has_condition(&defined, "Established") && defined["status"]["acceptedNames"]["kind"] == "Widget");
    let created =
        cluster.create("widgets.example.com@v1 one", json!({"spec": {"size": 1, "stray": 1}})).await.unwrap();
    assert_eq!(revision_of(&created).0, revision_of(&defined).0 + 1);
    assert_eq!(created["spec"], json!({"size": 1}));

    let batch = batches(&mut everything).await.remove(0);
    assert!(batch.served.unwrap().find(&WIDGETS.into(), "").is_ok());
    assert_eq!(batch.changes[1].object.to_value(Detail::Full)["apiVersion"], "example.com/v2");
    cluster.patch("widgets.example.com one scale", json!({"spec": {"replicas": 4}})).await.unwrap();
    let fields = "spec.size=4".parse().unwrap();
    assert_eq!(cluster.api.cache().select(&Selection { fields, ..Selection::all(WIDGETS) }).len(), 1);
    let strategic = cluster.patch_as(PatchType::Strategic, "widgets.example.com one", json!({})).await;
    assert_eq!(refusal(strategic), ErrorReason::UnsupportedMediaType);
    assert!(cluster.after_crash(config()).await.get("widgets.example.com one").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_new_default_shows_in_old_objects() {
    let cluster = Cluster::start().await;
    define(&cluster).await;
    cluster.create("widgets.example.com one", json!({"spec": {}})).await.unwrap();
    let mut watch = cluster.watch([Selection::all(WIDGETS)], WatchStart::Now).await;
    edit_definition(&cluster, "schema/openAPIV3Schema/properties/spec/properties/size/default", json!(3))
        .await;
    assert_eq!(cluster.get("widgets.example.com@v1 one").await.unwrap()["spec"]["size"], 3);
    assert!(watch.next().await.is_none(), "a watch must not go on with the old schema");
}

#[tokio::test(start_paused = true)]
async fn a_conflicting_name_is_accepted_once_it_is_free() {
    let cluster = Cluster::start().await;
    let rival = "customresourcedefinitions.apiextensions.k8s.io gadgets.example.com";
    let (first, second) =
        tokio::join!(define(&cluster), cluster.create(rival, definition("gadgets", "Widget")));
    assert!(has_condition(&first, "NamesAccepted") && !has_condition(&second.unwrap(), "NamesAccepted"));
    assert_eq!(
        refusal(cluster.create("gadgets.example.com default/one", json!({})).await),
        ErrorReason::NotFound
    );
    cluster.delete(DEFINITION).await.unwrap();
    pass(1).await;
    assert_eq!(cluster.create("gadgets.example.com one", json!({})).await.unwrap()["kind"], "Widget");
}

#[tokio::test(start_paused = true)]
async fn a_definition_cannot_take_over_a_built_in_resource() {
    let cluster = Cluster::start().await;
    cluster.create("leases.coordination.k8s.io precious", json!({})).await.unwrap();
    let mut impostor = definition("leases", "Impostor");
    impostor["spec"]["group"] = "coordination.k8s.io".into();
    impostor["metadata"] = json!({"annotations": {"api-approved.kubernetes.io": "unapproved"}});
    let path = "customresourcedefinitions.apiextensions.k8s.io leases.coordination.k8s.io";
    assert!(!has_condition(&cluster.create(path, impostor).await.unwrap(), "Established"));
    cluster.delete(path).await.unwrap();
    pass(1).await;
    assert_eq!(refusal(cluster.get(path).await), ErrorReason::NotFound);
    assert_eq!(cluster.get("leases.coordination.k8s.io precious").await.unwrap()["kind"], "Lease");
}

#[tokio::test(start_paused = true)]
async fn deleting_a_definition_removes_its_objects_and_then_ends_their_watches() {
    let cluster = Cluster::start().await;
    define(&cluster).await;
    cluster.create("widgets.example.com free", json!({})).await.unwrap();
    cluster
        .create("widgets.example.com held", json!({"metadata": {"finalizers": ["a.io/hold"]}}))
        .await
        .unwrap();
    let mut watch = cluster.watch([Selection::all(WIDGETS)], WatchStart::Now).await;
    cluster.delete(DEFINITION).await.unwrap();
    assert_eq!(changes_seen(&mut watch).await, ["Deleted free", "Modified held"]);
    assert_eq!(refusal(cluster.create("widgets.example.com late", json!({})).await), ErrorReason::Forbidden);
    assert!(has_condition(&cluster.get(DEFINITION).await.unwrap(), "Terminating"));

    cluster.patch("widgets.example.com held", json!({"metadata": {"finalizers": null}})).await.unwrap();
    pass(1).await;
    assert_eq!(changes_seen(&mut watch).await, ["Deleted held"]);
    assert!(watch.next().await.is_none());
    assert_eq!(refusal(cluster.get(DEFINITION).await), ErrorReason::NotFound);
    assert!(has_condition(&define(&cluster).await, "Established"));
}

#[tokio::test(start_paused = true)]
async fn a_deletion_is_finished_after_a_crash_even_with_no_version_served() {
    let cluster = Cluster::start().await;
    define(&cluster).await;
    cluster.create("widgets.example.com one", json!({})).await.unwrap();
    edit_definition(&cluster, "served", json!(false)).await;
    cluster.api.shut_down();
    cluster.delete(DEFINITION).await.unwrap();
    assert!(!cluster.api.cache().is_empty(&WIDGETS.into()));

    let cluster = cluster.after_crash(config()).await;
    pass(1).await;
    assert_eq!(refusal(cluster.get(DEFINITION).await), ErrorReason::NotFound);
    assert!(cluster.api.cache().is_empty(&WIDGETS.into()));
}

#[tokio::test(start_paused = true)]
async fn a_wildcard_watch_starts_over_when_hidden_objects_are_served_again() {
    let cluster = Cluster::start().await;
    define(&cluster).await;
    cluster.create("widgets.example.com one", json!({})).await.unwrap();
    edit_definition(&cluster, "served", json!(false)).await;
    let mut everything = cluster.watch([Selection::all("*")], WatchStart::Now).await;
    edit_definition(&cluster, "served", json!(true)).await;
    assert_eq!(refusal(everything.next().await.unwrap()), ErrorReason::Expired);
}
