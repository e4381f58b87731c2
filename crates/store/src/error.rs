//! What can go wrong with a store.

use std::{io, path::PathBuf, sync::Arc};

use crate::{Key, Revision};

/// Why a store could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "the data folder {folder:?} is in use by another process; stop that one or choose another folder"
    )]
    InUse { folder: PathBuf },
    #[error(
        "the data folder {folder:?} has format {found}, and this version of Flyball reads format {expected}; \
         use the version that wrote it"
    )]
    OtherFormat { folder: PathBuf, found: u32, expected: u32 },
    #[error("the data folder {folder:?} is damaged: {fault}; restore it from a backup")]
    Damaged { folder: PathBuf, fault: io::Error },
    #[error("cannot open the data folder {folder:?}: {cause}")]
    Io { folder: PathBuf, cause: io::Error },
    #[error("a restore into {place} is under way or was interrupted; let it finish, or run it again")]
    UnfinishedRestore { place: String },
    #[error("cannot use etcd at {servers}: {cause}")]
    Etcd { servers: String, cause: String },
}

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
    /// Try again once there is room. Commits that only delete are still taken.
    #[error("the store is full: {0}")]
    OverQuota(String),
    /// Trying again cannot help.
    #[error("the {part} takes {bytes} bytes, and the store's limit is {limit}")]
    TooLarge { part: &'static str, bytes: usize, limit: usize },
    /// Past a limit that the store's operator has set.
    #[error("{0}")]
    Refused(String),
    /// Nothing was written. Try again later.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The store has stopped, and did not write this commit.
    #[error("the store is closed")]
    Closed,
    /// The store failed while writing this commit, which may or may not have become durable.
    #[error("the outcome of the write is unknown: {0}")]
    OutcomeUnknown(StoreError),
}

/// Why a store cannot be followed. After the last two, the daemon should exit and open it afresh.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    /// Others may be committing meanwhile. A feed goes on after this, without a gap, when it can.
    #[error("the store cannot be reached: {0}")]
    Unreachable(String),
    /// Subscribe again.
    #[error("the store no longer has the commits that were due next")]
    Compacted,
    #[error("the store is closed")]
    Closed,
    #[error("the store failed: {0}")]
    Failed(Arc<dyn std::error::Error + Send + Sync>),
}
