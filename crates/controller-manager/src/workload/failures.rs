//! Slows down the replacement of pods that keep failing, as when a node rejects every one.
//!
//! The first failure costs nothing. Each later round of failures doubles the pause.

use std::{collections::BTreeMap, time::Duration};

use flyball_api::kinds::PodView;
use flyball_client::Backoff;
use flyball_control_loop::Change;
use jiff::Timestamp;

const PAUSE: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(300) };
/// A streak is over when nothing has failed for this long after its pause.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

/// `Key` names whatever replaces the pods.
#[derive(Clone)]
pub struct Failures<Key>(BTreeMap<Key, Streak>);

#[derive(Clone, Copy)]
struct Streak {
    rounds: u32,
    paused_until: Timestamp,
}

/// Whether this change is a pod ending by itself.
pub fn is_failure(change: &Change<PodView>) -> bool {
    change.old.is_some_and(PodView::is_active)
        && change.new.is_some_and(|pod| pod.is_finished() && !pod.metadata.is_deleting())
}

impl<Key: Ord> Failures<Key> {
    pub fn record(&mut self, key: Key, now: Timestamp) {
        let rounds = match self.0.get(&key) {
            Some(streak) if now < streak.paused_until => return,
            Some(streak) if now < streak.paused_until + FORGOTTEN_AFTER => streak.rounds.saturating_add(1),
            _ => 0,
        };
        self.0.insert(key, Streak { rounds, paused_until: now + PAUSE.after(rounds) });
    }

    pub fn paused_until(&self, key: &Key, now: Timestamp) -> Option<Timestamp> {
        self.0.get(key).map(|streak| streak.paused_until).filter(|until| now < *until)
    }

    pub fn forget(&mut self, key: &Key) {
        self.0.remove(key);
    }
}

impl<Key> Default for Failures<Key> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}
