//! Linearizable reads from a cache whose store other API servers write to as well.
//!
//! Before a request is served, the store is asked for its revision and the cache waits to show that. So no
//! answer, be it a read or a refusal, is staler than a write that any server had acknowledged.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use flyball_api::{ApiError, ErrorReason, Revision};
use flyball_store::{CommitError, Store, Transaction};
use tokio::{sync::Mutex, time::timeout};

use crate::Cache;

/// Long enough for etcd to elect a leader, and for the store to leave a frozen member.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The store is asked by one caller at a time, and all who arrive meanwhile share the next query.
#[derive(Default)]
pub struct ReadBarrier {
    queries_started: AtomicU64,
    /// The number and the result of the last query that finished.
    last_query: Mutex<Option<(u64, Result<Revision, CommitError>)>>,
}

impl ReadBarrier {
    /// Returns once the cache shows every write that was acknowledged before the call, by whichever server.
    /// With a store that is not shared, that is at once.
    pub async fn wait(&self, store: &dyn Store, cache: &Cache) -> Result<(), ApiError> {
        if !store.is_shared() {
            return Ok(());
        }
        let wait = async {
            let cached = cache.revision();
            let latest = self.latest_revision(store).await.map_err(|error| error.to_string())?;
            cache.check_store_not_behind(latest, cached).map_err(|error| error.message)?;
            cache.wait_for(latest).await.map_err(|error| error.message)
        };
        let outcome = timeout(TIMEOUT, wait).await;
        let outcome = outcome.unwrap_or_else(|_| Err("the API server has fallen behind its store".into()));
        outcome.map_err(|why| ApiError::new(ErrorReason::ServiceUnavailable, why).retry_after(1))
    }

    async fn latest_revision(&self, store: &dyn Store) -> Result<Revision, CommitError> {
        // A query that started before this call may have missed a write.
        let started_earlier = self.queries_started.load(SeqCst);
        let mut last_query = self.last_query.lock().await;
        if let Some((_, outcome)) = last_query.as_ref().filter(|(number, _)| *number > started_earlier) {
            return outcome.clone();
        }
        let number = self.queries_started.fetch_add(1, SeqCst) + 1;
        let outcome = store.commit(Transaction::new()).await.map(Revision);
        *last_query = Some((number, outcome.clone()));
        outcome
    }
}
