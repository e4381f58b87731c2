//! The snapshots from which paged lists go on.
//!
//! A snapshot shares its objects with the present until they change. Snapshots are dropped oldest first, so a
//! replaced object is charged to the newest one, with which its memory is freed.

use std::collections::{BTreeMap, btree_map::Entry};
use std::{sync::Arc, time::Duration};

use flyball_api::Revision;
use tokio::time::Instant;

use super::transition::{Transition, Weight};
use crate::cache::contents::Contents;

/// For the nodes of the maps that the first change copies.
const SNAPSHOT_OVERHEAD: Weight = Weight { capped: 2 << 10, bytes: 8 << 10 };

#[derive(Default)]
pub struct Pagers {
    snapshots: BTreeMap<Revision, Snapshot>,
    /// The sum over `snapshots`.
    weight: Weight,
}

struct Snapshot {
    contents: Contents,
    taken: Instant,
    /// How many lists have yet to ask for their last page.
    pagers: usize,
    weight: Weight,
}

impl Pagers {
    pub fn weight(&self) -> Weight {
        self.weight
    }

    pub fn snapshot(&self, revision: Revision) -> Option<&Contents> {
        self.snapshots.get(&revision).map(|snapshot| &snapshot.contents)
    }

    /// `missed` are the changes since `revision`.
    pub fn add<'a>(
        &mut self,
        revision: Revision,
        contents: Contents,
        missed: impl Iterator<Item = &'a Arc<Transition>>,
    ) {
        let snapshot = self.snapshots.entry(revision).or_insert_with(|| {
            let weight = missed.fold(SNAPSHOT_OVERHEAD, |sum, change| sum + Weight::of([&change.before]));
            self.weight = self.weight + weight;
            Snapshot { contents, taken: Instant::now(), pagers: 0, weight }
        });
        snapshot.pagers += 1;
        snapshot.taken = Instant::now();
    }

    pub fn remove(&mut self, revision: Revision) {
        let Entry::Occupied(mut entry) = self.snapshots.entry(revision) else { return };
        entry.get_mut().pagers -= 1;
        if entry.get().pagers == 0 {
            let weight = entry.remove().weight;
            // An older snapshot may hold the same objects.
            match self.snapshots.range_mut(..revision).next_back() {
                Some((_, older)) => {
                    older.weight = older.weight + weight - SNAPSHOT_OVERHEAD;
                    self.weight = self.weight - SNAPSHOT_OVERHEAD;
                }
                None => self.weight = self.weight - weight,
            }
        }
    }

    pub fn charge(&mut self, change: &Transition) {
        if let Some((revision, newest)) = self.snapshots.iter_mut().next_back()
            && change.before.as_ref().is_none_or(|before| before.revision <= *revision)
        {
            let weight = Weight::of([&change.before]);
            newest.weight = newest.weight + weight;
            self.weight = self.weight + weight;
        }
    }

    pub fn drop_oldest(&mut self) {
        if let Some((_, oldest)) = self.snapshots.pop_first() {
            self.weight = self.weight - oldest.weight;
        }
    }

    pub fn drop_older_than(&mut self, age: Duration) {
        while self.snapshots.values().next().is_some_and(|oldest| oldest.taken.elapsed() >= age) {
            self.drop_oldest();
        }
    }
}
