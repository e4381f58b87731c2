//! Paths, queries and headers, sent to a whole server in memory. The input is four or more lines: a method
//! and a URL, `Accept`, `Content-Type`, and the body. Writes are dry runs, so no input affects the next.

use std::sync::{Arc, LazyLock};

use axum::body::{Body, to_bytes};
use flyball_apiserver::{ClientCertificate, Config, Server, ServerConfig, new_key};
use flyball_store::MemoryStore;
use http::{
    Request, StatusCode,
    header::{ACCEPT, CONTENT_TYPE},
};
use jiff::Timestamp;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tower::ServiceExt;

/// The clock is paused, so a request that waits for a revision times out at once.
static SERVER: LazyLock<(Runtime, Server)> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime without I/O can be built");
    let config = ServerConfig {
        api: Config::default(),
        root_pem: String::new(),
        token_key: new_key().expect("the system has randomness"),
        tokens: Default::default(),
        edge: Default::default(),
    };
    let server = runtime.block_on(Server::start(Arc::new(MemoryStore::new()), config));
    (runtime, server.expect("a server starts on an empty store"))
});

pub fn check(input: &[u8]) {
    let Some(request) = parse(input) else { return };
    let (runtime, server) = &*SERVER;
    runtime.block_on(async {
        let Ok(response) = server.router().oneshot(request).await;
        let (head, body) = response.into_parts();
        // A success may be a stream without end.
        if !head.status.is_success() {
            let body = to_bytes(body, usize::MAX).await.expect("a refusal is whole");
            assert_ne!(head.status, StatusCode::INTERNAL_SERVER_ERROR, "{body:?}");
            if !body.is_empty() {
                let status: Value = serde_json::from_slice(&body).expect("a refusal is a Status");
                assert_eq!(status["code"], head.status.as_u16());
            }
        }
    });
}

fn parse(input: &[u8]) -> Option<Request<Body>> {
    let mut lines = input.splitn(4, |&byte| byte == b'\n');
    let (method, url) = str::from_utf8(lines.next()?).ok()?.split_once(' ')?;
    let (path, query) = url.split_once('?').unwrap_or((url, ""));
    Request::builder()
        .method(method)
        .uri(format!("{}?dryRun=All&{query}", path.replace('#', "%23")))
        .header(ACCEPT, lines.next()?)
        .header(CONTENT_TYPE, lines.next()?)
        .extension(ClientCertificate::new("admin", ["system:masters"], Timestamp::MAX))
        .body(lines.next()?.to_vec().into())
        .ok()
}
