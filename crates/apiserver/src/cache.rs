//! The cluster in memory: a copy of the store that follows its feed and serves every read.
//!
//! The cache is always the cluster at exactly one revision, its registry of served kinds included. A write
//! is acknowledged only once the cache shows it, so no read is staler than a write that this server has
//! acknowledged. `following` extends that to the writes of other servers.

mod audience;
mod contents;
mod filter;
mod history;
mod list;
mod news;
mod scope;
mod state;
mod update;
mod watch;

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, Cause, ErrorReason, ObjectKey, ResourceId, Revision};
use flyball_store::{Commit, Feed, Key, Snapshot, StoreError};
use futures::StreamExt;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::warn;

use self::filter::Filter;
use self::state::State;
pub(crate) use self::state::{Hidden, Retention};
use self::update::{Unreadable, Update};
pub use self::watch::{Batch, Change, ChangeKind, Part, Watch};
use crate::revocation::RevocationCounter;
use crate::{Object, Registry, Selection, Served, layout};

/// How long a read waits for a revision that another API server may have handed out.
const CATCH_UP: Duration = Duration::from_secs(3);
/// The most commits applied under one hold of the lock.
const COMMITS_AT_ONCE: usize = 128;

#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    state: RwLock<State>,
    /// The state's revision, or nothing once the feed has ended.
    reached: Mutex<Option<Revision>>,
    /// Not a `watch` channel, which wakes its waiters in a random order that no simulation can replay.
    moved: Notify,
    /// Moves while the state is locked, so whoever sees it move then reads the revocation.
    revocations: RevocationCounter,
}

impl Cache {
    pub(crate) fn load(
        snapshot: Snapshot,
        registry: Registry,
        retention: Retention,
    ) -> Result<Self, Unreadable> {
        let state = State::load(snapshot, registry, retention)?;
        let reached = Mutex::new(Some(state.revision));
        let (moved, revocations) = Default::default();
        let cache = Self(Arc::new(Shared { state: RwLock::new(state), reached, moved, revocations }));
        if !cache.hidden_under(layout::REVOCATIONS).is_empty() {
            cache.0.revocations.increment();
        }
        Ok(cache)
    }

    /// Applies the feed until it ends. The only timer is the one that trims history, while there is any.
    pub(crate) async fn follow(&self, feed: Feed) -> StoreError {
        let mut feed = feed.ready_chunks(COMMITS_AT_ONCE);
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

    /// Starts over from a later snapshot, which no watch can follow into.
    pub(crate) fn reload(&self, snapshot: Snapshot, registry: Registry) -> Result<(), Unreadable> {
        let retention = self.0.state.read().retention;
        let loaded = State::load(snapshot, registry, retention)?;
        let mut state = self.0.state.write();
        state.replace_with(loaded);
        self.0.revocations.increment();
        self.announce(Some(state.revision));
        Ok(())
    }

    /// The store skips from the loaded revision to `next`. One in between is from a state that was lost.
    pub(crate) fn expire_until(&self, next: Revision) {
        self.0.state.write().skipped_to = next;
    }

    /// Refuses to go on from a revision that the store has skipped. The refusal has the revision that the store
    /// went back to.
    fn check_not_skipped(&self, revision: Revision) -> Result<(), ApiError> {
        let state = self.0.state.read();
        if state.loaded_at < revision && revision < state.skipped_to {
            return Err(history::expired(revision, state.skipped_to).at(state.loaded_at));
        }
        Ok(())
    }

    /// Fails every watch, and whoever waits for a revision.
    pub(crate) fn abandon(&self) {
        self.announce(None);
        self.end_watches();
    }

    fn apply(&self, commits: Vec<Result<Commit, StoreError>>) -> Result<(), StoreError> {
        let (mut registry, mut updates, mut is_cut_off) = (self.registry(), Vec::new(), false);
        for commit in commits {
            if let Err(error @ StoreError::Unreachable(_)) = commit {
                warn!(%error, "ending the watches, so that their clients turn to another server");
                is_cut_off = true;
                continue;
            }
            updates.push(
                Update::prepare(commit?, &mut registry).map_err(|it| StoreError::Failed(Arc::new(it)))?,
            );
        }
        let mut state = self.0.state.write();
        if updates.iter().any(Update::revokes) {
            self.0.revocations.increment();
        }
        updates.into_iter().for_each(|update| state.apply(update));
        if is_cut_off {
            state.interrupt_watches();
        }
        state.audience.announce_progress();
        self.announce(Some(state.revision));
        Ok(())
    }

    fn announce(&self, reached: Option<Revision>) {
        *self.0.reached.lock() = reached;
        self.0.moved.notify_waiters();
    }

    pub(crate) fn end_watches(&self) {
        let mut state = self.0.state.write();
        state.is_closing = true;
        state.audience.wake_all();
    }

    pub fn revision(&self) -> Revision {
        self.0.state.read().revision
    }

    pub fn registry(&self) -> Arc<Registry> {
        self.0.state.read().registry().clone()
    }

    /// In the resource's preferred version.
    pub fn get(&self, resource: &ResourceId, key: &ObjectKey) -> Option<Object> {
        let served = self.registry().find(resource, "").ok()?.clone();
        self.get_as(&served, key)
    }

    pub(crate) fn get_as(&self, served: &Arc<Served>, key: &ObjectKey) -> Option<Object> {
        let stored = self.0.state.read().contents(served.storage()).get(key)?.clone();
        Some(Object::new(served.clone(), stored))
    }

    /// Nothing, for a resource that is not served or a field that it cannot select by.
    pub fn select(&self, selection: &Selection) -> Vec<Object> {
        let served = self.registry().find(&selection.resource, &selection.version).cloned();
        served.and_then(|served| self.select_as(served, selection)).unwrap_or_default()
    }

    pub(crate) fn select_as(
        &self,
        served: Arc<Served>,
        selection: &Selection,
    ) -> Result<Vec<Object>, ApiError> {
        let filter = Filter::new(served, selection)?;
        let contents = self.0.state.read().contents(filter.served.storage());
        Ok(filter.scan(&contents, &ObjectKey::default()).collect())
    }

    /// Moves whenever an object of `resource` changes.
    pub fn last_change(&self, resource: &ResourceId) -> Revision {
        let state = self.0.state.read();
        state.tables.get(resource).map_or(state.loaded_at, |table| table.history.last_change())
    }

    pub(crate) fn last_record(&self) -> Revision {
        self.0.state.read().last_record
    }

    pub(crate) fn hidden(&self, key: &str) -> Option<Hidden> {
        self.0.state.read().hidden.get(key).cloned()
    }

    pub(crate) fn revocations(&self) -> &RevocationCounter {
        &self.0.revocations
    }

    pub(crate) fn hidden_under(&self, prefix: &str) -> Vec<(Key, Hidden)> {
        let state = self.0.state.read();
        let under = state.hidden.range(Key::from(prefix)..).take_while(|(key, _)| key.starts_with(prefix));
        under.map(|(key, hidden)| (key.clone(), hidden.clone())).collect()
    }

    pub(crate) fn is_empty(&self, resource: &ResourceId) -> bool {
        self.0.state.read().contents(resource).is_empty()
    }

    /// Checks `condition` after every commit, so it must be cheap, and such waits few.
    pub(crate) async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let moved = self.0.moved.notified();
            if condition() {
                return;
            }
            moved.await;
        }
    }

    /// Waits for a revision that the store has reported, and which is therefore on its way.
    pub(crate) async fn reach(&self, revision: Revision) -> Result<(), ApiError> {
        let reached = || *self.0.reached.lock();
        self.until(|| reached().is_none_or(|reached| reached >= revision)).await;
        let lost = || ApiError::new(ErrorReason::Timeout, "the API server has lost its store");
        reached().map(drop).ok_or_else(lost)
    }

    /// Waits a little for a revision that a client names, and which may never come. The refusal has the
    /// present revision, by which an informer knows that the store has gone back.
    pub(crate) async fn catch_up(&self, revision: Revision) -> Result<(), ApiError> {
        timeout(CATCH_UP, self.reach(revision)).await.unwrap_or_else(|_| {
            let phrase = "Too large resource version";
            let cause =
                Cause { reason: "ResourceVersionTooLarge", message: phrase.into(), field: String::new() };
            let current = self.revision();
            let message = format!("Timeout: {phrase}: {revision}, current: {current}");
            Err(ApiError::new(ErrorReason::Timeout, message).with_cause(cause).retry_after(1).at(current))
        })
    }
}
