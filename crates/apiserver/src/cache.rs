//! The cluster in memory: a copy of the store that follows its feed and serves every read.
//!
//! The cache is always the cluster at exactly one revision, its registry of served kinds included. A write
//! is acknowledged only once the cache shows it, so no read is staler than a write that this server has
//! acknowledged. `read_barrier` extends that to the writes of other servers.
//!
//! One lock guards the state. Readers take persistent maps from under it, which costs nothing, and scan
//! and match only after they have released it.

mod contents;
mod delta;
mod feed;
mod filter;
mod list;
mod revocations;
mod scan;
mod state;
mod subscription;
mod undecided;
mod update;
mod usage;
mod watch;
mod watch_cache;
mod watchers;

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, ObjectKey, ResourceId, Revision, StatusCause};
use flyball_store::{Key, StoreError};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, SetOnce};
use tokio::time::timeout;

pub(crate) use self::filter::Filter;
use self::revocations::RevocationCounter;
pub(crate) use self::state::Hidden;
use self::state::State;
pub use self::usage::SizeLimit;
pub(crate) use self::usage::{Usage, memory_of};
pub use self::watch::{Change, ChangeKind, Part, Watch, WatchBatch};
pub use self::watch_cache::Retention;
use crate::{ChangeId, Object, Registry, Selection, Served, Stored};

/// How long a read waits for a revision that another API server may have handed out.
const REQUESTED_REVISION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    state: RwLock<State>,
    /// The state's revision, or nothing once the feed has ended.
    applied: Mutex<Option<Revision>>,
    /// Not a `watch` channel, which wakes its waiters in a random order that no simulation can replay.
    changed: Notify,
    /// Incremented while the state is locked, so whoever sees the new count then reads the revocation.
    revocations: RevocationCounter,
    failure: SetOnce<StoreError>,
}

impl Cache {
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
        Some(Object::new(served.clone(), self.stored(served.storage(), key)?))
    }

    pub(crate) fn stored(&self, resource: &ResourceId, key: &ObjectKey) -> Option<Arc<Stored>> {
        self.0.state.read().collections.get(resource)?.contents.get(key).cloned()
    }

    /// Nothing, for a resource that is not served or a field that it cannot select by.
    ///
    /// This does not yield, so a selector that a client has sent belongs in `list`.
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
        let matching = contents.scan(&filter.topic, &ObjectKey::default()).filter(|it| filter.matches(it));
        Ok(matching.map(|stored| filter.object(stored)).collect())
    }

    /// Rises whenever an object of `resource` changes.
    pub fn last_change(&self, resource: &ResourceId) -> Revision {
        let state = self.0.state.read();
        state.collections.get(resource).map_or(state.loaded_at, |it| it.watch_cache.last_change())
    }

    pub(crate) fn is_empty(&self, resource: &ResourceId) -> bool {
        self.0.state.read().contents(resource).is_empty()
    }

    /// The highest id of any record of the history.
    pub(crate) fn last_record(&self) -> ChangeId {
        self.0.state.read().last_record
    }

    pub(crate) fn hidden(&self, key: &str) -> Option<Hidden> {
        self.0.state.read().hidden.get(key).cloned()
    }

    pub(crate) fn hidden_under(&self, prefix: &str) -> Vec<(Key, Hidden)> {
        let hidden = self.0.state.read().hidden.clone();
        let under =
            hidden.range::<_, Key>(Key::from(prefix)..).take_while(|(key, _)| key.starts_with(prefix));
        under.map(|(key, hidden)| (key.clone(), hidden.clone())).collect()
    }

    pub(crate) fn revocations(&self) -> &RevocationCounter {
        &self.0.revocations
    }

    pub(crate) fn usage(&self) -> Usage {
        self.0.state.read().usage
    }

    /// There is no limit until this is called, so that a server can start on a store that is over it.
    pub fn set_size_limit(&self, limit: SizeLimit) {
        let mut state = self.0.state.write();
        state.usage.limit = limit;
        state.usage.report();
    }

    /// Checks `condition` after every commit, so it must be cheap, and such waits few.
    pub(crate) async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.0.changed.notified();
            if condition() {
                return;
            }
            changed.await;
        }
    }

    /// Waits for a revision that the store has reported, and which is therefore on its way.
    pub(crate) async fn wait_for(&self, revision: Revision) -> Result<(), ApiError> {
        let applied = || *self.0.applied.lock();
        self.wait_until(|| applied().is_none_or(|applied| applied >= revision)).await;
        let lost = || ApiError::new(ErrorReason::Timeout, "the API server has lost its store");
        applied().map(drop).ok_or_else(lost)
    }

    /// Waits a little for a revision that a client names, and which may never come. The refusal has the
    /// present revision, by which an informer knows that the store has gone back.
    pub(crate) async fn wait_for_requested(&self, revision: Revision) -> Result<(), ApiError> {
        timeout(REQUESTED_REVISION_TIMEOUT, self.wait_for(revision)).await.unwrap_or_else(|_| {
            let phrase = "Too large resource version";
            let cause = StatusCause {
                reason: "ResourceVersionTooLarge",
                message: phrase.into(),
                field: String::new(),
            };
            let current = self.revision();
            let message = format!("Timeout: {phrase}: {revision}, current: {current}");
            Err(ApiError::new(ErrorReason::Timeout, message)
                .with_status_cause(cause)
                .retry_after(1)
                .at(current))
        })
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
            return Err(watch_cache::expired(revision, state.skipped_to).at(state.loaded_at));
        }
        Ok(())
    }

    pub(crate) fn end_watches(&self) {
        let mut state = self.0.state.write();
        state.is_closing = true;
        state.watchers.wake_all();
    }
}
