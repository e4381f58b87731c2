//! How discovery and OpenAPI describe the group and version of an aggregated server.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use flyball_api::ApiError;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::openapi::{Document, fingerprint};
use crate::{
    aggregator::Extension,
    json::{items, list_mut, text},
};

/// One state of an extension. Each document is made when it is first asked for.
pub struct Described {
    pub extension: Arc<Extension>,
    resources: OnceLock<Vec<Value>>,
    openapi: OnceCell<Document>,
}

impl Described {
    pub fn new(extension: Arc<Extension>) -> Self {
        Self { extension, resources: OnceLock::new(), openapi: OnceCell::new() }
    }

    /// In the form in which discovery lists everything at once. Absent while the server is unavailable.
    pub fn resources(&self, api_version: &str) -> Option<Vec<Value>> {
        let server = self.extension.state.as_ref().ok()?;
        Some(self.resources.get_or_init(|| resources(api_version, &server.resources)).clone())
    }

    /// The server's own URL changes with its document.
    pub fn openapi_hash(&self) -> Option<String> {
        Some(fingerprint(self.extension.state.as_ref().ok()?.openapi_v3.as_ref()?.as_bytes()))
    }

    pub async fn openapi(&self, api_version: &str) -> Result<Document, ApiError> {
        let fetch = async || {
            let document =
                self.extension.available()?.client.fetch(&format!("/openapi/v3/apis/{api_version}")).await;
            Ok(Document::new(document.map_err(|error| self.extension.unavailable(error))?.into()))
        };
        self.openapi.get_or_try_init(fetch).await.cloned()
    }
}

/// A field of the wrong type is left out, since clients would fail on it and so lose every other group too.
fn resources(api_version: &str, listed: &[Value]) -> Vec<Value> {
    let (group, version) = api_version.split_once('/').unwrap_or_default();
    let mut resources = BTreeMap::<&str, Value>::new();
    for entry in listed {
        let or =
            |field: &str, default| Some(text(&entry[field])).filter(|it| !it.is_empty()).unwrap_or(default);
        let texts =
            |field: &str| items(&entry[field]).iter().filter(|it| it.is_string()).cloned().collect::<Value>();
        let kind =
            json!({"group": or("group", group), "version": or("version", version), "kind": or("kind", "")});
        let name = text(&entry["name"]);
        let (plural, subresource) = name.split_once('/').unwrap_or((name, ""));
        // A subresource may be listed without its resource, as each custom metric is.
        let resource = resources.entry(plural).or_insert_with(|| {
            let scope = if entry["namespaced"] == true { "Namespaced" } else { "Cluster" };
            let no_kind = json!({"group": "", "version": "", "kind": ""});
            json!({"resource": plural, "scope": scope, "singularResource": "", "responseKind": no_kind, "verbs": []})
        });
        if subresource.is_empty() {
            (resource["singularResource"], resource["responseKind"]) = (or("singularName", "").into(), kind);
            ["verbs", "shortNames", "categories"]
                .into_iter()
                .for_each(|field| resource[field] = texts(field));
        } else {
            let part = json!({"subresource": subresource, "responseKind": kind, "verbs": texts("verbs")});
            list_mut(resource, "subresources").push(part);
        }
    }
    resources.into_values().collect()
}
