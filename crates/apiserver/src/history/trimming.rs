//! Keeping the record within its limits. Every server does so for the whole store, and none minds the others.

mod surplus;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use flyball_api::ApiError;
use flyball_store::Transaction;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{HistoryLimits, age::Ages, backlog::Backlog, record::Entry};
use crate::Api;

/// A trim leaves one part in this many of a limit free, and the next is due once that much is written.
const HEADROOM: usize = 8;
/// How often a full store is offered the backlog.
const BACKLOG_RETRY: Duration = Duration::from_secs(10);
/// Below the 128 operations that etcd allows by default.
const DELETIONS_AT_ONCE: usize = 100;

/// What this server has recorded since it last trimmed.
#[derive(Default)]
pub struct Growth {
    bytes: AtomicUsize,
    pub(super) backlog: Backlog,
    pub(super) is_due: Notify,
}

impl Growth {
    pub(super) fn add(&self, bytes: usize, limits: HistoryLimits) {
        if self.bytes.fetch_add(bytes, Relaxed) + bytes >= limits.routine() / HEADROOM {
            self.is_due.notify_one();
        }
    }
}

pub async fn keep_trimmed(api: Api) -> Result<(), ApiError> {
    let (growth, running_since) = (&api.0.history_growth, Instant::now());
    loop {
        let has_flushed = growth.backlog.flush(&api).await;
        // An empty commit returns once the cache shows the records that have been counted.
        if growth.bytes.swap(0, Relaxed) > 0 || has_flushed {
            api.commit(Transaction::new()).await?;
        }
        let mut next = Ages::advance(&api, running_since).await;
        trim(&api).await?;
        if !growth.backlog.is_empty() {
            next = next.min(Instant::now() + BACKLOG_RETRY);
        }
        timeout_at(next, growth.is_due.notified()).await.ok();
    }
}

async fn trim(api: &Api) -> Result<(), ApiError> {
    let (limits, ages) = (api.0.config.record, Ages::stored(api));
    let (mut doomed, current): (Vec<_>, Vec<_>) =
        Entry::all(api.cache()).into_iter().rev().partition(|entry| ages.of(entry) >= limits.age);
    doomed.extend(surplus::among(current, limits));
    for batch in doomed.chunks(DELETIONS_AT_ONCE) {
        api.commit(batch.iter().fold(Transaction::new(), |all, entry| all.delete(entry.key.clone()))).await?;
    }
    Ok(())
}
