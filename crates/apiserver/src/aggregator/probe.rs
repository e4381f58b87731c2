//! The checks of one aggregated server. Their reasons are those that Kubernetes gives.

use anyhow::Context;
use flyball_api::{ObjectKey, document};
use serde_json::Value;

use super::{Available, ExtensionClient, Unavailable};
use crate::{Cache, json::items, outbound, pki::FrontProxy, registry::SERVICES};

pub struct Probe<'a> {
    pub cache: &'a Cache,
    pub front_proxy: &'a FrontProxy,
    pub api_version: &'a str,
    /// That of an APIService, which names `service`.
    pub spec: &'a Value,
    pub service: ObjectKey,
    /// The last outcome, if it was good, and the endpoints that its connections lead to.
    pub last: Option<(Available, Vec<(String, u16)>)>,
}

impl Probe<'_> {
    /// Connections are kept only while they work, and the endpoints stay the same.
    pub async fn check(&mut self) -> Result<Available, Unavailable> {
        let last = self.last.take();
        let hosts = self.hosts()?;
        let mut found = None;
        if let Some((last, _)) = last.filter(|(_, known)| *known == hosts) {
            // The documents stay if they cannot be had just now.
            found = self.describe(last.client).await.ok().map(|now| Available {
                openapi_v2: now.openapi_v2.or(last.openapi_v2),
                openapi_v3: now.openapi_v3.or(last.openapi_v3),
                ..now
            });
        }
        let found = match found {
            Some(found) => found,
            None => self.connect_afresh().await.map_err(|error| Unavailable {
                reason: "FailedDiscoveryCheck",
                message: format!(
                    "cannot get /apis/{} from the Service {}: {error:#}",
                    self.api_version, self.service
                ),
            })?,
        };
        Ok(self.last.insert((found, hosts)).0.clone())
    }

    async fn connect_afresh(&self) -> anyhow::Result<Available> {
        self.describe(ExtensionClient::new(self.cache, self.spec, &self.service, self.front_proxy)?).await
    }

    async fn describe(&self, client: ExtensionClient) -> anyhow::Result<Available> {
        let path = format!("/apis/{}", self.api_version);
        let fetch_json = async |path| {
            anyhow::Ok(
                document::read_json(&client.fetch(path).await?).context("its answer is not JSON")?.value,
            )
        };
        let resources = items(&fetch_json(&path).await?["resources"]).to_vec();
        // A server need not describe its kinds.
        let (openapi_v2, index) = futures::join!(client.fetch("/openapi/v2"), fetch_json("/openapi/v3"));
        let url_in =
            |index: Value| Some(index["paths"][&path[1..]]["serverRelativeURL"].as_str()?.to_owned());
        Ok(Available {
            client: client.clone(),
            resources,
            openapi_v2: openapi_v2.ok(),
            openapi_v3: index.ok().and_then(url_in),
        })
    }

    fn hosts(&self) -> Result<Vec<(String, u16)>, Unavailable> {
        let port =
            self.spec["service"]["port"].as_u64().and_then(|port| port.try_into().ok()).unwrap_or_default();
        let (reason, message) = match outbound::hosts_of(self.cache, &self.service, port) {
            Ok(hosts) if !hosts.is_empty() => return Ok(hosts),
            Ok(_) => ("MissingEndpoints", format!("the Service {} has no ready endpoint", self.service)),
            Err(message) if self.cache.get(&SERVICES, &self.service).is_none() => {
                ("ServiceNotFound", message)
            }
            Err(message) => ("ServicePortError", message),
        };
        Err(Unavailable { reason, message })
    }
}
