//! Slows down the replacement of pods that keep failing, as when a node rejects every one.
//!
//! The first failure costs nothing. Each later round of failures doubles the pause.

use std::{collections::BTreeMap, time::Duration};

use flyball_api::kinds::PodView;
use flyball_client::Backoff;
use flyball_control_loop::Change;
use jiff::Timestamp;

const BACKOFF: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(300) };
/// The backoff starts again once nothing has failed for this long after a pause.
const RESET_AFTER: Duration = Duration::from_secs(600);

/// `Key` names whatever replaces the pods.
#[derive(Clone)]
pub struct PodBackoff<Key>(BTreeMap<Key, State>);

#[derive(Clone, Copy)]
struct State {
    rounds: u32,
    paused_until: Timestamp,
}

/// Whether this change is a pod ending by itself.
pub fn is_failure(change: &Change<PodView>) -> bool {
    change.old.is_some_and(PodView::is_active)
        && change.new.is_some_and(|pod| pod.is_finished() && !pod.metadata.is_deleting())
}

impl<Key: Ord> PodBackoff<Key> {
    pub fn record(&mut self, key: Key, now: Timestamp) {
        let rounds = match self.0.get(&key) {
            Some(state) if now < state.paused_until => return,
            Some(state) if now < state.paused_until + RESET_AFTER => state.rounds.saturating_add(1),
            _ => 0,
        };
        self.0.insert(key, State { rounds, paused_until: now + BACKOFF.after(rounds) });
    }

    pub fn paused_until(&self, key: &Key, now: Timestamp) -> Option<Timestamp> {
        self.0.get(key).map(|state| state.paused_until).filter(|until| now < *until)
    }

    pub fn forget(&mut self, key: &Key) {
        self.0.remove(key);
    }
}

impl<Key> Default for PodBackoff<Key> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}
