//! The snapshots from which paged lists go on.
//!
//! A snapshot shares its objects with the present until they change. Snapshots are dropped oldest first, so a
//! replaced object is charged to the newest one, with which its memory is freed.

use std::collections::{BTreeMap, btree_map::Entry};
use std::{sync::Arc, time::Duration};

use flyball_api::Revision;
use tokio::time::Instant;

use super::transition::{MemoryUse, Transition};
use crate::cache::contents::Contents;

/// For the nodes of the maps that the first change copies.
const SNAPSHOT_OVERHEAD: MemoryUse = MemoryUse { capped: 2 << 10, bytes: 8 << 10 };

#[derive(Default)]
pub struct PagedLists {
    snapshots: BTreeMap<Revision, Snapshot>,
    /// The sum over `snapshots`.
    memory: MemoryUse,
}

struct Snapshot {
    contents: Contents,
    taken: Instant,
    /// How many lists have yet to ask for their last page.
    open_lists: usize,
    memory: MemoryUse,
}

impl PagedLists {
    pub fn memory(&self) -> MemoryUse {
        self.memory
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
            let memory = missed.fold(SNAPSHOT_OVERHEAD, |sum, change| sum + MemoryUse::of([&change.before]));
            self.memory = self.memory + memory;
            Snapshot { contents, taken: Instant::now(), open_lists: 0, memory }
        });
        snapshot.open_lists += 1;
        snapshot.taken = Instant::now();
    }

    pub fn remove(&mut self, revision: Revision) {
        let Entry::Occupied(mut entry) = self.snapshots.entry(revision) else { return };
        entry.get_mut().open_lists -= 1;
        if entry.get().open_lists == 0 {
            let memory = entry.remove().memory;
            // An older snapshot may hold the same objects.
            match self.snapshots.range_mut(..revision).next_back() {
                Some((_, older)) => {
                    older.memory = older.memory + memory - SNAPSHOT_OVERHEAD;
                    self.memory = self.memory - SNAPSHOT_OVERHEAD;
                }
                None => self.memory = self.memory - memory,
            }
        }
    }

    pub fn charge(&mut self, change: &Transition) {
        if let Some((revision, newest)) = self.snapshots.iter_mut().next_back()
            && change.before.as_ref().is_none_or(|before| before.revision <= *revision)
        {
            let memory = MemoryUse::of([&change.before]);
            newest.memory = newest.memory + memory;
            self.memory = self.memory + memory;
        }
    }

    pub fn drop_oldest(&mut self) {
        if let Some((_, oldest)) = self.snapshots.pop_first() {
            self.memory = self.memory - oldest.memory;
        }
    }

    pub fn drop_older_than(&mut self, age: Duration) {
        while self.snapshots.values().next().is_some_and(|oldest| oldest.taken.elapsed() >= age) {
            self.drop_oldest();
        }
    }
}
