//! What a caller asks a store to commit, and how large that may be.

use bytes::Bytes;

use crate::{CommitError, Key, Revision};

pub const MAX_KEY_BYTES: usize = 2 << 10;
/// Space for the API's largest request, 3 MiB, and for what the server adds to it.
pub const MAX_VALUE_BYTES: usize = 4 << 20;
/// The limit on the keys and values of all the writes of a transaction together.
pub const MAX_TRANSACTION_BYTES: usize = 8 << 20;

/// Writes that happen together, and only if every condition holds.
///
/// ```
/// # use flyball_store::{Expected, Transaction};
/// let bind = Transaction::new()
///     .require("terms/scheduler", Expected::Revision(7))
///     .require("pods/default/web", Expected::Present)
///     .put("pods/default/web", "bound");
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Transaction {
    pub conditions: Vec<Condition>,
    /// Of several writes to one key, the last counts.
    pub writes: Vec<Write>,
    pub priority: Priority,
}

/// How much of the reserve of a nearly full disk a transaction may use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    #[default]
    Normal,
    /// It may add keys for as long as others may delete them.
    High,
    /// It may use the last of the disk, so it must be small and rare.
    Critical,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition {
    pub key: Key,
    pub expected: Expected,
}

/// The state that a [`Condition`] requires of its key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Expected {
    Absent,
    Present,
    /// Last written at this revision.
    Revision(Revision),
    /// Holding these bytes. With this, a write can build on one whose revision is not known yet.
    Value(Bytes),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Write {
    Put { key: Key, value: Bytes },
    Delete { key: Key },
}

impl Transaction {
    pub fn new() -> Self {
        Self::default()
    }

    #[must_use]
    pub fn require(mut self, key: impl Into<Key>, expected: Expected) -> Self {
        self.conditions.push(Condition { key: key.into(), expected });
        self
    }

    #[must_use]
    pub fn put(mut self, key: impl Into<Key>, value: impl Into<Bytes>) -> Self {
        self.writes.push(Write::Put { key: key.into(), value: value.into() });
        self
    }

    #[must_use]
    pub fn delete(mut self, key: impl Into<Key>) -> Self {
        self.writes.push(Write::Delete { key: key.into() });
        self
    }

    /// Checks the sizes, and leaves the last write to each key, in the order of the keys.
    pub(crate) fn normalized(mut self) -> Result<Self, CommitError> {
        for write in &self.writes {
            check_entry(write.key(), write.value().map_or(0, Bytes::len))?;
        }
        within("transaction", self.writes.iter().map(Write::size).sum(), MAX_TRANSACTION_BYTES)?;
        // The sort is stable and `dedup_by` keeps the first of a run.
        self.writes.reverse();
        self.writes.sort_by(|a, b| a.key().cmp(b.key()));
        self.writes.dedup_by(|a, b| a.key() == b.key());
        Ok(self)
    }
}

pub(crate) fn check_entry(key: &str, value_bytes: usize) -> Result<(), CommitError> {
    within("key", key.len(), MAX_KEY_BYTES).and(within("value", value_bytes, MAX_VALUE_BYTES))
}

fn within(part: &'static str, bytes: usize, limit: usize) -> Result<(), CommitError> {
    if bytes <= limit { Ok(()) } else { Err(CommitError::TooLarge { part, bytes, limit }) }
}

impl Expected {
    /// `stored` is the key's value and the revision that wrote it.
    pub(crate) fn is_met_by(&self, stored: Option<(&Bytes, Revision)>) -> bool {
        match self {
            Self::Absent => stored.is_none(),
            Self::Present => stored.is_some(),
            Self::Revision(expected) => stored.is_some_and(|(_, revision)| revision == *expected),
            Self::Value(expected) => stored.is_some_and(|(value, _)| value == expected),
        }
    }
}

impl Write {
    pub fn key(&self) -> &Key {
        match self {
            Self::Put { key, .. } | Self::Delete { key } => key,
        }
    }

    /// What the key holds after this write.
    pub fn value(&self) -> Option<&Bytes> {
        match self {
            Self::Put { value, .. } => Some(value),
            Self::Delete { .. } => None,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.key().len() + self.value().map_or(0, Bytes::len)
    }
}
