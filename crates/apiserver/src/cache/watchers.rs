//! Who waits for which changes. A commit touches only the watchers of its topics, and only notes where in the
//! watch cache they should read on. So a slow watcher costs the others nothing.

use std::collections::{BTreeMap, btree_map::Entry};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use flyball_api::{ResourceId, Revision};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::contents::Topic;
use super::watch_cache::Transition;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    Topic(ResourceId, Topic),
    /// The changes of every resource.
    AllChanges,
    /// Only that the revision has risen.
    Progress,
}

/// One watcher's position in the watch cache.
#[derive(Default)]
pub struct Cursor {
    /// For each resource with unread changes, the revision that they follow. In the others the watcher is
    /// up to date, however many of their changes have been dropped.
    pub unread: Mutex<BTreeMap<ResourceId, Revision>>,
    pub wake: Notify,
    watcher_count: AtomicUsize,
}

impl Cursor {
    /// How many watchers were told of the unread changes. Of several resources, the least watched one counts.
    pub fn watcher_count(&self) -> usize {
        if self.unread.lock().is_empty() { 0 } else { self.watcher_count.load(Relaxed) }
    }

    fn mark_unread(&self, resource: &ResourceId, after: Revision, watcher_count: usize) {
        let mut unread = self.unread.lock();
        let earlier_count = if unread.is_empty() { watcher_count } else { self.watcher_count.load(Relaxed) };
        if let Entry::Vacant(entry) = unread.entry(resource.clone()) {
            entry.insert(after);
            self.watcher_count.store(watcher_count.min(earlier_count), Relaxed);
            self.wake.notify_one();
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WatcherId(u64);

#[derive(Default)]
pub struct Watchers {
    last_id: WatcherId,
    by_id: BTreeMap<WatcherId, (Arc<Cursor>, Vec<Interest>)>,
    by_interest: BTreeMap<Interest, BTreeMap<WatcherId, Arc<Cursor>>>,
}

impl Watchers {
    pub fn add(&mut self, cursor: Arc<Cursor>, interests: Vec<Interest>) -> WatcherId {
        self.last_id.0 += 1;
        for interest in &interests {
            self.by_interest.entry(interest.clone()).or_default().insert(self.last_id, cursor.clone());
        }
        self.by_id.insert(self.last_id, (cursor, interests));
        self.last_id
    }

    pub fn remove(&mut self, id: WatcherId) {
        for interest in self.by_id.remove(&id).into_iter().flat_map(|(_, interests)| interests) {
            if let Entry::Occupied(mut cursors) = self.by_interest.entry(interest) {
                cursors.get_mut().remove(&id);
                if cursors.get().is_empty() {
                    cursors.remove();
                }
            }
        }
    }

    pub fn notify(&self, resource: &ResourceId, change: &Transition) {
        let topics = change.topics().map(|topic| Interest::Topic(resource.clone(), topic));
        let after = Revision(change.revision.0 - 1);
        for cursors in topics.chain([Interest::AllChanges]).filter_map(|it| self.by_interest.get(&it)) {
            cursors.values().for_each(|cursor| cursor.mark_unread(resource, after, cursors.len()));
        }
    }

    pub fn notify_progress(&self) {
        let cursors = self.by_interest.get(&Interest::Progress);
        cursors.into_iter().flat_map(BTreeMap::values).for_each(|cursor| cursor.wake.notify_one());
    }

    pub fn wake_all(&self) {
        self.by_id.values().for_each(|(cursor, _)| cursor.wake.notify_one());
    }
}
