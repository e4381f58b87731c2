//! OpenAPI v3. Each document is made when it is first asked for, off the async threads.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use flyball_api::{ApiError, SmolStr};
use flyball_schema::openapi::{self, Served};
use ring::digest::{SHA256, digest};
use tokio::{sync::OnceCell, task::spawn_blocking};

use super::Entry;

/// The document of one group and version.
pub struct OpenApi {
    api_version: SmolStr,
    entries: Vec<Entry>,
    hash: String,
    /// With its entity tag.
    document: OnceCell<(Bytes, String)>,
}

impl OpenApi {
    pub fn new(api_version: SmolStr, entries: Vec<Entry>) -> Self {
        let inputs = with_served(&entries, |served| format!("{} {served:?}", env!("CARGO_PKG_VERSION")));
        Self { api_version, entries, hash: fingerprint(inputs.as_bytes()), document: OnceCell::new() }
    }

    /// Changes with what the document is made from.
    pub fn hash(&self) -> &str {
        &self.hash
    }

    /// With its entity tag.
    pub async fn document(self: &Arc<Self>) -> Result<(Bytes, String), ApiError> {
        let openapi = self.clone();
        let made = self.document.get_or_try_init(|| spawn_blocking(move || openapi.make())).await;
        made.cloned().map_err(ApiError::internal)
    }

    fn make(&self) -> (Bytes, String) {
        let text =
            with_served(&self.entries, |served| openapi::document(&self.api_version, served).to_string());
        let tag = format!("\"{}\"", fingerprint(text.as_bytes()));
        (text.into(), tag)
    }
}

fn with_served(entries: &[Entry], describe: impl FnOnce(&[Served]) -> String) -> String {
    let names = |entry: &Entry| entry.subresources.iter().map(|subresource| subresource.name).collect();
    let subresources: Vec<Vec<&str>> = entries.iter().map(names).collect();
    let served = entries.iter().zip(&subresources).map(|(entry, subresources)| Served {
        kind: &entry.resource.kind,
        plural: entry.resource.id.plural(),
        namespaced: entry.resource.is_namespaced(),
        verbs: entry.verbs,
        subresources,
        custom_schema: entry.served.as_ref().and_then(|served| served.custom_schema()),
    });
    describe(&served.collect::<Vec<_>>())
}

fn fingerprint(bytes: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, bytes))
}
