//! The disk's budget: when a compaction is due, and which commits are refused so that the disk does not fill.
//!
//! Only a compaction gives room back, and it needs room for a copy first. So commits that add data are refused while
//! that is still there. Those that keep a cluster alive and let its users clean up go on: deletions, and updates of
//! about the same size. Commits of a higher [`Priority`] go on longer.

#[cfg(test)]
mod tests;

use std::io;

use super::{database, journal, record};
use crate::table::Table;
use crate::{Commit, CommitError, Entry, Priority};

/// The least that must stay free after a commit that adds data, besides the room for compactions.
const RESERVE_BYTES: u64 = 64 << 20;
/// What must stay free after any commit but a critical one.
const MIN_FREE_BYTES: u64 = 8 << 20;
/// Room for a new file of the journal.
const CRITICAL_MIN_FREE_BYTES: u64 = 1 << 20;
/// What an update may add and still count as one, such as a mark of deletion or a pod's status.
const MAX_UPDATE_GROWTH_BYTES: i64 = 8 << 10;
/// Bounds the memory that one flush takes, and how long its first commit waits for its last.
const BYTES_PER_FLUSH: u64 = 4 << 20;

/// How many times its live data a store may take.
const MAX_AMPLIFICATION: u64 = 3;
/// What it may take besides, so that a small store is not copied every few seconds.
const SLACK_BYTES: u64 = 16 << 20;
/// About what sled spends on an entry besides its key and its value.
pub const ENTRY_BYTES: u64 = 96;

/// The most that a new database takes, which is when its values do not compress.
pub fn max_database_bytes(live: u64) -> u64 {
    2 * live + (4 << 20)
}

/// Returns the most that a database of `entries` takes. It compresses each of them to find out.
pub fn require_room_for_copy(entries: &[Entry], available: u64) -> io::Result<u64> {
    let size =
        max_database_bytes(entries.iter().map(|entry| record::stored_len(entry) as u64 + ENTRY_BYTES).sum());
    let needed = size + MIN_FREE_BYTES;
    if needed > available {
        let why =
            format!("{available} bytes are free, and a copy needs {needed}; free some disk before it fills");
        return Err(io::Error::new(io::ErrorKind::StorageFull, why));
    }
    Ok(size)
}

/// Keeps a database that is being written from taking the room of critical commits.
pub fn require_room_for_step(available: u64) -> io::Result<()> {
    if available < max_database_bytes(database::STEP_BYTES as u64) + CRITICAL_MIN_FREE_BYTES {
        return Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is nearly full"));
    }
    Ok(())
}

/// What a store holds, and what that takes on the disk, in bytes.
#[derive(Default)]
pub struct Usage {
    live: u64,
    database: u64,
    journal: u64,
}

impl Usage {
    pub fn new(table: &Table, database: u64, journal: u64) -> Self {
        Self { live: table.bytes() + table.len() as u64 * ENTRY_BYTES, database, journal }
    }

    pub fn on_disk(&self) -> u64 {
        self.database + self.journal
    }

    /// It comes early on a disk that is running short, before any commit is refused for what is dead.
    pub fn is_compaction_due(&self, available: u64) -> bool {
        let is_bloated = self.on_disk() > self.live * MAX_AMPLIFICATION + SLACK_BYTES;
        let is_short = available < self.room_for_compactions(None) + self.reserve() + self.short_journal();
        is_bloated || is_short && self.journal > self.short_journal()
    }

    /// The most that the next compaction writes, unless that might be too much.
    pub fn copy_if_sure_to_fit(&self, available: u64) -> Option<u64> {
        Some(self.copy()).filter(|copy| copy + MIN_FREE_BYTES <= available)
    }

    /// What the database holds already will compress as well again.
    fn copy(&self) -> u64 {
        max_database_bytes(self.live).min(self.database * 5 / 4 + max_database_bytes(self.journal))
    }

    /// For the next copy, or the rest of the one under way. It may be larger than what it replaces, and the one
    /// after it must fit too.
    fn room_for_compactions(&self, under_way: Option<Copying>) -> u64 {
        let next = Copying { size: self.copy(), written: 0, replaces: self.on_disk() };
        let Copying { size, written, replaces } = under_way.unwrap_or(next);
        let afterwards =
            Self { live: self.live, database: size, journal: self.on_disk().saturating_sub(replaces) };
        size.saturating_sub(written) + afterwards.copy().saturating_sub(replaces)
    }

    /// How far the journal grows on a disk that is running short. It bounds how often each byte is copied.
    fn short_journal(&self) -> u64 {
        SLACK_BYTES.max(self.copy() / 16)
    }

    /// Room for that journal, each byte of which may also add three to the room for compactions.
    fn reserve(&self) -> u64 {
        RESERVE_BYTES + 4 * (self.short_journal() - SLACK_BYTES)
    }
}

/// A compaction that is under way, in bytes.
#[derive(Clone, Copy)]
pub struct Copying {
    /// The most that it writes.
    pub size: u64,
    pub written: u64,
    /// What it gives back when it ends.
    pub replaces: u64,
}

/// What a commit asks of the disk.
pub struct Demand {
    journal_bytes: u64,
    adds_data: bool,
}

impl Demand {
    /// That of the commit that follows `table`.
    pub fn of(commit: &Commit, table: &Table) -> Self {
        let (mut added_keys, mut added_bytes) = (0, 0);
        for write in &commit.writes {
            for (sign, value) in [(-1, table.get(write.key()).map(|row| &row.value)), (1, write.value())] {
                added_keys += sign * i64::from(value.is_some());
                added_bytes += sign * value.map_or(0, |value| value.len() as i64);
            }
        }
        Self {
            journal_bytes: journal::encoded_len(commit) as u64,
            adds_data: added_keys > 0 || added_bytes > MAX_UPDATE_GROWTH_BYTES,
        }
    }
}

/// The disk space for one flush.
pub struct Space {
    available: u64,
    room_for_compactions: u64,
    reserve: u64,
    is_compacting: bool,
    taken: u64,
}

impl Space {
    pub fn new(available: u64, usage: &Usage, under_way: Option<Copying>) -> Self {
        let room_for_compactions = usage.room_for_compactions(under_way);
        Self {
            available,
            room_for_compactions,
            reserve: usage.reserve(),
            is_compacting: under_way.is_some(),
            taken: 0,
        }
    }

    /// A refusal changes nothing.
    pub fn take(&mut self, demand: &Demand, priority: Priority) -> Result<(), CommitError> {
        let taken = self.taken + demand.journal_bytes;
        let reserve = match priority {
            Priority::Normal if demand.adds_data => self.room_for_compactions + self.reserve,
            // Updates can outrun a compaction. Without one, they must go on even if there is no room for any, since
            // deleting is what makes a copy fit.
            Priority::Normal if self.is_compacting => self.room_for_compactions + 2 * MIN_FREE_BYTES,
            Priority::Normal | Priority::High => MIN_FREE_BYTES,
            Priority::Critical => CRITICAL_MIN_FREE_BYTES,
        };
        let needed = taken + reserve;
        if needed > self.available {
            return Err(CommitError::DiskFull { available: self.available, needed });
        }
        self.taken = taken;
        Ok(())
    }

    pub fn is_flush_due(&self) -> bool {
        self.taken >= BYTES_PER_FLUSH
    }
}
