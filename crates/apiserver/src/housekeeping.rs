//! The API server's own chores. Each waits on a watch, or on a time that it has computed, and starts from
//! what the store holds, so a crash loses none of its work.

mod bootstrap;
mod definitions;
mod endpoints;
mod events;

use std::time::Duration;

use flyball_api::ApiError;
use tracing::warn;

pub use self::endpoints::advertisable;
use crate::write::{Intent, Write};
use crate::{Api, Deletion, Object, User, WriteOptions, Written};

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// Returns once the system's own objects exist.
pub async fn start(api: &Api) -> Result<(), ApiError> {
    bootstrap::create_missing(api).await?;
    api.spawn(persist(api.clone(), "restore the system's objects", bootstrap::keep));
    api.spawn(persist(api.clone(), "tend the custom resource definitions", definitions::tend));
    api.spawn(persist(api.clone(), "list the API servers as endpoints", endpoints::keep));
    api.spawn(persist(api.clone(), "expire events", events::expire));
    api.spawn(persist(api.clone(), "trim the history", crate::history::keep_trimmed));
    Ok(())
}

/// Runs a chore, from its start each time, until it succeeds.
async fn persist<F>(api: Api, purpose: &'static str, chore: impl Fn(Api) -> F)
where
    F: Future<Output = Result<(), ApiError>>,
{
    while let Err(error) = chore(api.clone()).await {
        warn!(%error, "cannot {purpose} for now");
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// Deletes an object, unless it has changed since it was read.
async fn remove(api: &Api, object: &Object) -> Result<(), ApiError> {
    let unchanged = Deletion { if_revision: Some(object.revision()), ..Deletion::default() };
    unless_stale(
        Write::of(api, &User::system(), object, Intent::Delete(unchanged), WriteOptions::own()).run().await,
    )
}

fn unless_stale(outcome: Result<Written, ApiError>) -> Result<(), ApiError> {
    match outcome {
        Err(error) if !error.is_stale_view() => Err(error),
        _ => Ok(()),
    }
}
