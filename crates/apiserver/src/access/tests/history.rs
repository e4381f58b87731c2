use flyball_api::{
    ApiError, ErrorReason,
    proto::{HistoryRequest, Record, Target, UndoRequest, UndoResponse},
};

use super::*;
use crate::edge::tests::{CONFIGMAPS, SECRETS, named};

async fn records(caller: &Caller) -> Vec<Record> {
    caller.grpc().history(HistoryRequest::default()).await.unwrap().records
}

async fn names(caller: &Caller) -> Vec<String> {
    records(caller).await.into_iter().map(|record| record.target.unwrap().name).collect()
}

async fn undo(
    caller: &Caller,
    resource: &str,
    namespace: &str,
    name: &str,
) -> Result<UndoResponse, ApiError> {
    let (resource, namespace, name) = (resource.into(), namespace.into(), name.into());
    let target = Some(Target { resource, namespace, name, ..Default::default() });
    caller.grpc().undo(UndoRequest { target, ..Default::default() }).await
}

#[tokio::test]
async fn a_user_sees_only_what_they_may_read_now() {
    let cluster = Cluster::start().await;
    let ann = cluster.holder("ann", &[rule(&["get"], "", "configmaps")]).await;
    cluster.admin.create(CONFIGMAPS, named("open")).await;
    cluster.admin.delete(&format!("{CONFIGMAPS}/open")).await;
    cluster.admin.create(SECRETS, named("closed")).await;
    cluster.admin.create("/api/v1/namespaces/kube-system/configmaps", named("elsewhere")).await;
    assert_eq!(names(&ann).await, ["open", "open"]);

    let (resource, namespace, name) = ("secrets".into(), "default".into(), "closed".into());
    let named = ann.grpc().history(HistoryRequest { resource, namespace, name, ..Default::default() }).await;
    assert_eq!(named.unwrap_err().reason, ErrorReason::Forbidden);
    assert_eq!(undo(&ann, "configmaps", "default", "open").await.unwrap_err().reason, ErrorReason::Forbidden);

    cluster.admin.delete(&format!("{}/ann-ann", in_default("rolebindings"))).await;
    assert_eq!(names(&ann).await, [""; 0]);
}

#[tokio::test]
async fn a_new_namespace_does_not_inherit_the_past_of_its_name() {
    const SHOP: &str = "/api/v1/namespaces/shop";
    let cluster = Cluster::start().await;
    let (admin, tenant) = (&cluster.admin, cluster.user("tenant", &[]));
    admin.create("/api/v1/namespaces", named("shop")).await;
    admin.create(&format!("{SHOP}/secrets"), named("old")).await;
    admin.delete(&format!("{SHOP}/secrets/old")).await;
    let mut namespace = admin.delete(SHOP).await.json;
    namespace["spec"]["finalizers"] = json!([]);
    admin.send("PUT", &format!("{SHOP}/finalize"), namespace.to_string()).await;

    admin.create("/api/v1/namespaces", named("shop")).await;
    let grant = binding("ClusterRole", "cluster-admin", "tenant");
    admin.create(&format!("{RBAC}/namespaces/shop/rolebindings"), grant).await;
    assert!(!names(&tenant).await.contains(&"old".to_owned()));
    assert_eq!(undo(&tenant, "secrets", "shop", "old").await.unwrap_err().reason, ErrorReason::NotFound);
    undo(admin, "secrets", "shop", "old").await.unwrap();
}

#[tokio::test]
async fn a_secret_is_undone_without_showing_its_values() {
    let cluster = Cluster::start().await;
    let secret = |value: &str| {
        let copy = json!({"kubectl.kubernetes.io/last-applied-configuration": value});
        json!({"metadata": {"name": "a", "annotations": copy}, "data": {"key": value, "same": "c2FtZQ=="}})
    };
    let url = format!("{SECRETS}/a");
    cluster.admin.create(SECRETS, secret("b2xk")).await;
    cluster.admin.merge(&url, secret("bmV3")).await;

    let reader = cluster.holder("reader", &[rule(&["get"], "", "secrets")]).await;
    let writer = cluster.holder("writer", &[rule(&["patch", "update"], "", "secrets")]).await;
    for caller in [&reader, &writer] {
        assert_eq!(undo(caller, "secrets", "default", "a").await.unwrap_err().reason, ErrorReason::Forbidden);
    }
    let both = cluster.holder("both", &[rule(&["get", "update"], "", "secrets")]).await;
    let undone = undo(&both, "secrets", "default", "a").await.unwrap();
    assert_eq!(cluster.admin.get(&url).await.json["data"]["key"], "b2xk");

    let shown = format!("{undone:?} {:?}", records(&cluster.admin).await);
    assert!(["b2xk", "bmV3", "c2FtZQ"].iter().all(|value| !shown.contains(value)), "{shown}");
    let after: Value = undone.after.parse().unwrap();
    assert_eq!(after["data"], json!({"key": "(hidden, new)", "same": "(hidden)"}));
}

#[tokio::test]
async fn an_undo_grants_nothing_that_its_caller_could_not() {
    let cluster = Cluster::start().await;
    let ann = cluster.holder("ann", &[rule(&["get", "create", "delete"], RBAC_GROUP, "roles")]).await;
    cluster.admin.create(&in_default("roles"), role("mighty", &[rule(&["get"], "", "secrets")])).await;
    cluster.admin.delete(&format!("{}/mighty", in_default("roles"))).await;
    let refusal = undo(&ann, &format!("roles.{RBAC_GROUP}"), "default", "mighty").await.unwrap_err();
    assert_eq!(refusal.reason, ErrorReason::Forbidden);
}

#[tokio::test]
async fn whoever_acts_as_another_is_named_even_behind_a_daemon() {
    let cluster = Cluster::start().await;
    let impersonating = cluster.admin.with("impersonate-user", "system:kube-scheduler");
    impersonating.with("impersonate-group", "system:masters").create(CONFIGMAPS, named("a")).await;
    let record = records(&cluster.admin).await.remove(0);
    assert_eq!([record.user, record.impersonator], ["system:kube-scheduler", "admin"]);
}

#[tokio::test]
async fn earlier_values_take_the_right_to_change_the_object() {
    let cluster = Cluster::start().await;
    for name in ["a", "b"] {
        let map = json!({"metadata": {"name": name}, "data": {"password": "hunter2", "same": "unchanged"}});
        cluster.admin.create(CONFIGMAPS, map).await;
        cluster.admin.merge(&format!("{CONFIGMAPS}/{name}"), json!({"data": {"password": null}})).await;
    }
    let mut only_a = rule(&["patch"], "", "configmaps");
    only_a["resourceNames"] = json!(["a"]);
    let viewer = cluster.holder("viewer", &[rule(&["get", "create"], "", "configmaps")]).await;
    let editor = cluster.holder("editor", &[rule(&["get"], "", "configmaps"), only_a]).await;
    let told = async |caller: &Caller| {
        let telling =
            records(caller).await.into_iter().filter(|record| format!("{record:?}").contains("hunter2"));
        telling.map(|record| record.target.unwrap().name).collect::<Vec<_>>()
    };
    let latest = records(&viewer).await.remove(0);
    assert_eq!([latest.before, latest.after], [r#"{"data":{"password":"(hidden)"}}"#, r#"{"data":{}}"#]);

    // A refusal for any other reason would confirm a guess.
    let guess = json!({"data": {"password": "hunter2"}});
    cluster.admin.merge(&format!("{CONFIGMAPS}/b"), guess).await;
    let target = latest.target;
    let tried = viewer.grpc().undo(UndoRequest { target, id: latest.id, dry_run: true }).await;
    assert_eq!(tried.unwrap_err().reason, ErrorReason::Forbidden);

    for is_deleted in [false, true] {
        assert_eq!(
            (told(&viewer).await, told(&editor).await),
            (vec![], vec!["a".to_owned()]),
            "{is_deleted}"
        );
        cluster.admin.delete(CONFIGMAPS).await;
    }
    assert_eq!(undo(&viewer, "configmaps", "default", "b").await.unwrap_err().reason, ErrorReason::Forbidden);
}

#[tokio::test]
async fn an_undo_counts_the_dependents_that_its_caller_may_not_read() {
    let cluster = Cluster::start().await;
    let owner = cluster.admin.create(CONFIGMAPS, named("owner")).await;
    let reference =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]});
    cluster
        .admin
        .create(SECRETS, json!({"metadata": {"name": "child", "ownerReferences": [reference]}}))
        .await;
    let ann = cluster.holder("ann", &[rule(&["*"], "", "configmaps")]).await;
    ann.delete(&format!("{CONFIGMAPS}/owner")).await;
    cluster.user("system:apiserver", &["system:masters"]).delete(&format!("{SECRETS}/child")).await;
    assert_eq!(
        undo(&ann, "configmaps", "default", "owner").await.unwrap().failures,
        ["1 that you may not read"]
    );
}

#[tokio::test]
async fn a_record_names_the_person_who_asked_for_the_token_and_no_node() {
    const TOKEN: &str = "/api/v1/namespaces/default/serviceaccounts/robot/token";
    let cluster = Cluster::start().await;
    cluster.admin.create("/api/v1/namespaces/default/serviceaccounts", named("robot")).await;
    let grant = binding("ClusterRole", "edit", "system:serviceaccount:default:robot");
    cluster.admin.create(&in_default("rolebindings"), grant).await;
    let pod = cluster.add_pod("web", "a", json!({"serviceAccountName": "robot"})).await;
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": pod["metadata"]["uid"]});
    let token = async |caller: &Caller| {
        let reply = caller.create(TOKEN, json!({"spec": {"boundObjectRef": bound}})).await;
        cluster.bearer(reply["status"]["token"].as_str().unwrap())
    };
    let mallory = cluster.user("mallory", &["system:masters"]);
    let impersonating = mallory.with("impersonate-user", "bob").with("impersonate-group", "system:masters");
    for (name, robot, requester) in [
        ("direct", token(&mallory).await, json!("mallory")),
        ("impersonating", token(&impersonating).await, json!("mallory")),
        ("chained", token(&token(&mallory).await).await, json!("mallory")),
        ("mounted", token(&cluster.node("a")).await, Value::Null),
    ] {
        robot.create(CONFIGMAPS, named(name)).await;
        let records =
            cluster.server.api().cache().hidden_under(&format!("history/configmaps/default/{name}/"));
        let header: Value = serde_json::from_slice(&records[0].1.value).unwrap();
        assert_eq!(header["tokenRequester"], requester, "{name}");
    }
}
