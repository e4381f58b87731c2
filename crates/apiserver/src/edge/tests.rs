//! Both protocols against a whole server in memory, with no socket between.

mod aggregation;
mod audit;
mod flow_control;
mod grpc;
mod limits;
mod nodes;
mod proxy;
mod rest;
mod routes;

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use axum::{Extension, Router, body::Body, response::Response};
use flyball_client::{Client, Transport};
use flyball_store::MemoryStore;
use futures::{StreamExt, stream::BoxStream};
use http::{HeaderMap, HeaderName, Request};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tower::ServiceExt;

use crate::{AuditLog, ClientCertificate, Config, EdgeConfig, Server, ServerConfig, TokenConfig};

pub const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const SECRETS: &str = "/api/v1/namespaces/default/secrets";

pub struct Cluster {
    pub server: Server,
    pub admin: Caller,
    seconds_ahead: Arc<AtomicI64>,
}

#[derive(Clone)]
pub struct Caller {
    router: Router,
    headers: HeaderMap,
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub text: String,
    pub json: Value,
}

impl Reply {
    pub async fn read(response: Response) -> Self {
        let (head, body) = response.into_parts();
        let text = String::from_utf8(axum::body::to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
        let json = serde_json::from_str(&text).unwrap_or_default();
        Self { code: head.status.as_u16(), headers: head.headers, text, json }
    }
}

impl Cluster {
    pub async fn start() -> Self {
        Self::start_with(EdgeConfig::default()).await
    }

    pub async fn start_with(edge: EdgeConfig) -> Self {
        Self::start_on(Arc::new(MemoryStore::new()), edge).await
    }

    pub async fn start_on(store: Arc<MemoryStore>, edge: EdgeConfig) -> Self {
        Self::start_with_tokens(store, edge, crate::new_key().unwrap(), TokenConfig::default()).await
    }

    pub async fn start_with_tokens(
        store: Arc<MemoryStore>,
        edge: EdgeConfig,
        token_key: rcgen::KeyPair,
        tokens: TokenConfig,
    ) -> Self {
        let seconds_ahead = Arc::new(AtomicI64::new(0));
        let ahead = seconds_ahead.clone();
        let clock =
            Arc::new(move || Timestamp::now() + SignedDuration::from_secs(ahead.load(Ordering::Relaxed)));
        let api = Config { clock, ..Config::default() };
        let config = ServerConfig { api, root_pem: "root".into(), token_key, tokens, edge };
        let server = Server::start(store, config).await.unwrap();
        let admin = certified(&server, "admin", &["system:masters"], Timestamp::MAX);
        Self { server, admin, seconds_ahead }
    }

    pub fn user(&self, name: &str, groups: &[&str]) -> Caller {
        certified(&self.server, name, groups, Timestamp::MAX)
    }

    pub fn presenting(&self, certificate: ClientCertificate) -> Caller {
        Caller { router: self.server.router().layer(Extension(certificate)), headers: HeaderMap::new() }
    }

    pub fn node(&self, name: &str) -> Caller {
        self.user(&format!("system:node:{name}"), &["system:nodes"])
    }

    pub fn anonymous(&self) -> Caller {
        Caller { router: self.server.router(), headers: HeaderMap::new() }
    }

    pub fn bearer(&self, token: &str) -> Caller {
        self.anonymous().with("authorization", &format!("Bearer {token}"))
    }

    pub fn advance(&self, seconds: i64) {
        self.seconds_ahead.fetch_add(seconds, Ordering::Relaxed);
    }

    /// A pod on `node`, with more of its spec.
    pub async fn add_pod(&self, name: &str, node: &str, mut spec: Value) -> Value {
        spec["nodeName"] = node.into();
        if spec["containers"].is_null() {
            spec["containers"] = json!([{"name": "main", "image": "app"}]);
        }
        self.admin.create(PODS, json!({"metadata": {"name": name}, "spec": spec})).await
    }
}

fn certified(server: &Server, name: &str, groups: &[&str], expiry: Timestamp) -> Caller {
    let certified = ClientCertificate::new(name, groups.iter().copied(), expiry);
    Caller { router: server.router().layer(Extension(certified)), headers: HeaderMap::new() }
}

struct AuditFile {
    file: tempfile::NamedTempFile,
    log: AuditLog,
}

impl AuditFile {
    fn new() -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        Self { log: AuditLog::open(file.path(), u64::MAX).unwrap(), file }
    }

    fn config(&self) -> EdgeConfig {
        EdgeConfig { audit_log: Some(self.log.clone()), ..EdgeConfig::default() }
    }

    fn events(&self) -> Vec<Value> {
        while !self.log.flush() {}
        let text = std::fs::read_to_string(self.file.path()).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

pub fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

impl Caller {
    pub fn with(&self, header: &'static str, value: &str) -> Self {
        let mut caller = self.clone();
        caller.headers.append(HeaderName::from_static(header), value.parse().unwrap());
        caller
    }

    pub async fn open(&self, method: &str, url: &str, body: impl Into<Body>) -> Response {
        let mut request = Request::builder().method(method).uri(url).body(body.into()).unwrap();
        *request.headers_mut() = self.headers.clone();
        self.router.clone().oneshot(request).await.unwrap()
    }

    /// Asks over HTTP/1.1 to switch protocols, and returns the connection after the head of the answer.
    async fn upgrade(&self, url: &str, headers: &str) -> BufReader<DuplexStream> {
        let ((client, server), service) = (duplex(1 << 16), TowerToHyperService::new(self.router.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(server), service).with_upgrades());
        let (mut client, mut head) = (BufReader::new(client), String::new());
        let request = format!("GET {url} HTTP/1.1\r\nConnection: Upgrade\r\n{headers}\r\n\r\n");
        client.write_all(request.as_bytes()).await.unwrap();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(client.read_line(&mut head).await.unwrap(), 0);
        }
        assert!(head.starts_with("HTTP/1.1 101"), "{head}");
        client
    }

    /// A gRPC call, with a body that is [`framed`] already.
    async fn call(&self, path: &str, body: impl Into<Body>) -> Response {
        self.with("content-type", "application/grpc").open("POST", path, body).await
    }

    pub async fn send(&self, method: &str, url: &str, body: impl Into<Body>) -> Reply {
        Reply::read(self.open(method, url, body).await).await
    }

    pub async fn get(&self, url: &str) -> Reply {
        self.send("GET", url, ()).await
    }

    pub async fn delete(&self, url: &str) -> Reply {
        self.send("DELETE", url, ()).await
    }

    pub async fn post(&self, url: &str, body: Value) -> Reply {
        self.send("POST", url, body.to_string()).await
    }

    pub async fn merge(&self, url: &str, patch: Value) -> Reply {
        self.with("content-type", "application/merge-patch+json").send("PATCH", url, patch.to_string()).await
    }

    /// A post that must succeed.
    pub async fn create(&self, url: &str, body: Value) -> Value {
        let reply = self.post(url, body).await;
        assert_eq!(reply.code, 201, "{}", reply.text);
        reply.json
    }

    pub async fn watch(&self, url: &str) -> BoxStream<'static, Value> {
        let response = self.open("GET", url, ()).await;
        assert_eq!(response.status(), 200);
        let events = response.into_body().into_data_stream().flat_map(|chunk| {
            let chunk = chunk.unwrap();
            let events = serde_json::Deserializer::from_slice(&chunk).into_iter().map(Result::unwrap);
            futures::stream::iter(events.collect::<Vec<Value>>())
        });
        events.boxed()
    }

    pub fn grpc(&self) -> Client {
        let transport = self.transport();
        Client::over(move || transport.clone())
    }

    pub fn transport(&self) -> Transport {
        let Self { router, headers } = self.clone();
        let service = router.into_service().map_request(move |mut request: Request<tonic::body::Body>| {
            request.headers_mut().extend(headers.clone());
            request
        });
        let service = service.map_response(|response: Response| response.map(tonic::body::Body::new));
        Transport::new(service.map_err(|never| match never {}))
    }
}

#[tokio::test]
async fn only_health_and_version_need_no_credentials() {
    let cluster = Cluster::start().await;
    let expired = certified(&cluster.server, "admin", &["system:masters"], Timestamp::UNIX_EPOCH);
    for caller in [cluster.anonymous(), cluster.bearer("not-a-token"), expired] {
        for path in ["/healthz", "/livez", "/readyz", "/version"] {
            assert_eq!(caller.get(path).await.code, 200, "{path}");
        }
        for path in ["/", "/api", "/openapi/v3", SECRETS] {
            assert_eq!(caller.get(path).await.json["reason"], "Unauthorized", "{path}");
        }
        let refusal = caller.grpc().discover(Default::default()).await.unwrap_err();
        assert_eq!(refusal.reason, flyball_api::ErrorReason::Unauthorized);
    }
}
