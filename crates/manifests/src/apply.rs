//! Server-side apply of several manifests, after every one has passed a dry run.
//!
//! Two things cannot be tried beforehand, and are checked when they are written: objects whose
//! CustomResourceDefinition comes with them, and permission, which an earlier object may supply.

pub mod exports;

use std::{collections::HashSet, time::Duration};

use anyhow::{Context, Result, anyhow};
use flyball_api::{
    ApiError, ErrorCause, ErrorReason, Kind, ObjectKey, Resource, ResourceId,
    kinds::Namespace,
    proto::{CreateRequest, PatchRequest, Target, WriteOptions, WriteResponse, patch_request},
};
use futures::{StreamExt, stream};
use serde_json::Value;

use crate::{Manifest, Session, diff};

pub static DEFINITIONS: Resource = Resource::new(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "customresourcedefinitions.apiextensions.k8s.io",
    flyball_api::Scope::Cluster,
);
const MAX_CONCURRENT_REQUESTS: usize = 16;
const ESTABLISH_TIMEOUT: Duration = Duration::from_secs(30);
/// The field manager, unless the user names another.
pub const DEFAULT_FIELD_MANAGER: &str = "flyball";

pub struct Options {
    pub field_manager: String,
    /// Takes over the fields that another manager owns.
    pub force_conflicts: bool,
}

/// Manifests that are applied together.
pub struct Batch {
    pub session: Session,
    /// In the order in which they are written.
    pub manifests: Vec<Manifest>,
    /// The resources whose definitions are in the batch.
    defined: HashSet<ResourceId>,
    /// The namespaces that are in the batch.
    namespaces: HashSet<String>,
    options: Options,
}

/// The result of a dry run that does not stop the batch.
pub enum DryRun {
    Passed(WriteResponse),
    /// An earlier object may change that.
    Forbidden(ApiError),
    /// Its definition or its namespace is yet to be written.
    Deferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    Created,
    Configured,
    Unchanged,
}

impl Batch {
    pub fn new(mut session: Session, mut manifests: Vec<Manifest>, options: Options) -> Self {
        manifests.sort_by_key(|it| !it.is_a(&DEFINITIONS) && !it.is_a(Namespace::resource()));
        let definitions = manifests.iter().filter(|manifest| manifest.is_a(&DEFINITIONS));
        let defined =
            definitions.map(|definition| session.catalog.add_definition(&definition.object)).collect();
        let namespaces = manifests.iter().filter(|it| it.is_a(Namespace::resource()));
        let namespaces = namespaces.map(|namespace| namespace.name().into()).collect();
        Self { session, manifests, defined, namespaces, options }
    }

    pub fn locate(&self, manifest: &Manifest) -> Result<(Resource, ObjectKey)> {
        manifest.locate(&self.session)
    }

    /// Tries each manifest in a dry run. After one error, none of them may be written.
    pub async fn check_all(&self) -> Vec<Result<DryRun>> {
        let checks =
            self.manifests.iter().enumerate().map(|(index, manifest)| self.check(manifest, index > 0));
        stream::iter(checks).buffered(MAX_CONCURRENT_REQUESTS).collect().await
    }

    pub async fn check(&self, manifest: &Manifest, follows_others: bool) -> Result<DryRun> {
        let (resource, key) = self.locate(manifest)?;
        if self.defined.contains(&resource.id) {
            return Ok(DryRun::Deferred);
        }
        match self.session.client.patch(self.request(manifest, &resource, &key, true)).await {
            Ok(reply) => Ok(DryRun::Passed(reply)),
            Err(error) if error.reason == ErrorReason::Forbidden && follows_others => {
                Ok(DryRun::Forbidden(error))
            }
            Err(error) if error.cause == Some(ErrorCause::ResourceNotServed) => {
                Err(self.session.catalog.unserved(&resource.api_version, &resource.kind))
            }
            Err(error)
                if error.reason == ErrorReason::NotFound && self.namespaces.contains(&*key.namespace) =>
            {
                self.check_in_default_namespace(manifest, &resource, &key).await.map(|()| DryRun::Deferred)
            }
            Err(error) => Err(explain(error, &resource)),
        }
    }

    /// Tries an object whose namespace is yet to be made in one that always exists.
    async fn check_in_default_namespace(
        &self,
        manifest: &Manifest,
        resource: &Resource,
        key: &ObjectKey,
    ) -> Result<()> {
        let key = ObjectKey::new("default", key.name.clone());
        let target = Some(Target::new(resource, &key));
        let request = CreateRequest { target, json: body(manifest, &key), options: self.write_options(true) };
        match self.session.client.create(request).await {
            Ok(_) => Ok(()),
            Err(error) if matches!(error.reason, ErrorReason::AlreadyExists | ErrorReason::Forbidden) => {
                Ok(())
            }
            Err(error) => Err(explain(error, resource)),
        }
    }

    /// Applies one manifest. A CustomResourceDefinition is also waited for, until it is established.
    pub async fn write(&self, manifest: &Manifest, warnings: &mut Vec<String>) -> Result<Applied> {
        let (resource, key) = self.locate(manifest)?;
        let manifest = &exports::with_owners(&self.session, &key, manifest, warnings).await?;
        let before = self.session.find(&resource, &key).await?;
        let reply = self.session.client.patch(self.request(manifest, &resource, &key, false)).await;
        let reply = reply.map_err(|error| explain(error, &resource))?;
        warnings.extend(reply.warnings.iter().map(|warning| format!("{manifest}: {warning}")));
        let after: Value = serde_json::from_str(&reply.object.unwrap_or_default().json)?;
        if manifest.is_a(&DEFINITIONS) {
            let established = self.session.wait_for(&resource, &key, |it| it.is_some_and(is_established));
            let in_time = tokio::time::timeout(ESTABLISH_TIMEOUT, established).await;
            in_time.context("it was written, but is not established; its status.conditions say why")??;
        }
        Ok(match before {
            None => Applied::Created,
            Some(before) if diff::between(&before, &after).is_empty() => Applied::Unchanged,
            Some(_) => Applied::Configured,
        })
    }

    pub fn request(
        &self,
        manifest: &Manifest,
        resource: &Resource,
        key: &ObjectKey,
        dry_run: bool,
    ) -> PatchRequest {
        PatchRequest {
            target: Some(Target::new(resource, key)),
            r#type: patch_request::Type::Apply.into(),
            json: body(manifest, key),
            force: self.options.force_conflicts,
            options: self.write_options(dry_run),
        }
    }

    fn write_options(&self, dry_run: bool) -> Option<WriteOptions> {
        let field_manager = self.options.field_manager.clone();
        Some(WriteOptions { field_manager, strict: true, dry_run, ..Default::default() })
    }
}

/// The manifest as it is sent to `key`. An exported object has `managedFields`, which apply refuses.
fn body(manifest: &Manifest, key: &ObjectKey) -> String {
    let mut object = manifest.object.clone();
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|field, _| field != "namespace" && field != "managedFields");
    }
    if !key.namespace.is_empty() {
        object["metadata"]["namespace"] = key.namespace.as_str().into();
    }
    object.to_string()
}

pub fn is_established(definition: &Value) -> bool {
    let mut conditions = definition["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Established" && condition["status"] == "True")
}

/// Adds advice to the server's message.
pub fn explain(error: ApiError, resource: &Resource) -> anyhow::Error {
    match error.cause {
        Some(ErrorCause::FieldManagerConflict) => {
            anyhow!("{error}\n--force-conflicts takes these fields over")
        }
        Some(ErrorCause::ResourceNotServed) => {
            anyhow!("the cluster does not serve {} in {}", resource.kind, resource.api_version)
        }
        _ => error.into(),
    }
}
