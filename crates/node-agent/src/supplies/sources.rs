//! The single objects that pods use. Each is watched, once, for as long as any pod has read it, so a
//! change arrives at once and a container can restart while the API server is away.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use flyball_api::{FieldSelector, Kind, ObjectKey, ResourceId};
use flyball_client::Client;
use flyball_control_loop::{Informer, Interests};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet, time::timeout};

const PATIENCE: Duration = Duration::from_secs(5);

type Id = (ResourceId, ObjectKey);

#[derive(Clone)]
enum State {
    Unknown,
    Absent,
    Present(Arc<dyn Any + Send + Sync>),
}

pub struct Sources {
    client: Client,
    watched: Mutex<HashMap<Id, watch::Sender<State>>>,
}

impl Sources {
    pub fn new(client: Client) -> Self {
        Self { client, watched: Mutex::default() }
    }

    fn subscribe<K: Kind>(self: &Arc<Self>, id: &Id) -> watch::Receiver<State> {
        let follow = || {
            let state = watch::Sender::new(State::Unknown);
            tokio::spawn(self.clone().follow::<K>(id.clone(), state.clone()));
            state
        };
        self.watched.lock().entry(id.clone()).or_insert_with(follow).subscribe()
    }

    async fn follow<K: Kind>(self: Arc<Self>, id: Id, state: watch::Sender<State>) {
        let (key, mut interests) = (&id.1, Interests::default());
        interests.select::<K>(|all| {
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

/// One pod's view of the sources.
pub struct Reader {
    sources: Arc<Sources>,
    held: Mutex<BTreeMap<Id, watch::Receiver<State>>>,
    /// The tasks that pass each source's changes on.
    relays: Mutex<JoinSet<()>>,
    changes: watch::Sender<()>,
}

impl Reader {
    pub fn new(sources: Arc<Sources>) -> Self {
        Self { sources, held: Mutex::default(), relays: Mutex::default(), changes: watch::Sender::new(()) }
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
        let mut state = self.hold::<K>((K::resource().id.clone(), key.clone()));
        match timeout(PATIENCE, state.wait_for(|state| !matches!(state, State::Unknown))).await {
            Ok(Ok(state)) => {
                Ok(if let State::Present(object) = state.clone() { object.downcast().ok() } else { None })
            }
            _ => Err(anyhow!("cannot read {} from the API server", describe::<K>(&key))),
        }
    }

    fn hold<K: Kind>(&self, id: Id) -> watch::Receiver<State> {
        let subscribe = |id: &Id| {
            let state = self.sources.subscribe::<K>(id);
            let (mut source, changes) = (state.clone(), self.changes.clone());
            self.relays.lock().spawn(async move {
                while source.changed().await.is_ok() {
                    changes.send_replace(());
                }
            });
            state
        };
        self.held.lock().entry(id).or_insert_with_key(subscribe).clone()
    }
}

pub fn describe<K: Kind>(key: &ObjectKey) -> String {
    format!("{} {:?}", K::resource().kind.to_lowercase(), key.name)
}
