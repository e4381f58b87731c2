//! How a commit reaches the disk: into the journal at once, and into sled some time later.
//!
//! sled is thereby written in large batches, and never sees a value that is soon replaced. Its head names
//! the revision up to which the journal may be forgotten. A key that a later commit has changed can be in
//! any state there, since replaying the journal puts it right.

use std::collections::VecDeque;
use std::io;

use super::compaction::Compactor;
use super::database::{Contents, Database};
use super::folder::Folder;
use super::journal::Journal;
use super::space::{Space, SpaceChange};
use crate::table::Table;
use crate::{Commit, CommitError, Key, Priority, Revision};

/// How far sled may trail. This bounds the journal, and the time that replaying it takes.
const BACKLOG_CHUNKS: u64 = 4096;
/// How much sled is given at a time. Commits wait for that long, a few milliseconds.
const BATCH_CHUNKS: u64 = 128;

pub struct Disk {
    journal: Journal,
    backlog: VecDeque<Pending>,
    /// The sum over `backlog`.
    backlog_chunks: u64,
    /// The most that `backlog` may hold after a flush. It is raised while a new database catches up.
    backlog_limit: u64,
    /// The commits that have left `backlog`, and that the copy which is being made lacks.
    uncopied: Vec<Pending>,
    compactor: Compactor,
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
        let mut disk = Self {
            journal,
            backlog: VecDeque::new(),
            backlog_chunks: 0,
            backlog_limit: BACKLOG_CHUNKS,
            uncopied: Vec::new(),
            compactor: Compactor::new(database.folder().clone()),
            database,
        };
        let mut table = Table::from(snapshot);
        for commit in commits {
            disk.add_to_backlog(&commit, &SpaceChange::of(&commit, &table));
            table.apply(&commit);
        }
        Ok((disk, table))
    }

    /// The space for the next flush. On a disk that has become short of it, sled catches up first.
    pub fn begin(&mut self, table: &Table) -> io::Result<Space> {
        let mut space = self.database.space()?;
        if self.backlog_chunks > space.spare_chunks() {
            self.write_behind(table, 0)?;
            space = self.database.space()?;
        }
        Ok(space.with_backlog(self.backlog_chunks))
    }

    /// Admits the commit that follows `table`, which must then be flushed. A refusal changes nothing.
    pub fn stage(
        &mut self,
        commit: &Commit,
        priority: Priority,
        table: &Table,
        space: &mut Space,
    ) -> Result<(), CommitError> {
        let demand = SpaceChange::of(commit, table);
        space.take(&demand, priority)?;
        self.add_to_backlog(commit, &demand);
        Ok(())
    }

    pub fn flush<'a>(&mut self, commits: impl Iterator<Item = &'a Commit> + Clone) -> io::Result<()> {
        let (needs_file, last) = (self.journal.needs_file(), commits.clone().last());
        self.journal.append(commits)?;
        match last {
            // Otherwise nothing would show that the file is missing, if it were lost.
            Some(last) if needs_file => self.database.note_journaled(last.revision),
            _ => Ok(()),
        }
    }

    /// To follow each flush, and to be repeated while [`Self::is_busy`].
    pub fn maintain(&mut self, table: &Table) -> io::Result<()> {
        self.backlog_limit = self.backlog_limit.saturating_sub(BATCH_CHUNKS).max(BACKLOG_CHUNKS);
        self.write_behind(table, self.backlog_limit)?;
        if let Some(revision) = self.compactor.advance(&mut self.database, table)? {
            self.restart_backlog_at(revision)?;
        }
        if self.compactor.revision().is_none() {
            self.uncopied = Vec::new();
        }
        Ok(())
    }

    /// Whether there is work to do even if no commit comes.
    pub fn is_busy(&self) -> bool {
        self.compactor.is_busy() || self.backlog_limit > BACKLOG_CHUNKS
    }

    /// Leaves everything in sled, if there is room for that.
    pub fn close(mut self, table: &Table) -> io::Result<()> {
        self.compactor.abandon();
        self.write_behind(table, 0)
    }

    /// The database has been replaced by one at `revision`. It catches up by a batch at a time, between flushes.
    fn restart_backlog_at(&mut self, revision: Revision) -> io::Result<()> {
        let commits = self.uncopied.drain(..).chain(self.backlog.drain(..));
        self.backlog = commits.filter(|commit| commit.revision > revision).collect();
        self.backlog_chunks = self.backlog.iter().map(|commit| commit.chunks).sum();
        self.backlog_limit = self.backlog_chunks;
        self.journal.remove_through(revision)
    }

    fn add_to_backlog(&mut self, commit: &Commit, demand: &SpaceChange) {
        let keys = commit.writes.iter().map(|write| write.key().clone()).collect();
        // A deletion that is replayed may find its key gone, and still has to move the head.
        let chunks = demand.touched_chunks.max(1);
        self.backlog.push_back(Pending { revision: commit.revision, keys, chunks });
        self.backlog_chunks += chunks;
    }

    /// Gives sled the oldest commits, until `chunks_left` remain or the disk is full. All of `table` is flushed.
    fn write_behind(&mut self, table: &Table, chunks_left: u64) -> io::Result<()> {
        while self.backlog_chunks > chunks_left {
            let (space, mut batch, mut chunks) = (self.database.space()?, Vec::new(), 0);
            while chunks < BATCH_CHUNKS
                && let Some(oldest) = self.backlog.pop_front_if(|oldest| space.holds(chunks + oldest.chunks))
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
            let copied = self.compactor.revision().unwrap_or(revision);
            self.uncopied.extend(batch.into_iter().filter(|commit| commit.revision > copied));
            self.journal.remove_through(revision.min(copied))?;
        }
        Ok(())
    }
}
