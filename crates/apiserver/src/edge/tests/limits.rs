use std::convert::Infallible;

use axum::{body::Body, response::Response};
use bytes::Bytes;
use flyball_api::{ErrorReason, proto};
use futures::{FutureExt, StreamExt, stream};
use prost::Message;
use serde_json::json;

use super::{CONFIGMAPS, Caller, Cluster, Reply, framed, named};
use crate::{
    EdgeConfig, Limits,
    edge::{
        grpc::Method,
        limits::{BodyReader, FlowKey, Flows, MAX_BODY_BYTES},
    },
};

const MEGABYTE: usize = 1_000_000;

fn target(name: &str) -> Option<proto::Target> {
    let (resource, namespace) = ("configmaps".into(), "default".into());
    Some(proto::Target { resource, namespace, name: name.into(), ..Default::default() })
}

/// Sends `start`, and then nothing more.
fn stalling(start: impl Into<Bytes>) -> Body {
    Body::from_stream(stream::iter([Ok::<_, Infallible>(start.into())]).chain(stream::pending()))
}

async fn with_limits(limits: Limits) -> Cluster {
    Cluster::start_with(EdgeConfig { limits, audit_log: None }).await
}

async fn create_large(admin: &Caller) {
    admin
        .create(CONFIGMAPS, json!({"metadata": {"name": "large"}, "data": {"a": "a".repeat(MEGABYTE)}}))
        .await;
}

fn is_too_many(response: &Response) -> bool {
    let headers = response.headers();
    (response.status() == 429 && headers.contains_key("retry-after"))
        || headers.get("flyball-reason").is_some_and(|reason| reason == "TooManyRequests")
}

#[tokio::test]
async fn a_body_that_is_too_large_or_too_deep_is_refused() {
    let cluster = Cluster::start().await;
    let create = |json| proto::CreateRequest { target: Some(Default::default()), json, options: None };
    for (text, reason) in [
        (" ".repeat(MAX_BODY_BYTES + 1), ErrorReason::RequestEntityTooLarge),
        ("[".repeat(100_000), ErrorReason::BadRequest),
    ] {
        assert_eq!(cluster.admin.send("POST", CONFIGMAPS, text.clone()).await.code, reason.http_code());
        assert_eq!(cluster.admin.grpc().create(create(text)).await.unwrap_err().reason, reason);
    }
    let mut largest = named("one").to_string();
    largest.push_str(&" ".repeat(MAX_BODY_BYTES - largest.len()));
    assert_eq!(cluster.admin.send("POST", CONFIGMAPS, largest).await.code, 201);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_stalls_is_refused() {
    let cluster = Cluster::start().await;
    let stalled = Body::from_stream(stream::pending::<Result<String, Infallible>>());
    assert_eq!(cluster.admin.send("POST", CONFIGMAPS, stalled).await.code, 408);
}

#[tokio::test]
async fn a_full_server_still_takes_leases() {
    let Cluster { admin, server: _server, .. } =
        with_limits(Limits { requests_in_flight: 0, ..Limits::default() }).await;
    let refusal = admin.post(CONFIGMAPS, named("one")).await;
    assert_eq!((refusal.code, refusal.headers["retry-after"].as_bytes()), (429, &b"1"[..]));
    assert_eq!(admin.get(CONFIGMAPS).await.code, 429);
    let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    admin.create(leases, named("one")).await;
    assert_eq!(
        admin.merge(&format!("{leases}/one"), json!({"spec": {"holderIdentity": "me"}})).await.code,
        200
    );
}

#[tokio::test]
async fn large_bodies_have_a_budget_by_caller_that_small_ones_ignore() {
    let (flows, large) = (Flows::new(&Limits::default()), Bytes::from(vec![0; MAX_BODY_BYTES]));
    let read = async |user: &str, body: Bytes| {
        let (flow, mut reader) =
            (flows.get(FlowKey { user: user.into(), is_for_leases: false }), BodyReader::new(body.into()));
        reader.read_to_end(&flow, MAX_BODY_BYTES).await.map(|()| reader.into_charge())
    };
    let (mut held, mut totals) = (Vec::new(), Vec::new());
    for user in ["a", "b", "c", "d", "e", "f"] {
        let refusal = loop {
            match read(user, large.clone()).await {
                Ok(charge) => held.push(charge),
                Err(refusal) => break refusal,
            }
        };
        assert_eq!(refusal.reason, ErrorReason::TooManyRequests);
        totals.push(held.len());
    }
    assert_eq!(totals, [21, 32, 37, 40, 41, 42]);
    assert!(read("g", large.clone()).await.is_err());
    read("a", "small".into()).await.unwrap();
    held.pop();
    read("g", large).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn no_body_is_read_for_a_caller_who_may_not_write() {
    let cluster = Cluster::start().await;
    let nobody = cluster.user("nobody", &[]);
    let object = format!("{CONFIGMAPS}/one");
    let bindings = "/api/v1/namespaces/default/bindings";
    for (method, url) in [
        ("POST", CONFIGMAPS),
        ("PUT", &object),
        ("DELETE", &object),
        ("DELETE", CONFIGMAPS),
        ("POST", bindings),
    ] {
        assert_eq!(nobody.send(method, url, stalling("{")).await.code, 403, "{method} {url}");
    }
    let request = proto::CreateRequest { target: target("one"), json: " ".repeat(MEGABYTE), options: None };
    let start = Bytes::from(framed(&request.encode_to_vec())).slice(..100);
    for method in [Method::Create, Method::Replace, Method::Patch] {
        assert_eq!(
            nobody.call(method.path(), stalling(start.clone())).await.headers()["flyball-reason"],
            "Forbidden"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn slow_bodies_whose_target_is_unknown_cost_only_their_sender() {
    let cluster = Cluster::start().await;
    let (nobody, batch) = (cluster.user("nobody", &[]), Bytes::from(framed(&vec![0; 3 * MEGABYTE])));
    let mut slow: Vec<_> =
        (0..66).map(|_| nobody.call(Method::Batch.path(), stalling(batch.clone())).boxed()).collect();
    assert!(slow.iter_mut().all(|call| call.now_or_never().is_none()));
    create_large(&cluster.admin).await;
    let refusals = futures::future::join_all(slow).await;
    assert_eq!(refusals.iter().filter(|response| is_too_many(response)).count(), 44);
}

#[tokio::test]
async fn a_large_write_cannot_change_its_target_once_that_is_authorized() {
    let cluster = Cluster::start().await;
    let first = proto::CreateRequest {
        target: target(""),
        json: format!("{}{}", named("one"), " ".repeat(MEGABYTE)),
        options: None,
    };
    let target = Some(proto::Target { resource: "secrets".into(), ..Default::default() });
    let both = [first.encode_to_vec(), proto::CreateRequest { target, ..Default::default() }.encode_to_vec()]
        .concat();
    assert_eq!(
        cluster.admin.call(Method::Create.path(), framed(&both)).await.headers()["flyball-reason"],
        "BadRequest"
    );
}

#[tokio::test]
async fn a_small_message_cannot_hold_much_memory_through_its_targets() {
    let cluster = with_limits(Limits { large_body_bytes: 100_000, ..Limits::default() }).await;
    let nobody = cluster.user("nobody", &[]);
    let watch = |count| {
        proto::WatchRequest { selections: vec![Default::default(); count], ..Default::default() }
            .encode_to_vec()
    };
    let attend = |count| proto::AttendRequest { nodes: vec![String::new(); count] }.encode_to_vec();
    for (method, message, reason) in [
        (Method::Watch, watch(50), "Forbidden"),
        (Method::Watch, watch(4096), "TooManyRequests"),
        (Method::Watch, watch(4097), "BadRequest"),
        (Method::Attend, attend(50), "Forbidden"),
        (Method::Attend, attend(4096), "TooManyRequests"),
    ] {
        assert_eq!(nobody.call(method.path(), framed(&message)).await.headers()["flyball-reason"], reason);
    }
}

#[tokio::test]
async fn unread_answers_share_the_stored_bytes() {
    let cluster = Cluster::start().await;
    create_large(&cluster.admin).await;
    let get = framed(&proto::GetRequest { target: target("large"), ..Default::default() }.encode_to_vec());
    let mut held = Vec::new();
    for _ in 0..100 {
        for response in [
            cluster.admin.open("GET", &format!("{CONFIGMAPS}/large"), ()).await,
            cluster.admin.open("GET", CONFIGMAPS, ()).await,
            cluster.admin.open("GET", &format!("{CONFIGMAPS}?watch=1"), ()).await,
            cluster.admin.call(Method::Get.path(), get.clone()).await,
        ] {
            let mut chunks = response.into_body().into_data_stream();
            chunks.next().await.unwrap().unwrap();
            held.push((chunks.next().await.unwrap().unwrap(), chunks));
        }
    }
    assert!(held.iter().all(|(data, _)| data.len() > MEGABYTE && data.as_ptr() == held[0].0.as_ptr()));
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_reads_no_answers_is_refused_until_it_does() {
    let cluster = Cluster::start().await;
    create_large(&cluster.admin).await;
    let (ada, url) = (cluster.user("ada", &["system:masters"]), format!("{CONFIGMAPS}/large?pretty=1"));
    let mut watch = ada.watch(&format!("{CONFIGMAPS}?watch=1&fieldSelector=metadata.name=one")).await;
    let mut unread = Vec::new();
    while let response = ada.open("GET", &url, ()).await
        && !is_too_many(&response)
    {
        unread.push(response);
        assert!(unread.len() <= 68);
    }
    cluster.admin.create(CONFIGMAPS, named("one")).await;
    assert!(watch.next().now_or_never().is_none());
    ada.create("/apis/coordination.k8s.io/v1/namespaces/default/leases", named("one")).await;

    Reply::read(unread.remove(0)).await;
    assert_eq!(watch.next().await.unwrap()["type"], "ADDED");
    assert_eq!(ada.get(&url).await.code, 200);
}

#[tokio::test(start_paused = true)]
async fn lists_that_pass_the_queue_together_are_not_all_encoded() {
    let cluster = Cluster::start().await;
    let create = |index: usize| {
        let object = json!({"metadata": {"name": format!("n{index}")}, "data": {"a": "a".repeat(10_000)}});
        cluster.admin.create(CONFIGMAPS, object)
    };
    futures::future::join_all((0..220).map(create)).await;
    let selection = Some(proto::Selection { resource: "configmaps".into(), ..Default::default() });
    let list = framed(&proto::ListRequest { selection, ..Default::default() }.encode_to_vec());
    let calls = (0..100).map(|_| cluster.admin.call(Method::List.path(), list.clone()));
    let unread = futures::future::join_all(calls).await;
    // Each page is about 2 MiB.
    let served = unread.iter().filter(|response| !is_too_many(response)).count();
    assert!((30..=34).contains(&served), "{served}");
}

#[tokio::test]
async fn one_caller_gets_half_of_the_streams_whoever_it_poses_as() {
    let cluster = with_limits(Limits { open_streams: 8, ..Limits::default() }).await;
    let rbac = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
    let (role, everybody) = (
        json!({"kind": "ClusterRole", "name": "cluster-admin"}),
        json!({"kind": "Group", "name": "system:authenticated"}),
    );
    cluster
        .admin
        .create(rbac, json!({"metadata": {"name": "all"}, "roleRef": role, "subjects": [everybody]}))
        .await;
    let (ada, url) = (cluster.user("ada", &[]), format!("{CONFIGMAPS}?watch=1"));
    let mut watches = Vec::new();
    for name in ["a", "b", "c", "d"] {
        watches.push(ada.with("impersonate-user", name).watch(&url).await);
    }
    assert!(is_too_many(&ada.open("GET", &url, ()).await));
    let refusal = ada.grpc().watch(proto::WatchRequest::default()).await.unwrap_err();
    assert_eq!(refusal.reason, ErrorReason::TooManyRequests);
    assert_eq!(ada.get(CONFIGMAPS).await.code, 200);
    drop(cluster.admin.watch(&url).await);
    watches.pop();
    drop(ada.watch(&url).await);
}

#[tokio::test]
async fn overlong_parameters_are_refused() {
    let cluster = Cluster::start().await;
    for selector in ["labelSelector", "fieldSelector"] {
        let reply = cluster.admin.get(&format!("{CONFIGMAPS}?{selector}={}a=b", "a=b,".repeat(4096))).await;
        assert!(reply.code == 400 && reply.text.contains("16384"), "{}", reply.text);
    }
    for (bytes, code) in [(129, 422), (128, 201)] {
        let url = format!("{CONFIGMAPS}?fieldManager={}", "m".repeat(bytes));
        assert_eq!(cluster.admin.post(&url, named("one")).await.code, code);
    }
}

#[tokio::test]
async fn warnings_are_few_and_short() {
    let cluster = Cluster::start().await;
    let mut object = named("one");
    for number in 0..200 {
        object[format!("{number}{}", "a".repeat(1000))] = 1.into();
    }
    let reply = cluster.admin.post(CONFIGMAPS, object).await;
    let lengths: Vec<_> = reply.headers.get_all("warning").iter().map(|text| text.len()).collect();
    assert_eq!((reply.code, lengths.len()), (201, 50));
    assert!(lengths.iter().all(|&length| length < 600), "{lengths:?}");
}
