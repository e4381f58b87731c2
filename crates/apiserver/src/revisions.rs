//! No revision is used twice, not even by a store that was put back to an earlier state.
//!
//! A client knows the cluster by a revision alone. If one revision could stand for two states, a watch would
//! resume across the difference, and a stale precondition or term would hold. So where the store may have
//! gone back, its revisions go on from beyond all that were handed out, and those in between have expired.
//!
//! A data folder cannot tell that it is a copy, so its revisions skip ahead at every start. A shared store
//! can be renumbered only by ending its other API servers, so that waits until etcd or the
//! [`HighWaterMark`] shows the need.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::{Arc, Once},
    time::Duration,
};

use flyball_credentials::files::{self, FileError};
use flyball_store::{Location, MAX_REVISION, OpenError, Renumbering, Revision, Store};
use jiff::Timestamp;
use tokio::time::sleep;
use tracing::warn;

use crate::Cache;
use crate::registry::NAMESPACES;

/// More commits than a cluster makes between two updates of the mark.
const MIN_SKIP: Revision = 1_000_000_000;
const MIN_MARK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_MARK_INTERVAL: Duration = Duration::from_secs(60);

/// Opens the store, and renumbers a shared one if it has gone back. `served` is the [`HighWaterMark`].
pub async fn open_store(location: Location, served: Revision) -> Result<Arc<dyn Store>, OpenError> {
    let next = |used| beyond(used, Timestamp::now(), &mut fastrand::Rng::new());
    location.open_with(Some(Renumbering { served, next })).await
}

/// Has a data folder's next commit take a revision that no copy of the folder can have used.
pub fn skip_ahead(
    store: &dyn Store,
    cache: &Cache,
    served: flyball_api::Revision,
    now: Timestamp,
    random: &mut fastrand::Rng,
) {
    let is_new = served.is_zero() && cache.is_empty(&NAMESPACES);
    if !store.is_shared() && !is_new {
        let next = beyond(cache.revision().max(served).0, now, random);
        store.skip_to(next);
        cache.expire_until(flyball_api::Revision(next));
    }
}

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

    /// Writes the cache's revision whenever that has risen. Only the mark shows that a copy of etcd's folders was
    /// put back, so on a shared store it stays close behind. A data folder needs it only under a wrong clock.
    pub async fn follow(&self, cache: &Cache, is_shared: bool) -> Infallible {
        let max_interval = if is_shared { MIN_MARK_INTERVAL } else { MAX_MARK_INTERVAL };
        let mut interval = MIN_MARK_INTERVAL;
        loop {
            let marked = cache.revision();
            self.write(marked.0);
            sleep(interval).await;
            interval = max_interval.min(interval * 4);
            cache.wait_until(|| cache.revision() > marked).await;
        }
    }

    /// A server does without the mark while its keys are on a disk that is read-only or full.
    pub fn write(&self, revision: Revision) {
        if let Err(error) = files::refresh(&self.file, &format!("{}\n", revision.max(self.at_start))) {
            self.warning.call_once(|| warn!(%error, "cannot note the latest revision"));
        }
    }
}
