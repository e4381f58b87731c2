use flyball_api::proto::{self, call::Request, usage};
use futures::{StreamExt, stream};
use prost::Message;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tonic::{Code, Streaming};

use super::{Caller, Cluster, PODS, named};
use crate::json::{items, text};

async fn attend(agent: &Caller, node: &str) -> Result<Streaming<proto::Call>, tonic::Status> {
    Ok(agent.grpc().nodes().attend(proto::AttendRequest { nodes: vec![node.into()] }).await?.into_inner())
}

fn frame(call: &proto::Call, data: impl Into<bytes::Bytes>) -> proto::AnswerFrame {
    proto::AnswerFrame { call_id: call.id.clone(), data: data.into(), ..Default::default() }
}

/// Returns once the caller has gone.
async fn answer(
    agent: &Caller,
    frames: impl futures::Stream<Item = proto::AnswerFrame> + Send + 'static,
) -> Result<(), tonic::Status> {
    agent.grpc().nodes().answer(frames).await?.into_inner().message().await.map(drop)
}

#[tokio::test]
async fn logs_come_from_the_pods_own_node() {
    let cluster = Cluster::start().await;
    let (agent, neighbour) = (cluster.node("a"), cluster.node("b"));
    let pod = cluster.add_pod("one", "a", json!({})).await;
    let url = format!("{PODS}/one/log?tailLines=2&follow=true");
    assert_eq!(cluster.admin.get(&url).await.code, 503);
    assert_eq!(cluster.admin.get(&format!("{url}&container=other")).await.code, 400);
    assert_eq!(cluster.admin.get(&format!("{url}&limitBytes=0")).await.code, 422);
    assert_eq!(cluster.user("ada", &[]).get(&url).await.code, 403);
    assert_eq!(attend(&neighbour, "a").await.unwrap_err().code(), Code::PermissionDenied);

    let mut calls = attend(&agent, "a").await.unwrap();
    let serve = async {
        let call = calls.message().await.unwrap().unwrap();
        let (pod_uid, container) = (text(&pod["metadata"]["uid"]).into(), "main".into());
        let wanted =
            proto::LogRequest { pod_uid, container, follow: true, tail_lines: Some(2), ..Default::default() };
        assert_eq!(call.request, Some(Request::Logs(wanted)));
        let refusal = answer(&neighbour, stream::iter([frame(&call, "forged")])).await.unwrap_err();
        assert_eq!(refusal.code(), Code::PermissionDenied);
        answer(&agent, stream::iter([frame(&call, ""), frame(&call, "first\n")]).chain(stream::pending()))
            .await
            .unwrap();
    };
    let read_and_leave = async {
        let mut chunks = cluster.admin.open("GET", &url, ()).await.into_body().into_data_stream();
        while chunks.next().await.unwrap().unwrap() != "first\n" {}
    };
    tokio::join!(serve, read_and_leave);

    let refuse = async {
        let call = calls.message().await.unwrap().unwrap();
        answer(
            &agent,
            stream::iter([proto::AnswerFrame { refusal: "not started".into(), ..frame(&call, "") }]),
        )
        .await
    };
    assert_eq!(tokio::join!(refuse, cluster.admin.get(&url)).1.json["message"], "not started");
}

#[tokio::test]
async fn logs_and_the_first_channel_protocol_run_over_websockets() {
    let cluster = Cluster::start().await;
    cluster.add_pod("one", "a", json!({})).await;
    let agent = cluster.node("a");
    let mut calls = attend(&agent, "a").await.unwrap();
    let failure = "\x03command terminated with non-zero exit code: 2";
    for (path, protocol, exit_code, wanted) in [
        ("log", "binary.k8s.io", None, &["text"][..]),
        ("exec?stdout=1&command=sh", "channel.k8s.io", Some(0), &["\x01", "\x01text"]),
        ("exec?stdout=1&command=sh", "channel.k8s.io", Some(2), &["\x01", "\x01text", failure]),
    ] {
        let serve = async {
            let call = loop {
                let call = calls.message().await.unwrap().unwrap();
                if !matches!(call.request, Some(Request::HangUp(_))) {
                    break call;
                }
            };
            answer(&agent, stream::iter([proto::AnswerFrame { exit_code, ..frame(&call, "text") }])).await
        };
        let read = async {
            let headers = format!(
                "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a\r\nSec-WebSocket-Protocol: {protocol}"
            );
            let (mut socket, mut messages) =
                (cluster.admin.upgrade(&format!("{PODS}/one/{path}"), &headers).await, Vec::new());
            // Each frame is short: a byte for its type, one for its length, and the data.
            const BINARY: u8 = 0x82;
            const CLOSE: u8 = 0x88;
            while let [form, length] = socket.read_u16().await.unwrap().to_be_bytes()
                && form != CLOSE
            {
                let mut data = vec![0; length.into()];
                socket.read_exact(&mut data).await.unwrap();
                messages.extend((form == BINARY).then(|| String::from_utf8(data).unwrap()));
            }
            messages
        };
        assert_eq!(tokio::join!(serve, read).1, wanted);
    }
}

#[tokio::test]
async fn streams_need_the_right_to_create() {
    let cluster = Cluster::start().await;
    cluster.add_pod("one", "a", json!({})).await;
    cluster.add_pod("unbound", "", json!({})).await;
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    for verb in ["get", "create"] {
        let rules = json!([{"verbs": [verb], "apiGroups": ["*"], "resources": ["*"]}]);
        let role = json!({"metadata": {"name": verb}, "rules": rules});
        cluster.admin.create(&format!("{rbac}/clusterroles"), role).await;
        let (role, user) =
            (json!({"kind": "ClusterRole", "name": verb}), json!({"kind": "User", "name": verb}));
        let binding = json!({"metadata": {"name": verb}, "roleRef": role, "subjects": [user]});
        cluster.admin.create(&format!("{rbac}/clusterrolebindings"), binding).await;
    }
    for method in ["GET", "POST"] {
        for (path, refusal) in [
            ("one/exec?stdout=1&command=sh", "Upgrade request required"),
            ("one/attach?stdout=1", "Upgrade request required"),
            ("one/portforward", "Upgrade request required"),
            ("one/exec?stdout=1", "needs a command"),
            ("one/exec?command=sh", "at least one of"),
            ("one/attach?stdout=1&container=other", "not valid for pod"),
            ("unbound/portforward", "does not have a host"),
            ("absent/attach", "not found"),
        ] {
            let url = format!("{PODS}/{path}");
            assert_eq!(cluster.user("get", &[]).send(method, &url, ()).await.code, 403, "{path}");
            let reply = cluster.user("create", &[]).send(method, &url, ()).await;
            assert!(reply.text.contains(refusal), "{path}: {}", reply.text);
        }
    }
    assert_eq!(cluster.admin.delete(&format!("{PODS}/one/exec")).await.code, 405);
}

#[tokio::test(start_paused = true)]
async fn usage_is_asked_once_and_a_silent_node_is_left_out() {
    let cluster = Cluster::start().await;
    let agent = cluster.node("a");
    for node in ["a", "b"] {
        cluster.admin.create("/api/v1/nodes", named(node)).await;
    }
    let uid = text(&cluster.add_pod("one", "a", json!({})).await["metadata"]["uid"]).into();
    let (mut calls, _silent) =
        (attend(&agent, "a").await.unwrap(), attend(&cluster.node("b"), "b").await.unwrap());
    let used = usage::Measure { cpu_nanocores: 250_000_000, memory_bytes: 1 << 20 };
    let pod = usage::Pod {
        uid,
        containers: [("main".into(), used)].into(),
        window_millis: 1500,
        ..Default::default()
    };
    let usage = proto::Usage { node: Some(used), window_millis: 1000, pods: vec![pod] }.encode_to_vec();
    let serve = async {
        let call = calls.message().await.unwrap().unwrap();
        answer(&agent, stream::iter([frame(&call, usage)])).await.unwrap();
    };
    let ((), pod) =
        tokio::join!(serve, cluster.admin.get("/apis/metrics.k8s.io/v1beta1/namespaces/default/pods/one"));
    assert_eq!(pod.json["containers"], json!([{"name": "main", "usage": {"cpu": "250m", "memory": "1Mi"}}]));
    assert_eq!(pod.json["window"], "1.5s");

    let client = cluster.admin.grpc();
    let pods = proto::Selection { resource: "pods.metrics.k8s.io".into(), ..Default::default() };
    assert_eq!(client.list_all(pods.clone()).await.unwrap().len(), 1);
    assert_eq!(client.list_all(pods.labels("app=other")).await.unwrap(), []);
    let nodes = cluster.admin.get("/apis/metrics.k8s.io/v1beta1/nodes").await.json;
    assert_eq!(
        items(&nodes["items"]).iter().map(|node| &node["metadata"]["name"]).collect::<Vec<_>>(),
        ["a"]
    );
}
