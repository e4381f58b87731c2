//! A first-come, first-served queue for each key that is being written.

use std::{collections::HashMap, sync::Arc};

use flyball_store::Key;
use parking_lot::Mutex;
use tokio::sync::{Mutex as Queue, OwnedMutexGuard};

#[derive(Default)]
pub struct KeyQueues(Mutex<HashMap<Key, Arc<Queue<()>>>>);

pub struct Turn<'a> {
    queues: &'a KeyQueues,
    key: Key,
    held: Option<OwnedMutexGuard<()>>,
}

impl KeyQueues {
    pub async fn enter(&self, key: Key) -> Turn<'_> {
        let queue = self.0.lock().entry(key.clone()).or_default().clone();
        let mut turn = Turn { queues: self, key, held: None };
        turn.held = Some(queue.lock_owned().await);
        turn
    }

    pub fn is_busy(&self, key: &Key) -> bool {
        self.0.lock().contains_key(key)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        self.held = None;
        if queues.get(&self.key).is_some_and(|queue| Arc::strong_count(queue) == 1) {
            queues.remove(&self.key);
        }
    }
}
