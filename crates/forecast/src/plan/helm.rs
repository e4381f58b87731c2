//! What Helm stores in a cluster: the label and annotations on a release's objects, and a Secret for each revision.

use std::{collections::BTreeMap, io::Read};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use flyball_api::{
    ErrorReason, Kind, Meta, ObjectKey, Selector, document,
    kinds::{PartialObject, Secret},
    proto::Selection,
};
use flyball_client::Client;
use serde::Deserialize;
use serde_json::Value;

pub const FIELD_MANAGER: &str = "helm";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const RELEASE_NAME: &str = "meta.helm.sh/release-name";
const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
/// A record is compressed, and fits a Secret. This stops one that was made to fill the memory.
const MAX_RECORD_BYTES: u64 = 64 << 20;

/// The revision of a release that an upgrade starts from.
pub struct ReleaseRevision {
    pub number: u64,
    /// Helm 3 applies client-side, and Helm 4 goes on as the release began.
    pub is_server_side: bool,
    /// Without the hooks.
    pub manifests: Vec<Value>,
}

pub enum Release {
    Installed(ReleaseRevision),
    Uninstalled,
    /// There is no Secret that the user may read. Helm can also keep its records elsewhere.
    Unrecorded,
}

#[derive(Deserialize)]
struct Record {
    #[serde(default)]
    manifest: String,
    #[serde(default)]
    apply_method: String,
}

impl Release {
    pub async fn read(client: &Client, key: &ObjectKey) -> Result<Self> {
        let own = Selector::exactly([("owner", "helm"), ("name", key.name.as_str())]);
        let selection = Selection::all(Secret::resource()).namespace(&key.namespace).labels(own);
        let secrets = match client.list_all(Selection { metadata_only: true, ..selection }).await {
            Err(error) if error.reason == ErrorReason::Forbidden => Vec::new(),
            listed => listed?,
        };
        let mut revisions = BTreeMap::new();
        for object in secrets {
            let meta = PartialObject::decode(&object.json)?.metadata;
            revisions
                .extend(meta.label("version").and_then(|it| it.parse::<u64>().ok()).map(|it| (it, meta)));
        }
        let Some(latest) = revisions.last_key_value() else { return Ok(Self::Unrecorded) };
        let status = latest.1.label("status").unwrap_or_default();
        if status == "uninstalled" {
            return Ok(Self::Uninstalled);
        }
        ensure!(
            !status.starts_with("pending"),
            "it is {status}, and Helm upgrades it only once that is over"
        );
        let deployed = revisions.iter().rfind(|(_, meta)| meta.label("status") == Some("deployed"));
        let (&number, meta) = deployed.unwrap_or(latest);
        let record = Record::read(client, meta).await?;
        let method = if number == *latest.0 {
            record.apply_method
        } else {
            Record::read(client, latest.1).await?.apply_method
        };
        // The parser's message could quote a Secret of the release.
        let documents =
            document::read_all(record.manifest.as_bytes()).ok().context("its manifest is not YAML")?;
        let manifests = documents.into_iter().map(|document| document.value).collect();
        Ok(Self::Installed(ReleaseRevision { number, is_server_side: method == "ssa", manifests }))
    }
}

/// The release that an object is marked as part of.
pub fn release_of(object: &Value) -> Option<ObjectKey> {
    let metadata = &object["metadata"];
    let [namespace, name] =
        [RELEASE_NAMESPACE, RELEASE_NAME].map(|key| metadata["annotations"][key].as_str());
    (metadata["labels"][MANAGED_BY] == "Helm").then_some(ObjectKey::new(namespace?, name?))
}

/// Adds the marks, which `helm template` leaves out. Labels or annotations that are no map are left to be refused.
pub fn mark(manifest: &mut Value, release: &ObjectKey) {
    for (field, key, value) in [
        ("labels", MANAGED_BY, "Helm"),
        ("annotations", RELEASE_NAME, release.name.as_str()),
        ("annotations", RELEASE_NAMESPACE, release.namespace.as_str()),
    ] {
        if let map @ (Value::Null | Value::Object(_)) = &mut manifest["metadata"][field] {
            map[key] = value.into();
        }
    }
}

/// For an object that has its `managedFields`.
pub fn was_applied_server_side(object: &Value) -> bool {
    let mut entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    entries.any(|entry| entry["manager"] == FIELD_MANAGER && entry["operation"] == "Apply")
}

impl Record {
    async fn read(client: &Client, secret: &Meta) -> Result<Self> {
        let whole = client.find::<Secret>(&secret.key()).await?;
        let encoded = whole.as_ref().and_then(|whole| whole.data.get("release"));
        let record = encoded.and_then(|encoded| Self::decode(&encoded.0));
        record.with_context(|| format!("secret/{} holds no record that can be read", secret.name))
    }

    fn decode(encoded: &[u8]) -> Option<Self> {
        let (compressed, mut json) = (BASE64_STANDARD.decode(encoded).ok()?, Vec::new());
        GzDecoder::new(compressed.as_slice()).take(MAX_RECORD_BYTES).read_to_end(&mut json).ok()?;
        serde_json::from_slice(&json).ok()
    }
}
