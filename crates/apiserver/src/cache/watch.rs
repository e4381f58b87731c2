//! One ordered stream of changes over any number of resources.
//!
//! Changes come in the order of their commits, with no gap or repeat, and no commit spans two batches. A
//! watch that cannot keep that promise, because history was trimmed before it read it, ends with Expired.

use std::collections::VecDeque;
use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, ObjectKey, Revision};
use tokio::time::{Instant, timeout_at};

use super::Cache;
use super::audience::{Cursor, Interest, Seat};
use super::contents::Contents;
use super::filter::Filter;
use super::history::{Transition, expired};
use super::scope::Scope;
use crate::telemetry::WATCHERS;
use crate::{Object, Progress, Registry, Selection, WatchStart};

/// Both ends of a stream keep buffers as large as its largest batch.
const BATCH_BYTES: usize = 128 << 10;
/// The most changes of one resource that a watch takes from history at a time.
const CHANGES_AT_ONCE: usize = 256;
/// A watcher that follows every commit hears of mere progress and metadata at most this often.
const PACE: Duration = Duration::from_millis(20);
/// A delivery costs about the same whether it holds one change or several. So where at least this many watch
/// the same objects, each rests after a delivery, and what comes meanwhile goes out together.
const CROWD: usize = 32;
const REST_PER_WATCHER: Duration = Duration::from_micros(500);
const LONGEST_REST: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Batch {
    pub part: Part,
    /// The watcher now has everything that it selected, up to this revision.
    pub revision: Revision,
    pub changes: Vec<Change>,
    /// For a watch of every resource: what is served at `revision`, at first and whenever it changes.
    pub served: Option<Arc<Registry>>,
}

impl Batch {
    pub(crate) fn whole_objects(&mut self) -> impl Iterator<Item = &mut Object> {
        self.changes.iter_mut().filter(|change| !change.metadata_only).map(|change| &mut change.object)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Snapshot,
    SnapshotEnd,
    Changes,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub kind: ChangeKind,
    pub object: Object,
    pub metadata_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Added,
    Modified,
    /// Removed, or no longer selected. The object is its last selected state, at this change's revision.
    Deleted,
}

pub struct Watch {
    cache: Cache,
    seat: Seat,
    cursor: Arc<Cursor>,
    scope: Scope,
    progress: Progress,
    /// Why the watch cannot start, until that has been reported.
    expired: Option<ApiError>,
    /// What is left of the opening snapshot, if it is under way.
    snapshot: Option<VecDeque<Unsent>>,
    /// Taken from history, up to `read`, and not yet handed out.
    backlog: VecDeque<Change>,
    read: Revision,
    reported: Revision,
    reported_at: Instant,
    reported_registry: Option<Arc<Registry>>,
    sweeps_seen: u64,
    interruptions_seen: u64,
    has_ended: bool,
}

struct Unsent {
    filter: Arc<Filter>,
    contents: Contents,
    after: ObjectKey,
}

impl Cache {
    pub(crate) async fn watch(
        &self,
        selections: Vec<Selection>,
        start: WatchStart,
        progress: Progress,
    ) -> Result<Watch, ApiError> {
        let mut expired = None;
        match start {
            WatchStart::After(revision) if let Err(error) = self.check_not_skipped(revision) => {
                expired = Some(error);
            }
            WatchStart::Snapshot { not_older_than: revision } | WatchStart::After(revision) => {
                self.catch_up(revision).await?;
            }
            WatchStart::Now => {}
        }
        let mut state = self.0.state.write();
        let registry = state.registry().clone();
        let scope = Scope::new(selections, &registry)?;
        let cursor = Arc::new(Cursor::default());
        let (mut read, mut snapshot) = (state.revision, None);
        match start {
            WatchStart::Now => {}
            WatchStart::Snapshot { .. } => {
                let unsent = |filter: Arc<Filter>| Unsent {
                    contents: state.contents(filter.served.storage()),
                    after: ObjectKey::default(),
                    filter,
                };
                snapshot = Some(scope.filters(&registry).map(unsent).collect());
            }
            WatchStart::After(revision) => {
                read = revision;
                // An empty table too must say whether history reaches back that far.
                scope.filters(&registry).for_each(|filter| _ = state.table(filter.served.storage()));
                let selected = state.tables.keys().filter(|resource| scope.topic(resource).is_some());
                cursor.unread.lock().extend(selected.map(|resource| (resource.clone(), revision)));
            }
        }
        let mut interests = scope.interests();
        interests.extend((progress == Progress::Always).then_some(Interest::Progress));
        WATCHERS.inc();
        Ok(Watch {
            cache: self.clone(),
            seat: state.audience.join(cursor.clone(), interests),
            cursor,
            scope,
            progress,
            expired,
            snapshot,
            backlog: VecDeque::new(),
            read,
            reported: read,
            reported_at: Instant::now(),
            reported_registry: None,
            sweeps_seen: state.sweeps,
            interruptions_seen: state.interruptions,
            has_ended: false,
        })
    }
}

impl Watch {
    /// Ends after an error, when a selected kind is redefined or gone, and when the server shuts down.
    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Result<Batch, ApiError>> {
        tokio::task::consume_budget().await;
        if self.snapshot.is_some() {
            return Some(Ok(self.snapshot_chunk()));
        }
        while !self.has_ended {
            if self.backlog.is_empty()
                && let Err(error) = self.read_history()
            {
                self.has_ended = true;
                return Some(Err(error));
            }
            if let Some(batch) = self.changes() {
                return Some(Ok(batch));
            }
            if self.cursor.unread.lock().is_empty() {
                self.has_ended = self.is_obsolete();
                if !self.has_ended {
                    self.wait_for_news().await;
                }
            }
        }
        None
    }

    async fn wait_for_news(&self) {
        self.cursor.wake.notified().await;
        while let Some(due) = self.rest().map(|rest| self.reported_at + rest)
            && Instant::now() < due
        {
            timeout_at(due, self.cursor.wake.notified()).await.ok();
        }
    }

    /// How long after the last delivery the present news is due.
    fn rest(&self) -> Option<Duration> {
        let is_pressing =
            || self.cursor.unread.lock().keys().any(|resource| self.scope.shows_whole(resource));
        match self.cursor.crowd() {
            crowd @ CROWD.. => Some(REST_PER_WATCHER.mul_f64(crowd as f64).min(LONGEST_REST)),
            _ => (self.progress == Progress::Always && !is_pressing()).then_some(PACE),
        }
    }

    fn snapshot_chunk(&mut self) -> Batch {
        let (mut changes, mut bytes) = (Vec::new(), 0);
        let mut unsent = self.snapshot.take().unwrap_or_default();
        while bytes < BATCH_BYTES
            && let Some(Unsent { filter, contents, after }) = unsent.pop_front()
        {
            let metadata_only = filter.selection.metadata_only;
            let filled_by = filter.scan(&contents, &after).find(|object| {
                changes.push(Change { kind: ChangeKind::Added, object: object.clone(), metadata_only });
                bytes += object.size();
                bytes >= BATCH_BYTES
            });
            if let Some(last) = filled_by {
                unsent.push_front(Unsent { filter, contents, after: last.key().clone() });
            }
        }
        let part = if unsent.is_empty() { Part::SnapshotEnd } else { Part::Snapshot };
        self.snapshot = Some(unsent).filter(|unsent| !unsent.is_empty());
        Batch { part, revision: self.read, changes, served: self.news_of_registry(self.read) }
    }

    /// Moves unread changes to the backlog. They are matched only after the cache's lock is let go.
    fn read_history(&mut self) -> Result<(), ApiError> {
        self.expired.take().map_or(Ok(()), Err)?;
        let state = self.cache.0.state.read();
        if state.interruptions != self.interruptions_seen {
            let why = "the API server has lost touch with its store";
            return Err(ApiError::new(ErrorReason::ServiceUnavailable, why).retry_after(1));
        }
        if self.scope.others.is_some() && self.read < state.objects_resurfaced {
            return Err(expired(self.read, state.objects_resurfaced));
        }
        let mut marks = self.cursor.unread.lock();
        let mut horizon = state.revision;
        let mut unread = Vec::new();
        for (resource, after) in std::mem::take(&mut *marks) {
            let Some((table, topic)) = state.tables.get(&resource).zip(self.scope.topic(&resource)) else {
                continue;
            };
            let changes: Vec<_> = table.history.after(topic, after)?.take(CHANGES_AT_ONCE + 1).collect();
            if let Some(excess) = changes.get(CHANGES_AT_ONCE) {
                horizon = horizon.min(just_before(excess.revision));
            }
            unread.push((resource, changes));
        }
        let mut taken = Vec::new();
        for (resource, changes) in unread {
            let (due, later) = changes.split_at(changes.partition_point(|change| change.revision <= horizon));
            if let Some(first) = later.first() {
                marks.insert(resource.clone(), just_before(first.revision));
            }
            let with_filter = |&change: &&Arc<Transition>| {
                Some((change.clone(), self.scope.filter(&resource, state.registry_at(change.revision))?))
            };
            taken.extend(due.iter().filter_map(with_filter));
        }
        drop((marks, state));
        taken.sort_by_key(|(change, _)| change.revision);
        self.backlog.extend(taken.iter().filter_map(|(change, filter)| seen_through(filter, change)));
        self.read = horizon;
        Ok(())
    }

    /// The next batch from the backlog, unless there is nothing worth telling.
    fn changes(&mut self) -> Option<Batch> {
        let (mut changes, mut bytes, mut last) = (Vec::new(), 0, Revision::ZERO);
        while let Some(change) =
            self.backlog.pop_front_if(|next| bytes < BATCH_BYTES || next.object.revision() == last)
        {
            (bytes, last) = (bytes + change.object.size(), change.object.revision());
            changes.push(change);
        }
        let revision = if self.backlog.is_empty() { self.read } else { last };
        let served = self.news_of_registry(revision);
        if changes.is_empty() && served.is_none() && !self.is_progress_due(revision) {
            return None;
        }
        (self.reported, self.reported_at) = (revision, Instant::now());
        Some(Batch { part: Part::Changes, revision, changes, served })
    }

    fn is_progress_due(&mut self, revision: Revision) -> bool {
        let is_wanted = match self.progress {
            Progress::Never => false,
            Progress::Always => true,
            Progress::Bookmarks => {
                let sweeps = self.cache.0.state.read().sweeps;
                std::mem::replace(&mut self.sweeps_seen, sweeps) != sweeps
            }
        };
        is_wanted && revision > self.reported
    }

    fn news_of_registry(&mut self, revision: Revision) -> Option<Arc<Registry>> {
        self.scope.others.as_ref()?;
        let registry = self.cache.0.state.read().registry_at(revision).clone();
        let known = self.reported_registry.replace(registry.clone());
        known.is_none_or(|known| !Arc::ptr_eq(&known, &registry)).then_some(registry)
    }

    /// Judged at the revision read, so that a vanished kind's deletions are all delivered first.
    fn is_obsolete(&self) -> bool {
        let state = self.cache.0.state.read();
        let registry = state.registry_at(self.read);
        state.is_closing || self.scope.named.values().any(|filter| !registry.serves(&filter.served))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHERS.dec();
        self.cache.0.state.write().audience.leave(self.seat);
    }
}

/// What a transition looks like to somebody who sees only what `filter` matches.
fn seen_through(filter: &Filter, change: &Transition) -> Option<Change> {
    let [before, after] =
        [&change.before, &change.after].map(|side| side.as_ref().filter(|it| filter.matches(it)));
    let (kind, stored) = match (before, after) {
        (None, Some(after)) => (ChangeKind::Added, after),
        (Some(_), Some(after)) => (ChangeKind::Modified, after),
        (Some(before), None) => (ChangeKind::Deleted, before),
        (None, None) => return None,
    };
    let object = Object::new(filter.served.clone(), stored.clone()).at(change.revision);
    Some(Change { kind, object, metadata_only: filter.selection.metadata_only })
}

fn just_before(revision: Revision) -> Revision {
    Revision(revision.0 - 1)
}
