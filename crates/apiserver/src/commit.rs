//! Committing a transaction to the store, and waiting until the cache shows its outcome.
//!
//! Every commit of the API server goes through the [`Committer`]. So whoever has committed reads their own
//! write, and a store that has gone back to an earlier state is noticed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{fmt::Display, time::Duration};

use bytes::Bytes;
use flyball_api::{ApiError, ErrorReason, Revision};
use flyball_store::{CommitError, Condition, Expected, Store, Transaction, Write};
use tokio::{sync::Semaphore, time::timeout};

use crate::{Cache, Object, layout, task, telemetry};

/// How long a commit waits for the cache to show it. It takes that long only if the store's feed is cut off.
const FEED_TIMEOUT: Duration = Duration::from_secs(30);
/// A store takes commits in order, so large ones wait here, where small ones can pass them.
const LARGE_COMMIT_BYTES: usize = 32 << 10;
/// What a small commit may find ahead of it. A disk takes that much in a few milliseconds.
const MAX_LARGE_BYTES_IN_FLIGHT: usize = 2 << 20;

pub struct Committer {
    store: Arc<dyn Store>,
    cache: Cache,
    large_bytes: Semaphore,
    unknown_outcomes: AtomicU64,
}

/// What the store decided about a transaction.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The cache has reached it.
    pub revision: Revision,
    /// The position of the condition that did not hold, in which case nothing was written.
    pub failed_condition: Option<usize>,
}

/// A write that joins a transaction, but must never be the reason why that fails.
pub trait OptionalWrite: Send {
    fn write(&self) -> Write;

    /// Makes the write smaller, because the transaction was too large. If this returns false, it is left out.
    fn shrink(&mut self) -> bool;

    /// The transaction that included the write has been decided.
    fn included(&self);

    /// The transaction has committed without the write, because the store is full.
    fn postponed(&self);
}

impl Committer {
    pub fn new(store: Arc<dyn Store>, cache: Cache) -> Self {
        Self {
            store,
            cache,
            large_bytes: Semaphore::new(MAX_LARGE_BYTES_IN_FLIGHT),
            unknown_outcomes: AtomicU64::new(0),
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    /// How many commits have ended without an answer, and so may have been made or may still be.
    pub fn unknown_outcomes(&self) -> u64 {
        self.unknown_outcomes.load(SeqCst)
    }

    pub async fn commit(&self, transaction: Transaction) -> Result<Outcome, ApiError> {
        self.commit_with(transaction, None).await
    }

    pub async fn commit_with(
        &self,
        transaction: Transaction,
        optional: Option<Box<dyn OptionalWrite>>,
    ) -> Result<Outcome, ApiError> {
        let before = self.cache.revision();
        let (revision, failed_condition) = match telemetry::time_commit(self.send(transaction, optional))
            .await
        {
            Ok(revision) => (Revision(revision), None),
            Err(CommitError::Conflict { condition, revision, .. }) => (Revision(revision), Some(condition)),
            Err(error @ (CommitError::TooLarge { .. } | CommitError::Refused(_))) => {
                return Err(ApiError::new(ErrorReason::RequestEntityTooLarge, error));
            }
            Err(error @ CommitError::OutcomeUnknown(_)) => return Err(self.outcome_unknown(error)),
            Err(error) => return Err(ApiError::new(ErrorReason::ServiceUnavailable, error)),
        };
        self.cache.check_store_not_behind(revision, before)?;
        let shown = timeout(FEED_TIMEOUT, self.cache.wait_for(revision)).await;
        shown.map_err(|_| {
            self.outcome_unknown("the write may have committed, but the store has fallen silent")
        })??;
        Ok(Outcome { revision, failed_condition })
    }

    async fn send(
        &self,
        transaction: Transaction,
        optional: Option<Box<dyn OptionalWrite>>,
    ) -> Result<flyball_store::Revision, CommitError> {
        let Some(mut optional) = optional else { return self.send_in_turn(transaction).await };
        loop {
            let mut whole = transaction.clone();
            whole.writes.push(optional.write());
            match self.send_in_turn(whole).await {
                Err(CommitError::TooLarge { .. } | CommitError::Refused(_)) => {
                    if !optional.shrink() {
                        return self.send_in_turn(transaction).await;
                    }
                }
                Err(CommitError::DiskFull { .. } | CommitError::OverQuota(_)) => {
                    return self.send_in_turn(transaction).await.inspect(|_| optional.postponed());
                }
                outcome => {
                    optional.included();
                    return outcome;
                }
            }
        }
    }

    async fn send_in_turn(&self, transaction: Transaction) -> Result<flyball_store::Revision, CommitError> {
        let bytes: usize = transaction.writes.iter().filter_map(Write::value).map(Bytes::len).sum();
        let _turn = task::turn_to_commit(bytes).await;
        if bytes < LARGE_COMMIT_BYTES {
            return self.store.commit(transaction).await;
        }
        let _permits = self.large_bytes.acquire_many(bytes.min(MAX_LARGE_BYTES_IN_FLIGHT) as u32).await;
        self.store.commit(transaction).await
    }

    fn outcome_unknown(&self, why: impl Display) -> ApiError {
        self.unknown_outcomes.fetch_add(1, SeqCst);
        ApiError::new(ErrorReason::Timeout, why)
    }
}

/// The condition that a key is as the cache has shown it: last written at `revision`, or else absent.
pub fn unchanged(revision: Option<Revision>) -> Expected {
    revision.map_or(Expected::Absent, |revision| Expected::Revision(revision.0))
}

/// Makes a commit depend on `object` still existing, and not being marked for deletion.
///
/// The condition is on a key that only the object's deletion touches. So its other changes cause no retries, and
/// the writes that depend on it do not wait for each other. Few objects ever need the key, so the first write that
/// does creates it.
pub fn require_live(cache: &Cache, object: &Object, transaction: &mut Transaction) {
    let key = layout::live(object.uid());
    if cache.hidden(&key).is_some() {
        transaction.conditions.push(Condition { key, expected: Expected::Present });
    } else {
        require_unchanged(object, transaction);
        transaction.writes.push(Write::Put { key, value: Bytes::new() });
    }
}

/// Makes a commit depend on `object` still having its revision.
pub fn require_unchanged(object: &Object, transaction: &mut Transaction) {
    let key = layout::object(object.served().storage(), object.key());
    transaction.conditions.push(Condition { key, expected: Expected::Revision(object.revision().0) });
}
