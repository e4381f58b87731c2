//! What a restore is given, and how a store that was put back by other means is renumbered.

use bytes::Bytes;

use crate::{CommitError, Key, OpenError, Revision};

/// The contents that a restore gives a store.
#[derive(Clone, Default)]
pub struct Image {
    /// No key appears twice.
    pub entries: Vec<(Key, Bytes)>,
    /// Every entry gets a new revision, above this one and above any that the store has used.
    pub beyond: Revision,
}

/// What a restore does about a store that holds data, or is damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Replace,
}

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("{place} already holds a cluster")]
    Occupied { place: String },
    #[error("the revision {0} is too large to go on from")]
    Revision(Revision),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Write(#[from] CommitError),
}

/// For a shared store that has been put back to an earlier state, so that it uses no revision twice.
#[derive(Clone, Copy)]
pub struct Renumbering {
    /// The highest revision that is known to have been served. A store that is below it was put back.
    pub served: Revision,
    /// From the highest revision that is known to be used, the one from which to go on.
    pub next: fn(Revision) -> Revision,
}
