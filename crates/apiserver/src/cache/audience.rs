//! Who waits for which changes. A commit touches only the watchers of its topics, and leaves each no more
//! than a mark in history, so a slow watcher costs the others nothing.

use std::collections::{BTreeMap, btree_map::Entry};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use flyball_api::{ResourceId, Revision};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::contents::Topic;
use super::history::Transition;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    Topic(ResourceId, Topic),
    /// The changes of every resource.
    Changes,
    /// Only that the revision has moved.
    Progress,
}

/// One watcher's place in history.
#[derive(Default)]
pub struct Cursor {
    /// For each resource with unread changes, the revision that they follow. In the others the watcher is
    /// up to date, however much of their history has been trimmed.
    pub unread: Mutex<BTreeMap<ResourceId, Revision>>,
    pub wake: Notify,
    crowd: AtomicUsize,
}

impl Cursor {
    /// How many watchers wait for the same changes. Of several resources, the least watched one counts.
    pub fn crowd(&self) -> usize {
        if self.unread.lock().is_empty() { 0 } else { self.crowd.load(Relaxed) }
    }

    fn mark(&self, resource: &ResourceId, after: Revision, crowd: usize) {
        let mut unread = self.unread.lock();
        let others = if unread.is_empty() { crowd } else { self.crowd.load(Relaxed) };
        if let Entry::Vacant(mark) = unread.entry(resource.clone()) {
            mark.insert(after);
            self.crowd.store(crowd.min(others), Relaxed);
            self.wake.notify_one();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat(u64);

#[derive(Default)]
pub struct Audience {
    admitted: u64,
    seats: BTreeMap<Seat, (Arc<Cursor>, Vec<Interest>)>,
    by_interest: BTreeMap<Interest, BTreeMap<Seat, Arc<Cursor>>>,
}

impl Audience {
    pub fn join(&mut self, cursor: Arc<Cursor>, interests: Vec<Interest>) -> Seat {
        self.admitted += 1;
        let seat = Seat(self.admitted);
        for interest in &interests {
            self.by_interest.entry(interest.clone()).or_default().insert(seat, cursor.clone());
        }
        self.seats.insert(seat, (cursor, interests));
        seat
    }

    pub fn leave(&mut self, seat: Seat) {
        for interest in self.seats.remove(&seat).into_iter().flat_map(|(_, interests)| interests) {
            if let Entry::Occupied(mut seats) = self.by_interest.entry(interest) {
                seats.get_mut().remove(&seat);
                if seats.get().is_empty() {
                    seats.remove();
                }
            }
        }
    }

    pub fn announce(&self, resource: &ResourceId, change: &Transition) {
        let topics = change.topics().map(|topic| Interest::Topic(resource.clone(), topic));
        for seats in topics.chain([Interest::Changes]).filter_map(|interest| self.by_interest.get(&interest))
        {
            seats.values().for_each(|it| it.mark(resource, Revision(change.revision.0 - 1), seats.len()));
        }
    }

    pub fn announce_progress(&self) {
        let seats = self.by_interest.get(&Interest::Progress);
        seats.into_iter().flat_map(BTreeMap::values).for_each(|cursor| cursor.wake.notify_one());
    }

    pub fn wake_all(&self) {
        self.seats.values().for_each(|(cursor, _)| cursor.wake.notify_one());
    }
}
