//! The proxies, with the test in the place of the node's agent and of the server behind it.

use std::convert::Infallible;

use axum::body::Body;
use expect_test::expect;
use flyball_api::proto::{self, AnswerFrame, CallerFrame, DialRequest, call::Request};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{Caller, Cluster, PODS, Reply, named};
use crate::{EdgeConfig, Limits, json::text};

const SERVICES: &str = "/api/v1/namespaces/default/services";
const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
const NO_CONTENT: &str = "HTTP/1.1 204 No Content\r\n\r\n";

struct Rig {
    cluster: Cluster,
    calls: Streaming<proto::Call>,
    pod: Value,
}

/// The server's end of a proxied request.
struct Connection {
    dial: DialRequest,
    input: Streaming<CallerFrame>,
    output: mpsc::Sender<AnswerFrame>,
}

impl Rig {
    async fn start(limits: Limits) -> Self {
        let cluster = Cluster::start_with(EdgeConfig { limits, audit_log: None }).await;
        cluster.admin.create("/api/v1/nodes", named("a")).await;
        let ports = json!([{"containerPort": 8080}, {"containerPort": 9090, "name": "admin"}]);
        let containers = json!([{"name": "main", "image": "app", "ports": ports}]);
        let pod = cluster.add_pod("web", "a", json!({"containers": containers})).await;
        let attend = proto::AttendRequest { nodes: vec!["a".into()] };
        let calls = cluster.node("a").grpc().nodes().attend(attend).await.unwrap().into_inner();
        Self { cluster, calls, pod }
    }

    async fn accept(&mut self) -> Connection {
        let (call_id, dial) = loop {
            if let proto::Call { id, request: Some(Request::Dial(dial)), .. } =
                self.calls.message().await.unwrap().unwrap()
            {
                break (id, dial);
            }
        };
        let (output, frames) = mpsc::channel(4);
        output.send(AnswerFrame { call_id, ..AnswerFrame::default() }).await.unwrap();
        let input = self.cluster.node("a").grpc().nodes().answer(ReceiverStream::new(frames)).await.unwrap();
        Connection { dial, input: input.into_inner(), output }
    }

    /// Returns where the request went, what arrived there, and what came back.
    async fn exchange(
        &mut self,
        caller: &Caller,
        request: &str,
        answer: &str,
    ) -> (DialRequest, String, Reply) {
        let (method, url) = request.split_once(' ').unwrap();
        let serve = async {
            let Connection { dial, mut input, output } = self.accept().await;
            let arrived = input.message().await.unwrap().unwrap().data;
            for piece in answer.as_bytes().chunks(8 << 10) {
                output
                    .send(AnswerFrame { data: piece.to_vec().into(), ..AnswerFrame::default() })
                    .await
                    .unwrap();
            }
            (dial, String::from_utf8(arrived.into()).unwrap(), input)
        };
        let ((dial, arrived, _input), reply) = tokio::join!(serve, caller.send(method, url, ()));
        (dial, arrived, reply)
    }

    /// A user who may do anything, by a binding of the same name.
    async fn add_ada(&self) -> Caller {
        let (role, user) =
            (json!({"kind": "ClusterRole", "name": "cluster-admin"}), json!({"kind": "User", "name": "ada"}));
        self.cluster
            .admin
            .create(BINDINGS, json!({"metadata": {"name": "ada"}, "roleRef": role, "subjects": [user]}))
            .await;
        self.cluster.user("ada", &[])
    }

    async fn add_service(&self, name: &str, endpoint: Value) {
        let spec = json!({"ports": [{"name": "site", "port": 80}]});
        self.cluster.admin.create(SERVICES, json!({"metadata": {"name": name}, "spec": spec})).await;
        let slice = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4", "ports": [{"name": "site", "port": 8000}], "endpoints": [endpoint],
        });
        self.cluster.admin.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", slice).await;
    }
}

#[tokio::test]
async fn a_name_leads_to_a_port_of_its_pod_or_node() {
    let mut rig = Rig::start(Limits::default()).await;
    let (admin, uid) = (rig.cluster.admin.clone(), text(&rig.pod["metadata"]["uid"]).to_owned());
    rig.add_service("web", json!({"addresses": ["10.0.0.9"], "targetRef": {"kind": "Pod", "name": "web"}}))
        .await;
    for (path, pod_uid, port) in [
        (format!("{PODS}/web"), &*uid, 8080),
        (format!("{PODS}/web:81"), &uid, 81),
        (format!("{PODS}/http:web:admin"), &uid, 9090),
        (format!("{SERVICES}/web"), &uid, 8000),
        (format!("{SERVICES}/web:80"), &uid, 8000),
        (format!("{SERVICES}/web:site"), &uid, 8000),
        ("/api/v1/nodes/a:9100".into(), "", 9100),
    ] {
        let (dial, _, reply) = rig.exchange(&admin, &format!("GET {path}/proxy/"), NO_CONTENT).await;
        assert_eq!((reply.code, dial), (204, DialRequest { pod_uid: pod_uid.into(), port }), "{path}");
    }
}

#[tokio::test]
async fn a_name_that_leads_nowhere_is_explained() {
    let rig = Rig::start(Limits::default()).await;
    rig.cluster.add_pod("unbound", "", json!({})).await;
    rig.cluster.add_pod("away", "b", json!({})).await;
    let (web, elsewhere) =
        (json!({"kind": "Pod", "name": "web"}), json!({"kind": "Pod", "name": "web", "namespace": "other"}));
    rig.add_service("bare", json!({"addresses": ["10.0.0.9"]})).await;
    rig.add_service("foreign", json!({"addresses": ["10.0.0.9"], "targetRef": elsewhere})).await;
    rig.add_service(
        "unready",
        json!({"addresses": ["10.0.0.9"], "targetRef": web, "conditions": {"ready": false}}),
    )
    .await;
    for (path, code, words) in [
        (format!("{PODS}/absent:80"), 404, "\"absent\" not found"),
        (format!("{PODS}/ftp:web:21"), 400, "NAME:PORT"),
        (format!("{PODS}/web:70000"), 400, "has no port"),
        (format!("{PODS}/unbound"), 400, "does not have a host"),
        (format!("{PODS}/away"), 503, "is not connected"),
        (format!("{SERVICES}/bare:81"), 503, "no service port 81"),
        (format!("{SERVICES}/bare"), 503, "no endpoints"),
        (format!("{SERVICES}/foreign"), 503, "no endpoints"),
        (format!("{SERVICES}/unready"), 503, "no endpoints"),
        ("/api/v1/nodes/a".into(), 400, "name a port"),
    ] {
        let reply = rig.cluster.admin.get(&format!("{path}/proxy/")).await;
        assert!(reply.code == code && text(&reply.json["message"]).contains(words), "{path}: {}", reply.text);
    }
}

#[tokio::test]
async fn the_url_and_method_pass_unchanged_and_credentials_stay_behind() {
    let mut rig = Rig::start(Limits::default()).await;
    let headers = [
        ("authorization", "Bearer secret"),
        ("impersonate-user", "ada"),
        ("impersonate-group", "system:masters"),
        ("connection", "x-private"),
        ("x-private", "1"),
        ("cookie", "a=1"),
        ("cookie", "b=2"),
        ("host", "cluster"),
        ("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.c2VjcmV0, chat"),
    ];
    let caller =
        headers.iter().fold(rig.cluster.admin.clone(), |caller, (name, value)| caller.with(name, value));
    for method in ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] {
        let request = format!("{method} {PODS}/web/proxy/a%2Fb//../caf%E9/?watch=1&x=%E9");
        let (_, arrived, reply) = rig.exchange(&caller, &request, NO_CONTENT).await;
        let mut lines: Vec<_> = arrived.trim_end().lines().collect();
        assert_eq!(
            (reply.code, lines.remove(0)),
            (204, &*format!("{method} /a%2Fb//../caf%E9/?watch=1&x=%E9 HTTP/1.1"))
        );
        lines.sort();
        expect![[r#"
            cookie: a=1; b=2
            host: cluster
            sec-websocket-protocol: chat
            x-forwarded-uri: /api/v1/namespaces/default/pods/web/proxy/a%2Fb//../caf%E9/"#]]
        .assert_eq(&lines.join("\n"));
    }
    let moved = caller.get(&format!("{PODS}/web/proxy?a=b")).await;
    assert_eq!(
        (moved.code, moved.headers["location"].to_str().unwrap()),
        (301, &*format!("{PODS}/web/proxy/?a=b"))
    );
}

#[tokio::test]
async fn links_to_the_root_lead_through_the_proxy() {
    let mut rig = Rig::start(Limits::default()).await;
    let (caller, proxy) = (rig.cluster.admin.with("host", "cluster"), format!("{PODS}/web/proxy"));
    let large = format!("<a href=/>{}", " ".repeat(3 << 20));
    for (media_type, page, wanted) in [
        (
            "text/html; charset=utf-8",
            r#"<A HREF="/é?a&amp;b">x</a><img src=/b alt=/c>"#,
            r#"<A HREF="@/é?a&amp;b">x</a><img src=@/b alt=/c>"#,
        ),
        ("text/html", "<form action = 'http://cluster/a'><a href=''>", "<form action = '@/a'><a href=''>"),
        ("text/html", "<a href=b><a href=//other/><a href=http://cluster2/><a href=@/a>", ""),
        ("text/html", "<!-- <a href=/a> --><script>'<a href=/a>'</script> href=/a", ""),
        ("text/plain", "<a href=/a>", ""),
        ("text/html", &large, ""),
    ] {
        let [page, wanted] =
            [page, if wanted.is_empty() { page } else { wanted }].map(|text| text.replace('@', &proxy));
        let head = format!("Location: /next\r\nContent-Type: {media_type}\r\nContent-Length: {}", page.len());
        let answer = format!("HTTP/1.1 302 Found\r\n{head}\r\n\r\n{page}");
        let (.., reply) = rig.exchange(&caller, &format!("GET {proxy}/"), &answer).await;
        assert!(reply.text == wanted, "{:.200}", reply.text);
        assert_eq!(reply.headers["location"], format!("{proxy}/next"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_holds_no_place_in_the_queue_and_is_left_when_the_right_goes() {
    let mut rig =
        Rig::start(Limits { requests_in_flight: 2, proxied_requests: 2, ..Limits::default() }).await;
    let (ada, url) = (rig.add_ada().await, format!("{PODS}/web/proxy/"));
    let meanwhile = async {
        let mut connection = rig.accept().await;
        assert_eq!(ada.get(PODS).await.code, 200);
        assert!(ada.get(&url).await.text.contains("too many proxied requests"));
        rig.cluster.admin.delete(&format!("{BINDINGS}/ada")).await;
        while connection.input.message().await.unwrap().is_some() {}
        drop(connection.output);
    };
    assert_eq!(tokio::join!(meanwhile, ada.get(&url)).1.code, 403);
}

#[tokio::test]
async fn an_upgraded_connection_carries_bytes_both_ways() {
    let mut rig = Rig::start(Limits::default()).await;
    let (admin, url) = (rig.cluster.admin.clone(), format!("{PODS}/web/proxy"));
    let serve = async {
        let mut server = rig.accept().await;
        let head = server.input.message().await.unwrap().unwrap().data;
        assert!(str::from_utf8(&head).unwrap().contains("upgrade: chat"));
        let data =
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: chat\r\n\r\nhello".into();
        server.output.send(AnswerFrame { data, ..AnswerFrame::default() }).await.unwrap();
        server
    };
    let (mut server, mut client) = tokio::join!(serve, admin.upgrade(&url, "Upgrade: chat"));
    client.write_all(b"bye").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(server.input.message().await.unwrap().unwrap().data, "bye");
    assert!(server.input.message().await.unwrap().unwrap().ends_input);
    drop(server.output);
    let mut received = String::new();
    client.read_to_string(&mut received).await.unwrap();
    assert_eq!(received, "hello");
}

#[tokio::test(start_paused = true)]
async fn an_upload_ends_with_the_right_even_if_nobody_reads_the_answer() {
    let mut rig = Rig::start(Limits::default()).await;
    let (ada, url) = (rig.add_ada().await, format!("{PODS}/web/proxy/"));
    let upload = stream::iter([Ok::<_, Infallible>("start")]).chain(stream::pending());
    let serve = async {
        let mut server = rig.accept().await;
        server.input.message().await.unwrap();
        let data = "HTTP/1.1 200 OK\r\n\r\n".into();
        server.output.send(AnswerFrame { data, ..AnswerFrame::default() }).await.unwrap();
        server
    };
    let (mut server, unread) = tokio::join!(serve, ada.open("POST", &url, Body::from_stream(upload)));
    assert_eq!(unread.status(), 200);
    rig.cluster.admin.delete(&format!("{BINDINGS}/ada")).await;
    while server.input.message().await.unwrap().is_some() {}
}

#[tokio::test]
async fn a_page_for_which_the_caller_has_no_room_passes_unchanged() {
    let mut rig = Rig::start(Limits { large_body_bytes: 512 << 10, ..Limits::default() }).await;
    let (admin, page) = (rig.cluster.admin.clone(), "<a href=/>".repeat(100_000));
    let answer = format!("HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n{page}");
    let (.., reply) = rig.exchange(&admin, &format!("POST {PODS}/web/proxy/"), &answer).await;
    assert!(reply.code == 200 && reply.text == page);
}
