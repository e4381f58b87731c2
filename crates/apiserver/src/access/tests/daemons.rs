use flyball_api::{ErrorReason, proto};

use super::*;
use crate::edge::tests::{CONFIGMAPS, PODS, SECRETS, named};

const NODES: &str = "/api/v1/nodes";
const VOLUMES: &str = "/api/v1/persistentvolumes";

/// Two nodes with a pod each, and the agent of the first.
async fn two_nodes() -> (Cluster, Caller) {
    let cluster = Cluster::start().await;
    for node in ["a", "b"] {
        cluster.node(node).create(NODES, named(node)).await;
        let spec = json!({
            "containers": [{"name": "main", "image": "app", "envFrom": [{"configMapRef": {"name": node}}]}],
            "volumes": [
                {"name": "keys", "projected": {"sources": [{"secret": {"name": node}}]}},
                {"name": "data", "persistentVolumeClaim": {"claimName": node}},
            ],
        });
        cluster.add_pod(node, node, spec).await;
        cluster.admin.create(SECRETS, named(node)).await;
        let spec = json!({
            "capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/data"},
            "claimRef": {"namespace": "default", "name": node},
        });
        cluster.admin.create(VOLUMES, json!({"metadata": {"name": node}, "spec": spec})).await;
    }
    let agent = cluster.node("a");
    (cluster, agent)
}

#[tokio::test]
async fn a_node_reads_only_what_concerns_it() {
    let (cluster, agent) = two_nodes().await;
    let is_allowed = async |url: &str| agent.open("GET", url, ()).await.status() != 403;
    for own_or_other in [
        format!("{NODES}/@"),
        format!("{PODS}/@"),
        "/api/v1/pods?watch=1&fieldSelector=spec.nodeName=@".into(),
        format!("{SECRETS}/@"),
        format!("{CONFIGMAPS}?watch=1&fieldSelector=metadata.name=@"),
        "/api/v1/namespaces/default/persistentvolumeclaims/@".into(),
        format!("{VOLUMES}/@"),
        format!("{VOLUMES}?labelSelector=flyball/node=@"),
    ] {
        assert!(is_allowed(&own_or_other.replace('@', "a")).await, "{own_or_other}");
        assert!(!is_allowed(&own_or_other.replace('@', "b")).await, "{own_or_other}");
    }
    let elsewhere =
        ["/api/v1/namespaces/kube-system/secrets/a", "/api/v1/secrets?fieldSelector=metadata.name=a"];
    let unpinned = format!("{PODS}?fieldSelector=spec.nodeName!=a");
    for url in
        [NODES, PODS, SECRETS, VOLUMES, &unpinned, &format!("{PODS}/a/log")].into_iter().chain(elsewhere)
    {
        assert!(!is_allowed(url).await, "{url}");
    }
    assert!(is_allowed("/api/v1/services").await && is_allowed(&format!("{NODES}?watch=1")).await);
    assert_eq!(agent.get(&format!("{VOLUMES}/gone")).await.code, 404);
    assert_eq!(cluster.user("system:node:a", &[]).get(&format!("{SECRETS}/a")).await.code, 403);

    assert_eq!(agent.delete(&format!("{PODS}/a?gracePeriodSeconds=0")).await.code, 200);
    assert!(!is_allowed(&format!("{SECRETS}/a")).await);
}

#[tokio::test]
async fn a_node_writes_only_its_own() {
    let (_cluster, agent) = two_nodes().await;
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
    agent.create(leases, named("a")).await;
    for url in [leases, NODES, PODS] {
        assert_eq!(agent.post(url, named("c")).await.code, 403, "{url}");
    }
    assert_eq!(agent.post(&leases.replace("kube-node-lease", "kube-system"), named("a")).await.code, 403);
    let note = json!({"metadata": {"annotations": {"a": "b"}}});
    for url in
        [format!("{NODES}/@"), format!("{NODES}/@/status"), format!("{PODS}/@/status"), format!("{leases}/@")]
    {
        assert_eq!(agent.merge(&url.replace('@', "a"), note.clone()).await.code, 200, "{url}");
        assert_eq!(agent.merge(&url.replace('@', "b"), note.clone()).await.code, 403, "{url}");
    }
    let label = |key: &str| json!({"metadata": {"labels": {key: "yes"}}});
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "x", "uid": "x"});
    for (url, patch) in [
        (format!("{NODES}/a"), label("node-restriction.kubernetes.io/trusted")),
        (format!("{NODES}/a"), json!({"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}})),
        (format!("{NODES}/a"), json!({"metadata": {"ownerReferences": [owner]}})),
        (format!("{PODS}/a/status"), label("app")),
        (format!("{PODS}/a"), note.clone()),
        (format!("{SECRETS}/a"), note),
    ] {
        assert_eq!(agent.merge(&url, patch.clone()).await.code, 403, "{url} {patch}");
    }
    for url in [&format!("{PODS}/b"), &format!("{NODES}/a"), PODS] {
        assert_eq!(agent.delete(url).await.code, 403, "{url}");
    }
    assert!(agent.can("create", "", "events").await);
}

#[tokio::test]
async fn a_node_gets_what_its_csi_volumes_need_and_not_what_those_of_others_do() {
    let (cluster, agent) = two_nodes().await;
    let storage = "/apis/storage.k8s.io/v1";
    for node in ["a", "b"] {
        let name = format!("csi-{node}");
        let secret = |role| json!({"namespace": "kube-system", "name": format!("{role}-{node}")});
        let spec = json!({
            "capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": "default", "name": node},
            "csi": {"driver": "d", "volumeHandle": node, "nodeStageSecretRef": secret("stage"), "controllerPublishSecretRef": secret("attach")},
        });
        cluster.admin.create(VOLUMES, json!({"metadata": {"name": name}, "spec": spec})).await;
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}, "volumeName": name});
        let claims = "/api/v1/namespaces/default/persistentvolumeclaims";
        cluster.admin.create(claims, json!({"metadata": {"name": node}, "spec": spec})).await;
        let spec = json!({"attacher": "d", "nodeName": node, "source": {"persistentVolumeName": name}});
        let attachment = json!({"metadata": {"name": node}, "spec": spec});
        cluster.admin.create(&format!("{storage}/volumeattachments"), attachment).await;
    }
    for own_or_other in [
        "/api/v1/namespaces/kube-system/secrets/stage-@".into(),
        format!("{storage}/volumeattachments/@"),
        format!("{storage}/csinodes/@"),
    ] {
        assert_ne!(agent.get(&own_or_other.replace('@', "a")).await.code, 403, "{own_or_other}");
        assert_eq!(agent.get(&own_or_other.replace('@', "b")).await.code, 403, "{own_or_other}");
    }
    assert_eq!(agent.get("/api/v1/namespaces/kube-system/secrets/attach-a").await.code, 403);
    for (name, code) in [("a", 201), ("b", 403)] {
        assert_eq!(agent.post(&format!("{storage}/csinodes"), named(name)).await.code, code);
    }
}

#[tokio::test]
async fn a_node_changes_nothing_of_a_volume_but_its_own_finalizer_and_annotation() {
    let (cluster, agent) = two_nodes().await;
    for node in ["a", "b"] {
        let metadata = json!({
            "labels": {"flyball/node": node},
            "annotations": {"a.io/b": "c", "flyball/make-folder": "first"},
            "finalizers": ["a.io/b", "flyball/folder"],
        });
        cluster.admin.merge(&format!("{VOLUMES}/{node}"), json!({"metadata": metadata})).await;
    }
    let lift = json!({"finalizers": ["a.io/b"]});
    let annotate = |key: &str, value: Option<&str>| json!({"metadata": {"annotations": {key: value}}});
    for (volume, patch, code) in [
        ("b", annotate("flyball/make-folder", None), 403),
        ("a", annotate("a.io/b", None), 403),
        ("a", annotate("flyball/make-folder", Some("empty")), 403),
        ("a", annotate("flyball/make-folder", None), 200),
        ("a", annotate("flyball/make-folder", Some("first")), 403),
        ("b", annotate("flyball/folder-missing", Some("gone")), 403),
        ("a", annotate("flyball/folder-missing", Some("gone")), 200),
        ("a", annotate("flyball/folder-missing", None), 200),
        ("b", json!({"metadata": lift}), 403),
        ("a", json!({"metadata": {"finalizers": []}}), 403),
        ("a", json!({"metadata": lift, "spec": {"claimRef": {"name": "other"}}}), 403),
        ("a", json!({"metadata": lift}), 200),
    ] {
        assert_eq!(agent.merge(&format!("{VOLUMES}/{volume}"), patch.clone()).await.code, code, "{patch}");
    }
}

#[tokio::test]
async fn the_controller_manager_collects_secrets_without_seeing_their_data() {
    let cluster = Cluster::start().await;
    let copy = json!({"kubectl.kubernetes.io/last-applied-configuration": "c2VjcmV0"});
    cluster
        .admin
        .create(SECRETS, json!({"metadata": {"name": "a", "annotations": copy}, "data": {"k": "c2VjcmV0"}}))
        .await;
    let manager = cluster.user("system:kube-controller-manager", &[]);
    assert_eq!(manager.merge(&format!("{SECRETS}/a"), json!({})).await.code, 403);

    let client = manager.grpc();
    let whole = proto::Selection { resource: "secrets".into(), ..Default::default() };
    let metadata = proto::Selection { metadata_only: true, ..whole.clone() };
    let (resource, namespace, name) = ("secrets".into(), "default".into(), "a".into());
    let target = Some(proto::Target { resource, namespace, name, ..Default::default() });
    let patch = |operation: Value| {
        let (r#type, json) = (proto::patch_request::Type::Json.into(), json!([operation]).to_string());
        client.patch(proto::PatchRequest { target: target.clone(), r#type, json, ..Default::default() })
    };
    let refusals = [
        client.list_all(whole).await.err(),
        client.get(proto::GetRequest { target: target.clone(), ..Default::default() }).await.err(),
        patch(json!({"op": "copy", "from": "/data", "path": "/metadata/labels"})).await.err(),
        patch(json!({"op": "test", "path": "/data/k", "value": "guess"})).await.err(),
    ];
    assert_eq!(refusals.map(|refusal| refusal.unwrap().reason), [ErrorReason::Forbidden; 4]);

    let everything = proto::Selection { resource: "*".into(), ..Default::default() };
    let mut watch = client
        .watch(proto::WatchRequest { selections: vec![everything], ..Default::default() })
        .await
        .unwrap();
    let seen = [
        format!("{:?}", watch.message().await.unwrap()),
        format!("{:?}", client.list_all(metadata).await.unwrap()),
        format!(
            "{:?}",
            patch(json!({"op": "add", "path": "/metadata/finalizers", "value": ["a.io/b"]})).await.unwrap()
        ),
        format!(
            "{:?}",
            client
                .delete(proto::DeleteRequest { target: target.clone(), ..Default::default() })
                .await
                .unwrap()
        ),
    ];
    assert!(seen.iter().all(|seen| seen.contains("\"secrets\"") && !seen.contains("c2VjcmV0")), "{seen:?}");
}

#[tokio::test]
async fn the_scheduler_and_simulated_nodes_have_their_own_rights_and_no_more() {
    let cluster = Cluster::start().await;
    for (user, own) in [
        ("system:kube-scheduler", ("create", "pods/binding")),
        ("flyball:simulated-nodes", ("attend", "nodes")),
    ] {
        let daemon = cluster.user(user, &[]);
        for (verb, resource) in [own, ("watch", "pods"), ("patch", "pods/status"), ("delete", "pods")] {
            assert!(daemon.can(verb, "", resource).await, "{user} {verb} {resource}");
        }
        for (verb, resource) in
            [("get", "secrets"), ("create", "pods"), ("patch", "pods"), ("create", "serviceaccounts/token")]
        {
            assert!(!daemon.can(verb, "", resource).await, "{user} {verb} {resource}");
        }
    }
}
