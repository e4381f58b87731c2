//! What a revocation, or the loss of a right, does to requests and to streams that are open.

use flyball_api::proto;
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::oneshot;
use tonic::Code;

use super::*;
use crate::{
    edge::tests::{CONFIGMAPS, PODS, named},
    json::text,
    revocation::{Revocations, Subject},
};

const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";

impl Cluster {
    pub(super) async fn revoke(&self, subject: Subject) {
        let api = self.server.api();
        let previous = api.cache().hidden(&subject.revocation_key());
        let revocation = Revocations::stored(api.cache()).unwrap().next(subject, "test", api.now(), false);
        api.committer().commit(revocation.write(previous.as_ref())).await.unwrap();
    }

    async fn token_for(&self, caller: &Caller, spec: Value) -> Caller {
        let reply = caller.create(&format!("{ACCOUNTS}/robot/token"), json!({"spec": spec})).await;
        self.bearer(text(&reply["status"]["token"]))
    }
}

#[tokio::test]
async fn a_revocation_ends_requests_watches_campaigns_and_the_tokens_that_were_asked_for() {
    let cluster = Cluster::start().await;
    let (ada, bob) = (cluster.user("ada", &["system:masters"]), cluster.user("bob", &["system:masters"]));
    ada.create(ACCOUNTS, named("robot")).await;
    cluster
        .admin
        .create(&in_default("rolebindings"), {
            let mut grant = binding("ClusterRole", "edit", "robot");
            grant["subjects"][0]["kind"] = "ServiceAccount".into();
            grant
        })
        .await;
    let impersonating = ada.with("impersonate-user", "bob").with("impersonate-group", "system:masters");
    let minted = cluster.token_for(&impersonating, json!({})).await;
    let minted_in_turn = cluster.token_for(&minted, json!({})).await;
    let unrelated = cluster.token_for(&bob, json!({})).await;

    let mut watches = Vec::new();
    for caller in [&ada, &impersonating, &minted, &minted_in_turn] {
        watches.push((caller, caller.watch(&format!("{CONFIGMAPS}?watch=1")).await));
    }
    let (namespace, lease, identity) = ("default".into(), "lead".into(), "ada".into());
    let candidacy = proto::Candidacy { namespace, lease, identity, duration_seconds: 86_400 };
    let terms = ada.grpc().elections().campaign(stream::iter([candidacy]).chain(stream::pending())).await;
    let mut terms = terms.unwrap().into_inner();
    terms.message().await.unwrap().unwrap();

    cluster.revoke(Subject::User("ada".into())).await;
    bob.create(CONFIGMAPS, named("later")).await;
    for (caller, mut events) in watches {
        assert_eq!(events.next().await.unwrap()["object"]["reason"], "Unauthorized");
        assert_eq!(events.next().await, None);
        assert_eq!(caller.get("/api").await.code, 401);
        assert!(caller.grpc().discover(Default::default()).await.is_err());
    }
    assert_eq!(terms.message().await.unwrap(), None);
    assert_eq!(unrelated.get(CONFIGMAPS).await.code, 200);
}

#[tokio::test(start_paused = true)]
async fn a_revocation_ends_an_administrators_call_whose_message_is_still_on_its_way() {
    let cluster = Cluster::start().await;
    let ada = cluster.user("ada", &["system:masters"]).with("content-type", "application/grpc");
    let (send, message) = oneshot::channel::<Vec<u8>>();
    let body = axum::body::Body::from_stream(stream::once(message));
    let mut call = ada.open("POST", "/flyball.v1.Cluster/Revoke", body).boxed();
    assert!((&mut call).now_or_never().is_none());
    cluster.revoke(Subject::User("ada".into())).await;
    send.send(vec![0; 5]).unwrap();
    assert_eq!(call.await.headers()["flyball-reason"], "Unauthorized");
}

#[tokio::test]
async fn a_revoked_node_loses_its_tunnel_and_its_pods_tokens() {
    let cluster = Cluster::start().await;
    let node = cluster.node("a");
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    let pod = cluster.add_pod("one", "a", json!({"serviceAccountName": "robot"})).await;
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": "one", "uid": pod["metadata"]["uid"]});
    let token = cluster.token_for(&node, json!({"boundObjectRef": bound})).await;
    let request = proto::AttendRequest { nodes: vec!["a".into()] };
    let mut calls = node.grpc().nodes().attend(request).await.unwrap().into_inner();

    cluster.revoke(Subject::administrator()).await;
    assert_eq!((node.get("/api").await.code, token.get("/api").await.code), (200, 200));
    cluster.revoke(Subject::node("a")).await;
    assert_eq!(calls.message().await.unwrap_err().code(), Code::Unauthenticated);
    assert_eq!((node.get("/api").await.code, token.get("/api").await.code), (401, 401));
}

#[tokio::test(start_paused = true)]
async fn a_quiet_log_ends_when_the_right_to_it_is_withdrawn() {
    let cluster = Cluster::start().await;
    let ada = cluster.holder("ada", &[rule(&["get"], "", "pods/log")]).await;
    cluster.add_pod("one", "a", json!({})).await;
    let agent = cluster.node("a").grpc();
    let mut calls =
        agent.nodes().attend(proto::AttendRequest { nodes: vec!["a".into()] }).await.unwrap().into_inner();
    let serve = async {
        let call_id = calls.message().await.unwrap().unwrap().id;
        let frame = proto::AnswerFrame { call_id, data: "first\n".into(), ..Default::default() };
        let input = agent.nodes().answer(stream::iter([frame]).chain(stream::pending())).await;
        assert_eq!(input.unwrap().into_inner().message().await.unwrap(), None);
    };
    let follow = async {
        let mut log =
            ada.open("GET", &format!("{PODS}/one/log?follow=true"), ()).await.into_body().into_data_stream();
        assert_eq!(log.next().await.unwrap().unwrap(), "first\n");
        cluster.admin.merge(&in_default("roles/ada"), json!({"rules": []})).await;
        assert!(log.next().await.unwrap().unwrap_err().to_string().contains("cannot get"));
    };
    tokio::time::timeout(std::time::Duration::from_secs(5), async { tokio::join!(serve, follow) })
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_watch_ends_with_the_account_of_its_token() {
    let cluster = Cluster::start().await;
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    let mut grant = binding("ClusterRole", "view", "robot");
    grant["subjects"][0]["kind"] = "ServiceAccount".into();
    cluster.admin.create(&in_default("rolebindings"), grant).await;
    let robot = cluster.token_for(&cluster.admin, json!({})).await;
    let mut events = robot.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    cluster.admin.delete(&format!("{ACCOUNTS}/robot")).await;
    tokio::time::advance(std::time::Duration::from_secs(1)).await;
    cluster.admin.create(CONFIGMAPS, named("later")).await;
    assert_eq!(events.next().await.unwrap()["object"]["reason"], "Unauthorized");
}
