//! No revision is used twice, not even by a store that was put back to an earlier state.
//!
//! A client knows the cluster by a revision alone. If one revision could stand for two states, a watch would
//! resume across the difference, and a stale precondition or term would hold. So where the store may have
//! gone back, its revisions go on from beyond all that were handed out, and those in between have expired.
//!
//! A data folder cannot tell that it is a copy, so its revisions skip ahead at every start. A shared store
//! can be renumbered only by ending its other API servers, so that waits until the [`HighWaterMark`] shows
//! the need.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::Once,
    time::Duration,
};

use flyball_credentials::files::{self, FileError};
use flyball_store::{MAX_REVISION, Revision};
use jiff::Timestamp;
use tokio::time::sleep;
use tracing::warn;

use crate::Cache;

/// More commits than a cluster makes between two updates of the mark.
const MIN_SKIP: Revision = 1_000_000_000;
const FIRST_MARK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_MARK_INTERVAL: Duration = Duration::from_secs(60);

/// A revision beyond `used`, and beyond those that a lost continuation of the store has used since.
///
/// No cluster commits a million times a second, so the time in microseconds is such a revision. Where a wrong
/// clock is no help, a skip of random length still keeps two continuations apart, in either order.
pub fn beyond(used: Revision, now: Timestamp, random: &mut fastrand::Rng) -> Revision {
    match Revision::try_from(now.as_microsecond()) {
        Ok(microseconds) if microseconds > used => microseconds,
        _ => used.saturating_add(random.u64(MIN_SKIP..2 * MIN_SKIP)),
    }
}

/// The highest revision that this machine has served, in a file beside the keys and so apart from the data.
pub struct HighWaterMark {
    file: PathBuf,
    /// Zero if there was none.
    pub at_start: Revision,
    warning: Once,
}

impl HighWaterMark {
    pub fn read(folder: &Path) -> Result<Self, FileError> {
        let file = folder.join("revision");
        // It is not flushed, so a power cut can leave it empty.
        let mark = files::find(&file)?.and_then(|text| text.trim().parse().ok());
        let at_start = mark.filter(|mark| *mark < MAX_REVISION).unwrap_or_default();
        Ok(Self { file, at_start, warning: Once::new() })
    }

    /// Follows the cache: closely at first, since that is where a copy of the stopped store branches off.
    pub async fn keep_up(&self, cache: &Cache) -> Infallible {
        let mut interval = FIRST_MARK_INTERVAL;
        loop {
            let marked = cache.revision();
            self.write(marked.0);
            sleep(interval).await;
            interval = MAX_MARK_INTERVAL.min(interval * 4);
            cache.until(|| cache.revision() > marked).await;
        }
    }

    /// A server does without the mark while its keys are on a disk that is read-only or full.
    pub fn write(&self, revision: Revision) {
        if let Err(error) = files::refresh(&self.file, &format!("{}\n", revision.max(self.at_start))) {
            self.warning.call_once(|| warn!(%error, "cannot note the latest revision"));
        }
    }
}
