//! Fetching an OIDC provider's keys, by way of its discovery document. Both come only over HTTPS.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::timeout;

use super::key_set::KeySet;
use crate::access::tokens::{CONFIGURATION_PATH, under};
use crate::outbound::trust;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub struct Fetcher(Client<HttpsConnector<HttpConnector>, Empty<Bytes>>);

#[derive(Deserialize)]
struct Configuration {
    issuer: String,
    jwks_uri: String,
}

#[derive(Deserialize)]
struct Published {
    keys: Vec<Value>,
}

impl Fetcher {
    /// Trusts the certificates in `authorities`, or else the machine's.
    pub fn new(authorities: Option<&Path>) -> anyhow::Result<Self> {
        let tls = match authorities {
            None => {
                trust::config("").ok().context("the machine trusts no authority, so give --oidc-ca-file")?
            }
            Some(file) => {
                let pem = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
                // An empty bundle would mean the machine's.
                let tls = (!pem.is_empty()).then(|| trust::config(&BASE64_STANDARD.encode(pem)).ok());
                tls.flatten()
                    .with_context(|| format!("{} should hold certificates as PEM", file.display()))?
            }
        };
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().build();
        Ok(Self(Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector)))
    }

    pub async fn keys_of(&self, issuer: &str) -> anyhow::Result<KeySet> {
        let configuration: Configuration = self.get(&under(issuer, CONFIGURATION_PATH)).await?;
        ensure!(configuration.issuer == issuer, "{issuer} calls itself {:?}", configuration.issuer);
        Ok(KeySet::new(&self.get::<Published>(&configuration.jwks_uri).await?.keys))
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> anyhow::Result<T> {
        let exchange = async {
            let response = self.0.get(url.parse()?).await?;
            ensure!(response.status().is_success(), "it answered {}", response.status());
            let body = Limited::new(response.into_body(), MAX_DOCUMENT_BYTES).collect().await;
            Ok(serde_json::from_slice(&body.map_err(|error| anyhow!(error))?.to_bytes())?)
        };
        let outcome = timeout(TIMEOUT, exchange).await.unwrap_or_else(|_| Err(anyhow!("no answer in time")));
        outcome.with_context(|| format!("cannot get {url:?}"))
    }
}
