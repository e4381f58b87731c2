//! Keeping the cache in step with a store that other API servers write to as well.
//!
//! Before a request is served, the store is asked for its revision and the cache waits to show that. So no
//! answer, be it a read or a refusal, is staler than a write that any server had acknowledged.

use std::{
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use flyball_api::{ApiError, ErrorReason, Revision};
use flyball_store::{CommitError, Feed, Store, StoreError, Transaction};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{Api, Cache, Registry};

/// Long enough for etcd to elect a leader, and for the store to leave a frozen member.
const REFRESH_PATIENCE: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);

impl Api {
    /// Returns once the cache shows every write that was acknowledged before the call, by whichever server.
    /// With a store that is not shared, it always does.
    pub async fn refresh(&self) -> Result<(), ApiError> {
        if !self.0.store.is_shared() {
            return Ok(());
        }
        let refresh = async {
            let shown = self.cache().revision();
            let latest = self.0.revision_checks.latest(&*self.0.store).await.map_err(|it| it.to_string())?;
            self.check_not_behind(latest, shown).map_err(|error| error.message)?;
            self.cache().reach(latest).await.map_err(|error| error.message)
        };
        let outcome = timeout(REFRESH_PATIENCE, refresh).await;
        let outcome = outcome.unwrap_or_else(|_| Err("the API server has fallen behind its store".into()));
        outcome.map_err(|why| ApiError::new(ErrorReason::ServiceUnavailable, why).retry_after(1))
    }
}

/// One check is under way at a time, and all who arrive meanwhile share the next.
#[derive(Default)]
pub struct RevisionChecks {
    begun: AtomicU64,
    /// The last one that finished, with its number.
    finished: Mutex<Option<(u64, Result<Revision, CommitError>)>>,
}

impl RevisionChecks {
    async fn latest(&self, store: &dyn Store) -> Result<Revision, CommitError> {
        let too_early = self.begun.load(SeqCst);
        let mut finished = self.finished.lock().await;
        if let Some((_, outcome)) = finished.as_ref().filter(|(number, _)| *number > too_early) {
            return outcome.clone();
        }
        let number = self.begun.fetch_add(1, SeqCst) + 1;
        let outcome = store.commit(Transaction::new()).await.map(Revision);
        *finished = Some((number, outcome.clone()));
        outcome
    }
}

/// Feeds the cache until the store fails or is dropped. `builtin` is the registry without custom kinds.
pub async fn follow(cache: Cache, mut feed: Feed, store: Weak<dyn Store>, builtin: Registry) -> StoreError {
    let failure = loop {
        match cache.follow(feed).await {
            StoreError::Compacted => warn!("too far behind the store to follow it; loading it afresh"),
            failure => break failure,
        }
        match reload(&cache, &store, &builtin).await {
            Ok(next) => feed = next,
            Err(failure) => break failure,
        }
    };
    cache.abandon();
    failure
}

async fn reload(cache: &Cache, store: &Weak<dyn Store>, builtin: &Registry) -> Result<Feed, StoreError> {
    loop {
        let subscription = store.upgrade().ok_or(StoreError::Closed)?.subscribe();
        match subscription.await {
            Ok((snapshot, _)) if snapshot.revision < cache.revision().0 => return Err(gone_back()),
            Ok((snapshot, feed)) => {
                cache
                    .reload(snapshot, builtin.clone())
                    .map_err(|error| StoreError::Failed(Arc::new(error)))?;
                return Ok(feed);
            }
            Err(error @ (StoreError::Unreachable(_) | StoreError::Compacted)) => {
                warn!(%error, "cannot load the store for now");
                sleep(RETRY_AFTER).await;
            }
            Err(failure) => return Err(failure),
        }
    }
}

/// The server exits on this, and the next to start renumbers the store.
pub fn gone_back() -> StoreError {
    StoreError::Failed(Arc::new(io::Error::other("it was put back to an earlier state")))
}
