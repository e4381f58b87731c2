//! A queue of changes, indexed by the topics that they touch.

use std::collections::{HashMap, VecDeque, hash_map::Entry};
use std::sync::Arc;

use flyball_api::Revision;

use super::transition::{MemoryUse, Transition};
use crate::cache::contents::Topic;

pub struct Log {
    /// The revision of the last change that has left.
    pub floor: Revision,
    by_topic: HashMap<Topic, Queue>,
    measure: fn(&Transition) -> MemoryUse,
}

#[derive(Default)]
struct Queue {
    changes: VecDeque<Arc<Transition>>,
    memory: MemoryUse,
}

impl Log {
    pub fn new(floor: Revision, measure: fn(&Transition) -> MemoryUse) -> Self {
        Self { floor, by_topic: HashMap::new(), measure }
    }

    pub fn memory(&self) -> MemoryUse {
        self.memory_of(&Topic::All)
    }

    pub fn memory_of(&self, topic: &Topic) -> MemoryUse {
        self.by_topic.get(topic).map(|queue| queue.memory).unwrap_or_default()
    }

    pub fn after(
        &self,
        topic: &Topic,
        revision: Revision,
    ) -> impl Iterator<Item = &Arc<Transition>> + use<'_> {
        self.by_topic.get(topic).into_iter().flat_map(move |Queue { changes, .. }| {
            changes.range(changes.partition_point(|change| change.revision <= revision)..)
        })
    }

    pub fn oldest(&self) -> Option<&Arc<Transition>> {
        self.by_topic.get(&Topic::All)?.changes.front()
    }

    pub fn push(&mut self, change: Arc<Transition>) {
        let memory = (self.measure)(&change);
        for topic in change.topics() {
            let queue = self.by_topic.entry(topic).or_default();
            queue.changes.push_back(change.clone());
            queue.memory = queue.memory + memory;
        }
    }

    pub fn pop(&mut self) -> Option<Arc<Transition>> {
        let change = self.oldest()?.clone();
        let memory = (self.measure)(&change);
        for topic in change.topics() {
            if let Entry::Occupied(mut entry) = self.by_topic.entry(topic) {
                let queue = entry.get_mut();
                queue.changes.pop_front();
                queue.memory = queue.memory - memory;
                if queue.changes.is_empty() {
                    entry.remove();
                }
            }
        }
        self.floor = change.revision;
        Some(change)
    }

    pub fn shrink_to_fit(&mut self) {
        self.by_topic.shrink_to(self.by_topic.len() * 2);
    }
}
