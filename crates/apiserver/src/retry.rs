//! How the server's background tasks deal with failure.

use std::time::Duration;

use flyball_api::{ApiError, ErrorReason};
use tracing::warn;

/// A task fails only while the store is unavailable or full, and that is logged at each attempt.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Runs a task, from its start each time, until it succeeds. `purpose` completes "cannot ...".
pub async fn until_ok<F: Future<Output = Result<(), ApiError>>>(purpose: &str, task: impl Fn() -> F) {
    while let Err(error) = task().await {
        warn!(%error, "cannot {purpose} for now");
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// False if the store refused for now, as it does when it is full.
pub fn is_done(outcome: Result<(), ApiError>) -> Result<bool, ApiError> {
    match outcome {
        Err(error) if error.reason == ErrorReason::ServiceUnavailable => Ok(false),
        other => other.map(|()| true),
    }
}

/// Ignores a write that lost a race. The task is about to see the change that won, and decides again.
pub fn ignore_stale<T>(outcome: Result<T, ApiError>) -> Result<(), ApiError> {
    match outcome {
        Err(error) if !error.is_stale_view() => Err(error),
        _ => Ok(()),
    }
}
