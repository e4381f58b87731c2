//! The record of who changed what, and undoing those changes.
//!
//! A record is one more key in the commit of its change, so it is as durable as the change, and servers that
//! share a store never contend for it. Writing one only copies bytes: objects are parsed and compared when
//! somebody asks. A record never stands in its change's way, not even when the store lacks room for it.
//!
//! `write::recording` decides which writes are recorded.

mod age;
mod backlog;
mod census;
mod delta;
mod reading;
mod record;
mod redaction;
mod restore;
mod revert;
#[cfg(test)]
mod tests;
mod trimming;
mod undo;

use std::time::Duration;

use flyball_api::Revision;
use flyball_store::{CommitError, Transaction, Write};

pub use self::census::{Census, Loss, owners_of};
pub use self::record::{Action, Header, encode};
pub use self::trimming::{Growth, keep_trimmed};
use crate::{Api, layout};

/// How much of the record is kept. With either at zero, nothing is.
#[derive(Clone, Copy, Debug)]
pub struct HistoryLimits {
    pub age: Duration,
    pub bytes: usize,
    /// The part of `bytes` for all but large deletions, which only take over memory that their objects had.
    pub routine_bytes: usize,
}

impl Default for HistoryLimits {
    fn default() -> Self {
        Self { age: Duration::from_secs(7 * 24 * 3600), bytes: 128 << 20, routine_bytes: 32 << 20 }
    }
}

impl HistoryLimits {
    /// With one limit for all records.
    pub fn of(bytes: usize) -> Self {
        Self { bytes, routine_bytes: bytes, ..Self::default() }
    }

    fn routine(self) -> usize {
        self.routine_bytes.min(self.bytes)
    }

    pub(crate) fn keep_nothing(self) -> bool {
        self.age.is_zero() || self.bytes == 0
    }
}

/// Commits a transaction. If it ends with a record that is too large, that is cut down to its header. If the
/// store is full, the record is written later.
pub async fn commit(api: &Api, mut transaction: Transaction) -> Result<flyball_store::Revision, CommitError> {
    let growth = &api.0.history_growth;
    while let Some(Write::Put { key, value }) = transaction.writes.last().cloned()
        && key.starts_with(layout::HISTORY)
    {
        let smaller = match api.0.store.commit(transaction.clone()).await {
            Err(CommitError::TooLarge { .. } | CommitError::Refused(_)) => record::header_alone(&value),
            Err(CommitError::DiskFull { .. } | CommitError::OverQuota(_)) => {
                transaction.writes.pop();
                let revision = api.0.store.commit(transaction).await?;
                let is_first = growth.backlog.is_empty();
                growth.backlog.push(key, value);
                if is_first {
                    growth.is_due.notify_one();
                }
                return Ok(revision);
            }
            outcome => {
                growth.add(record::weight(&key, &value), api.0.config.record);
                return outcome;
            }
        };
        transaction.writes.pop();
        transaction.writes.extend(smaller.map(|value| Write::Put { key, value }));
    }
    api.0.store.commit(transaction).await
}

/// Whether this user has made any recorded change.
pub fn has_author(api: &Api, user: &str) -> bool {
    let mut headers = record::Entry::all(api.cache()).into_iter().filter_map(|entry| entry.header());
    headers.any(|header| header.impersonator.unwrap_or(header.user) == user)
}

/// The id for a change that is about to commit. The cache shows the object's previous change, so the ids of one
/// object rise. People type them, so they count changes and do not skip as revisions do.
pub fn next_id(api: &Api) -> Revision {
    Revision(api.cache().last_record().max(api.0.history_growth.backlog.last_id()).0 + 1)
}
