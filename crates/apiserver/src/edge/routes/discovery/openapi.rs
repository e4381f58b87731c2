//! The OpenAPI documents. Each is made when it is first asked for, off the async threads.

use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use flyball_api::{ApiError, SmolStr, document};
use flyball_schema::openapi::{self, Served, v2};
use itertools::Itertools;
use ring::digest::{SHA256, digest};
use serde_json::Value;
use tokio::sync::Mutex;

use super::Entry;

/// Holds a document once it is made.
#[derive(Default)]
struct Slot {
    document: Arc<OnceLock<Document>>,
    /// Held by the work itself, so that callers who hang up cannot each take up a thread.
    making: Arc<Mutex<()>>,
}

#[derive(Clone)]
pub struct Document {
    pub bytes: Bytes,
    pub entity_tag: String,
}

/// The v3 document of one group and version.
pub struct OpenApi {
    api_version: SmolStr,
    entries: Vec<Entry>,
    hash: String,
    json: Slot,
}

/// The v2 document, which has every group and version.
#[derive(Default)]
pub struct OpenApiV2 {
    pub versions: Vec<Arc<OpenApi>>,
    /// Each aggregated group and version, with its server's own document.
    pub aggregated: Vec<(SmolStr, Bytes)>,
    json: Slot,
    protobuf: Slot,
}

impl OpenApi {
    pub fn new(api_version: SmolStr, entries: Vec<Entry>) -> Self {
        let inputs = format!("{} {:?}", env!("CARGO_PKG_VERSION"), served(&entries));
        Self { api_version, entries, hash: fingerprint(inputs.as_bytes()), json: Slot::default() }
    }

    /// Changes with what the document is made from.
    pub fn hash(&self) -> &str {
        &self.hash
    }

    pub async fn json(self: &Arc<Self>) -> Result<Document, ApiError> {
        let this = self.clone();
        let make = move || openapi::document(&this.api_version, &served(&this.entries)).to_string().into();
        self.json.get_or_make(Box::new(make)).await
    }
}

impl OpenApiV2 {
    pub fn has_versions_of(&self, other: &Self) -> bool {
        self.versions.iter().map(Arc::as_ptr).eq(other.versions.iter().map(Arc::as_ptr))
            && self.aggregated == other.aggregated
    }

    pub async fn json(self: &Arc<Self>) -> Result<Document, ApiError> {
        let this = self.clone();
        self.json.get_or_make(Box::new(move || this.make().to_string().into())).await
    }

    pub async fn protobuf(self: &Arc<Self>) -> Result<Document, ApiError> {
        let this = self.clone();
        self.protobuf.get_or_make(Box::new(move || v2::encode(&this.make()))).await
    }

    fn make(&self) -> Value {
        let served = self.versions.iter().map(|version| served(&version.entries)).collect_vec();
        let versions =
            self.versions.iter().zip(&served).map(|(version, served)| (&*version.api_version, &**served));
        let mut whole = v2::document(&versions.collect_vec());
        for (api_version, part) in &self.aggregated {
            v2::merge(
                &mut whole,
                api_version,
                &document::read_json(part).map(|it| it.value).unwrap_or_default(),
            );
        }
        whole
    }
}

impl Slot {
    async fn get_or_make(&self, make: Box<dyn FnOnce() -> Vec<u8> + Send>) -> Result<Document, ApiError> {
        if let Some(document) = self.document.get() {
            return Ok(document.clone());
        }
        let (document, making) = (self.document.clone(), self.making.clone().lock_owned().await);
        let made = tokio::task::spawn_blocking(move || {
            let _held = making;
            document.get_or_init(|| Document::new(make())).clone()
        });
        made.await.map_err(ApiError::internal)
    }
}

impl Document {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { entity_tag: format!("\"{}\"", fingerprint(&bytes)), bytes: bytes.into_boxed_slice().into() }
    }
}

fn served(entries: &[Entry]) -> Vec<Served<'_>> {
    let served = entries.iter().map(|entry| Served {
        kind: &entry.resource.kind,
        plural: entry.resource.id.plural(),
        namespaced: entry.resource.is_namespaced(),
        verbs: entry.verbs,
        subresources: entry.subresources.iter().map(|subresource| subresource.name).collect(),
        custom_schema: entry.served.as_ref().and_then(|served| served.custom_schema()),
    });
    served.collect()
}

pub fn fingerprint(bytes: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, bytes))
}
