//! The record of who changed what, and undoing those changes.
//!
//! A record is one more key in the commit of its change, so it is as durable as the change, and servers that
//! share a store never contend for it. Writing one only copies bytes: objects are parsed and compared when
//! somebody asks. A record never stands in its change's way, not even when the store lacks room for it.

mod age;
mod backlog;
mod contents;
mod delta;
mod reader;
mod record;
mod recorder;
mod redaction;
#[cfg(test)]
mod tests;
mod trimming;
mod undo;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use flyball_store::Key;
use tokio::sync::Notify;

use self::backlog::Backlog;
pub use self::reader::HistoryReader;
use self::record::Entry;
pub use self::recorder::HistoryRecorder;
pub use self::trimming::keep_trimmed;
pub use self::undo::undo;
use crate::{Cache, ChangeId, clock::Clock, commit::Committer};

/// A trim leaves one part in this many of a limit free, and the next is due once that much has been written.
const HEADROOM_DIVISOR: usize = 8;

/// How much of the history is kept. With `age` or `bytes` at zero, nothing is.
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

    fn keep_nothing(self) -> bool {
        self.age.is_zero() || self.bytes == 0
    }
}

/// The records in the store, and those that wait for room in it.
pub struct History {
    committer: Arc<Committer>,
    clock: Clock,
    limits: HistoryLimits,
    backlog: Backlog,
    /// What this server has recorded since it last trimmed.
    untrimmed_bytes: AtomicUsize,
    trim_due: Notify,
}

impl History {
    pub fn new(committer: Arc<Committer>, clock: Clock, limits: HistoryLimits) -> Self {
        let (backlog, untrimmed_bytes, trim_due) = Default::default();
        Self { committer, clock, limits, backlog, untrimmed_bytes, trim_due }
    }

    /// Whether this user has made any recorded change.
    pub fn has_author(&self, user: &str) -> bool {
        let mut headers = Entry::all(self.cache()).into_iter().filter_map(|entry| entry.header());
        headers.any(|header| header.impersonator.unwrap_or(header.user) == user)
    }

    fn cache(&self) -> &Cache {
        self.committer.cache()
    }

    /// The records that have not expired, the latest first.
    fn entries(&self) -> Vec<Entry> {
        age::unexpired(self.cache(), self.clock.now(), self.limits.age)
    }

    /// The id for a change that is about to commit. The cache shows the object's previous change, so the ids of
    /// one object rise.
    fn next_id(&self) -> ChangeId {
        ChangeId(self.cache().last_record().max(self.backlog.last_id()).0 + 1)
    }

    fn count_written(&self, bytes: usize) {
        if self.untrimmed_bytes.fetch_add(bytes, Relaxed) + bytes >= self.limits.routine() / HEADROOM_DIVISOR
        {
            self.trim_due.notify_one();
        }
    }

    /// Keeps a record that a full store has refused. The trimming task writes it later.
    fn postpone(&self, key: Key, value: bytes::Bytes) {
        let is_first = self.backlog.is_empty();
        self.backlog.push(key, value);
        if is_first {
            self.trim_due.notify_one();
        }
    }
}
