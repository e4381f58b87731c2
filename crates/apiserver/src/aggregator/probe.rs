//! One check of an aggregated server. Its reasons are those that Kubernetes gives.

use anyhow::Context;
use flyball_api::{ObjectKey, document};
use serde_json::Value;

use super::{Available, ExtensionClient, Unavailable};
use crate::{Cache, json::items, outbound, pki::FrontProxy, registry::SERVICES};

pub struct Probe<'a> {
    cache: &'a Cache,
    service: ObjectKey,
    port: u16,
    client: anyhow::Result<ExtensionClient>,
}

impl<'a> Probe<'a> {
    /// `spec` is that of an APIService, which names `service`.
    pub fn new(cache: &'a Cache, spec: &Value, service: ObjectKey, front_proxy: &FrontProxy) -> Self {
        let port = spec["service"]["port"].as_u64().and_then(|port| port.try_into().ok()).unwrap_or_default();
        Self { client: ExtensionClient::new(cache, spec, &service, front_proxy), cache, service, port }
    }

    pub async fn check(&self, api_version: &str) -> Result<Available, Unavailable> {
        self.check_endpoints()?;
        let path = format!("/apis/{api_version}");
        let failed = |error: &anyhow::Error| Unavailable {
            reason: "FailedDiscoveryCheck",
            message: format!("cannot get {path} from the Service {}: {error:#}", self.service),
        };
        let client = self.client.as_ref().map_err(failed)?;
        let fetch_json = async |path| {
            anyhow::Ok(
                document::read_json(&client.fetch(path).await?).context("its answer is not JSON")?.value,
            )
        };
        let list = fetch_json(&path).await.map_err(|error| failed(&error))?;
        // A server need not describe its kinds.
        let (openapi_v2, index) = futures::join!(client.fetch("/openapi/v2"), fetch_json("/openapi/v3"));
        let url_in =
            |index: Value| Some(index["paths"][&path[1..]]["serverRelativeURL"].as_str()?.to_owned());
        Ok(Available {
            client: client.clone(),
            resources: items(&list["resources"]).to_vec(),
            openapi_v2: openapi_v2.ok(),
            openapi_v3: index.ok().and_then(url_in),
        })
    }

    fn check_endpoints(&self) -> Result<(), Unavailable> {
        let (reason, message) = match outbound::hosts_of(self.cache, &self.service, self.port) {
            Ok(hosts) if !hosts.is_empty() => return Ok(()),
            Ok(_) => ("MissingEndpoints", format!("the Service {} has no ready endpoint", self.service)),
            Err(message) if self.cache.get(&SERVICES, &self.service).is_none() => {
                ("ServiceNotFound", message)
            }
            Err(message) => ("ServicePortError", message),
        };
        Err(Unavailable { reason, message })
    }
}
