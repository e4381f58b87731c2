//! Refuses writes before the disk fills, because sled cannot go on after a write has failed.
//!
//! Commits that add data are refused first. That leaves room for those that keep a cluster alive and
//! let its users clean up: deletions, and updates of about the same size. Commits of a higher
//! [`Priority`] go on longer.

use super::record::{CHUNK_BYTES, chunk_count};
use crate::table::Table;
use crate::{Commit, CommitError, MAX_TRANSACTION_BYTES, Priority};

/// What must stay free after a commit that adds data.
const RESERVE_BYTES: u64 = 64 << 20;
/// What must stay free after any commit but a critical one.
const MIN_FREE_BYTES: u64 = 8 << 20;
/// Room for a new file of the journal, and for noting it in sled.
const CRITICAL_MIN_FREE_BYTES: u64 = 1 << 20;
/// What changing a chunk may append to sled's log, with the pages that it splits, merges and moves.
const BYTES_PER_CHUNK: u64 = 32 << 10;
/// That, and what the chunk takes in the journal meanwhile.
const BYTES_PER_COMMITTED_CHUNK: u64 = BYTES_PER_CHUNK + CHUNK_BYTES as u64;
/// How many times larger than its live chunks sled's log grows under steady updates.
const LOG_AMPLIFICATION: u64 = 4;
/// Bounds the memory that one flush takes, and how long its first commit waits for its last.
const BYTES_PER_FLUSH: u64 = 32 << 20;
/// What a commit of the largest size takes, by which the last of a flush may exceed that bound.
const BYTES_PER_COMMIT: u64 = (MAX_TRANSACTION_BYTES / CHUNK_BYTES) as u64 * BYTES_PER_COMMITTED_CHUNK;

/// What a commit does to the database.
#[derive(Default)]
pub struct SpaceChange {
    pub touched_chunks: u64,
    added_chunks: i64,
    added_keys: i64,
}

impl SpaceChange {
    /// That of the commit that follows `table`.
    pub fn of(commit: &Commit, table: &Table) -> Self {
        let chunks = commit.writes.iter().map(|write| {
            let sides = [table.get(write.key()).map(|row| &row.value), write.value()];
            sides.map(|value| value.map_or(0, |value| chunk_count(write.key().len(), value.len()))).into()
        });
        chunks.fold(Self::default(), Self::and)
    }

    /// Counts a write by the chunks of its record before and after; an absent key has none.
    pub fn and(self, (before, after): (u16, u16)) -> Self {
        Self {
            touched_chunks: self.touched_chunks + u64::from(before.max(after)),
            added_chunks: self.added_chunks + i64::from(after) - i64::from(before),
            added_keys: self.added_keys + i64::from(after > 0) - i64::from(before > 0),
        }
    }

    /// A few more bytes, such as a mark of deletion, may spill into one more chunk.
    fn adds_data(&self) -> bool {
        self.added_keys > 0 || self.added_chunks > 1
    }
}

/// The disk space for one flush.
#[derive(Default)]
pub struct Space {
    available: u64,
    /// An estimate, so it never counts towards [`MIN_FREE_BYTES`].
    reusable: u64,
    backlog: u64,
    taken: u64,
}

impl Space {
    pub fn new(available: u64) -> Self {
        Self { available, ..Self::default() }
    }

    /// Deleting makes room inside the log, which sled reuses until a compaction gives it back to the disk.
    pub fn with_log(self, log_bytes: u64, live_chunks: u64) -> Self {
        Self {
            reusable: log_bytes.saturating_sub(live_chunks * CHUNK_BYTES as u64 * LOG_AMPLIFICATION),
            ..self
        }
    }

    /// Sets aside what sled will need for chunks that are only in the journal so far.
    pub fn with_backlog(self, chunks: u64) -> Self {
        Self { backlog: chunks * BYTES_PER_CHUNK, ..self }
    }

    /// How many chunks can be set aside without any flush being refused for it.
    pub fn spare_chunks(&self) -> u64 {
        self.available.saturating_sub(RESERVE_BYTES + BYTES_PER_FLUSH + BYTES_PER_COMMIT) / BYTES_PER_CHUNK
    }

    /// Whether sled can safely be given that many chunks.
    pub fn holds(&self, chunks: u64) -> bool {
        chunks * BYTES_PER_CHUNK + MIN_FREE_BYTES / 2 <= self.available
    }

    /// Whether a compaction can write `bytes` and then that many chunks, while commits go on beside it.
    pub fn holds_copy(&self, bytes: u64, chunks: u64) -> bool {
        bytes + chunks * BYTES_PER_CHUNK + 2 * MIN_FREE_BYTES <= self.available
    }

    pub fn take(&mut self, demand: &SpaceChange, priority: Priority) -> Result<(), CommitError> {
        let taken = self.taken + demand.touched_chunks * BYTES_PER_COMMITTED_CHUNK;
        let reserve = match priority {
            Priority::Normal if demand.adds_data() => {
                self.backlog + RESERVE_BYTES.saturating_sub(self.reusable).max(MIN_FREE_BYTES)
            }
            Priority::Normal | Priority::High => self.backlog + MIN_FREE_BYTES,
            // It stays in the journal until there is room for sled to take it.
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

#[cfg(test)]
mod tests {
    use Priority::{Critical, High, Normal};

    use super::*;

    fn demand(writes: &[(u16, u16)]) -> SpaceChange {
        writes.iter().copied().fold(SpaceChange::default(), SpaceChange::and)
    }

    #[test]
    fn additions_are_refused_before_deletions_and_updates() {
        for (what, writes, fits_in_reserve) in [
            ("create", &[(0, 1)][..], false),
            ("enlarge", &[(1, 3)], false),
            ("update", &[(1, 2)], true),
            ("delete", &[(250, 0)], true),
            ("delete and update another key", &[(1, 0), (1, 1)], true),
        ] {
            let fits = |available| Space::new(available).take(&demand(writes), Normal).is_ok();
            assert_eq!(
                [2 * RESERVE_BYTES, RESERVE_BYTES, MIN_FREE_BYTES].map(fits),
                [true, fits_in_reserve, false],
                "{what}"
            );
        }
    }

    #[test]
    fn a_higher_priority_is_refused_later() {
        let fits = |available| {
            [Normal, High, Critical]
                .map(|priority| Space::new(available).take(&demand(&[(0, 1)]), priority).is_ok())
        };
        assert_eq!(fits(RESERVE_BYTES), [false, true, true]);
        assert_eq!(fits(MIN_FREE_BYTES), [false, false, true]);
        assert_eq!(fits(CRITICAL_MIN_FREE_BYTES), [false, false, false]);
    }

    #[test]
    fn deleting_makes_room_though_the_log_stays_as_large() {
        let fits = |available, live_chunks| {
            Space::new(available).with_log(1 << 30, live_chunks).take(&demand(&[(0, 1)]), Normal).is_ok()
        };
        assert!(!fits(RESERVE_BYTES, 100_000));
        assert!(fits(RESERVE_BYTES, 50_000));
        assert!(!fits(MIN_FREE_BYTES, 0));
    }

    #[test]
    fn sled_has_room_for_whatever_the_journal_took() {
        let update = demand(&[(1024, 1024), (1024, 1024)]);
        let Err(CommitError::DiskFull { needed, .. }) = Space::new(0).take(&update, Normal) else {
            panic!("it fits")
        };
        assert!(Space::new(needed - MAX_TRANSACTION_BYTES as u64).holds(update.touched_chunks));
    }

    #[test]
    fn a_refusal_for_the_sake_of_the_backlog_names_what_is_really_free() {
        let refusal = Space::new(RESERVE_BYTES).with_backlog(4096).take(&demand(&[(1, 0)]), Normal);
        assert!(
            matches!(refusal, Err(CommitError::DiskFull { available: RESERVE_BYTES, .. })),
            "{refusal:?}"
        );
    }

    #[test]
    fn the_commits_of_a_flush_share_its_room() {
        let mut space = Space::new(RESERVE_BYTES + 3 * BYTES_PER_COMMITTED_CHUNK);
        assert_eq!(
            [2, 2, 1, 1].map(|chunks| space.take(&demand(&[(0, chunks)]), Normal).is_ok()),
            [true, false, true, false]
        );
    }
}
