use std::{convert::Infallible, sync::Arc};

use axum::body::Body;
use flyball_api::{ErrorReason, proto};
use futures::stream;
use serde_json::json;

use super::{CONFIGMAPS, Cluster, named};
use crate::edge::limits::{BODY_BYTES, Limits};

#[tokio::test]
async fn a_body_that_is_too_large_or_too_deep_is_refused() {
    let cluster = Cluster::start().await;
    let create = |json| proto::CreateRequest { target: Some(Default::default()), json, options: None };
    for (text, reason) in [
        (" ".repeat(BODY_BYTES + 1), ErrorReason::RequestEntityTooLarge),
        ("[".repeat(100_000), ErrorReason::BadRequest),
    ] {
        assert_eq!(cluster.admin.send("POST", CONFIGMAPS, text.clone()).await.code, reason.http_code());
        assert_eq!(cluster.admin.grpc().create(create(text)).await.unwrap_err().reason, reason);
    }
    let mut largest = named("one").to_string();
    largest.push_str(&" ".repeat(BODY_BYTES - largest.len()));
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
        Cluster::start_on(Arc::new(flyball_store::MemoryStore::new()), 0).await;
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
async fn large_bodies_share_a_budget_that_small_ones_ignore() {
    let limits = Limits::new(1);
    let large = bytes::Bytes::from(vec![0; BODY_BYTES]);
    let mut held = Vec::new();
    let refusal = loop {
        match limits.read(large.clone().into()).await {
            Ok(body) => held.push(body),
            Err(refusal) => break refusal,
        }
    };
    assert_eq!((refusal.reason, held.len()), (ErrorReason::TooManyRequests, 42));
    limits.read("small".into()).await.unwrap();
    held.pop();
    limits.read(large.into()).await.unwrap();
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
