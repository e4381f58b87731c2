//! A node's writes to the API server, and its events.

use std::time::Duration;

use flyball_api::{
    ApiError, Kind, Meta,
    proto::{CreateRequest, DeleteRequest, Deletion, PatchRequest, Target, WriteOptions, WriteResponse},
};
use flyball_client::{Backoff, Client};
use flyball_control_loop::{Clock, Note, Recorder, Subject};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::pod::Pod;

/// The name under which Kubernetes' tools expect a node's events and fields.
const COMPONENT: &str = "kubelet";
const MAX_POD_WRITES_IN_FLIGHT: usize = 128;
const MAX_OTHER_WRITES_IN_FLIGHT: usize = 64;
pub const WRITE_RETRY: Backoff =
    Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(3) };

/// Writes under the kubelet's name, with a limit on the writes that are in flight.
pub struct NodeClient {
    /// For reads and watches.
    pub api: Client,
    pub clock: Clock,
    recorder: Recorder,
    pod_writes: Semaphore,
    /// Separate, so that a node's status never waits behind those of thousands of pods.
    other_writes: Semaphore,
}

impl NodeClient {
    pub fn new(api: Client, clock: Clock) -> Self {
        Self {
            recorder: Recorder::spawn(api.clone(), write_options(), clock),
            pod_writes: Semaphore::new(MAX_POD_WRITES_IN_FLIGHT),
            other_writes: Semaphore::new(MAX_OTHER_WRITES_IN_FLIGHT),
            api,
            clock,
        }
    }

    pub fn record(&self, subject: &Subject, note: Note) {
        self.recorder.record(COMPONENT, subject, note);
    }

    pub async fn create(&self, target: Target, object: &Value) -> Result<WriteResponse, ApiError> {
        let _permit = self.other_writes.acquire().await;
        let request =
            CreateRequest { target: Some(target), json: object.to_string(), options: Some(write_options()) };
        self.api.create(request).await
    }

    /// Merges `patch` into an object that is still as it was seen, and returns the result.
    pub async fn patch<K: Kind>(&self, seen: &K, subresource: &str, mut patch: Value) -> Result<K, ApiError> {
        let meta = seen.meta();
        patch["metadata"]["uid"] = json!(meta.uid);
        patch["metadata"]["resourceVersion"] = json!(meta.revision);
        let request = PatchRequest {
            target: Some(Target::new(K::resource(), &meta.key()).subresource(subresource)),
            json: patch.to_string(),
            options: Some(write_options()),
            ..PatchRequest::default()
        };
        drop(patch);
        let _permit = self.write_limit::<K>().acquire().await;
        flyball_client::decode(&self.api.patch(request).await?.object.unwrap_or_default())
    }

    /// Removes this very object at once. It is no error if it is gone already.
    pub async fn delete<K: Kind>(&self, meta: &Meta) -> Result<(), ApiError> {
        let _permit = self.write_limit::<K>().acquire().await;
        let if_uid = Some(meta.uid.to_string());
        let request = DeleteRequest {
            target: Some(Target::new(K::resource(), &meta.key())),
            deletion: Some(Deletion { grace_period_seconds: Some(0), if_uid, ..Deletion::default() }),
            options: Some(WriteOptions { quiet: true, ..write_options() }),
        };
        match self.api.delete(request).await {
            Err(error) if !error.is_stale_view() => Err(error),
            _ => Ok(()),
        }
    }

    fn write_limit<K: Kind>(&self) -> &Semaphore {
        if K::resource().id == Pod::resource().id { &self.pod_writes } else { &self.other_writes }
    }
}

pub fn write_options() -> WriteOptions {
    WriteOptions { field_manager: COMPONENT.into(), ..WriteOptions::default() }
}
