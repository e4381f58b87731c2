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
    for batch in removed.chunks(MAX_DELETIONS_PER_COMMIT) {
        let deletions = batch.iter().fold(Transaction::new(), |all, entry| all.delete(entry.key.clone()));
        history.committer.commit(deletions).await?;
    }
    Ok(())
}
