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

#[tokio::test]
async fn the_automatic_token_lasts_a_year_but_no_longer_than_its_pod_or_account() {
    const DAY: i64 = 24 * 3600;
    let cluster = Cluster::start().await;
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    let request = async |pod: &str, seconds: i64, audiences: &[&str]| {
        let reference = (!pod.is_empty()).then(|| json!({"apiVersion": "v1", "kind": "Pod", "name": pod}));
        let spec = json!({"expirationSeconds": seconds, "audiences": audiences, "boundObjectRef": reference});
        let answer = cluster.admin.create(&format!("{ACCOUNTS}/robot/token"), json!({"spec": spec})).await;
        let [start, end] =
            [&answer["metadata"]["creationTimestamp"], &answer["status"]["expirationTimestamp"]]
                .map(|time| text(time).parse::<jiff::Timestamp>().unwrap());
        assert_eq!(end.duration_since(start).as_secs(), seconds);
        cluster.bearer(text(&answer["status"]["token"]))
    };
    let works = async |bearer: &Caller| bearer.get("/api").await.code == 200;
    for name in ["one", "two"] {
        cluster.add_pod(name, "a", json!({"serviceAccountName": "robot"})).await;
    }
    let (one, two) = (request("one", 3607, &[]).await, request("two", 3607, &[]).await);
    let shared = ["https://kubernetes.default.svc.cluster.local", "vault"];
    let others =
        [request("one", 3600, &[]).await, request("", 3607, &[]).await, request("one", 3607, &shared).await];
    assert_eq!(one.identity().await["extra"]["authentication.kubernetes.io/node-name"], json!(["a"]));

    cluster.advance(3608);
    for other in &others {
        assert!(!works(other).await);
    }
    cluster.advance(364 * DAY);
    assert!(works(&one).await && works(&two).await);
    cluster.admin.delete(&format!("{PODS}/two?gracePeriodSeconds=0")).await;
    assert!(works(&one).await && !works(&two).await);
    let renewed = request("one", 3607, &[]).await;
    cluster.advance(DAY);
    assert!(!works(&one).await && works(&renewed).await);
    cluster.admin.delete(&format!("{ACCOUNTS}/robot")).await;
    assert!(!works(&renewed).await);
}

#[tokio::test]
async fn a_token_from_a_clock_that_was_ahead_does_not_last_too_long() {
    let cluster = Cluster::start().await;
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    cluster.advance(1_000_000);
    let early = cluster.bearer(&token(&cluster, json!({})).await);
    cluster.advance(-30);
    assert_eq!(early.get("/api").await.code, 200);
    cluster.advance(-999_970);
    assert_eq!(early.get("/api").await.code, 401);
}

#[tokio::test]
async fn a_token_request_names_no_other_account_and_binds_to_no_other_kind() {
    let cluster = Cluster::start().await;
    cluster.admin.create(ACCOUNTS, named("robot")).await;
    cluster.admin.create(SECRETS, named("key")).await;
    let bound = |version| json!({"spec": {"boundObjectRef": {"apiVersion": version, "kind": "Secret", "name": "key"}}});
    for (request, code) in [
        (named("robot"), 201),
        (named("other"), 422),
        (json!({"metadata": {"namespace": "other"}}), 422),
        (bound("v1"), 201),
        (bound("example.com/v1"), 400),
    ] {
        assert_eq!(
            cluster.admin.post(&format!("{ACCOUNTS}/robot/token"), request.clone()).await.code,
            code,
            "{request}"
        );
    }
}
