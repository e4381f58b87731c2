//! A first-come, first-served lock for each key that is being written.

use std::{collections::HashMap, sync::Arc};

use flyball_store::Key;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

#[derive(Default)]
pub struct KeyLocks(Mutex<HashMap<Key, Arc<AsyncMutex<()>>>>);

pub struct KeyGuard<'a> {
    locks: &'a KeyLocks,
    key: Key,
    held: Option<OwnedMutexGuard<()>>,
}

impl KeyLocks {
    pub async fn lock(&self, key: Key) -> KeyGuard<'_> {
        let lock = self.0.lock().entry(key.clone()).or_default().clone();
        // The guard exists before the wait, so that the entry is also removed if the wait is cancelled.
        let mut guard = KeyGuard { locks: self, key, held: None };
        guard.held = Some(lock.lock_owned().await);
        guard
    }

    pub fn is_locked(&self, key: &Key) -> bool {
        self.0.lock().contains_key(key)
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        let mut locks = self.locks.0.lock();
        self.held = None;
        if locks.get(&self.key).is_some_and(|lock| Arc::strong_count(lock) == 1) {
            locks.remove(&self.key);
        }
    }
}
