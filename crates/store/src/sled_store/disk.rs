//! How a commit reaches the disk: into the journal at once, and into sled with the next compaction.
//!
//! sled's head names the revision that it holds. The store's contents are sled's, with the journal's later commits
//! replayed over them.

use std::sync::Arc;
use std::{io, iter};

use super::compaction::Compactor;
use super::database;
use super::folder::Folder;
use super::journal::Journal;
use super::space::{Space, Usage};
use crate::table::{FIRST_REVISION, Table};
use crate::{Commit, Snapshot};

pub struct Disk {
    journal: Journal,
    database_bytes: u64,
    compactor: Compactor,
    // Last, since it holds the lock.
    folder: Arc<Folder>,
}

impl Disk {
    pub fn open(folder: Folder) -> io::Result<(Self, Table)> {
        let (mut table, mut journaled) = (Table::default(), folder.journaled()?);
        if folder.is_new() {
            database::write(&folder.sled(), FIRST_REVISION, iter::empty(), || Ok(()))?;
            folder.finish_creation()?;
        } else {
            let mut entries = Vec::new();
            let head = database::read(&folder.sled(), |entry| entries.push(entry))?;
            table = Table::from(Snapshot { revision: head.revision, entries });
            journaled = journaled.max(head.journaled);
        }
        let journal =
            Journal::open(folder.journal(), table.revision(), journaled, |commit| table.apply(&commit))?;
        let (database_bytes, folder) = (database::bytes(&folder.sled())?, Arc::new(folder));
        Ok((Self { journal, database_bytes, compactor: Compactor::new(folder.clone()), folder }, table))
    }

    /// The space for the next flush.
    pub fn space(&self, table: &Table) -> io::Result<Space> {
        Ok(Space::new(self.folder.available()?, &self.usage(table), self.compactor.under_way()))
    }

    pub fn flush<'a>(&mut self, commits: impl Iterator<Item = &'a Commit> + Clone) -> io::Result<()> {
        let (needs_file, last) = (self.journal.needs_file(), commits.clone().last());
        self.journal.append(commits)?;
        match last {
            // Otherwise nothing would show that the file is missing, if it were lost.
            Some(last) if needs_file => self.folder.note_journaled(last.revision),
            _ => Ok(()),
        }
    }

    /// To follow each flush. All of `table` is flushed. Returns whether it must be repeated even if no commit comes.
    pub fn maintain(&mut self, table: &Table) -> io::Result<bool> {
        if self.compactor.take_ended() {
            self.database_bytes = database::bytes(&self.folder.sled())?;
            self.journal.measure()?;
        }
        if !self.compactor.is_ready() {
            return Ok(true);
        }
        let (usage, available) = (self.usage(table), self.folder.available()?);
        let is_due = usage.is_compaction_due(available);
        if is_due {
            self.journal.end_file();
            self.compactor.start(table, usage.on_disk(), usage.copy_if_sure_to_fit(available));
        }
        Ok(is_due)
    }

    fn usage(&self, table: &Table) -> Usage {
        Usage::new(table, self.database_bytes, self.journal.bytes())
    }
}
