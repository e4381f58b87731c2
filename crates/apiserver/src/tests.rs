//! The core's tests drive [`Api`] on a store in memory and on tokio's paused clock.

mod admission;
mod apply;
mod conditions;
mod custom;
mod elections;
mod formats;
mod history;
mod housekeeping;
pub mod https;
mod kinds;
mod modules;
mod pods;
mod policies;
mod quotas;
mod readable;
mod replicas;
mod revisions;
mod services;
mod size_limit;
mod watch_cache;
mod watches;
mod webhooks;
mod writes;

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, ObjectKey, Revision};
use flyball_store::{CommitError, Feed, MemoryStore, Snapshot, Store, StoreError, Transaction};
use futures::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::json::text;
use crate::*;

type Outcome = Result<Value, ApiError>;

/// A store whose answers take a millisecond, as if flushed, so that concurrent writes interleave.
#[derive(Default)]
struct SlowStore {
    memory: MemoryStore,
    commits: Mutex<usize>,
}

impl Store for SlowStore {
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<u64, CommitError>> {
        *self.commits.lock() += 1;
        let outcome = self.memory.commit(transaction);
        Box::pin(async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            outcome.await
        })
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        self.memory.subscribe()
    }
}

#[derive(Clone)]
struct Cluster {
    api: Api,
    store: Arc<SlowStore>,
    options: WriteOptions,
}

impl Cluster {
    async fn start() -> Self {
        Self::with(config()).await
    }

    async fn with(config: Config) -> Self {
        Self::on(Arc::default(), config).await
    }

    async fn on(store: Arc<SlowStore>, config: Config) -> Self {
        let api = Api::start(store.clone(), config).await.unwrap();
        Self { api, store, options: WriteOptions { field_manager: "test".into(), ..WriteOptions::default() } }
    }

    /// A new server on what the store holds now. As after a kill, the old one changes nothing more in it.
    async fn after_crash(&self, config: Config) -> Self {
        let (snapshot, _) = self.store.subscribe().await.unwrap();
        let store = SlowStore { memory: MemoryStore::from(snapshot), ..SlowStore::default() };
        Self::on(Arc::new(store), config).await
    }

    fn using(&self, change: impl FnOnce(&mut WriteOptions)) -> Self {
        let mut changed = self.clone();
        change(&mut changed.options);
        changed
    }

    /// `RESOURCE[@VERSION] [NAMESPACE/]NAME [SUBRESOURCE]`, where the namespace defaults to `default`.
    fn target(&self, path: &str) -> Target {
        let mut words = path.split(' ');
        let mut word = || words.next().unwrap_or_default();
        let (resource, name, subresource) = (word(), word(), word());
        let (resource, version) = resource.split_once('@').unwrap_or((resource, ""));
        let registry = self.api.registry();
        let is_namespaced = registry.find(&resource.into(), "").is_ok_and(|it| it.resource().is_namespaced());
        let (namespace, name) =
            name.split_once('/').unwrap_or((if is_namespaced { "default" } else { "" }, name));
        let target = Target::new(resource, ObjectKey::new(namespace, name)).subresource(subresource);
        Target { version: version.into(), ..target }
    }

    fn body(&self, path: &str, mut body: Value) -> Body {
        let name = self.target(path).key.name;
        if !name.is_empty() && body["metadata"]["name"].is_null() {
            body["metadata"]["name"] = name.as_str().into();
        }
        body.into()
    }

    async fn create(&self, path: &str, body: Value) -> Outcome {
        shown(self.api.create(&user(), self.target(path), self.body(path, body), self.options.clone()).await)
    }

    async fn replace(&self, path: &str, body: Value) -> Outcome {
        shown(self.api.replace(&user(), self.target(path), self.body(path, body), self.options.clone()).await)
    }

    async fn patch_as(&self, how: PatchType, path: &str, body: Value) -> Outcome {
        shown(self.api.patch(&user(), self.target(path), how, body.into(), self.options.clone()).await)
    }

    async fn patch(&self, path: &str, body: Value) -> Outcome {
        self.patch_as(PatchType::Merge, path, body).await
    }

    async fn delete_as(&self, path: &str, deletion: Deletion) -> Outcome {
        shown(self.api.delete(&user(), self.target(path), deletion, self.options.clone()).await)
    }

    async fn delete(&self, path: &str) -> Outcome {
        self.delete_as(path, Deletion::default()).await
    }

    async fn get(&self, path: &str) -> Outcome {
        Ok(self.api.get(&user(), &self.target(path), Revision::ZERO).await?.to_value(Detail::Full))
    }

    async fn watch(&self, selections: impl Into<Vec<Selection>>, start: WatchStart) -> Watch {
        self.api.watch(&user(), selections.into(), start, Progress::Never).await.unwrap()
    }

    fn revision(&self) -> Revision {
        self.api.cache().revision()
    }
}

/// Seeded, with a wall clock that follows tokio's.
fn config() -> Config {
    let (origin, start) = (Instant::now(), "2030-01-01T00:00:00Z".parse::<Timestamp>().unwrap());
    Config {
        clock: Arc::new(move || start + origin.elapsed()),
        random: fastrand::Rng::with_seed(7),
        ..Config::default()
    }
}

fn user() -> User {
    User { name: "tester".into(), ..User::default() }
}

fn shown(written: Result<Written, ApiError>) -> Outcome {
    Ok(written?.answer.to_value(Detail::Full))
}

#[track_caller]
fn refusal<T: std::fmt::Debug>(outcome: Result<T, ApiError>) -> ErrorReason {
    outcome.unwrap_err().reason
}

fn revision_of(object: &Value) -> Revision {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

fn pod(mut spec: Value) -> Value {
    if spec["containers"].is_null() {
        spec["containers"] = json!([{"name": "main", "image": "app:1"}]);
    }
    json!({"spec": spec})
}

/// Lets `seconds` pass. With the clock paused, that also lets every task run until it has to wait.
async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

/// The outcome of `future`, unless nothing is going to bring it about within a second.
async fn soon<T>(future: impl Future<Output = T>) -> Option<T> {
    tokio::time::timeout(Duration::from_secs(1), future).await.ok()
}
