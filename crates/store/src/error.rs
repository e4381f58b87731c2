//! What can go wrong with a store that is open.

use std::sync::Arc;

use crate::{Key, Revision};

/// Why a commit was not acknowledged. Only [`CommitError::OutcomeUnknown`] may have changed anything.
#[derive(Debug, Clone, thiserror::Error)]
pub enum CommitError {
    /// Follow the feed up to `revision`, then decide again.
    #[error("the condition on {key:?} does not hold at revision {revision}")]
    Conflict {
        /// The position, in the transaction, of the first condition that failed.
        condition: usize,
        key: Key,
        /// The revision of the state that the condition was judged against.
        revision: Revision,
    },
    /// Try again once there is room.
    #[error("the store's disk is nearly full: {available} bytes are free and this write needs {needed}")]
    DiskFull { available: u64, needed: u64 },
    /// Trying again cannot help.
    #[error("the {part} takes {bytes} bytes, and the store's limit is {limit}")]
    TooLarge { part: &'static str, bytes: usize, limit: usize },
    /// The store has stopped, and did not write this commit.
    #[error("the store is closed")]
    Closed,
    /// The store failed while writing this commit, which may or may not have become durable.
    #[error("the outcome of the write is unknown: {0}")]
    OutcomeUnknown(StoreError),
}

/// Why a store can no longer be followed. The daemon should exit, and recover by opening it afresh.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("the store is closed")]
    Closed,
    #[error("the store failed: {0}")]
    Failed(Arc<dyn std::error::Error + Send + Sync>),
}
