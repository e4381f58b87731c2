//! A commit's way to the disk: into the journal at once, and into sled some time later.
//!
//! sled is thereby written in large batches, and never sees a value that is soon replaced. Its head names
//! the revision up to which the journal may be forgotten. A key that a later commit has changed can be in
//! any state there, since replaying the journal puts it right.

use std::collections::VecDeque;
use std::io;

use super::database::{Contents, Database};
use super::folder::Folder;
use super::journal::Journal;
use super::room::{Demand, Room};
use crate::table::Table;
use crate::{Commit, CommitError, Key, Revision};

/// How far sled may trail. This bounds the journal, and the time that replaying it takes.
const BACKLOG_CHUNKS: u64 = 4096;
/// How much sled is given at a time. Commits wait for that long, a few milliseconds.
const BATCH_CHUNKS: u64 = 128;

pub struct Disk {
    journal: Journal,
    backlog: VecDeque<Pending>,
    /// The sum over `backlog`.
    backlog_chunks: u64,
    // Last, since it holds the folder's lock.
    database: Database,
}

/// A commit that sled does not have yet.
struct Pending {
    revision: Revision,
    keys: Vec<Key>,
    chunks: u64,
}

impl Disk {
    pub fn open(folder: Folder) -> io::Result<(Self, Table)> {
        let (database, Contents { snapshot, journaled }) = Database::open(folder)?;
        let (journal, commits) = Journal::open(database.folder().journal(), snapshot.revision)?;
        journal.require_through(journaled)?;
        let mut disk = Self { journal, backlog: VecDeque::new(), backlog_chunks: 0, database };
        let mut table = Table::from(snapshot);
        for commit in commits {
            disk.remember(&commit, &Demand::of(&commit, &table));
            table.apply(&commit);
        }
        Ok((disk, table))
    }

    /// The space for the next flush. On a disk that has become short of it, sled catches up first.
    pub fn begin(&mut self, table: &Table) -> io::Result<Room> {
        let mut room = self.database.room()?;
        if self.backlog_chunks > room.spare_chunks() {
            self.write_behind(table, 0)?;
            room = self.database.room()?;
        }
        Ok(room.with_backlog(self.backlog_chunks))
    }

    /// Admits the commit that follows `table`, which must then be flushed. A refusal changes nothing.
    pub fn stage(&mut self, commit: &Commit, table: &Table, room: &mut Room) -> Result<(), CommitError> {
        let demand = Demand::of(commit, table);
        room.take(&demand)?;
        self.remember(commit, &demand);
        Ok(())
    }

    pub fn flush<'a>(&mut self, commits: impl Iterator<Item = &'a Commit> + Clone) -> io::Result<()> {
        self.journal.append(commits)
    }

    /// To follow each flush.
    pub fn keep_up(&mut self, table: &Table) -> io::Result<()> {
        self.write_behind(table, BACKLOG_CHUNKS)
    }

    /// Leaves everything in sled, if there is room for that.
    pub fn close(mut self, table: &Table) -> io::Result<()> {
        self.write_behind(table, 0)
    }

    fn remember(&mut self, commit: &Commit, demand: &Demand) {
        let keys = commit.writes.iter().map(|write| write.key().clone()).collect();
        // A deletion that is replayed may find its key gone, and still has to move the head.
        let chunks = demand.touched_chunks.max(1);
        self.backlog.push_back(Pending { revision: commit.revision, keys, chunks });
        self.backlog_chunks += chunks;
    }

    /// Gives sled the oldest commits, until `chunks_left` remain or the disk is full. All of `table` is flushed.
    fn write_behind(&mut self, table: &Table, chunks_left: u64) -> io::Result<()> {
        while self.backlog_chunks > chunks_left {
            let (room, mut batch, mut chunks) = (self.database.room()?, Vec::new(), 0);
            while chunks < BATCH_CHUNKS
                && let Some(oldest) = self.backlog.pop_front_if(|oldest| room.holds(chunks + oldest.chunks))
            {
                chunks += oldest.chunks;
                batch.push(oldest);
            }
            let Some(revision) = batch.last().map(|last| last.revision) else { break };
            let rows = batch.iter().flat_map(|Pending { revision, keys, .. }| {
                let rows = keys.iter().map(|key| (key, table.get(key)));
                rows.filter(move |(_, row)| row.is_none_or(|row| row.revision == *revision))
            });
            self.database.write(rows, revision, table.revision())?;
            self.backlog_chunks -= chunks;
            self.journal.forget_through(revision)?;
        }
        Ok(())
    }
}
