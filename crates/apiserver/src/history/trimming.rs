//! Keeping the history within its limits. Every server does so for the whole store, regardless of the others.

mod surplus;

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use flyball_api::ApiError;
use flyball_store::Transaction;
use tokio::time::{Instant, timeout_at};

use super::{History, age::Ages, record::Entry};

/// How often the backlog is offered to a full store.
const BACKLOG_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Below the 128 operations that etcd allows in a transaction by default.
const MAX_DELETIONS_PER_COMMIT: usize = 100;
/// A larger record gets a commit of its own, since other commits wait while the store frees its room.
const MAX_SMALL_RECORD_BYTES: usize = 64 << 10;

pub async fn keep_trimmed(history: &History) -> Result<(), ApiError> {
    let (committer, running_since) = (&history.committer, Instant::now());
    loop {
        history.backlog.flush(committer).await;
        // An empty commit returns once the cache shows the records that have been counted.
        if history.untrimmed_bytes.swap(0, Relaxed) > 0 {
            committer.commit(Transaction::new()).await?;
        }
        let mut next = Ages::advance(committer, history.limits.age, running_since).await;
        trim(history).await?;
        if !history.backlog.is_empty() {
            next = next.min(Instant::now() + BACKLOG_RETRY_INTERVAL);
        }
        timeout_at(next, history.trim_due.notified()).await.ok();
    }
}

async fn trim(history: &History) -> Result<(), ApiError> {
    let (limits, ages) = (history.limits, Ages::stored(history.cache()));
    let (mut removed, unexpired): (Vec<_>, Vec<_>) =
        Entry::all(history.cache()).into_iter().rev().partition(|entry| ages.of(entry) >= limits.age);
    removed.extend(surplus::among(unexpired, limits));
    let is_small = |entry: &Entry| entry.value.len() < MAX_SMALL_RECORD_BYTES;
    let runs = removed.chunk_by(|first, second| is_small(first) && is_small(second));
    for batch in runs.flat_map(|run| run.chunks(MAX_DELETIONS_PER_COMMIT)) {
        let deletions = batch.iter().fold(Transaction::new(), |all, entry| all.delete(entry.key.clone()));
        history.committer.commit(deletions).await?;
    }
    Ok(())
}
