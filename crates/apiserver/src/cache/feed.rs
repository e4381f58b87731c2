//! Loading the cache from the store, and keeping it up to date until the store fails.

use std::sync::{Arc, Weak};
use std::{io, time::Duration};

use flyball_api::{ApiError, ErrorReason, Revision};
use flyball_store::{Commit, Feed, Store, StoreError};
use futures::StreamExt;
use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::state::State;
use super::update::Update;
use super::{Cache, Retention, Shared};
use crate::{Registry, layout};

/// The most commits that are applied under one hold of the lock.
const MAX_COMMITS_PER_LOCK: usize = 128;
const RELOAD_RETRY_INTERVAL: Duration = Duration::from_secs(1);

impl Cache {
    /// Loads the store, and spawns the task that follows it. `builtin` is the registry without custom kinds.
    pub(crate) async fn start(
        store: &Arc<dyn Store>,
        builtin: Registry,
        retention: Retention,
    ) -> Result<Self, ApiError> {
        let (snapshot, feed) = store.subscribe().await.map_err(ApiError::internal)?;
        let state = State::load(snapshot, builtin.clone(), retention).map_err(ApiError::internal)?;
        let applied = Mutex::new(Some(state.revision));
        let (changed, revocations, failure) = Default::default();
        let cache =
            Self(Arc::new(Shared { state: RwLock::new(state), applied, changed, revocations, failure }));
        if !cache.hidden_under(layout::REVOCATIONS).is_empty() {
            cache.0.revocations.increment();
        }
        // The feed ends with the store, which this task must therefore not hold.
        tokio::spawn(cache.clone().follow(feed, Arc::downgrade(store), builtin));
        Ok(cache)
    }

    /// Resolves when the store can no longer be followed, after which the daemon should exit.
    pub async fn failure(&self) -> StoreError {
        self.0.failure.wait().await.clone()
    }

    /// Fails the cache if the store has answered from before `cached`, the cache's revision when it was asked.
    pub(crate) fn check_store_not_behind(
        &self,
        answered: Revision,
        cached: Revision,
    ) -> Result<(), ApiError> {
        if answered >= cached {
            return Ok(());
        }
        self.fail(store_went_back());
        Err(ApiError::new(ErrorReason::Timeout, store_went_back()))
    }

    async fn follow(self, mut feed: Feed, store: Weak<dyn Store>, builtin: Registry) {
        let failure = loop {
            match self.apply_feed(feed).await {
                StoreError::Compacted => warn!("too far behind the store to follow it; loading it afresh"),
                failure => break failure,
            }
            match self.reload(&store, &builtin).await {
                Ok(next) => feed = next,
                Err(failure) => break failure,
            }
        };
        self.fail(failure);
    }

    /// Returns why the feed ended. The only timer sweeps the watch cache, and runs while that holds anything.
    async fn apply_feed(&self, feed: Feed) -> StoreError {
        let mut feed = feed.ready_chunks(MAX_COMMITS_PER_LOCK);
        let period = self.0.state.read().retention.sweep_period();
        let mut sweep = None;
        loop {
            tokio::select! {
                biased;
                () = async { sleep_until(sweep.unwrap_or_else(Instant::now)).await }, if sweep.is_some() => {
                    sweep = self.0.state.write().sweep().then(|| Instant::now() + period);
                }
                commits = feed.next() => {
                    let Some(commits) = commits else { break StoreError::Closed };
                    if let Err(failure) = self.apply(commits) {
                        break failure;
                    }
                    sweep.get_or_insert_with(|| Instant::now() + period);
                }
            }
        }
    }

    fn apply(&self, commits: Vec<Result<Commit, StoreError>>) -> Result<(), StoreError> {
        let (mut registry, mut updates, mut is_cut_off) = (self.registry(), Vec::new(), false);
        for commit in commits {
            if let Err(error @ StoreError::Unreachable(_)) = commit {
                warn!(%error, "ending the watches, so that their clients turn to another server");
                is_cut_off = true;
                continue;
            }
            updates.push(Update::prepare(commit?, &mut registry)?);
        }
        let mut state = self.0.state.write();
        if updates.iter().any(Update::revokes) {
            self.0.revocations.increment();
        }
        state.apply(updates);
        if is_cut_off {
            state.interrupt_watches();
        }
        self.set_applied(Some(state.revision));
        Ok(())
    }

    /// Starts over from a later snapshot, which no watch can follow into.
    async fn reload(&self, store: &Weak<dyn Store>, builtin: &Registry) -> Result<Feed, StoreError> {
        let (snapshot, feed) = loop {
            let subscription = store.upgrade().ok_or(StoreError::Closed)?.subscribe();
            match subscription.await {
                Err(error @ (StoreError::Unreachable(_) | StoreError::Compacted)) => {
                    warn!(%error, "cannot load the store for now");
                    sleep(RELOAD_RETRY_INTERVAL).await;
                }
                outcome => break outcome?,
            }
        };
        if snapshot.revision < self.revision().0 {
            return Err(store_went_back());
        }
        let retention = self.0.state.read().retention;
        let loaded = State::load(snapshot, builtin.clone(), retention)?;
        let mut state = self.0.state.write();
        state.replace_with(loaded);
        self.0.revocations.increment();
        self.set_applied(Some(state.revision));
        Ok(feed)
    }

    /// Ends every watch, and fails whoever waits for a revision.
    fn fail(&self, failure: StoreError) {
        // Only the first failure is reported.
        let _ = self.0.failure.set(failure);
        self.set_applied(None);
        self.end_watches();
    }

    fn set_applied(&self, revision: Option<Revision>) {
        *self.0.applied.lock() = revision;
        self.0.changed.notify_waiters();
    }
}

/// The server exits on this, and the next to start renumbers the store.
fn store_went_back() -> StoreError {
    StoreError::Failed(Arc::new(io::Error::other("it was put back to an earlier state")))
}
