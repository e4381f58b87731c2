//! FlowSchemas and the priority levels that they name.

use futures::StreamExt;
use serde_json::{Value, json};

use super::{CONFIGMAPS, Cluster, PODS};
use crate::json::text;

const SCHEMAS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas";
const LEVELS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations";

async fn cluster_where_all_may_read() -> Cluster {
    let cluster = Cluster::start().await;
    let (role, all) = (
        json!({"kind": "ClusterRole", "name": "cluster-admin"}),
        json!({"kind": "Group", "name": "system:authenticated"}),
    );
    let binding = json!({"metadata": {"name": "all"}, "roleRef": role, "subjects": [all]});
    cluster.admin.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding).await;
    cluster
}

fn level(name: &str, shares: u32) -> Value {
    let limited = json!({"nominalConcurrencyShares": shares, "limitResponse": {"type": "Reject"}});
    json!({"metadata": {"name": name}, "spec": {"type": "Limited", "limited": limited}})
}

/// For listing the ConfigMaps of `default`, and for the paths below `/openapi`.
fn schema(name: &str, precedence: u32, level: &str, subject: Value) -> Value {
    let rule = json!({
        "subjects": [subject],
        "resourceRules": [{"verbs": ["list"], "apiGroups": [""], "resources": ["configmaps"], "namespaces": ["default"]}],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["/openapi/*"]}],
    });
    let spec = json!({"matchingPrecedence": precedence, "priorityLevelConfiguration": {"name": level}, "rules": [rule]});
    json!({"metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
async fn the_first_schema_that_matches_decides_a_requests_level() {
    let cluster = cluster_where_all_may_read().await;
    let jail = cluster.admin.create(LEVELS, level("jail", 0)).await;
    let everyone = json!({"kind": "Group", "group": {"name": "*"}});
    let robots = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": "ci", "name": "*"}});
    let jailing = cluster.admin.create(SCHEMAS, schema("a", 500, "jail", everyone)).await;
    cluster.admin.create(SCHEMAS, schema("b", 400, "exempt", robots)).await;

    let ada = cluster.user("ada", &[]);
    let refusal = ada.get(CONFIGMAPS).await;
    assert!(refusal.code == 429 && refusal.text.contains("jail"), "{}", refusal.text);
    assert_eq!(refusal.headers["x-kubernetes-pf-flowschema-uid"], text(&jailing["metadata"]["uid"]));
    assert_eq!(refusal.headers["x-kubernetes-pf-prioritylevel-uid"], text(&jail["metadata"]["uid"]));
    for (caller, path, code) in [
        (&ada, "/openapi/v3", 429),
        (&ada, "/apis", 200),
        (&ada, PODS, 200),
        (&ada, "/api/v1/configmaps", 200),
        (&ada, "/api/v1/namespaces/kube-public/configmaps", 200),
        (&cluster.user("system:serviceaccount:ci:a", &[]), CONFIGMAPS, 200),
        (&cluster.user("system:serviceaccount:shop:a", &[]), CONFIGMAPS, 429),
        (&cluster.user("system:kube-scheduler", &[]), CONFIGMAPS, 200),
        (&cluster.admin, CONFIGMAPS, 200),
    ] {
        assert_eq!(caller.get(path).await.code, code, "{path}");
    }
    cluster.admin.merge(&format!("{LEVELS}/jail"), level("jail", 1)).await;
    assert_eq!(ada.get(CONFIGMAPS).await.code, 200);
}

#[tokio::test]
async fn a_schema_is_ignored_and_says_so_while_its_level_is_missing() {
    let cluster = cluster_where_all_may_read().await;
    let changes = cluster.admin.watch(&format!("{SCHEMAS}?watch=1")).await;
    let mut dangling =
        changes.map(|change| change["object"]["status"]["conditions"][0]["status"].clone()).skip(1);
    cluster
        .admin
        .create(SCHEMAS, schema("a", 500, "jail", json!({"kind": "User", "user": {"name": "ada"}})))
        .await;
    assert_eq!(dangling.next().await.unwrap(), "True");
    assert_eq!(cluster.user("ada", &[]).get(CONFIGMAPS).await.code, 200);
    cluster.admin.create(LEVELS, level("jail", 0)).await;
    assert_eq!(dangling.next().await.unwrap(), "False");
    assert_eq!(cluster.user("ada", &[]).get(CONFIGMAPS).await.code, 429);
}
