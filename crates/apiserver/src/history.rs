//! The record of who changed what, and undoing those changes.
//!
//! A record is one more key in the commit of its change, so it is as durable as the change, and servers that
//! share a store never contend for it. Writing one only copies bytes: objects are parsed and compared when
//! somebody asks. A record never stands in its change's way, not even when the store lacks room for it.
//!
//! `write::recording` decides which writes are recorded.

mod delta;
mod reading;
mod record;
mod restore;
mod revert;
#[cfg(test)]
mod tests;
mod trimming;
mod undo;

use std::time::Duration;

use flyball_api::Revision;
use flyball_store::{CommitError, Transaction, Write};
use tracing::warn;

pub use self::record::{Action, Header, encode};
pub use self::trimming::{Growth, keep_trimmed};
use crate::{Api, layout};

/// How much of the record is kept. With either at zero, nothing is.
#[derive(Clone, Copy, Debug)]
pub struct HistoryLimits {
    pub age: Duration,
    pub bytes: usize,
}

impl Default for HistoryLimits {
    fn default() -> Self {
        Self { age: Duration::from_secs(7 * 24 * 3600), bytes: 32 << 20 }
    }
}

impl HistoryLimits {
    pub(crate) fn keep_nothing(self) -> bool {
        self.age.is_zero() || self.bytes == 0
    }
}

/// Commits a transaction. If it ends with a record that the store has no room for, the record is cut down
/// to its header, or else left out.
pub async fn commit(api: &Api, mut transaction: Transaction) -> Result<flyball_store::Revision, CommitError> {
    while let Some(Write::Put { key, value }) = transaction.writes.last().cloned()
        && key.starts_with(layout::HISTORY)
    {
        let smaller = match api.0.store.commit(transaction.clone()).await {
            Err(CommitError::TooLarge { .. } | CommitError::Refused(_)) => record::header_alone(&value),
            Err(error @ (CommitError::DiskFull { .. } | CommitError::OverQuota(_))) => {
                warn!(%error, %key, "leaving a change out of the history");
                None
            }
            outcome => {
                api.0.history_growth.add(record::weight(&key, &value), api.0.config.record);
                return outcome;
            }
        };
        transaction.writes.pop();
        transaction.writes.extend(smaller.map(|value| Write::Put { key, value }));
    }
    api.0.store.commit(transaction).await
}

/// The id for a change that is about to commit. The cache shows the object's previous change, so the ids of one
/// object rise. People type them, so they count changes and do not skip as revisions do.
pub fn next_id(api: &Api) -> Revision {
    Revision(api.cache().last_record().0 + 1)
}
