//! Requests to one aggregated server, on a user's behalf.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use axum::body::Body;
use bytes::Bytes;
use flyball_api::ObjectKey;
use flyball_daemon::tls::provider;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, header::ACCEPT};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    Cache, User,
    json::text,
    outbound::{self, Pool, trust},
    pki::FrontProxy,
};

pub const USER_HEADER: &str = "X-Remote-User";
pub const UID_HEADER: &str = "X-Remote-Uid";
pub const GROUP_HEADER: &str = "X-Remote-Group";
pub const EXTRA_PREFIX: &str = "X-Remote-Extra-";
const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// For the head of an answer that is passed on. Its body may take for ever, as a watch's does.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// For an answer that the API server reads itself.
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FETCHED_BYTES: usize = 16 << 20;

/// Clones are equal, and share their connections.
#[derive(Clone)]
pub struct ExtensionClient(Arc<Connections>);

struct Connections {
    pool: Pool,
    url: String,
}

impl PartialEq for ExtensionClient {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl ExtensionClient {
    /// `spec` is that of an APIService, which names `service`.
    pub(super) fn new(
        cache: &Cache,
        spec: &Value,
        service: &ObjectKey,
        front_proxy: &FrontProxy,
    ) -> anyhow::Result<Self> {
        let is_verified = spec["insecureSkipTLSVerify"] != true;
        let mut tls =
            if is_verified { trust::config(text(&spec["caBundle"]))? } else { trust::unverified()? };
        let (chain, key) =
            (vec![front_proxy.client.certificate.clone()], front_proxy.client.key.serialize_der());
        let identity = CertifiedKey::from_der(
            chain,
            rustls::pki_types::PrivatePkcs8KeyDer::from(key).into(),
            &provider(),
        )?;
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        let url = outbound::service_url(service, &spec["service"]["port"]);
        Ok(Self(Arc::new(Connections {
            pool: outbound::pool(cache.clone(), Some(service.clone()), tls),
            url,
        })))
    }

    /// Only the path and the query of the request's URL count.
    pub async fn send(&self, user: &User, mut request: Request<Body>) -> anyhow::Result<Response<Incoming>> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("{}{path}", self.0.url).parse()?;
        set_user(request.headers_mut(), user)?;
        let answer = timeout(HEAD_TIMEOUT, self.0.pool.request(request)).await;
        answer.context("it gave no answer in time")?.map_err(outbound::failure)
    }

    /// Reads a whole answer, whatever its status.
    pub async fn exchange(&self, user: &User, method: Method, path: &str) -> anyhow::Result<Response<Bytes>> {
        let request = Request::builder().method(method).uri(path).header(ACCEPT, "application/json");
        let exchange = async {
            let (head, body) = self.send(user, request.body(Body::empty())?).await?.into_parts();
            let body =
                Limited::new(body, MAX_FETCHED_BYTES).collect().await.map_err(|error| anyhow!(error))?;
            anyhow::Ok(Response::from_parts(head, body.to_bytes()))
        };
        timeout(FETCH_TIMEOUT, exchange).await.unwrap_or_else(|_| Err(anyhow!("it gave no answer in time")))
    }

    /// A document that the API server reads on its own behalf.
    pub async fn fetch(&self, path: &str) -> anyhow::Result<Bytes> {
        let answer = self.exchange(&User::system(), Method::GET, path).await?;
        ensure!(answer.status().is_success(), "it answered {}", answer.status());
        Ok(answer.into_body())
    }
}

/// Replaces whatever the caller has said of itself.
fn set_user(headers: &mut HeaderMap, user: &User) -> anyhow::Result<()> {
    let claimed: Vec<_> =
        headers.keys().filter(|name| name.as_str().starts_with("x-remote-")).cloned().collect();
    claimed.iter().for_each(|name| _ = headers.remove(name));
    let mut append = |name: &str, value: &str| {
        // The other server would trim it, and so take it for another user or group.
        ensure!(value.trim() == value, "{value:?} cannot be sent in a header");
        headers.append(HeaderName::try_from(name)?, HeaderValue::from_bytes(value.as_bytes())?);
        Ok(())
    };
    append(USER_HEADER, &user.name)?;
    if !user.uid.is_empty() {
        append(UID_HEADER, &user.uid)?;
    }
    user.groups.iter().try_for_each(|group| append(GROUP_HEADER, group))?;
    user.extra.iter().try_for_each(|(key, values)| {
        let name = format!("{EXTRA_PREFIX}{}", utf8_percent_encode(key, ESCAPED_IN_NAMES));
        values.iter().try_for_each(|value| append(&name, value))
    })
}
