use std::{sync::Arc, time::Duration};

use flyball_api::{ErrorReason, proto};
use futures::StreamExt;
use serde_json::json;

use super::*;
use crate::{
    edge::tests::{CONFIGMAPS, SECRETS, named},
    json::items,
};

#[tokio::test(start_paused = true)]
async fn a_grant_and_its_withdrawal_count_at_once() {
    let cluster = Cluster::start().await;
    assert_eq!(
        cluster.user("ada", &[]).get(CONFIGMAPS).await.json["message"],
        r#"configmaps is forbidden: User "ada" cannot list resource "configmaps" in API group "" in the namespace "default""#
    );
    let ada = cluster.holder("ada", &[rule(&["list", "watch"], "", "configmaps")]).await;
    assert_eq!(ada.get(CONFIGMAPS).await.code, 200);
    for url in
        [SECRETS, "/api/v1/configmaps", "/api/v1/namespaces/kube-system/configmaps", "/api/v1/nothings", "/"]
    {
        assert_eq!(ada.get(url).await.code, 403, "{url}");
    }
    let mut events = ada.watch(&format!("{CONFIGMAPS}?watch=1")).await;

    cluster.admin.merge(&in_default("roles/ada"), json!({"rules": []})).await;
    assert_eq!(ada.get(CONFIGMAPS).await.code, 403);
    tokio::time::advance(Duration::from_secs(1)).await;
    cluster.admin.create(CONFIGMAPS, named("one")).await;
    assert_eq!(events.next().await.unwrap()["object"]["reason"], "Forbidden");
    assert_eq!(events.next().await, None);
}

#[tokio::test]
async fn watching_every_kind_takes_the_right_to_every_kind() {
    let cluster = Cluster::start().await;
    let everything = proto::Selection { resource: "*".into(), ..Default::default() };
    let request = proto::WatchRequest { selections: vec![everything], ..Default::default() };
    let core_only = cluster.cluster_holder("ada", &[rule(&["watch"], "", "*")]).await;
    assert_eq!(core_only.grpc().watch(request.clone()).await.unwrap_err().reason, ErrorReason::Forbidden);
    cluster.cluster_holder("bob", &[rule(&["watch"], "*", "*")]).await.grpc().watch(request).await.unwrap();
}

#[tokio::test]
async fn a_right_in_one_namespace_reaches_nothing_cluster_wide() {
    let cluster = Cluster::start().await;
    let ada = cluster.holder("ada", &[rule(&["*"], "*", "*")]).await.grpc();
    for (resource, body) in [
        (
            "subjectaccessreviews.authorization.k8s.io",
            json!({"spec": {"user": "x", "resourceAttributes": {}}}),
        ),
        ("clusterroles.rbac.authorization.k8s.io", named("mine")),
    ] {
        let target = Some(proto::Target {
            resource: resource.into(),
            namespace: "default".into(),
            ..Default::default()
        });
        let refusal =
            ada.create(proto::CreateRequest { target, json: body.to_string(), options: None }).await;
        assert_eq!(refusal.unwrap_err().reason, ErrorReason::NotFound);
    }
    for resource in ["nodes", "namespaces", "nodes.metrics.k8s.io"] {
        let selection =
            proto::Selection { resource: resource.into(), namespace: "default".into(), ..Default::default() };
        assert_eq!(ada.list_all(selection).await.unwrap_or_default(), []);
    }
}

#[tokio::test]
async fn aggregated_roles_follow_their_sources() {
    let cluster = Cluster::start().await;
    let (admin, roles) = (&cluster.admin, format!("{RBAC}/clusterroles"));
    for role in ["view", "edit", "admin"] {
        admin.create(&in_default("rolebindings"), binding("ClusterRole", role, role)).await;
    }
    let holders = async |verb, group, resource| {
        let mut holders = Vec::new();
        for role in ["view", "edit", "admin"] {
            holders.extend(cluster.user(role, &[]).can(verb, group, resource).await.then_some(role));
        }
        holders.join(" ")
    };
    assert_eq!(holders("list", "", "pods").await, "view edit admin");
    assert_eq!(holders("get", "", "secrets").await, "edit admin");
    assert_eq!(holders("create", RBAC_GROUP, "rolebindings").await, "admin");
    assert_eq!(holders("update", "", "resourcequotas").await, "");

    let added = rule(&["get"], "example.com", "things");
    let mut source = role("things", std::slice::from_ref(&added));
    source["metadata"]["labels"] = json!({"rbac.authorization.k8s.io/aggregate-to-edit": "true"});
    admin.create(&roles, source).await;
    assert_eq!(holders("get", "example.com", "things").await, "edit admin");
    let mut stored = admin.watch(&format!("{roles}?watch=1&fieldSelector=metadata.name=admin")).await;
    while !items(&stored.next().await.unwrap()["object"]["rules"]).contains(&added) {}

    // With `view` gathering `edit` there is a cycle, which must not keep a rule alive.
    let selectors = json!([{"matchLabels": {"rbac.authorization.k8s.io/aggregate-to-admin": "true"}}]);
    admin
        .merge(&format!("{roles}/view"), json!({"aggregationRule": {"clusterRoleSelectors": selectors}}))
        .await;
    admin.delete(&format!("{roles}/things")).await;
    assert_eq!(holders("get", "example.com", "things").await, "");
}

#[tokio::test]
async fn nobody_grants_more_than_they_hold() {
    let cluster = Cluster::start().await;
    let manage = rule(&["create", "patch"], RBAC_GROUP, "*");
    let ada = cluster.holder("ada", &[manage.clone(), rule(&["get"], "", "pods")]).await;
    let (roles, bindings) = (in_default("roles"), in_default("rolebindings"));
    ada.create(&roles, role("held", &[rule(&["get"], "", "pods")])).await;
    ada.create(&bindings, binding("Role", "held", "bob")).await;
    let wider = role("wider", &[rule(&["get"], "", "secrets")]);
    assert_eq!(ada.post(&roles, wider.clone()).await.code, 403);
    assert_eq!(
        ada.merge(&format!("{roles}/held"), json!({"rules": [rule(&["*"], "", "pods")]})).await.code,
        403
    );
    assert_eq!(ada.post(&bindings, binding("ClusterRole", "view", "ada")).await.code, 403);
    assert_eq!(ada.post(&bindings, binding("Role", "later", "ada")).await.code, 403);

    let trusted = cluster.holder("eve", &[rule(&["create", "escalate", "bind"], RBAC_GROUP, "*")]).await;
    trusted.create(&roles, wider).await;
    trusted.create(&bindings, binding("ClusterRole", "view", "eve")).await;
    assert_eq!(
        ada.merge(&format!("{roles}/wider"), json!({"metadata": {"finalizers": ["a.io/b"]}})).await.code,
        200
    );

    let gathering = json!({"metadata": {"name": "all"}, "aggregationRule": {"clusterRoleSelectors": [{}]}});
    assert_eq!(
        cluster
            .cluster_holder("sam", &[manage])
            .await
            .post(&format!("{RBAC}/clusterroles"), gathering)
            .await
            .code,
        403
    );
}

#[tokio::test]
async fn a_vast_role_is_refused_without_being_expanded() {
    let cluster = Cluster::start().await;
    let many: Vec<_> = (0..2000).map(|number| format!("n{number}")).collect();
    let vast = json!({"verbs": many, "apiGroups": many, "resources": many});
    let ada = cluster.holder("ada", &[rule(&["create"], RBAC_GROUP, "roles"), vast.clone()]).await;
    let refusal = ada.post(&in_default("roles"), role("vast", &[vast])).await;
    assert!(refusal.text.contains("too many things"), "{}", refusal.text);
}

#[tokio::test]
async fn impersonation_needs_the_right_to_each_part() {
    let cluster = Cluster::start().await;
    let ada = cluster.cluster_holder("ada", &[rule(&["impersonate"], "", "users")]).await;
    let as_bob = ada.with("impersonate-user", "bob");
    assert_eq!(as_bob.identity().await, json!({"username": "bob", "groups": ["system:authenticated"]}));
    for (header, value) in
        [("impersonate-group", "system:masters"), ("impersonate-uid", "1"), ("impersonate-extra-a", "b")]
    {
        assert_eq!(as_bob.with(header, value).get("/api").await.code, 403, "{header}");
    }
    let account = "system:serviceaccount:default:robot";
    assert_eq!(ada.with("impersonate-user", account).get("/api").await.code, 403);
    assert_eq!(cluster.admin.with("impersonate-group", "a").get("/api").await.code, 400);

    let impersonating = cluster.admin.with("impersonate-user", account).with("impersonate-extra-a%2fb", "c");
    let identity = impersonating.identity().await;
    assert_eq!(
        (&identity["groups"][1], &identity["extra"]),
        (&json!("system:serviceaccounts:default"), &json!({"a/b": ["c"]}))
    );
    let secrets = proto::Selection { resource: "secrets".into(), ..Default::default() };
    assert_eq!(impersonating.grpc().list_all(secrets).await.unwrap_err().reason, ErrorReason::Forbidden);
}

#[tokio::test]
async fn reviews_answer_for_others_and_list_ones_rules() {
    let cluster = Cluster::start().await;
    let held = rule(&["get"], "", "pods");
    let ada = cluster.holder("ada", std::slice::from_ref(&held)).await;
    let reviews = "/apis/authorization.k8s.io/v1";
    let about = |namespace| json!({"spec": {"user": "ada", "resourceAttributes": {"verb": "get", "resource": "pods", "namespace": namespace}}});
    let (global, local) = (
        format!("{reviews}/subjectaccessreviews"),
        format!("{reviews}/namespaces/default/localsubjectaccessreviews"),
    );
    assert_eq!(cluster.admin.create(&global, about("other")).await["status"]["allowed"], false);
    assert_eq!(cluster.admin.create(&local, about("default")).await["status"]["allowed"], true);
    assert_eq!(cluster.admin.post(&local, about("other")).await.code, 422);
    assert_eq!(ada.post(&global, about("default")).await.code, 403);
    let rules = ada
        .create(&format!("{reviews}/selfsubjectrulesreviews"), json!({"spec": {"namespace": "default"}}))
        .await;
    assert!(items(&rules["status"]["resourceRules"]).contains(&held));
}

#[tokio::test]
async fn a_restart_reconciles_built_in_roles_and_otherwise_writes_none() {
    let store = Arc::new(flyball_store::MemoryStore::new());
    let (emptied, frozen) =
        (format!("{RBAC}/clusterroles/system:discovery"), format!("{RBAC}/clusterroles/system:basic-user"));
    let first = Cluster::start_on(store.clone(), Default::default()).await;
    let (original, added) = (first.admin.get(&emptied).await.json, rule(&["get"], "", "nodes"));
    let bindings = first.admin.get(&format!("{RBAC}/clusterrolebindings")).await.json;
    first.admin.merge(&emptied, json!({"rules": [added]})).await;
    let opt_out = json!({"annotations": {"rbac.authorization.kubernetes.io/autoupdate": "false"}});
    first.admin.merge(&frozen, json!({"metadata": opt_out, "rules": []})).await;
    drop(first);

    let Cluster { admin, server: _server, .. } = Cluster::start_on(store, Default::default()).await;
    assert_eq!(admin.get(&emptied).await.json["rules"], json!([added, original["rules"][0]]));
    assert_eq!(items(&admin.get(&frozen).await.json["rules"]).len(), 0);
    assert_eq!(admin.get(&format!("{RBAC}/clusterrolebindings")).await.json["items"], bindings["items"]);
}
