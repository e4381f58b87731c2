//! Taking objects from one version to another, by a definition's webhook where it has one.
//!
//! The cache holds objects as they are stored, so it never waits for a webhook. They are converted on their
//! way out, and only if they are stored in another version than the one asked for.

use std::{borrow::Cow, sync::Arc, time::Duration};

use flyball_api::ApiError;
use flyball_kinds::Edit;
use serde_json::{Value, json};

use super::client::{Endpoint, WebhookClient};
use crate::admission::request::AdmissionRequest;
use crate::clock::Clock;
use crate::json::text;
use crate::{Cache, Object, Served, Stored};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A review is sent off once its objects take this much.
const REVIEW_BYTES: usize = 512 << 10;

#[derive(Clone)]
pub struct Converter {
    cache: Cache,
    client: Arc<WebhookClient>,
    clock: Clock,
}

impl Converter {
    pub fn new(cache: Cache, client: Arc<WebhookClient>, clock: Clock) -> Self {
        Self { cache, client, clock }
    }

    /// From one version of a resource to another.
    pub async fn convert(&self, mut object: Value, from: &Served, to: &Served) -> Result<Value, ApiError> {
        if from.resource() == to.resource() {
            return Ok(object);
        }
        if let Some(webhook) = to.conversion_webhook() {
            return Ok(self.call(webhook, vec![object], to).await?.pop().unwrap_or_default());
        }
        from.definition.conversion.iter().for_each(|view| view.write(&mut object));
        to.definition.conversion.iter().for_each(|view| view.read(&mut object));
        if object.is_object() {
            object.set("apiVersion", to.resource().api_version.as_str());
        }
        Ok(object)
    }

    /// A document of the request as a webhook or policy that takes `version` sees it.
    pub(crate) async fn in_version<'d>(
        &self,
        request: &AdmissionRequest<'_>,
        document: &'d Value,
        version: &Served,
    ) -> Result<Cow<'d, Value>, ApiError> {
        if version.resource() != request.served.resource() && request.is_own(document) {
            self.convert(document.clone(), request.served, version).await.map(Cow::Owned)
        } else {
            Ok(Cow::Borrowed(document))
        }
    }

    /// The form in which an object of the version `from` is stored.
    pub async fn to_storage(&self, mut object: Value, from: &Served) -> Result<Value, ApiError> {
        if from.conversion_webhook().is_none() {
            from.definition.conversion.iter().for_each(|view| view.write(&mut object));
            return Ok(object);
        }
        // A write that began before the definition changed must not label one version as another.
        let registry = self.cache.registry();
        let stored =
            registry.custom(from.storage()).filter(|it| it.resource().api_version == from.storage_version());
        let changed = || {
            ApiError::conflict(
                from.storage(),
                text(&object["metadata"]["name"]),
                "its definition has changed",
            )
        };
        let stored = stored.ok_or_else(changed)?;
        self.convert(object, from, stored).await
    }

    /// Converts the objects that are stored in another version than they are served in, if that takes a webhook.
    pub async fn to_served<'a>(
        &self,
        objects: impl IntoIterator<Item = &'a mut Object>,
    ) -> Result<(), ApiError> {
        let mut waiting: Vec<_> = objects.into_iter().filter(|object| needs_webhook(object)).collect();
        while let Some(served) = waiting.last().map(|object| object.served().clone()) {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(object) =
                waiting.pop_if(|it| bytes < REVIEW_BYTES && Arc::ptr_eq(it.served(), &served))
            {
                bytes += object.size();
                batch.push(object);
            }
            let webhook = served.conversion_webhook().expect("only such objects are waiting");
            let converted =
                self.call(webhook, batch.iter().map(|it| it.as_stored()).collect(), &served).await?;
            for (object, converted) in batch.into_iter().zip(converted) {
                let bytes = Stored::encode(&converted, &served.resource().api_version, self.clock.now());
                let stored = Stored::decode(served.storage(), object.key().clone(), bytes, object.revision());
                *object = Object::new(served.clone(), Arc::new(stored.map_err(ApiError::internal)?));
            }
        }
        Ok(())
    }

    async fn call(&self, webhook: &Value, objects: Vec<Value>, to: &Served) -> Result<Vec<Value>, ApiError> {
        let resource = to.resource();
        let failed = |why: String| {
            let (version, kind) = (&resource.api_version, &resource.kind);
            ApiError::internal(format_args!("conversion webhook for {version}, Kind={kind} failed: {why}"))
        };
        let metadata: Vec<_> = objects.iter().map(|object| object["metadata"].clone()).collect();
        let mut request = json!({"desiredAPIVersion": resource.api_version});
        request["objects"] = objects.into();
        let endpoint = Endpoint::new(webhook, "conversionReviewVersions", TIMEOUT);
        let mut response = self
            .client
            .call(&endpoint, "apiextensions.k8s.io", "ConversionReview", request)
            .await
            .map_err(failed)?;
        if response["result"]["status"] != "Success" {
            return Err(failed(format!("it refused: {}", text(&response["result"]["message"]))));
        }
        let converted = match response["convertedObjects"].take() {
            Value::Array(converted) if converted.len() == metadata.len() => converted,
            _ => return Err(failed(format!("it did not return {} objects", metadata.len()))),
        };
        let accept = |(object, metadata)| accept(object, metadata, to).map_err(failed);
        converted.into_iter().zip(metadata).map(accept).collect()
    }
}

/// Of the metadata, a conversion may change only labels and annotations.
fn accept(mut object: Value, mut metadata: Value, to: &Served) -> Result<Value, String> {
    let resource = to.resource();
    if object["apiVersion"] != resource.api_version.as_str() || object["kind"] != resource.kind.as_str() {
        return Err("it returned another version or kind".into());
    }
    if ["name", "namespace", "uid"].iter().any(|it| text(&object["metadata"][it]) != text(&metadata[it])) {
        return Err("it changed an object's name, namespace or uid".into());
    }
    metadata.copy_from(&object["metadata"], "labels").copy_from(&object["metadata"], "annotations");
    object["metadata"] = metadata;
    to.schema.conform(&mut object).map_err(|error| error.to_string())?;
    Ok(object)
}

fn needs_webhook(object: &Object) -> bool {
    object.served().needs_webhook(&object.stored().api_version)
}
