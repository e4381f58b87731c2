//! The recent changes of one resource, from which watches resume and lists are read at a past revision.
//!
//! Memory is bounded, and yet one writer should not expire the readers of others:
//!
//! - Each resource has a watch cache of its own.
//! - Large objects have a budget of their own, so that a few changes of them do not push out all the rest.
//! - A change that is pushed out is still kept for the readers of its namespace, unless that namespace is
//!   one of those that have filled the cache.
//! - A paged list keeps a snapshot, which holds one state of each object however often that changes.

mod log;
mod paged_lists;
mod transition;

use std::collections::BTreeMap;
use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, Revision};
use smol_str::SmolStr;
use tokio::time::Instant;

use self::log::Log;
use self::paged_lists::PagedLists;
use self::transition::MemoryUse;
pub use self::transition::Transition;
use super::contents::{Contents, Topic};

/// The most that a large resource gets on top of [`Retention::bytes`].
const MAX_EXTRA_BYTES: usize = 32 << 20;
/// How many times [`Retention::bytes`] large objects may take. By default that holds 100 changes of 1 MB.
const LARGE_OBJECT_FACTOR: usize = 10;
/// A namespace that takes more than the budget divided by this is one of those that have filled it.
const NAMESPACE_SHARE_DIVISOR: usize = 4;

/// How far back the watch cache of each resource reaches.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    /// For the changes of ordinary objects. Large objects and large resources get more.
    pub bytes: usize,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: Duration::from_secs(120), bytes: 12 << 20 }
    }
}

impl Retention {
    /// Each sweep also prompts bookmarks, so several must pass before a change is dropped.
    pub(super) fn sweep_period(self) -> Duration {
        (self.age / 4).clamp(Duration::from_secs(1), Duration::from_secs(30))
    }

    fn budget(self, extra_bytes: usize) -> MemoryUse {
        let capped = self.bytes + extra_bytes;
        MemoryUse { capped, bytes: capped + self.bytes * LARGE_OBJECT_FACTOR }
    }
}

pub struct WatchCache {
    retention: Retention,
    last_change: Revision,
    /// Every change after its floor.
    recent: Log,
    /// The changes that have been pushed out of `recent`, but for those that `namespace_floors` stands for.
    overflow: Log,
    /// For a namespace that has filled the cache, the latest of its changes that was dropped.
    namespace_floors: BTreeMap<SmolStr, Revision>,
    paged_lists: PagedLists,
    /// What the resource has shrunk by. The watch cache may take that memory over, so that a mass deletion,
    /// which is quicker than any client, ends no watch.
    freed_bytes: usize,
}

impl WatchCache {
    pub fn new(floor: Revision, retention: Retention) -> Self {
        Self {
            retention,
            last_change: floor,
            // An object's later state is alive anyway, or else it is the earlier state of a later change.
            recent: Log::new(floor, |change| MemoryUse::of([&change.before])),
            overflow: Log::new(floor, |change| MemoryUse::of([&change.before, &change.after])),
            namespace_floors: BTreeMap::new(),
            paged_lists: PagedLists::default(),
            freed_bytes: 0,
        }
    }

    /// Every change after this revision is here.
    pub fn floor(&self) -> Revision {
        self.recent.floor
    }

    pub fn last_change(&self) -> Revision {
        self.last_change
    }

    pub fn bytes(&self) -> usize {
        self.recent.memory().bytes + self.overflow.memory().bytes + self.paged_lists.memory().bytes
    }

    /// The changes of `topic` after `revision`, oldest first.
    pub fn after(
        &self,
        topic: &Topic,
        revision: Revision,
    ) -> Result<impl Iterator<Item = &Arc<Transition>> + use<'_>, ApiError> {
        let floor = topic.namespace().map_or(self.recent.floor, |namespace| {
            self.overflow.floor.max(self.namespace_floors.get(namespace).copied().unwrap_or_default())
        });
        if revision < floor {
            return Err(expired(revision, floor));
        }
        Ok(self.overflow.after(topic, revision).chain(self.recent.after(topic, revision)))
    }

    /// `contents` already shows the change.
    pub fn record(&mut self, change: &Arc<Transition>, contents: &Contents) {
        let [before, after] = [&change.before, &change.after]
            .map(|side| if side.is_some() { MemoryUse::of([side]).bytes } else { 0 });
        self.freed_bytes = (self.freed_bytes + before).saturating_sub(after);
        // The more there is to list again, the further a watcher may fall behind before it has to.
        let budget = self.retention.budget((contents.bytes() / 8).min(MAX_EXTRA_BYTES) + self.freed_bytes);
        // Trimming first keeps even a change that is larger than the budget, until the next one.
        while self.recent.memory().exceeds(budget) {
            self.push_out_oldest();
        }
        self.last_change = change.revision;
        self.recent.push(change.clone());
        self.paged_lists.charge(change);
        while self.paged_lists.memory().exceeds(budget) {
            self.paged_lists.drop_oldest();
        }
    }

    /// Keeps `contents`, the state at `revision`, for the further pages of a list.
    pub fn open_paged_list(&mut self, revision: Revision, contents: Contents) {
        if revision >= self.recent.floor {
            self.paged_lists.add(revision, contents, self.recent.after(&Topic::All, revision));
        }
    }

    pub fn close_paged_list(&mut self, revision: Revision) {
        self.paged_lists.remove(revision);
    }

    pub fn snapshot(&self, revision: Revision) -> Option<&Contents> {
        self.paged_lists.snapshot(revision)
    }

    pub fn drop_old(&mut self) {
        // Both logs are judged at one instant, so `overflow` is empty before `recent` raises its floor.
        let (age, now) = (self.retention.age, Instant::now());
        let is_old = |log: &Log| log.oldest().is_some_and(|change| now - change.at >= age);
        while is_old(&self.overflow) {
            self.overflow.pop();
        }
        while is_old(&self.recent) {
            self.recent.pop();
            self.overflow.floor = self.recent.floor;
        }
        self.namespace_floors.retain(|_, floor| *floor > self.overflow.floor);
        self.paged_lists.drop_older_than(age);
        self.freed_bytes = self.freed_bytes.min(self.recent.memory().bytes);
        self.recent.shrink_to_fit();
        self.overflow.shrink_to_fit();
    }

    /// Gives up the oldest entry of the part that holds the most.
    pub fn shrink(&mut self) {
        let [recent, overflow, paged_lists] =
            [self.recent.memory(), self.overflow.memory(), self.paged_lists.memory()]
                .map(|memory| memory.bytes);
        if recent >= overflow.max(paged_lists) {
            self.push_out_oldest();
        } else if overflow >= paged_lists {
            self.overflow.pop();
        } else {
            self.paged_lists.drop_oldest();
        }
    }

    fn push_out_oldest(&mut self) {
        // Under the size limit, the cache may be far smaller than its budget.
        let full = MemoryUse { bytes: self.recent.memory().bytes, ..self.retention.budget(0) };
        let Some(change) = self.recent.pop() else { return };
        let namespace = change.key().namespace.clone();
        if namespace.is_empty() {
            return;
        }
        let topic = Topic::Namespace(namespace.clone());
        let held = self.recent.memory_of(&topic) + self.overflow.memory_of(&topic);
        if (held * NAMESPACE_SHARE_DIVISOR).exceeds(full) {
            self.namespace_floors.insert(namespace, change.revision);
            return;
        }
        self.overflow.push(change);
        while self.overflow.memory().exceeds(self.retention.budget(0)) {
            self.overflow.pop();
        }
    }
}

pub fn expired(wanted: Revision, floor: Revision) -> ApiError {
    ApiError::new(ErrorReason::Expired, format_args!("too old resource version: {wanted} ({floor})"))
}
