//! API aggregation: the groups and versions that APIServices hand to other servers.
//!
//! Each API server checks each such server by itself, in the background, and keeps what it has learned in a table.
//! Routing and discovery only read that table, so a server that is down or slow holds up nothing but its own requests.

mod authentication;
mod client;
mod monitor;
mod namespaces;
mod probe;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use flyball_api::{ApiError, ErrorReason, SmolStr};
use parking_lot::RwLock;
use serde_json::Value;

pub use self::client::ExtensionClient;
use crate::{clock::Clock, pki::FrontProxy, retry, write::Writer};

#[derive(Default)]
pub struct Aggregator(RwLock<Arc<Extensions>>);

/// By group and version, such as `metrics.k8s.io/v1beta1`.
pub type Extensions = BTreeMap<SmolStr, Arc<Extension>>;

/// What an APIService asks for, and the state of its server.
#[derive(PartialEq)]
pub struct Extension {
    /// That of the APIService.
    pub name: SmolStr,
    pub group_priority: i64,
    pub version_priority: i64,
    pub state: Result<Available, Unavailable>,
}

#[derive(Clone, PartialEq)]
pub struct Available {
    pub client: ExtensionClient,
    /// The entries of its APIResourceList.
    pub resources: Vec<Value>,
    pub openapi_v2: Option<Bytes>,
    /// Its own URL for the OpenAPI v3 document of the group and version.
    pub openapi_v3: Option<String>,
}

#[derive(PartialEq)]
pub struct Unavailable {
    pub reason: &'static str,
    pub message: String,
}

impl Aggregator {
    /// Another `Arc` whenever anything in it has changed.
    pub fn extensions(&self) -> Arc<Extensions> {
        self.0.read().clone()
    }

    pub fn get(&self, api_version: &str) -> Option<Arc<Extension>> {
        self.0.read().get(api_version).cloned()
    }

    /// The extension that serves `/apis/GROUP/VERSION` and what is below it.
    pub fn at_path(&self, path: &str) -> Option<Arc<Extension>> {
        let path = path.strip_prefix("/apis/")?;
        self.get(path.match_indices('/').nth(1).map_or(path, |(end, _)| &path[..end]))
    }

    /// Never returns. `root_pem` is the cluster's authority.
    pub async fn run(&self, writer: &Arc<Writer>, clock: &Clock, front_proxy: &FrontProxy, root_pem: &str) {
        let monitor = monitor::Monitor { aggregator: self, writer, clock, front_proxy };
        futures::join!(
            retry::until_ok("check the aggregated servers", || monitor.run()),
            retry::until_ok("publish the front proxy's authority", || authentication::run(
                writer,
                front_proxy,
                root_pem
            )),
        );
    }

    fn set(&self, api_version: &str, extension: Option<Extension>) {
        let mut table = self.0.write();
        if table.get(api_version).map(Arc::as_ref) != extension.as_ref() {
            let mut changed = Extensions::clone(&table);
            match extension {
                Some(extension) => changed.insert(api_version.into(), extension.into()),
                None => changed.remove(api_version),
            };
            *table = changed.into();
        }
    }
}

impl Extension {
    pub fn available(&self) -> Result<&Available, ApiError> {
        self.state.as_ref().map_err(|unavailable| self.unavailable(&unavailable.message))
    }

    pub fn unavailable(&self, why: impl std::fmt::Display) -> ApiError {
        ApiError::new(
            ErrorReason::ServiceUnavailable,
            format_args!("the APIService {} is unavailable: {why}", self.name),
        )
    }
}
