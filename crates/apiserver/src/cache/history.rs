//! The recent changes of one resource, filed under each topic that they touch. Every resource has a
//! history of its own, so a busy one never evicts a quiet one.

use std::collections::{HashMap, VecDeque, hash_map::Entry};
use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, ObjectKey, Revision};
use tokio::time::Instant;

use super::contents::Topic;
use crate::object::Stored;

/// Roughly what a change takes in memory, apart from its objects.
const CHANGE_BYTES: usize = 512;

/// One object before and after a commit. At least one side is there.
pub struct Transition {
    pub revision: Revision,
    pub at: Instant,
    pub before: Option<Arc<Stored>>,
    pub after: Option<Arc<Stored>>,
}

impl Transition {
    pub fn key(&self) -> &ObjectKey {
        let object = self.after.as_ref().or(self.before.as_ref());
        &object.expect("a transition has an object on at least one side").key
    }

    pub fn topics(&self) -> impl Iterator<Item = Topic> + use<> {
        let key = self.key();
        let node = |side: &Option<Arc<Stored>>| side.as_ref()?.node.clone().map(Topic::Node);
        let (left, entered) = (node(&self.before), node(&self.after));
        let namespace = (!key.namespace.is_empty()).then(|| Topic::Namespace(key.namespace.clone()));
        let left = left.filter(|left| Some(left) != entered.as_ref());
        [Some(Topic::All), Some(Topic::Object(key.clone())), namespace, left, entered].into_iter().flatten()
    }

    /// The memory that history alone keeps alive.
    fn weight(&self) -> usize {
        CHANGE_BYTES + self.before.as_ref().map_or(0, |before| before.size())
    }
}

pub struct History {
    /// Every change after this revision is here.
    floor: Revision,
    last_change: Revision,
    by_topic: HashMap<Topic, VecDeque<Arc<Transition>>>,
    bytes: usize,
    /// What the resource has shrunk by. History may take that memory over, so that a mass deletion, which
    /// is quicker than any client, ends no watch.
    vacated_bytes: usize,
}

impl History {
    pub fn starting_after(floor: Revision) -> Self {
        Self { floor, last_change: floor, by_topic: HashMap::new(), bytes: 0, vacated_bytes: 0 }
    }

    pub fn floor(&self) -> Revision {
        self.floor
    }

    pub fn last_change(&self) -> Revision {
        self.last_change
    }

    pub fn is_empty(&self) -> bool {
        self.by_topic.is_empty()
    }

    /// The changes of `topic` after `revision`, oldest first.
    pub fn after(
        &self,
        topic: &Topic,
        revision: Revision,
    ) -> Result<impl DoubleEndedIterator<Item = &Arc<Transition>> + use<'_>, ApiError> {
        if revision < self.floor {
            return Err(expired(revision, self.floor));
        }
        Ok(self.by_topic.get(topic).into_iter().flat_map(move |changes| {
            changes.range(changes.partition_point(|change| change.revision <= revision)..)
        }))
    }

    pub fn record(&mut self, change: &Arc<Transition>, max_bytes: usize) {
        let [before, after] = [&change.before, &change.after]
            .map(|side| side.as_ref().map_or(0, |it| CHANGE_BYTES + it.size()));
        self.vacated_bytes = (self.vacated_bytes + before).saturating_sub(after);
        // Trimming first keeps even a change that is larger than the cap, until the next one.
        while self.bytes > max_bytes + self.vacated_bytes {
            self.forget_oldest();
        }
        self.last_change = change.revision;
        self.bytes += change.weight();
        for topic in change.topics() {
            self.by_topic.entry(topic).or_default().push_back(change.clone());
        }
    }

    pub fn forget_while(&mut self, is_old: impl Fn(Instant) -> bool) {
        while self.oldest().is_some_and(|change| is_old(change.at)) {
            self.forget_oldest();
        }
        self.vacated_bytes = self.vacated_bytes.min(self.bytes);
        self.by_topic.shrink_to(self.by_topic.len() * 2);
    }

    fn oldest(&self) -> Option<&Arc<Transition>> {
        self.by_topic.get(&Topic::All)?.front()
    }

    fn forget_oldest(&mut self) {
        let Some(change) = self.oldest().cloned() else { return };
        self.floor = change.revision;
        self.bytes -= change.weight();
        for topic in change.topics() {
            if let Entry::Occupied(mut changes) = self.by_topic.entry(topic) {
                changes.get_mut().pop_front();
                if changes.get().is_empty() {
                    changes.remove();
                }
            }
        }
    }
}

pub fn expired(wanted: Revision, floor: Revision) -> ApiError {
    ApiError::new(ErrorReason::Expired, format_args!("too old resource version: {wanted} ({floor})"))
}
