//! One ordered stream of changes over any number of resources.
//!
//! Changes come in the order of their commits, with no gap or repeat, and no commit spans two batches. A
//! watch that cannot keep that promise, because the watch cache dropped a change before it read it, ends
//! with Expired. Each watch applies its selectors in its own task, and yields while it does.

use std::collections::VecDeque;
use std::{ops::ControlFlow, sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, ObjectKey, Revision};
use tokio::task::{consume_budget, yield_now};
use tokio::time::{Instant, timeout_at};

use super::Cache;
use super::filter::Filter;
use super::scan::{SLICE_COST, Scan, Step};
use super::subscription::Subscription;
use super::undecided::Undecided;
use super::watch_cache::{Transition, expired};
use super::watchers::{Cursor, Interest, WatcherId};
use crate::telemetry::WATCHERS;
use crate::{Object, Progress, Registry, Selection, WatchStart};

/// Both ends of a stream keep buffers as large as its largest batch.
const BATCH_BYTES: usize = 128 << 10;
/// The most that a watch takes from the watch cache of one resource at a time. It keeps those objects alive
/// for as long as its client takes to read them.
const MAX_READ_CHANGES: usize = 256;
const MAX_READ_BYTES: usize = 1 << 20;
/// A watcher that follows every commit hears of mere progress and metadata at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(20);
/// A delivery costs about the same whether it holds one change or several. So where at least this many watch
/// the same objects, each waits after a delivery, and what comes meanwhile goes out together.
const MIN_WATCHERS_TO_DEBOUNCE: usize = 32;
const DEBOUNCE_PER_WATCHER: Duration = Duration::from_micros(500);
const MAX_DEBOUNCE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct WatchBatch {
    pub part: Part,
    /// The watcher now has everything that it selected, up to this revision.
    pub revision: Revision,
    pub changes: Vec<Change>,
    /// For a watch of every resource: what is served at `revision`, at first and whenever it changes.
    pub served: Option<Arc<Registry>>,
}

impl WatchBatch {
    /// What must be converted before [`Self::decide`].
    pub(crate) fn undecided_objects(&mut self) -> Vec<&mut Object> {
        self.changes
            .iter_mut()
            .filter_map(|it| it.undecided.as_deref_mut())
            .flat_map(Undecided::objects)
            .collect()
    }

    /// Gives each undecided change its true kind, or drops it.
    pub(crate) fn decide(&mut self) {
        self.changes.retain_mut(|change| {
            let Some(undecided) = change.undecided.take() else { return true };
            let Some((kind, object)) = ChangeKind::of(undecided.selected()) else { return false };
            (change.kind, change.object) = (kind, object.at(change.object.revision()));
            true
        });
    }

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
    pub(super) undecided: Option<Box<Undecided>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Added,
    Modified,
    /// Removed, or no longer selected. The object is its last selected state, at this change's revision.
    Deleted,
}

impl ChangeKind {
    /// From the states before and after that are selected. Also returns the one to show.
    pub(super) fn of<T>(states: [Option<T>; 2]) -> Option<(Self, T)> {
        match states {
            [None, Some(after)] => Some((Self::Added, after)),
            [Some(_), Some(after)] => Some((Self::Modified, after)),
            [Some(before), None] => Some((Self::Deleted, before)),
            [None, None] => None,
        }
    }
}

pub struct Watch {
    cache: Cache,
    id: WatcherId,
    cursor: Arc<Cursor>,
    subscription: Subscription,
    progress: Progress,
    /// Why the watch cannot start, until that has been reported.
    expired: Option<ApiError>,
    /// What is left of the opening snapshot, if it is under way.
    snapshot: Option<VecDeque<Scan>>,
    /// Taken from the watch cache, up to `read`, and not yet matched.
    unmatched: VecDeque<(Arc<Transition>, Arc<Filter>)>,
    /// Matched, and not yet handed out.
    unsent: VecDeque<Change>,
    read: Revision,
    reported: Revision,
    reported_at: Instant,
    reported_registry: Option<Arc<Registry>>,
    sweeps_seen: u64,
    interruptions_seen: u64,
    has_ended: bool,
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
                self.wait_for_requested(revision).await?;
            }
            WatchStart::Now => {}
        }
        let subscription = Subscription::new(selections, &self.registry())?;
        let mut state = self.0.state.write();
        let registry = state.registry().clone();
        let cursor = Arc::new(Cursor::default());
        let (mut read, mut snapshot) = (state.revision, None);
        match start {
            WatchStart::Now => {}
            WatchStart::Snapshot { .. } => {
                let scan = |filter: Arc<Filter>| Scan {
                    contents: state.contents(filter.served.storage()),
                    after: ObjectKey::default(),
                    filter,
                };
                snapshot = Some(subscription.filters(&registry).map(scan).collect());
            }
            WatchStart::After(revision) => {
                read = revision;
                // A resource without objects must also say whether its watch cache reaches back that far.
                subscription.filters(&registry).for_each(|it| _ = state.collection(it.served.storage()));
                let selected = state.collections.keys().filter(|id| subscription.topic(id).is_some());
                cursor.unread.lock().extend(selected.map(|resource| (resource.clone(), revision)));
            }
        }
        let mut interests = subscription.interests();
        interests.extend((progress == Progress::Always).then_some(Interest::Progress));
        WATCHERS.inc();
        Ok(Watch {
            cache: self.clone(),
            id: state.watchers.add(cursor.clone(), interests),
            cursor,
            subscription,
            progress,
            expired,
            snapshot,
            unmatched: VecDeque::new(),
            unsent: VecDeque::new(),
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
    pub async fn next(&mut self) -> Option<Result<WatchBatch, ApiError>> {
        consume_budget().await;
        while self.snapshot.is_some() {
            match self.next_of_snapshot() {
                Some(batch) => return Some(Ok(batch)),
                None => yield_now().await,
            }
        }
        let mut cost = 0;
        while !self.has_ended {
            if self.unmatched.is_empty()
                && self.unsent.is_empty()
                && let Err(error) = self.read_watch_cache()
            {
                self.has_ended = true;
                return Some(Err(error));
            }
            while let Some((change, filter)) = self.unmatched.pop_front() {
                self.unsent.extend(seen_through(&filter, &change));
                cost += filter.cost(change.object());
                if cost >= SLICE_COST {
                    cost = 0;
                    yield_now().await;
                }
            }
            if let Some(batch) = self.next_of_changes() {
                return Some(Ok(batch));
            }
            if self.cursor.unread.lock().is_empty() {
                self.has_ended = self.is_obsolete();
                if !self.has_ended {
                    self.wait_for_changes().await;
                }
            }
        }
        None
    }

    async fn wait_for_changes(&self) {
        self.cursor.wake.notified().await;
        while let Some(due) = self.debounce().map(|debounce| self.reported_at + debounce)
            && Instant::now() < due
        {
            timeout_at(due, self.cursor.wake.notified()).await.ok();
        }
    }

    /// How long after the last delivery the next one is due.
    fn debounce(&self) -> Option<Duration> {
        let is_urgent =
            || self.cursor.unread.lock().keys().any(|id| self.subscription.wants_whole_objects(id));
        match self.cursor.watcher_count() {
            count @ MIN_WATCHERS_TO_DEBOUNCE.. => {
                Some(DEBOUNCE_PER_WATCHER.mul_f64(count as f64).min(MAX_DEBOUNCE))
            }
            _ => (self.progress == Progress::Always && !is_urgent()).then_some(PROGRESS_INTERVAL),
        }
    }

    /// Scans for one slice, and returns nothing if that has found no match.
    fn next_of_snapshot(&mut self) -> Option<WatchBatch> {
        let (scans, mut changes, mut bytes) = (self.snapshot.as_mut()?, Vec::new(), 0);
        while let Some(scan) = scans.front_mut() {
            let (filter, metadata_only) = (scan.filter.clone(), scan.filter.metadata_only);
            let step = scan.advance(&mut |object| {
                bytes += object.size();
                let undecided = Undecided::of(&filter, [None, Some(object.stored())]);
                changes.push(Change { kind: ChangeKind::Added, object, metadata_only, undecided });
                if bytes < BATCH_BYTES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            match step {
                Step::Finished => drop(scans.pop_front()),
                Step::Paused if changes.is_empty() => return None,
                Step::Paused | Step::Stopped => break,
            }
        }
        let part = if scans.is_empty() { Part::SnapshotEnd } else { Part::Snapshot };
        self.snapshot.take_if(|scans| scans.is_empty());
        Some(WatchBatch { part, revision: self.read, changes, served: self.registry_if_changed(self.read) })
    }

    /// Moves unread changes to `unmatched`.
    fn read_watch_cache(&mut self) -> Result<(), ApiError> {
        self.expired.take().map_or(Ok(()), Err)?;
        let state = self.cache.0.state.read();
        if state.interruptions != self.interruptions_seen {
            let why = "the API server has lost touch with its store";
            return Err(ApiError::new(ErrorReason::ServiceUnavailable, why).retry_after(1));
        }
        if self.subscription.has_wildcard() && self.read < state.objects_reappeared {
            return Err(expired(self.read, state.objects_reappeared));
        }
        let mut unread = self.cursor.unread.lock();
        // Up to this revision, the changes of every resource have been found.
        let mut complete = state.revision;
        let mut found = Vec::new();
        for (resource, after) in std::mem::take(&mut *unread) {
            let selected = state.collections.get(&resource).zip(self.subscription.topic(&resource));
            let Some((collection, topic)) = selected else { continue };
            let (mut changes, mut bytes) = (Vec::<&Arc<Transition>>::new(), 0);
            for change in collection.watch_cache.after(topic, after)? {
                let is_full = changes.len() >= MAX_READ_CHANGES || bytes >= MAX_READ_BYTES;
                let starts_commit = changes.last().is_some_and(|last| last.revision < change.revision);
                changes.push(change);
                bytes += change.object().size();
                if is_full && starts_commit {
                    complete = complete.min(just_before(change.revision));
                    break;
                }
            }
            found.push((resource, changes));
        }
        for (resource, changes) in found {
            let (due, later) =
                changes.split_at(changes.partition_point(|change| change.revision <= complete));
            if let Some(first) = later.first() {
                unread.insert(resource.clone(), just_before(first.revision));
            }
            self.unmatched.extend(due.iter().filter_map(|&change| {
                Some((
                    change.clone(),
                    self.subscription.filter(&resource, state.registry_at(change.revision))?,
                ))
            }));
        }
        drop((unread, state));
        self.unmatched.make_contiguous().sort_by_key(|(change, _)| change.revision);
        self.read = complete;
        Ok(())
    }

    /// The next batch from `unsent`, unless there is nothing worth telling.
    fn next_of_changes(&mut self) -> Option<WatchBatch> {
        let (mut changes, mut bytes, mut last) = (Vec::new(), 0, Revision::ZERO);
        while let Some(change) =
            self.unsent.pop_front_if(|next| bytes < BATCH_BYTES || next.object.revision() == last)
        {
            (bytes, last) = (bytes + change.object.size(), change.object.revision());
            changes.push(change);
        }
        let revision = if self.unsent.is_empty() { self.read } else { last };
        let served = self.registry_if_changed(revision);
        if changes.is_empty() && served.is_none() && !self.is_progress_due(revision) {
            return None;
        }
        (self.reported, self.reported_at) = (revision, Instant::now());
        Some(WatchBatch { part: Part::Changes, revision, changes, served })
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

    fn registry_if_changed(&mut self, revision: Revision) -> Option<Arc<Registry>> {
        if !self.subscription.has_wildcard() {
            return None;
        }
        let registry = self.cache.0.state.read().registry_at(revision).clone();
        let known = self.reported_registry.replace(registry.clone());
        known.is_none_or(|known| !Arc::ptr_eq(&known, &registry)).then_some(registry)
    }

    /// Judged at the revision read, so that a removed kind's deletions are all delivered first.
    fn is_obsolete(&self) -> bool {
        let state = self.cache.0.state.read();
        state.is_closing || !self.subscription.is_served_by(state.registry_at(self.read))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHERS.dec();
        self.cache.0.state.write().watchers.remove(self.id);
    }
}

/// What a transition looks like to somebody who sees only what `filter` matches.
fn seen_through(filter: &Arc<Filter>, change: &Transition) -> Option<Change> {
    let states = [(&change.before, &change.fields[0]), (&change.after, &change.fields[1])]
        .map(|(side, fields)| side.as_ref().filter(|object| filter.matches_cached(object, fields)));
    let (kind, stored) = ChangeKind::of(states)?;
    let object = filter.object(stored).at(change.revision);
    Some(Change {
        kind,
        object,
        metadata_only: filter.metadata_only,
        undecided: Undecided::of(filter, states),
    })
}

fn just_before(revision: Revision) -> Revision {
    Revision(revision.0 - 1)
}
