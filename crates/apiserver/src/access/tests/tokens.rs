use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;

use super::*;
use crate::{
    edge::tests::{PODS, SECRETS, named},
    json::text,
};

const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";

async fn token(cluster: &Cluster, spec: Value) -> String {
    text(&cluster.admin.create(&format!("{ACCOUNTS}/robot/token"), json!({"spec": spec})).await["status"]["token"]).into()
}

#[tokio::test]
async fn a_token_lasts_only_as_long_as_its_time_and_its_account() {
    let cluster = Cluster::start().await;
    let account = cluster.admin.create(ACCOUNTS, named("robot")).await;
    let brief = cluster.bearer(&token(&cluster, json!({"expirationSeconds": 600})).await);
    let usual = token(&cluster, json!({})).await;
    assert_eq!(brief.identity().await["uid"], account["metadata"]["uid"]);
    assert_eq!(brief.get(PODS).await.code, 403);
    let unsigned = &usual[..=usual.rfind('.').unwrap()];
    assert_eq!(cluster.bearer(unsigned).get("/api").await.code, 401);

    cluster.advance(601);
    assert_eq!(brief.get("/api").await.code, 401);
    assert_eq!(cluster.bearer(&usual).get("/api").await.code, 200);
    cluster.admin.delete(&format!("{ACCOUNTS}/robot")).await;
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    assert_eq!(cluster.bearer(&usual).get("/api").await.code, 401);

    for seconds in [599, i64::MAX] {
        let request = json!({"spec": {"expirationSeconds": seconds}});
        assert_eq!(cluster.admin.post(&format!("{ACCOUNTS}/robot/token"), request).await.code, 422);
    }
}

#[tokio::test]
async fn a_token_serves_only_its_audience_and_ends_with_its_pod() {
    let cluster = Cluster::start().await;
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    cluster.add_pod("one", "a", json!({"serviceAccountName": "robot"})).await;
    let token =
        token(&cluster, json!({"audiences": ["vault"], "boundObjectRef": {"kind": "Pod", "name": "one"}}))
            .await;
    let review = async || {
        let review = json!({"spec": {"token": token, "audiences": ["other", "vault"]}});
        cluster.admin.create("/apis/authentication.k8s.io/v1/tokenreviews", review).await["status"].take()
    };
    assert_eq!(cluster.bearer(&token).get("/api").await.code, 401);
    assert_eq!(review().await["user"]["extra"]["authentication.kubernetes.io/pod-name"], json!(["one"]));

    cluster.admin.delete(&format!("{PODS}/one")).await;
    assert_eq!(review().await["audiences"], json!(["vault"]));
    cluster.advance(100);
    assert_eq!(review().await["authenticated"], Value::Null);
}

#[tokio::test]
async fn a_secret_gets_a_token_that_lasts_while_it_holds_it() {
    let cluster = Cluster::start().await;
    let metadata = json!({"name": "key", "annotations": {"kubernetes.io/service-account.name": "robot"}});
    cluster
        .admin
        .create(SECRETS, json!({"metadata": metadata, "type": "kubernetes.io/service-account-token"}))
        .await;
    let mut events = cluster.admin.watch(&format!("{SECRETS}?watch=1")).await;
    events.next().await;
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    let data = events.next().await.unwrap()["object"]["data"].take();
    let decode = |key| String::from_utf8(BASE64_STANDARD.decode(text(&data[key])).unwrap()).unwrap();
    assert_eq!([decode("ca.crt"), decode("namespace")], ["root", "default"]);

    let robot = cluster.bearer(&decode("token"));
    cluster.advance(1 << 30);
    assert_eq!(robot.identity().await["username"], "system:serviceaccount:default:robot");
    cluster.admin.merge(&format!("{SECRETS}/key"), json!({"data": {"token": null}})).await;
    assert_eq!(robot.get("/api").await.code, 401);

    cluster.admin.delete(&format!("{ACCOUNTS}/robot")).await;
    while events.next().await.unwrap()["type"] != "DELETED" {}
    assert_eq!(cluster.admin.get(&format!("{SECRETS}/key")).await.code, 404);
}
