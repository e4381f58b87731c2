//! The records that a full store has refused. They wait in memory until it has room.

use std::collections::BTreeMap;

use bytes::Bytes;
use flyball_api::ErrorReason;
use flyball_store::{Expected, Key, Transaction};
use parking_lot::Mutex;
use tracing::warn;

use super::record::{header_alone, size};
use crate::{ChangeId, commit::Committer, layout};

/// Within what etcd takes by default.
const MAX_RECORD_BYTES: usize = 1 << 20;
/// Past half of this, only headers are kept.
const MAX_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Backlog(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    records: BTreeMap<Key, Bytes>,
    bytes: usize,
    last_id: ChangeId,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.0.lock().records.is_empty()
    }

    /// The highest of any record that has been here.
    pub fn last_id(&self) -> ChangeId {
        self.0.lock().last_id
    }

    pub fn push(&self, key: Key, mut value: Bytes) {
        let mut waiting = self.0.lock();
        if waiting.bytes >= MAX_BYTES {
            return warn!(%key, "leaving a change out of the history, since the store is full");
        }
        if waiting.bytes >= MAX_BYTES / 2 || value.len() > MAX_RECORD_BYTES {
            value = header_alone(&value).unwrap_or(value);
        }
        waiting.last_id = waiting.last_id.max(layout::parse_record_id(&key).unwrap_or_default());
        waiting.bytes += size(&key, &value);
        waiting.records.insert(key, value);
    }

    /// Writes as many as the store takes, and returns once the cache shows them.
    pub async fn flush(&self, committer: &Committer) {
        while let Some((key, value)) = self.first() {
            let transaction =
                Transaction::new().require(key.clone(), Expected::Absent).put(key.clone(), value);
            match committer.commit(transaction).await {
                Err(error) if error.reason != ErrorReason::RequestEntityTooLarge => break,
                _ => self.0.lock().remove(&key),
            }
        }
    }

    fn first(&self) -> Option<(Key, Bytes)> {
        self.0.lock().records.first_key_value().map(|(key, value)| (key.clone(), value.clone()))
    }
}

impl Waiting {
    fn remove(&mut self, key: &Key) {
        self.bytes -= self.records.remove(key).map_or(0, |value| size(key, &value));
    }
}
