use super::*;
use crate::edge::tests::{PODS, named};

const NODES: &str = "/api/v1/nodes";
const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";
const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";

/// The registered node `a`, whose roles grant it everything.
async fn overprivileged_node() -> (Cluster, Caller) {
    let cluster = Cluster::start().await;
    let bindings = format!("{RBAC}/clusterrolebindings");
    cluster.admin.create(&bindings, binding("ClusterRole", "cluster-admin", "system:node:a")).await;
    let node = cluster.node("a");
    node.create(NODES, named("a")).await;
    (cluster, node)
}

#[tokio::test]
async fn a_node_sets_only_the_labels_that_describe_its_machine() {
    let cluster = Cluster::start().await;
    let (new, node) = (cluster.node("new"), cluster.node("a"));
    node.create(NODES, named("a")).await;
    for (key, is_allowed) in [
        ("node-role.kubernetes.io/control-plane", false),
        ("kubernetes.io/role", false),
        ("a.node-restriction.kubernetes.io/b", false),
        ("topology.kubernetes.io/rack", false),
        ("k8s.io/a", false),
        ("a.k8s.io/b", false),
        ("kubernetes.io/hostname", true),
        ("topology.kubernetes.io/zone", true),
        ("node.kubernetes.io/instance-type", true),
        ("a.kubelet.kubernetes.io/b", true),
        ("topology.example.com/node", true),
        ("notkubernetes.io/a", true),
        ("kubernetes.io", true),
    ] {
        let labelled = |value: Value| json!({"metadata": {"labels": {key: value}}});
        let created = json!({"metadata": {"name": "new", "labels": {key: ""}}});
        let mut codes = vec![new.post(&format!("{NODES}?dryRun=All"), created).await.code];
        for url in [format!("{NODES}/a"), format!("{NODES}/a/status")] {
            for (before, after) in
                [(json!(null), json!("")), (json!(""), json!("b")), (json!(""), json!(null))]
            {
                cluster.admin.merge(&url, labelled(before)).await;
                codes.push(node.merge(&url, labelled(after)).await.code);
            }
        }
        assert_eq!(codes, if is_allowed { [201, 200, 200, 200, 200, 200, 200] } else { [403; 7] }, "{key}");
    }
}

#[tokio::test]
async fn no_role_lets_a_node_change_what_is_not_its_to_change() {
    let (cluster, node) = overprivileged_node().await;
    cluster.add_pod("own", "a", json!({})).await;
    cluster.add_pod("other", "b", json!({})).await;
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    cluster.admin.create(CLAIMS, json!({"metadata": {"name": "data"}, "spec": spec})).await;

    let source = json!({"configMap": {"namespace": "a", "name": "b", "kubeletConfigKey": "c"}});
    let debugger = json!({"ephemeralContainers": [{"name": "debug", "image": "app"}]});
    let note = json!({"metadata": {"annotations": {"a": "b"}}});
    for (url, patch, code) in [
        (format!("{NODES}/a"), json!({"spec": {"configSource": source}}), 403),
        (format!("{NODES}/a/status"), json!({"spec": {"taints": null}}), 403),
        (format!("{NODES}/a"), json!({"spec": {"unschedulable": true}}), 200),
        (format!("{PODS}/own"), note.clone(), 403),
        (format!("{PODS}/own/ephemeralcontainers"), json!({"spec": debugger}), 403),
        (format!("{PODS}/own/status"), json!({"status": {"resourceClaimStatuses": [{"name": "a"}]}}), 403),
        (format!("{PODS}/own/status"), note.clone(), 200),
        (format!("{PODS}/other/status"), note.clone(), 403),
        (format!("{CLAIMS}/data"), note.clone(), 403),
        (format!("{CLAIMS}/data/status"), note, 403),
        (format!("{CLAIMS}/data/status"), json!({"status": {"phase": "Bound"}}), 403),
        (format!("{CLAIMS}/data/status"), json!({"status": {"capacity": {"storage": "2"}}}), 200),
    ] {
        let reply = node.merge(&url, patch.clone()).await;
        assert_eq!(reply.code, code, "{url} {patch}: {}", reply.text);
    }
    assert_eq!(
        node.post("/apis/coordination.k8s.io/v1/namespaces/default/leases", named("a")).await.code,
        403
    );
    assert_eq!(node.delete(&format!("{CLAIMS}/data")).await.code, 403);
    let configured = json!({"metadata": {"name": "new"}, "spec": {"configSource": source}});
    assert_eq!(cluster.node("new").post(NODES, configured).await.code, 403);
    assert_eq!(cluster.node("").post("/api/v1/namespaces/default/events", named("a")).await.code, 403);
}

#[tokio::test]
async fn a_node_evicts_only_its_own_pods() {
    let (cluster, overprivileged) = overprivileged_node().await;
    cluster.add_pod("one", "b", json!({})).await;
    for (node, code) in [(overprivileged, 403), (cluster.node("c"), 403), (cluster.node("b"), 201)] {
        assert_eq!(node.post(&format!("{PODS}/one/eviction"), named("one")).await.code, code);
    }
}

#[tokio::test]
async fn a_node_creates_no_pod_but_a_mirror_pod_that_refers_to_nothing() {
    let (cluster, node) = overprivileged_node().await;
    let uid = cluster.admin.get(&format!("{NODES}/a")).await.json["metadata"]["uid"].take();
    let mirror = json!({
        "metadata": {
            "name": "static", "annotations": {"kubernetes.io/config.mirror": "a"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "a", "uid": uid, "controller": true}],
        },
        "spec": {"nodeName": "a", "serviceAccountName": "", "containers": [{"name": "main", "image": "app"}], "volumes": []},
    });
    let volume = |type_: &str, source: Value| json!([{"name": "a", type_: source}]);
    for (path, value) in [
        ("/metadata/annotations", json!({})),
        ("/metadata/ownerReferences", json!([])),
        ("/metadata/ownerReferences/0/uid", json!("other")),
        ("/metadata/ownerReferences/0/controller", json!(false)),
        ("/spec/nodeName", json!("b")),
        ("/spec/serviceAccountName", json!("default")),
        ("/spec/volumes", volume("secret", json!({"secretName": "a"}))),
        ("/spec/volumes", volume("configMap", json!({"name": "a"}))),
        ("/spec/volumes", volume("persistentVolumeClaim", json!({"claimName": "a"}))),
        ("/spec/volumes", volume("csi", json!({"driver": "a"}))),
        ("/spec/volumes", volume("projected", json!({"sources": [{"serviceAccountToken": {"path": "a"}}]}))),
    ] {
        let mut pod = mirror.clone();
        *pod.pointer_mut(path).unwrap() = value;
        assert_eq!(node.post(PODS, pod.clone()).await.code, 403, "{pod}");
    }
    let spec = node.create(PODS, mirror).await["spec"].take();
    assert!(spec["serviceAccountName"].is_null() && spec["volumes"].is_null(), "{spec}");
}

#[tokio::test]
async fn a_node_gets_tokens_only_for_its_pods_and_their_audiences() {
    let cluster = Cluster::start().await;
    for name in ["default", "other"] {
        cluster.admin.create(ACCOUNTS, named(name)).await;
    }
    for driver in ["inline", "claimed", "unused"] {
        let spec = json!({"tokenRequests": [{"audience": driver}]});
        cluster
            .admin
            .create("/apis/storage.k8s.io/v1/csidrivers", json!({"metadata": {"name": driver}, "spec": spec}))
            .await;
    }
    let spec = json!({
        "capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"],
        "claimRef": {"namespace": "default", "name": "data"}, "csi": {"driver": "claimed", "volumeHandle": "a"},
    });
    cluster
        .admin
        .create("/api/v1/persistentvolumes", json!({"metadata": {"name": "data"}, "spec": spec}))
        .await;
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}, "volumeName": "data"});
    cluster.admin.create(CLAIMS, json!({"metadata": {"name": "data"}, "spec": spec})).await;
    let volumes = json!([
        {"name": "a", "projected": {"sources": [{"serviceAccountToken": {"path": "a", "audience": "vault"}}]}},
        {"name": "b", "csi": {"driver": "inline"}},
        {"name": "c", "persistentVolumeClaim": {"claimName": "data"}},
    ]);
    let reference = |pod: Value| json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]});
    let own = reference(cluster.add_pod("own", "a", json!({"volumes": volumes})).await);
    let bare = reference(cluster.add_pod("bare", "a", json!({"automountServiceAccountToken": false})).await);
    let foreign = reference(cluster.add_pod("foreign", "b", json!({})).await);
    cluster
        .holder("system:node:a", &[rule(&["request-serviceaccounts-token-audience"], "", "registry")])
        .await;
    let but = |field: &str, value: &str| {
        let mut reference = own.clone();
        reference[field] = value.into();
        reference
    };
    for (account, reference, audiences, code) in [
        ("default", &own, &[][..], 201),
        ("default", &own, &["vault"], 201),
        ("default", &own, &["inline"], 201),
        ("default", &own, &["claimed"], 201),
        ("default", &own, &["registry"], 201),
        ("default", &own, &["unused"], 403),
        ("default", &own, &["vault", "inline"], 403),
        ("default", &bare, &["vault"], 403),
        ("default", &bare, &[], 403),
        ("default", &foreign, &[], 403),
        ("default", &but("uid", ""), &[], 403),
        ("default", &but("uid", "earlier"), &[], 403),
        ("default", &but("kind", "Secret"), &[], 403),
        ("default", &but("name", "gone"), &[], 404),
        ("default", &Value::Null, &[], 403),
        ("other", &own, &[], 403),
    ] {
        let request = json!({"spec": {"boundObjectRef": reference, "audiences": audiences}});
        let reply = cluster.node("a").post(&format!("{ACCOUNTS}/{account}/token"), request.clone()).await;
        assert_eq!(reply.code, code, "{account} {request}");
    }
}
