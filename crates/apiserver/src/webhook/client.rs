//! Reaching a webhook: by its URL or through the endpoints of its Service, over connections that are kept.

use std::{num::NonZeroUsize, time::Duration};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use flyball_api::{ObjectKey, document};
use http::{Request, header};
use http_body_util::{BodyExt, Limited};
use lru::LruCache;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::Cache;
use crate::json::{items, text};
use crate::outbound::{self, Pool, trust};
use crate::random::Random;

const MAX_RESPONSE_BYTES: usize = 32 << 20;
const MAX_DESTINATIONS: NonZeroUsize = NonZeroUsize::new(256).expect("it is not zero");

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
            Some(key) => outbound::service_url(key, &service["port"]) + text(&service["path"]),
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
            .body(review.into())?;
        let response = pool.request(request).await.map_err(outbound::failure)?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
        let body = body.map_err(|error| anyhow!(error)).context("cannot read its answer")?.to_bytes();
        Ok(document::read_json(&body).context("its answer is not JSON")?.value)
    }

    fn pool(&self, destination: &Destination) -> anyhow::Result<Pool> {
        if let Some(pool) = self.pools.lock().get(destination) {
            return Ok(pool.clone());
        }
        let tls = trust::config(&destination.ca_bundle)?;
        let pool = outbound::pool(self.cache.clone(), destination.service.clone(), tls);
        self.pools.lock().put(destination.clone(), pool.clone());
        Ok(pool)
    }
}
