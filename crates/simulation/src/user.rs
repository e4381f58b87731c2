//! The user of a simulated cluster, and the edits that a workload can have them make.

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_client::{Backoff, Client};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{Object, Propagation, state::text, world::World};

/// Together these outlast many restarts of the API server in a row.
const ATTEMPTS: u32 = 300;
const RETRY: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(200) };

/// One request from the user, who is an administrator.
#[derive(Clone, Debug)]
pub struct Edit(Request);

#[derive(Clone, Debug)]
enum Request {
    Create(Value),
    Replace(proto::Target, Value),
    Patch(proto::Target, Value),
    Delete(proto::Target, Propagation),
    Evict(proto::Target),
}

impl Edit {
    /// Creates an object from its manifest. One that needs a namespace and names none goes into `default`.
    pub fn create(object: Value) -> Self {
        Self(Request::Create(object))
    }

    /// Puts a manifest in the place of whatever has this object's name by then.
    pub fn replace(object: &Object, manifest: Value) -> Self {
        Self(Request::Replace(target_of(object), manifest))
    }

    /// Sends a JSON merge patch to whatever has this object's name by then.
    pub fn patch(object: &Object, patch: Value) -> Self {
        Self(Request::Patch(target_of(object), patch))
    }

    pub fn delete(object: &Object, propagation: Propagation) -> Self {
        Self(Request::Delete(target_of(object), propagation))
    }

    /// Deletes a pod if its PodDisruptionBudget allows it.
    pub fn evict(pod: &Object) -> Self {
        Self(Request::Evict(target_of(pod).subresource("eviction")))
    }

    /// Whether `error` says that the edit itself is wrong, and not that the cluster's state has changed.
    pub(crate) fn is_at_fault(&self, error: &ApiError) -> bool {
        matches!(error.reason, ErrorReason::BadRequest | ErrorReason::Invalid)
            || (error.reason == ErrorReason::NotFound && matches!(self.0, Request::Create(_)))
    }
}

fn target_of(object: &Object) -> proto::Target {
    proto::Target {
        resource: object.resource.to_string(),
        namespace: object.meta.namespace.to_string(),
        name: object.meta.name.to_string(),
        ..proto::Target::default()
    }
}

pub(crate) struct User {
    world: Arc<World>,
    client: Client,
}

impl User {
    pub fn new(world: Arc<World>) -> Self {
        Self { client: world.user(), world }
    }

    /// Tries again for a while if the API server is away, or does not serve the kind yet.
    pub async fn make(&self, edit: &Edit) -> Result<(), ApiError> {
        for failures in 1..ATTEMPTS {
            match self.send(edit).await {
                Err(error) if error.is_outcome_unknown() => sleep(RETRY.after(failures)).await,
                answer => return answer,
            }
        }
        self.send(edit).await.map_err(|error| ApiError { reason: ErrorReason::BadRequest, ..error })
    }

    async fn send(&self, Edit(request): &Edit) -> Result<(), ApiError> {
        let (client, options) =
            (&self.client, Some(proto::WriteOptions { quiet: true, ..Default::default() }));
        let answer = match request.clone() {
            Request::Create(object) => {
                let target = Some(self.collection_for(&object)?);
                client.create(proto::CreateRequest { target, json: object.to_string(), options }).await
            }
            Request::Replace(target, manifest) => {
                let (target, json) = (Some(target), manifest.to_string());
                client.replace(proto::ReplaceRequest { target, json, options }).await
            }
            Request::Patch(target, patch) => {
                let (target, json) = (Some(target), patch.to_string());
                client.patch(proto::PatchRequest { target, json, options, ..Default::default() }).await
            }
            Request::Delete(target, propagation) => {
                let deletion =
                    Some(proto::Deletion { propagation: propagation.into(), ..Default::default() });
                client.delete(proto::DeleteRequest { target: Some(target), deletion, options }).await
            }
            Request::Evict(target) => {
                let eviction =
                    json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": target.name}});
                client
                    .create(proto::CreateRequest {
                        target: Some(target),
                        json: eviction.to_string(),
                        options,
                    })
                    .await
            }
        };
        answer.map(drop)
    }

    fn collection_for(&self, object: &Value) -> Result<proto::Target, ApiError> {
        let (api_version, kind) = (text(&object["apiVersion"]), text(&object["kind"]));
        let resource = self.world.resource_of(api_version, kind).ok_or_else(|| {
            ApiError::new(ErrorReason::Unreachable, format_args!("no API server serves {api_version} {kind}"))
        })?;
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        let key = flyball_api::ObjectKey::new(if resource.is_namespaced() { namespace } else { "" }, "");
        Ok(proto::Target::new(&resource, &key))
    }
}
