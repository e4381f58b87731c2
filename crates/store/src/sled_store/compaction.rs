//! Replaces the database and the journal's files by a new database, which holds only what is live.
//!
//! A thread copies the entries from memory, as they were at one revision. Meanwhile commits go on, into new files of
//! the journal. The earlier files are removed last, so the store is whole whichever database a crash leaves in place,
//! and a compaction that fails harms nothing.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::folder::Folder;
use super::space::{self, Copying};
use super::{database, journal};
use crate::table::Table;
use crate::{Entry, Revision};

/// The wait after a failure doubles from the first to the second.
const RETRY_INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// Dropping it abandons the compaction that is under way.
pub struct Compactor {
    folder: Arc<Folder>,
    job: Option<Job>,
    not_before: Instant,
    retry_interval: Duration,
}

struct Job {
    progress: Arc<Progress>,
    replaces: u64,
    thread: JoinHandle<io::Result<()>>,
}

#[derive(Default)]
struct Progress {
    /// The most that the copy takes. It is set once the copy is known to fit.
    size: OnceLock<u64>,
    bytes_written: AtomicU64,
    is_abandoned: AtomicBool,
}

impl Compactor {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, job: None, not_before: Instant::now(), retry_interval: RETRY_INTERVALS.0 }
    }

    /// Whether a compaction may be started.
    pub fn is_ready(&self) -> bool {
        self.job.is_none() && Instant::now() >= self.not_before
    }

    pub fn under_way(&self) -> Option<Copying> {
        let Job { progress, replaces, .. } = self.job.as_ref()?;
        Some(Copying {
            size: *progress.size.get()?,
            written: progress.bytes_written.load(Relaxed),
            replaces: *replaces,
        })
    }

    /// No file of the journal may hold both commits that `table` has and later ones. Without a `size`, the thread first
    /// finds out how well the entries compress, and whether they then fit.
    pub fn start(&mut self, table: &Table, replaces: u64, size: Option<u64>) {
        let (revision, entries) = (table.revision(), table.entries());
        let progress =
            Arc::new(Progress { size: size.map(OnceLock::from).unwrap_or_default(), ..Progress::default() });
        let (folder, shared) = (self.folder.clone(), progress.clone());
        let work = move || compact(&folder, revision, entries, &shared);
        match thread::Builder::new().name("compaction".into()).spawn(work) {
            Ok(thread) => self.job = Some(Job { progress, replaces, thread }),
            Err(error) => self.back_off(&error),
        }
    }

    /// Whether a compaction has ended since the last call. Even one that failed may have replaced or removed files.
    pub fn take_ended(&mut self) -> bool {
        let Some(job) = self.job.take_if(|job| job.thread.is_finished()) else { return false };
        match job.thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread has panicked"))) {
            Ok(()) => self.retry_interval = RETRY_INTERVALS.0,
            Err(error) => self.back_off(&error),
        }
        true
    }

    fn back_off(&mut self, error: &io::Error) {
        warn!(%error, "cannot compact the store for now");
        self.not_before = Instant::now() + self.retry_interval;
        self.retry_interval = RETRY_INTERVALS.1.min(2 * self.retry_interval);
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

fn compact(folder: &Folder, revision: Revision, entries: Vec<Entry>, progress: &Progress) -> io::Result<()> {
    if progress.size.get().is_none() {
        let size = space::require_room_for_copy(&entries, folder.available()?)?;
        progress.size.get_or_init(|| size);
    }
    let copy = folder.create_replacement()?;
    let before_step = || {
        if progress.is_abandoned.load(Relaxed) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        progress.bytes_written.store(database::bytes(&copy)?, Relaxed);
        space::require_room_for_step(folder.available()?)
    };
    let written = database::write(&copy, revision, entries.into_iter(), before_step);
    written.and_then(|()| folder.switch_to_replacement()).and(folder.clean_up_replacement())?;
    journal::remove_through(&folder.journal(), revision)?;
    info!(bytes = database::bytes(&folder.sled())?, "compacted the store");
    Ok(())
}
