//! An HTTP probe or hook.

use std::fmt;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use flyball_daemon::tls::connect_unverified;
use flyball_node::pod::{HttpGet, Scheme};
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode,
    header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT},
};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;
use url::{Position, Url};

use super::action::connect;

/// This limit and the next are the kubelet's.
const MAX_REQUESTS: usize = 10;
const MAX_BODY_BYTES: usize = 10 << 10;
const FOLLOWED: [StatusCode; 5] = [
    StatusCode::MOVED_PERMANENTLY,
    StatusCode::FOUND,
    StatusCode::SEE_OTHER,
    StatusCode::TEMPORARY_REDIRECT,
    StatusCode::PERMANENT_REDIRECT,
];

/// The request reached the program, and its answer is no success.
#[derive(Debug)]
pub enum BadResponse {
    Status(StatusCode),
    Body(hyper::Error),
}

impl fmt::Display for BadResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "HTTP probe failed with statuscode: {}", status.as_u16()),
            Self::Body(error) => write!(f, "the answer broke off: {error}"),
        }
    }
}

/// As on Kubernetes, a redirect is followed on the same host, and any other passes with a warning.
pub async fn get(get: &HttpGet, authority: &str) -> anyhow::Result<Option<String>> {
    let scheme = if get.scheme == Scheme::Https { "https" } else { "http" };
    let mut url =
        Url::parse(&format!("{scheme}://{authority}/{}", get.path.strip_prefix('/').unwrap_or(&get.path)))?;
    let mut headers = headers(get, authority)?;
    for _ in 0..MAX_REQUESTS {
        let (head, body) = send(&url, headers.clone()).await?.into_parts();
        if let Some(location) = head.headers.get(LOCATION).filter(|_| FOLLOWED.contains(&head.status)) {
            let location = str::from_utf8(location.as_bytes())?;
            let next =
                url.join(location).with_context(|| format!("cannot follow a redirect to {location:?}"))?;
            if next.host() == url.host() {
                if Url::parse(location).is_ok() {
                    headers.insert(HOST, next[Position::BeforeHost..Position::AfterPort].try_into()?);
                }
                url = next;
                continue;
            }
        }
        ensure!(head.status.is_success() || head.status.is_redirection(), BadResponse::Status(head.status));
        read_body(body).await.map_err(|error| anyhow!(BadResponse::Body(error)))?;
        let warning = || format!("The probe passes on a redirect that is not followed: {}", head.status);
        return Ok(head.status.is_redirection().then(warning));
    }
    bail!("stopped after {MAX_REQUESTS} redirects")
}

fn headers(get: &HttpGet, authority: &str) -> anyhow::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    // Servers look for this user agent to keep probes out of their logs.
    let defaults =
        [(HOST, authority), (USER_AGENT, "kube-probe/1.34"), (ACCEPT, "*/*"), (CONNECTION, "close")];
    for header in &get.http_headers {
        headers.try_append(HeaderName::try_from(&header.name)?, HeaderValue::try_from(&header.value)?)?;
    }
    for (name, value) in defaults {
        headers.try_entry(name)?.or_try_insert(HeaderValue::try_from(value)?)?;
    }
    Ok(headers)
}

/// A body, and the task that receives it.
struct Body {
    frames: Incoming,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

async fn send(url: &Url, headers: HeaderMap) -> anyhow::Result<Response<Body>> {
    ensure!(matches!(url.scheme(), "http" | "https"), "cannot follow a redirect to {url}");
    let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery]).body(Empty::new())?;
    *request.headers_mut() = headers;
    let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    let stream = connect(&format!("{host}:{port}")).await?;
    Ok(if url.scheme() == "https" {
        exchange(connect_unverified(stream).await?, request).await?
    } else {
        exchange(stream, request).await?
    })
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
) -> hyper::Result<Response<Body>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(sender.send_request(request).await?.map(|frames| Body { frames, _connection }))
}

/// To its end, or far enough to show that the program is answering.
async fn read_body(mut body: Body) -> hyper::Result<()> {
    let mut bytes = 0;
    while bytes < MAX_BODY_BYTES
        && let Some(frame) = body.frames.frame().await
    {
        bytes += frame?.data_ref().map_or(0, Bytes::len);
    }
    Ok(())
}
