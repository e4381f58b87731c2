//! OpenAPI v3, each document made when it is first asked for, and the empty v2 that kubectl needs.

use std::sync::{Arc, OnceLock};

use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use flyball_api::{ApiError, SmolStr};
use flyball_schema::openapi::{self, Served};
use http::{
    StatusCode,
    header::{ETAG, IF_NONE_MATCH},
};
use ring::digest::{SHA256, digest};
use serde_json::{Map, json};

use super::{
    Call,
    media::{self, Format},
    no_such_resource,
};
use crate::edge::catalog::{Catalog, Entry};

const V2_PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";

/// The document of one group and version.
pub struct OpenApi {
    api_version: SmolStr,
    entries: Vec<Entry>,
    hash: String,
    /// With its entity tag.
    document: OnceLock<(Bytes, String)>,
}

impl Call {
    pub(super) async fn openapi(&self, catalog: &Catalog, path: &str) -> Result<Response, ApiError> {
        match path {
            // No bytes are a valid protobuf message, which sends clients on to v3.
            "v2" if self.header(http::header::ACCEPT).contains("protobuf") => Ok(media::respond(V2_PROTOBUF, ())),
            "v2" => Ok(Format::Json.respond(&json!({
                "swagger": "2.0", "info": {"title": "Flyball", "version": "1.34"}, "paths": {}, "definitions": {},
            }))),
            "v3" => {
                let paths = catalog.versions().map(|version| {
                    let url = format!("/openapi/v3/{}?hash={}", version.path(), version.openapi.hash);
                    (version.path(), json!({"serverRelativeURL": url}))
                });
                Ok(Format::Json.respond(&json!({"paths": paths.collect::<Map<_, _>>()})))
            }
            _ => {
                let version = catalog.versions().find(|version| path.strip_prefix("v3/") == Some(&version.path()));
                self.document(version.ok_or_else(no_such_resource)?.openapi.clone()).await
            }
        }
    }

    async fn document(&self, openapi: Arc<OpenApi>) -> Result<Response, ApiError> {
        let made =
            tokio::task::spawn_blocking(move || openapi.document.get_or_init(|| openapi.make()).clone());
        let (document, tag) = made.await.map_err(ApiError::internal)?;
        if self.header(IF_NONE_MATCH) == tag {
            return Ok((StatusCode::NOT_MODIFIED, [(ETAG, tag)]).into_response());
        }
        Ok(([(ETAG, tag)], media::respond(media::JSON, document)).into_response())
    }
}

impl OpenApi {
    pub fn new(api_version: SmolStr, entries: Vec<Entry>) -> Self {
        let inputs = with_served(&entries, |served| format!("{} {served:?}", env!("CARGO_PKG_VERSION")));
        Self { api_version, entries, hash: fingerprint(inputs.as_bytes()), document: OnceLock::new() }
    }

    /// Changes with what the document is made from.
    pub fn hash(&self) -> &str {
        &self.hash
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
