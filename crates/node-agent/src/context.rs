//! What the agent's tasks share, and the writes that they make.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use flyball_api::{
    ApiError, Condition, Kind, Meta, ObjectKey, Uid,
    kinds::Service,
    proto::{CreateRequest, DeleteRequest, Deletion, PatchRequest, Target, WriteOptions, WriteResponse},
};
use flyball_client::{Backoff, Client};
use flyball_control_loop::{Clock, Note, Recorder, Subject};
use http::uri::Authority;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};

use crate::{
    Agent, csi::Csi, node, plan::Expulsion, pod::Pod, runtime::Runtime, supplies::Sources, worker::Handle,
};

/// The name under which Kubernetes' tools expect a node's events and fields.
const COMPONENT: &str = "kubelet";
const MOST_POD_WRITES_IN_FLIGHT: usize = 128;
const MOST_OTHER_WRITES_IN_FLIGHT: usize = 64;
pub const WRITE_RETRY: Backoff =
    Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(3) };

pub struct Context {
    pub client: Client,
    pub runtime: Arc<dyn Runtime>,
    pub clock: Clock,
    pub api_server: Option<Authority>,
    pub pods: Mutex<BTreeMap<Uid, Handle>>,
    /// What the agent says of its nodes.
    pub conditions: watch::Sender<Vec<Condition>>,
    pub services: Mutex<BTreeMap<ObjectKey, Arc<Service>>>,
    pub sources: Arc<Sources>,
    pub csi: Option<Arc<Csi>>,
    recorder: Recorder,
    pod_writes: Semaphore,
    /// Apart, so that a node's status never waits behind those of thousands of pods.
    other_writes: Semaphore,
}

impl Context {
    pub fn new(agent: &Agent) -> Self {
        Self {
            client: agent.client.clone(),
            runtime: agent.runtime.clone(),
            clock: agent.clock,
            api_server: agent.api_server.clone(),
            pods: Mutex::default(),
            conditions: watch::Sender::new(node::good_conditions()),
            services: Mutex::default(),
            sources: Arc::new(Sources::new(agent.client.clone())),
            csi: agent.csi.clone(),
            recorder: Recorder::spawn(agent.client.clone(), write_options(), agent.clock),
            pod_writes: Semaphore::new(MOST_POD_WRITES_IN_FLIGHT),
            other_writes: Semaphore::new(MOST_OTHER_WRITES_IN_FLIGHT),
        }
    }

    pub fn pod(&self, uid: &Uid) -> Option<Arc<Pod>> {
        self.pods.lock().get(uid).map(Handle::pod)
    }

    pub fn all_pods(&self) -> Vec<Arc<Pod>> {
        self.pods.lock().values().map(Handle::pod).collect()
    }

    /// Fails a pod at once. Its phase shows when its containers are dead.
    pub fn evict(&self, uid: &Uid, message: String) {
        if let Some(worker) = self.pods.lock().get(uid) {
            worker.expel(Expulsion { reason: Expulsion::EVICTED.into(), message });
        }
    }

    pub fn set_condition(&self, condition: Condition) {
        self.conditions.send_if_modified(|conditions| {
            let is_new = !conditions.contains(&condition);
            conditions.retain(|old| old.type_ != condition.type_);
            conditions.push(condition);
            is_new
        });
    }

    pub fn record(&self, subject: &Subject, note: Note) {
        self.recorder.record(COMPONENT, subject, note);
    }

    /// Waits for ever if there is no moment.
    pub async fn sleep_until(&self, moment: Option<Timestamp>) {
        let Some(moment) = moment else { return std::future::pending().await };
        tokio::time::sleep(moment.duration_since(self.clock.now()).try_into().unwrap_or(Duration::ZERO))
            .await;
    }

    pub async fn create(&self, target: Target, object: &Value) -> Result<WriteResponse, ApiError> {
        let _turn = self.other_writes.acquire().await;
        let request =
            CreateRequest { target: Some(target), json: object.to_string(), options: Some(write_options()) };
        self.client.create(request).await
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
        let _turn = self.turns::<K>().acquire().await;
        flyball_client::decode(&self.client.patch(request).await?.object.unwrap_or_default())
    }

    /// Removes this very object at once. It is no error if it is gone already.
    pub async fn delete<K: Kind>(&self, meta: &Meta) -> Result<(), ApiError> {
        let _turn = self.turns::<K>().acquire().await;
        let if_uid = Some(meta.uid.to_string());
        let request = DeleteRequest {
            target: Some(Target::new(K::resource(), &meta.key())),
            deletion: Some(Deletion { grace_period_seconds: Some(0), if_uid, ..Deletion::default() }),
            options: Some(WriteOptions { quiet: true, ..write_options() }),
        };
        match self.client.delete(request).await {
            Err(error) if !error.is_stale_view() => Err(error),
            _ => Ok(()),
        }
    }

    fn turns<K: Kind>(&self) -> &Semaphore {
        if K::resource().id == Pod::resource().id { &self.pod_writes } else { &self.other_writes }
    }
}

pub fn write_options() -> WriteOptions {
    WriteOptions { field_manager: COMPONENT.into(), ..WriteOptions::default() }
}
