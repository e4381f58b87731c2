//! A store that has reached its size limit refuses growth, and the cluster goes on.

use flyball_api::proto::Candidacy;
use flyball_tests::{
    Run,
    raw::{Connection, Protocol, target},
};
use futures::{StreamExt, stream};
use serde_json::json;

use crate::server::{MEMORY_LIMIT_MIB, Server, pod, read_and_write};
use crate::{megabyte, within_deadline};

const LEASES: &str = "leases.coordination.k8s.io";

/// Writes Events of `bytes` until one is refused, and returns how many were taken.
async fn fill(editor: &Connection, protocol: Protocol, prefix: &str, bytes: usize) -> u64 {
    let event = json!({"involvedObject": {"namespace": "default"}, "message": megabyte()[..bytes]});
    for number in 0.. {
        let create =
            protocol.create(target("events", "default", &format!("{prefix}-{number}")), event.clone());
        let answer = editor.call(&create).await.unwrap();
        if answer.code >= 300 {
            let is_clear =
                answer.message.contains("the store is full") && answer.message.contains("--store-mib");
            assert!(answer.code == 503 && is_clear, "{answer:?}");
            return number;
        }
    }
    unreachable!("the numbers never end")
}

/// `name` is that of a node, a Lease and a running pod with a finalizer.
async fn assert_cluster_goes_on(server: &Server, protocol: Protocol, name: &str) {
    let pod = || target("pods", "default", name);
    let ready =
        json!({"status": {"conditions": [{"type": "Ready", "status": "True", "message": "m".repeat(9000)}]}});
    for call in [
        protocol.merge(target("nodes", "", name).subresource("status"), &ready),
        protocol.merge(target(LEASES, "default", name), &json!({"spec": {"holderIdentity": "a new holder"}})),
        protocol.create(target(LEASES, "kube-node-lease", name), json!({})),
        protocol.delete(pod()),
        protocol.merge(pod(), &json!({"metadata": {"finalizers": null}})),
    ] {
        server.admin.succeed(&call).await.unwrap();
    }
    let (namespace, lease) = ("kube-system".into(), name.into());
    let candidacy = Candidacy { namespace, lease, identity: "candidate".into(), duration_seconds: 15 };
    let candidacies = stream::iter([candidacy]).chain(stream::pending());
    let mut terms = server.cluster.client().elections().campaign(candidacies).await.unwrap().into_inner();
    assert!(terms.message().await.unwrap().unwrap().revision > 0);

    server.user_without_role(name);
    server.cluster.flyball("token").succeeds();
    server.cluster.flyball(&format!("revoke user {name}")).succeeds();
}

async fn growth_is_refused_and_the_cluster_goes_on(server: Server) {
    for name in ["http", "grpc", "restarted"] {
        server.create("nodes", "", name, json!({})).await;
        server.create(LEASES, "default", name, json!({})).await;
        let mut pod = pod();
        pod["metadata"]["finalizers"] = json!(["example.com/hold"]);
        pod["spec"]["nodeName"] = name.into();
        server.create("pods", "default", name, pod).await;
    }
    let editor = server.user("editor", "edit").await.connect().await.unwrap();
    let taken = fill(&editor, Protocol::Http, "large", 1_000_000).await;
    assert!((MEMORY_LIMIT_MIB / 8..MEMORY_LIMIT_MIB / 4).contains(&taken), "{taken} Events were taken");
    assert_eq!(fill(&editor, Protocol::Grpc, "more", 1_000_000).await, 0);
    fill(&editor, Protocol::Grpc, "medium", 30_000).await;
    fill(&editor, Protocol::Http, "small", 0).await;

    for (protocol, name, event) in [(Protocol::Http, "http", "large-0"), (Protocol::Grpc, "grpc", "large-1")]
    {
        assert_cluster_goes_on(&server, protocol, name).await;
        read_and_write(&editor).await;
        editor.succeed(&protocol.delete(target("events", "default", event))).await.unwrap();
        assert!(fill(&editor, protocol, name, 100_000).await > 0, "deleting makes room at once");
        fill(&editor, protocol, &format!("{name}-small"), 0).await;
    }

    let server = server.restart(&[("FLYBALL_STORE_MIB", "16")]).await;
    assert_eq!(fill(&server.admin, Protocol::Http, "late", 0).await, 0);
    assert_cluster_goes_on(&server, Protocol::Http, "restarted").await;
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn a_full_store_on_sled() {
    within_deadline(async { growth_is_refused_and_the_cluster_goes_on(Server::start().await).await }).await;
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e guards"]
async fn a_full_store_on_etcd() {
    within_deadline(async { growth_is_refused_and_the_cluster_goes_on(Server::on_etcd().await).await }).await;
}
