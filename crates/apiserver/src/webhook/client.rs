//! Reaching a webhook: by its URL or through the endpoints of its Service, over connections that are kept.

use std::{io, num::NonZeroUsize, time::Duration};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use flyball_api::{ObjectKey, document};
use http::{Request, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use lru::LruCache;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};
use tower::{service_fn, util::BoxCloneSyncService};

use super::trust;
use crate::json::{items, text};
use crate::random::Random;
use crate::registry::SERVICES;
use crate::{Cache, Detail, backends};

const MAX_RESPONSE_BYTES: usize = 32 << 20;
const MAX_DESTINATIONS: NonZeroUsize = NonZeroUsize::new(256).expect("it is not zero");
/// After this long, the next address of a Service is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

type Dialer = BoxCloneSyncService<Uri, TokioIo<TcpStream>, io::Error>;
type Pool = legacy::Client<HttpsConnector<Dialer>, Full<Bytes>>;

pub struct Endpoint {
    destination: Destination,
    /// The first version of the review that it names and this server knows.
    version: String,
    timeout: Duration,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Destination {
    url: String,
    service: Option<ObjectKey>,
    /// In base64, as it is stored.
    ca_bundle: String,
}

/// Keeps a pool of connections for each destination.
pub struct WebhookClient {
    /// For the endpoints of Services.
    cache: Cache,
    random: Random,
    pools: Mutex<LruCache<Destination, Pool>>,
}

impl Endpoint {
    /// `webhook` has a `clientConfig`, and lists the versions of the review under `versions`.
    pub fn new(webhook: &Value, versions: &str, timeout: Duration) -> Self {
        let (config, service) = (&webhook["clientConfig"], &webhook["clientConfig"]["service"]);
        let key =
            service.is_object().then(|| ObjectKey::new(text(&service["namespace"]), text(&service["name"])));
        let url = match &key {
            Some(ObjectKey { namespace, name }) => {
                format!("https://{name}.{namespace}.svc:{}{}", service["port"], text(&service["path"]))
            }
            None => text(&config["url"]).into(),
        };
        let version = items(&webhook[versions]).iter().map(text).find(|it| matches!(*it, "v1" | "v1beta1"));
        Self {
            destination: Destination { url, service: key, ca_bundle: text(&config["caBundle"]).into() },
            version: version.unwrap_or("v1").into(),
            timeout,
        }
    }

    fn url(&self) -> String {
        format!("{}?timeout={}s", self.destination.url, self.timeout.as_secs())
    }
}

impl WebhookClient {
    pub fn new(cache: Cache, random: Random) -> Self {
        Self { cache, random, pools: Mutex::new(LruCache::new(MAX_DESTINATIONS)) }
    }

    /// Sends `request` in a review of this group and kind, and returns the review's `response`.
    pub async fn call(
        &self,
        endpoint: &Endpoint,
        group: &str,
        kind: &str,
        mut request: Value,
    ) -> Result<Value, String> {
        let uid = self.random.uid();
        request["uid"] = uid.as_str().into();
        let mut review = json!({"apiVersion": format!("{group}/{}", endpoint.version), "kind": kind});
        review["request"] = request;
        let exchange = timeout(endpoint.timeout, self.post(endpoint, review.to_string().into())).await;
        let answer = exchange.unwrap_or_else(|_| Err(anyhow!("no answer before the deadline")));
        let response = answer
            .map_err(|error| format!("{}: {error:#}", endpoint.url()))?
            .get_mut("response")
            .map(Value::take);
        match response.filter(Value::is_object) {
            None => Err(format!("its answer is no {kind} with a response")),
            Some(response) if endpoint.version == "v1" && response["uid"] != uid => {
                Err("its response does not carry the uid of the request".into())
            }
            Some(response) => Ok(response),
        }
    }

    async fn post(&self, endpoint: &Endpoint, review: Bytes) -> anyhow::Result<Value> {
        let pool = self.pool(&endpoint.destination)?;
        let request = Request::post(endpoint.url())
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT, "application/json")
            .body(Full::new(review))?;
        // The layers above the root cause say only that the client failed.
        let response =
            pool.request(request).await.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
        let body = body.map_err(|error| anyhow!(error)).context("cannot read its answer")?.to_bytes();
        Ok(document::read_json(&body).context("its answer is not JSON")?.value)
    }

    fn pool(&self, destination: &Destination) -> anyhow::Result<Pool> {
        if let Some(pool) = self.pools.lock().get(destination) {
            return Ok(pool.clone());
        }
        let (cache, service) = (self.cache.clone(), destination.service.clone());
        let dialer = Dialer::new(service_fn(move |url| dial(cache.clone(), service.clone(), url)));
        let tls = HttpsConnectorBuilder::new().with_tls_config(trust::config(&destination.ca_bundle)?);
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(tls.https_only().enable_http1().wrap_connector(dialer));
        self.pools.lock().put(destination.clone(), pool.clone());
        Ok(pool)
    }
}

async fn dial(cache: Cache, service: Option<ObjectKey>, url: Uri) -> io::Result<TokioIo<TcpStream>> {
    let port = url.port_u16().unwrap_or(443);
    let mut hosts = match service {
        Some(service) => hosts_of(&cache, &service, port).map_err(io::Error::other)?,
        None => vec![(url.host().unwrap_or_default().trim_matches(['[', ']']).into(), port)],
    };
    fastrand::shuffle(&mut hosts);
    let last = hosts.pop().ok_or_else(|| io::Error::other("no endpoints available for its Service"))?;
    let connect = async |host| {
        let stream = TcpStream::connect(host).await?;
        stream.set_nodelay(true).map(|()| TokioIo::new(stream))
    };
    for host in hosts {
        if let Ok(Ok(stream)) = timeout(CONNECT_TIMEOUT, connect(host)).await {
            return Ok(stream);
        }
    }
    connect(last).await
}

fn hosts_of(cache: &Cache, key: &ObjectKey, port: u16) -> Result<Vec<(String, u16)>, String> {
    let service = cache.get(&SERVICES, key).ok_or_else(|| format!("the Service {key} does not exist"))?;
    let spec = &service.to_value(Detail::WithoutManagedFields)["spec"];
    if spec["type"] == "ExternalName" {
        return Ok(vec![(text(&spec["externalName"]).into(), port)]);
    }
    let name =
        backends::port_name(spec, port).ok_or_else(|| format!("the Service {key} has no port {port}"))?;
    Ok(backends::ready(cache, key, name).into_iter().map(|backend| (backend.address, backend.port)).collect())
}
