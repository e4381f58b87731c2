//! Gives sled's dead room back to the disk, by copying the live entries into a new database.
//!
//! sled reuses a segment of its file only once every page in it has moved, and moves one such page for each
//! that it rewrites. A leaf that deletions have emptied is seldom written again, and sled counts its old
//! contents as live until it is. So under churn the file grows without bound, and it hardly ever shrinks.
//!
//! A thread copies the entries from memory, as they were at one revision. Meanwhile the old database stays in
//! use, and the journal keeps every later commit. So either database is whole, whichever a crash leaves in place.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use tracing::{info, warn};

use super::database::Database;
use super::folder::Folder;
use super::record::chunk_count;
use super::space::Space;
use crate::table::{Row, Table};
use crate::{Key, Revision};

/// How many times its live data a database may take. A new one takes less than twice.
const MAX_AMPLIFICATION: u64 = 3;
/// What it may take besides, so that a small store is not copied every few seconds.
const SLACK_BYTES: u64 = 16 << 20;
/// About what sled spends on an entry besides its key and its value.
const ENTRY_BYTES: u64 = 64;
/// A batch locks every database of the process, so commits may wait for one.
const BATCH_CHUNKS: u64 = 128;
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub struct Compactor {
    folder: Arc<Folder>,
    job: Option<Job>,
    not_before: Instant,
}

/// Its thread makes the copy, waits for the database that the copy has replaced, and removes whichever is left over.
struct Job {
    /// That of the copy, until it has been taken.
    revision: Option<Revision>,
    copy: Receiver<Database>,
    replaced: Sender<Database>,
    thread: JoinHandle<io::Result<()>>,
}

impl Compactor {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, job: None, not_before: Instant::now() }
    }

    pub fn is_busy(&self) -> bool {
        self.job.is_some()
    }

    /// The revision of the copy that is being made, which needs every later commit.
    pub fn revision(&self) -> Option<Revision> {
        self.job.as_ref()?.revision
    }

    /// Takes the next step, if one is due. All of `table` is flushed. Returns the revision of the copy if that
    /// has replaced `database`. After an error neither must be used again.
    pub fn advance(&mut self, database: &mut Database, table: &Table) -> io::Result<Option<Revision>> {
        if let Some(job) = &mut self.job
            && let Ok(mut copy) = job.copy.try_recv()
        {
            copy.note_journaled(table.revision())?;
            self.folder.switch_to_replacement()?;
            // A thread that has panicked leaves the old database to the next start.
            let _ = job.replaced.send(mem::replace(database, copy));
            return Ok(job.revision.take());
        }
        if let Some(job) = self.job.take_if(|job| job.thread.is_finished()) {
            self.back_off_after(job.join());
        }
        if self.job.is_none() && Instant::now() >= self.not_before && self.is_due(database, table)? {
            let started = Job::start(self.folder.clone(), table).map(|job| self.job = Some(job));
            self.back_off_after(started);
        }
        Ok(None)
    }

    pub fn abandon(&mut self) {
        // The next start removes whatever is left over.
        let _ = self.job.take().map(Job::join);
    }

    fn is_due(&self, database: &Database, table: &Table) -> io::Result<bool> {
        // sled has yet to hear of the latest deletions, and the table does not know what compression saves.
        let live = database.record_bytes().min(table.bytes()) + table.len() as u64 * ENTRY_BYTES;
        Ok(database.log_bytes()? > live * MAX_AMPLIFICATION + SLACK_BYTES
            && Space::new(self.folder.available()?).holds_copy(2 * live, BATCH_CHUNKS))
    }

    /// A failure harms nothing, since the old database is still in use.
    fn back_off_after(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            warn!(%error, "cannot compact the store for now");
            self.not_before = Instant::now() + RETRY_INTERVAL;
        }
    }
}

impl Drop for Compactor {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Job {
    fn start(folder: Arc<Folder>, table: &Table) -> io::Result<Self> {
        let (revision, rows) = (table.revision(), table.rows());
        let ((finished, copy), (replaced, retired)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::Builder::new().name("compaction".into()).spawn(move || {
            let is_wanted = || !matches!(retired.try_recv(), Err(TryRecvError::Disconnected));
            let outcome = copy_rows(&folder, rows, revision, is_wanted).and_then(|copy| {
                let bytes = copy.log_bytes()?;
                if finished.send(copy).is_ok()
                    && let Ok(old) = retired.recv()
                {
                    info!(from = Database::log_bytes(&old)?, to = bytes, "compacted the store");
                }
                Ok(())
            });
            folder.clean_up_replacement().and(outcome)
        })?;
        Ok(Self { revision: Some(revision), copy, replaced, thread })
    }

    fn join(self) -> io::Result<()> {
        drop((self.copy, self.replaced));
        self.thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread has panicked")))
    }
}

fn copy_rows(
    folder: &Arc<Folder>,
    mut rows: Vec<(Key, Row)>,
    revision: Revision,
    is_wanted: impl Fn() -> bool,
) -> io::Result<Database> {
    // What has long been unchanged tends to stay so, and then shares no page with what does not.
    rows.sort_unstable_by_key(|(_, row)| row.revision);
    let (mut copy, mut rows) = (Database::create_replacement(folder.clone())?, rows.into_iter().peekable());
    // At least once, since a store without entries has a revision too.
    loop {
        let (mut batch, mut chunks) = (Vec::new(), 0);
        while let Some((key, row)) = rows.next_if(|_| chunks < BATCH_CHUNKS) {
            chunks += u64::from(chunk_count(key.len(), row.value.len()));
            batch.push((key, row));
        }
        if !is_wanted() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if !Space::new(folder.available()?).holds_copy(0, chunks) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        copy.write(batch.iter().map(|(key, row)| (key, Some(row))), revision, revision)?;
        if rows.peek().is_none() {
            return Ok(copy);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Otherwise one compaction would follow another for ever.
    #[test]
    fn a_copy_is_far_from_due_itself_whatever_the_size_of_its_values() {
        for (value_bytes, entries) in [(0, 60_000), (200, 30_000), (1500, 8000), (4100, 3000), (60_000, 200)]
        {
            let path = tempfile::tempdir().unwrap();
            let folder = Arc::new(Folder::claim(path.path()).unwrap());
            let row = |number: u64| {
                let mut value = vec![0; value_bytes];
                fastrand::Rng::with_seed(number).fill(&mut value);
                (number.to_string().into(), Row { value: value.into(), revision: number })
            };
            let copy = copy_rows(&folder, (0..entries).map(row).collect(), entries, || true).unwrap();
            let (log, live) = (copy.log_bytes().unwrap(), copy.record_bytes() + entries * ENTRY_BYTES);
            assert!(log < 2 * live + SLACK_BYTES / 8, "{log} bytes for {live}, in values of {value_bytes}");
        }
    }
}
