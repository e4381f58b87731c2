use futures::FutureExt;
use futures::future::join_all;

use super::*;

#[tokio::test(start_paused = true)]
async fn the_server_decides_identity() {
    let cluster = Cluster::start().await;
    let claimed = json!({"metadata": {"uid": "mine", "creationTimestamp": "2001-01-01T00:00:00Z"}});
    let first = cluster.create("configmaps one", claimed).await.unwrap();
    assert_eq!(text(&first["metadata"]["uid"]).len(), 36);
    assert_eq!(first["metadata"]["creationTimestamp"], "2030-01-01T00:00:00Z");
    let replaced = cluster.replace("configmaps one", json!({"data": {"a": "1"}})).await.unwrap();
    assert_eq!(replaced["metadata"]["uid"], first["metadata"]["uid"]);

    let long = json!({"metadata": {"generateName": "x".repeat(100)}});
    let generated = cluster.create("configmaps", long).await.unwrap();
    assert_eq!(text(&generated["metadata"]["name"]).len(), 63);
}

#[tokio::test(start_paused = true)]
async fn a_body_about_something_else_is_refused() {
    let cluster = Cluster::start().await;
    let stored = cluster.create("configmaps one", json!({})).await.unwrap();
    for (patch, reason) in [
        (json!({"kind": "Secret"}), ErrorReason::BadRequest),
        (json!({"metadata": {"name": "two"}}), ErrorReason::BadRequest),
        (json!({"metadata": {"namespace": "kube-system"}}), ErrorReason::BadRequest),
        (json!({"metadata": {"uid": "other"}}), ErrorReason::Conflict),
        (json!({"metadata": {"resourceVersion": "2"}}), ErrorReason::Conflict),
        (json!({"metadata": {"resourceVersion": "soon"}}), ErrorReason::Invalid),
        (json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}), ErrorReason::Invalid),
    ] {
        assert_eq!(refusal(cluster.patch("configmaps one", patch.clone()).await), reason, "{patch}");
        assert_eq!(refusal(cluster.replace("configmaps one", patch.clone()).await), reason, "{patch}");
    }
    assert_eq!(cluster.get("configmaps one").await.unwrap(), stored);
}

#[tokio::test(start_paused = true)]
async fn unknown_fields_are_refused_warned_of_or_ignored() {
    let cluster = Cluster::start().await;
    let create = async |name, field_validation| {
        let body = Body {
            value: json!({"metadata": {"name": name}, "dta": 1}),
            duplicates: vec![r#"duplicate field "data""#.into()],
        };
        let options = WriteOptions { field_validation, ..WriteOptions::default() };
        cluster.api.create(&user(), cluster.target("configmaps"), body, options).await.map(|it| it.warnings)
    };
    assert_eq!(refusal(create("a", FieldValidation::Strict).await), ErrorReason::BadRequest);
    let warnings = create("b", FieldValidation::Warn).await.unwrap();
    assert_eq!(warnings, [r#"unknown field "dta""#, r#"duplicate field "data""#]);
    assert!(create("c", FieldValidation::Ignore).await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn concurrent_patches_queue_and_none_is_lost_or_retried() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps one", json!({})).await.unwrap();
    let before = *cluster.store.commits.lock();
    let patch = |n| cluster.patch("configmaps one", json!({"data": {format!("k{n}"): "set"}}));
    assert!(join_all((0..100).map(patch)).await.iter().all(Result::is_ok));
    assert_eq!(cluster.get("configmaps one").await.unwrap()["data"].as_object().unwrap().len(), 100);
    assert_eq!(*cluster.store.commits.lock() - before, 100);
}

#[tokio::test(start_paused = true)]
async fn a_write_outlives_its_caller() {
    let cluster = Cluster::start().await;
    assert!(cluster.create("configmaps one", json!({})).now_or_never().is_none());
    pass(1).await;
    assert!(cluster.get("configmaps one").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_refusal_says_which_revision_it_rests_on() {
    let cluster = Cluster::start().await;
    let created = revision_of(&cluster.create("configmaps one", json!({})).await.unwrap());
    assert_eq!(cluster.create("configmaps one", json!({})).await.unwrap_err().revision, created);
    let deleted = revision_of(&cluster.delete("configmaps one").await.unwrap());
    assert!(deleted > created);
    assert_eq!(cluster.patch("configmaps one", json!({})).await.unwrap_err().revision, deleted);
}

#[tokio::test(start_paused = true)]
async fn apply_creates_and_guards_what_its_manager_owns() {
    let cluster = Cluster::start().await;
    let apply = async |manager: &str, value, force| {
        let manager = cluster.using(|options| options.field_manager = manager.into());
        manager.patch_as(PatchType::Apply { force }, "configmaps one", json!({"data": {"a": value}})).await
    };
    let created = apply("alice", "1", false).await.unwrap();
    pass(5).await;
    assert_eq!(apply("alice", "1", false).await.unwrap(), created);
    assert_eq!(refusal(apply("bob", "2", false).await), ErrorReason::Conflict);
    assert_eq!(refusal(apply("", "2", true).await), ErrorReason::Invalid);
    assert_eq!(apply("bob", "2", true).await.unwrap()["data"]["a"], "2");
}

#[tokio::test(start_paused = true)]
async fn propagation_becomes_a_finalizer() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps one", json!({})).await.unwrap();
    let delete = async |propagation| {
        let deleted =
            cluster.delete_as("configmaps one", Deletion { propagation, ..Deletion::default() }).await;
        deleted.unwrap()["metadata"]["finalizers"].clone()
    };
    assert_eq!(delete(Some(Propagation::Foreground)).await, json!(["foregroundDeletion"]));
    assert_eq!(delete(None).await, json!(["foregroundDeletion"]));
    assert_eq!(delete(Some(Propagation::Orphan)).await, json!(["orphan"]));
    delete(Some(Propagation::Background)).await;
    assert_eq!(refusal(cluster.get("configmaps one").await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn a_delete_honours_its_preconditions() {
    let cluster = Cluster::start().await;
    let created = revision_of(&cluster.create("configmaps one", json!({})).await.unwrap());
    cluster.patch("configmaps one", json!({"data": {"a": "1"}})).await.unwrap();
    for wrong in [
        Deletion { if_uid: Some("other".into()), ..Deletion::default() },
        Deletion { if_revision: Some(created), ..Deletion::default() },
    ] {
        assert_eq!(refusal(cluster.delete_as("configmaps one", wrong).await), ErrorReason::Conflict);
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_cannot_grow_past_the_limit() {
    let cluster = Cluster::start().await;
    let huge = pod(json!({"containers": [{"name": "a", "image": "a", "args": ["x".repeat(3 << 20)]}]}));
    assert_eq!(refusal(cluster.create("pods one", huge).await), ErrorReason::RequestEntityTooLarge);
}

#[tokio::test(start_paused = true)]
async fn everything_survives_a_restart() {
    let cluster = Cluster::start().await;
    let data = json!({"metadata": {"labels": {"a": "b"}}, "data": {"text": "two\nlines \"é\""}});
    let created = cluster.create("configmaps one", data).await.unwrap();
    let restarted = cluster.after_crash(config()).await;
    assert_eq!(restarted.get("configmaps one").await.unwrap(), created);
    assert_eq!(restarted.revision(), cluster.revision());
}

#[tokio::test(start_paused = true)]
async fn the_stored_format_is_stable_and_a_newer_one_is_refused() {
    let start = async |value: &'static str| {
        let store = Arc::new(MemoryStore::new());
        store.commit(Transaction::new().put("objects/configmaps/default/old", value)).await.unwrap();
        Api::start(store, config()).await
    };
    let api = start("1 0 v1\n{\"name\":\"old\"}\n[{\"manager\":\"m\"}]\n{\"data\":{}}").await.unwrap();
    let object = api.cache().get(&"configmaps".into(), &ObjectKey::new("default", "old")).unwrap();
    let details =
        [Detail::Full, Detail::WithoutManagedFields, Detail::Metadata, Detail::MetadataWithoutManagedFields];
    expect_test::expect![[r#"
        {"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"old","resourceVersion":"2","managedFields":[{"manager":"m"}]},"data":{}}
        {"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"old","resourceVersion":"2"},"data":{}}
        {"apiVersion":"meta.k8s.io/v1","kind":"PartialObjectMetadata","metadata":{"name":"old","resourceVersion":"2","managedFields":[{"manager":"m"}]}}
        {"apiVersion":"meta.k8s.io/v1","kind":"PartialObjectMetadata","metadata":{"name":"old","resourceVersion":"2"}}"#]]
    .assert_eq(&details.map(|detail| object.to_json(detail)).join("\n"));
    assert!(start("2 whatever").await.err().unwrap().message.contains("newer Flyball"));
    assert!(start("1 0 v1\n{").await.err().unwrap().message.contains("damaged"));
}
