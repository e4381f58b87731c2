//! A cache of the ConfigMaps, Secrets, claims and volumes that pods use. Each object has one watch, for as long as
//! a pod that has read it remains. So a change arrives at once, and a container can restart while the API server is
//! down.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use flyball_api::{
    FieldSelector, Kind, ObjectKey, ResourceId,
    kinds::{ConfigMap, Secret},
};
use flyball_client::Client;
use flyball_control_loop::{Informer, Interests};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet, time::timeout};

const READ_TIMEOUT: Duration = Duration::from_secs(5);

type Id = (ResourceId, ObjectKey);

#[derive(Clone)]
enum State {
    Unknown,
    Absent,
    Present(Arc<dyn Any + Send + Sync>),
}

pub struct ObjectCache {
    client: Client,
    watched: Mutex<HashMap<Id, watch::Sender<State>>>,
}

impl ObjectCache {
    pub fn new(client: Client) -> Self {
        Self { client, watched: Mutex::default() }
    }

    fn subscribe<K: Kind>(self: &Arc<Self>, id: &Id) -> watch::Receiver<State> {
        let run_watch = || {
            let state = watch::Sender::new(State::Unknown);
            tokio::spawn(self.clone().run_watch::<K>(id.clone(), state.clone()));
            state
        };
        self.watched.lock().entry(id.clone()).or_insert_with(run_watch).subscribe()
    }

    async fn run_watch<K: Kind>(self: Arc<Self>, id: Id, state: watch::Sender<State>) {
        let (key, mut interests) = (&id.1, Interests::default());
        // A node may read an object only while one of its pods names it, and hears of a pod's end a moment late.
        interests.expect_refusals().select::<K>(|all| {
            all.namespace(&key.namespace).fields(FieldSelector::equal("metadata.name", &key.name))
        });
        let mut informer = Informer::new(&self.client, interests);
        loop {
            tokio::select! {
                biased;
                () = state.closed() => {
                    // Subscribing takes the same lock, so nobody joins a watch that is ending.
                    let mut watched = self.watched.lock();
                    if state.is_closed() {
                        watched.remove(&id);
                        return;
                    }
                }
                changes = informer.next() => if !changes.is_empty() || matches!(*state.borrow(), State::Unknown) {
                    let object = informer.snapshot().get::<K>(key).cloned();
                    state.send_replace(object.map_or(State::Absent, |object| State::Present(Arc::new(object))));
                },
            }
        }
    }
}

/// Reads objects for one pod, and keeps them watched until it is dropped.
pub struct ObjectReader {
    cache: Arc<ObjectCache>,
    subscriptions: Mutex<BTreeMap<Id, watch::Receiver<State>>>,
    /// The tasks that forward each object's changes to `changes`.
    forwarders: Mutex<JoinSet<()>>,
    changes: watch::Sender<()>,
}

impl ObjectReader {
    pub fn new(cache: Arc<ObjectCache>) -> Self {
        Self {
            cache,
            subscriptions: Mutex::default(),
            forwarders: Mutex::default(),
            changes: watch::Sender::new(()),
        }
    }

    /// Signals each change to anything that has been read.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub async fn require<K: Kind>(&self, key: ObjectKey) -> anyhow::Result<Arc<K>> {
        self.read(key.clone()).await?.with_context(|| format!("{} not found", describe::<K>(&key)))
    }

    /// An absent object is an error unless it is optional.
    pub async fn find<K: Kind>(&self, key: ObjectKey, optional: bool) -> anyhow::Result<Option<Arc<K>>> {
        if optional { self.read(key).await } else { self.require(key).await.map(Some) }
    }

    async fn read<K: Kind>(&self, key: ObjectKey) -> anyhow::Result<Option<Arc<K>>> {
        let mut state = self.subscription::<K>((K::resource().id.clone(), key.clone()));
        match timeout(READ_TIMEOUT, state.wait_for(|state| !matches!(state, State::Unknown))).await {
            Ok(Ok(state)) => {
                Ok(if let State::Present(object) = state.clone() { object.downcast().ok() } else { None })
            }
            _ => Err(anyhow!("cannot read {} from the API server", describe::<K>(&key))),
        }
    }

    fn subscription<K: Kind>(&self, id: Id) -> watch::Receiver<State> {
        let subscribe = |id: &Id| {
            let state = self.cache.subscribe::<K>(id);
            let (mut source, changes) = (state.clone(), self.changes.clone());
            self.forwarders.lock().spawn(async move {
                while source.changed().await.is_ok() {
                    changes.send_replace(());
                }
            });
            state
        };
        self.subscriptions.lock().entry(id).or_insert_with_key(subscribe).clone()
    }
}

pub fn describe<K: Kind>(key: &ObjectKey) -> String {
    format!("{} {:?}", K::resource().kind.to_lowercase(), key.name)
}

/// A ConfigMap or a Secret.
pub trait KeyValues: Kind {
    fn value(&self, key: &str) -> Option<&[u8]>;
    fn variables(&self) -> impl Iterator<Item = (&String, &[u8])>;

    fn files(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.variables()
    }
}

impl KeyValues for ConfigMap {
    fn value(&self, key: &str) -> Option<&[u8]> {
        self.data.get(key).map(String::as_bytes).or_else(|| Some(&self.binary_data.get(key)?.0))
    }

    fn variables(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.data.iter().map(|(key, text)| (key, text.as_bytes()))
    }

    fn files(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.variables().chain(self.binary_data.iter().map(|(key, bytes)| (key, &*bytes.0)))
    }
}

impl KeyValues for Secret {
    fn value(&self, key: &str) -> Option<&[u8]> {
        Some(&self.data.get(key)?.0)
    }

    fn variables(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.data.iter().map(|(key, bytes)| (key, &*bytes.0))
    }
}
