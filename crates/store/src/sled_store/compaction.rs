//! Replaces the database and the journal's files by a new database, which holds only what is live.
//!
//! A thread copies the entries from memory, as they were at one revision. Meanwhile commits go on, into new files of
//! the journal. The earlier files are removed last, so the store is whole whichever database a crash leaves in place,
//! and a compaction that fails harms nothing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::folder::Folder;
use super::space::{self, Copying};
use super::{database, journal};
use crate::table::Table;
use crate::{Entry, Revision};

const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// Dropping it abandons the compaction that is under way.
pub struct Compactor {
    folder: Arc<Folder>,
    job: Option<Job>,
    not_before: Instant,
}

pub struct Compacted {
    pub database_bytes: u64,
    pub removed_journal_bytes: u64,
}

struct Job {
    progress: Arc<Progress>,
    replaces: u64,
    thread: JoinHandle<io::Result<Compacted>>,
}

#[derive(Default)]
struct Progress {
    bytes_written: AtomicU64,
    is_abandoned: AtomicBool,
}

impl Compactor {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, job: None, not_before: Instant::now() }
    }

    /// Whether a compaction may be started.
    pub fn is_ready(&self) -> bool {
        self.job.is_none() && Instant::now() >= self.not_before
    }

    pub fn under_way(&self) -> Option<Copying> {
        let Job { progress, replaces, .. } = self.job.as_ref()?;
        Some(Copying { written: progress.bytes_written.load(Relaxed), replaces: *replaces })
    }

    /// No file of the journal may hold both commits that `table` has and later ones.
    pub fn start(&mut self, table: &Table, replaces: u64) {
        let (revision, entries) = (table.revision(), table.entries());
        let (folder, progress) = (self.folder.clone(), Arc::<Progress>::default());
        let shared = progress.clone();
        let work = move || compact(&folder, revision, entries, &shared);
        match thread::Builder::new().name("compaction".into()).spawn(work) {
            Ok(thread) => self.job = Some(Job { progress, replaces, thread }),
            Err(error) => self.back_off(&error),
        }
    }

    pub fn take_finished(&mut self) -> Option<Compacted> {
        let outcome = self.job.take_if(|job| job.thread.is_finished())?.thread.join();
        let outcome = outcome.unwrap_or_else(|_| Err(io::Error::other("its thread has panicked")));
        outcome.inspect_err(|error| self.back_off(error)).ok()
    }

    fn back_off(&mut self, error: &io::Error) {
        warn!(%error, "cannot compact the store for now");
        self.not_before = Instant::now() + RETRY_INTERVAL;
    }
}

impl Drop for Compactor {
    fn drop(&mut self) {
        if let Some(job) = self.job.take() {
            job.progress.is_abandoned.store(true, Relaxed);
            // The next start removes whatever is left over.
            let _ = job.thread.join();
        }
    }
}

fn compact(
    folder: &Folder,
    revision: Revision,
    entries: Vec<Entry>,
    progress: &Progress,
) -> io::Result<Compacted> {
    let copy = folder.create_replacement()?;
    let before_step = || {
        if progress.is_abandoned.load(Relaxed) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        progress.bytes_written.store(database::bytes(&copy)?, Relaxed);
        space::require_room_for_step(folder.available()?)
    };
    let switched = database::write(&copy, revision, entries.into_iter(), before_step)
        .and_then(|()| folder.switch_to_replacement());
    switched.and(folder.clean_up_replacement())?;
    let database_bytes = database::bytes(&folder.sled())?;
    let removed_journal_bytes = journal::remove_through(&folder.journal(), revision)?;
    info!(database_bytes, removed_journal_bytes, "compacted the store");
    Ok(Compacted { database_bytes, removed_journal_bytes })
}
