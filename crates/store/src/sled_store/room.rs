//! Refuses writes before the disk fills, because sled cannot go on after a write has failed.
//!
//! Commits that add data are refused first. That leaves room for those that keep a cluster alive and
//! let its users clean up: deletions, and updates of about the same size.

use super::record::{CHUNK_BYTES, chunk_count};
use crate::table::Table;
use crate::{Commit, CommitError, MAX_TRANSACTION_BYTES};

/// What must stay free after a commit that adds data.
const RESERVE: u64 = 64 << 20;
/// What must stay free after any commit.
const LAST_RESERVE: u64 = 8 << 20;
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
pub struct Demand {
    pub touched_chunks: u64,
    added_chunks: i64,
    added_keys: i64,
}

impl Demand {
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
pub struct Room {
    available: u64,
    /// An estimate, so it never counts towards [`LAST_RESERVE`].
    reusable: u64,
    backlog: u64,
    taken: u64,
}

impl Room {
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
        self.available.saturating_sub(RESERVE + BYTES_PER_FLUSH + BYTES_PER_COMMIT) / BYTES_PER_CHUNK
    }

    /// Whether sled can safely be given that many chunks.
    pub fn holds(&self, chunks: u64) -> bool {
        chunks * BYTES_PER_CHUNK + LAST_RESERVE / 2 <= self.available
    }

    /// Whether a compaction can write `bytes` and then that many chunks, while commits go on beside it.
    pub fn holds_copy(&self, bytes: u64, chunks: u64) -> bool {
        bytes + chunks * BYTES_PER_CHUNK + 2 * LAST_RESERVE <= self.available
    }

    pub fn take(&mut self, demand: &Demand) -> Result<(), CommitError> {
        let taken = self.taken + demand.touched_chunks * BYTES_PER_COMMITTED_CHUNK;
        let reserve = if demand.adds_data() { RESERVE.saturating_sub(self.reusable) } else { 0 };
        let needed = self.backlog + taken + reserve.max(LAST_RESERVE);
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
    use super::*;

    fn demand(writes: &[(u16, u16)]) -> Demand {
        writes.iter().copied().fold(Demand::default(), Demand::and)
    }

    #[test]
    fn additions_are_refused_before_deletions_and_updates() {
        for (what, writes, fits_in_reserve) in [
            ("create", &[(0, 1)][..], false),
            ("enlarge", &[(1, 3)], false),
            ("update", &[(1, 2)], true),
            ("delete", &[(250, 0)], true),
            ("delete and update a ledger", &[(1, 0), (1, 1)], true),
        ] {
            let fits = |available| Room::new(available).take(&demand(writes)).is_ok();
            assert_eq!(
                [2 * RESERVE, RESERVE, LAST_RESERVE].map(fits),
                [true, fits_in_reserve, false],
                "{what}"
            );
        }
    }

    #[test]
    fn deleting_makes_room_though_the_log_stays_as_large() {
        let fits = |available, live_chunks| {
            Room::new(available).with_log(1 << 30, live_chunks).take(&demand(&[(0, 1)])).is_ok()
        };
        assert!(!fits(RESERVE, 100_000));
        assert!(fits(RESERVE, 50_000));
        assert!(!fits(LAST_RESERVE, 0));
    }

    #[test]
    fn sled_has_room_for_whatever_the_journal_took() {
        let update = demand(&[(1024, 1024), (1024, 1024)]);
        let Err(CommitError::DiskFull { needed, .. }) = Room::new(0).take(&update) else { panic!("it fits") };
        assert!(Room::new(needed - MAX_TRANSACTION_BYTES as u64).holds(update.touched_chunks));
    }

    #[test]
    fn a_refusal_for_the_sake_of_the_backlog_names_what_is_really_free() {
        let refusal = Room::new(RESERVE).with_backlog(4096).take(&demand(&[(1, 0)]));
        assert!(matches!(refusal, Err(CommitError::DiskFull { available: RESERVE, .. })), "{refusal:?}");
    }

    #[test]
    fn the_commits_of_a_flush_share_its_room() {
        let mut room = Room::new(RESERVE + 3 * BYTES_PER_COMMITTED_CHUNK);
        assert_eq!(
            [2, 2, 1, 1].map(|chunks| room.take(&demand(&[(0, chunks)])).is_ok()),
            [true, false, true, false]
        );
    }
}
