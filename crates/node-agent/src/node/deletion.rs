//! Tells a Node that was deleted from one that the store has lost.
//!
//! A deleted Node stays gone until its agent starts again: a new one would take pods, without the taints and
//! the cordon of the old. A store that was put back to before the Node was made has merely lost it.

use flyball_api::{
    ApiError, ErrorReason, FieldSelector, Kind, Revision,
    kinds::{Node, Service},
    proto::{Selection, WatchRequest},
    services,
};
use flyball_client::Client;

/// Takes a Node that existed at the revision `last_seen`, and is missing now.
pub async fn was_deleted(client: &Client, name: &str, last_seen: Revision) -> Result<bool, ApiError> {
    let request = WatchRequest {
        selections: vec![
            Selection::all(Node::resource()).fields(FieldSelector::equal("metadata.name", name)),
        ],
        resume_after: last_seen.0,
        report_progress: true,
        ..WatchRequest::default()
    };
    let resume = async { Ok::<_, ApiError>(client.watch(request).await?.message().await?) };
    match resume.await {
        Ok(Some(_)) => Ok(true),
        Ok(None) => Err(ApiError::new(ErrorReason::Unreachable, "the server ended the watch")),
        // The store went on from an earlier revision.
        Err(error) if !error.revision.is_zero() && error.revision < last_seen => Ok(false),
        Err(error) if error.reason == ErrorReason::Expired => Ok(!was_restored(client, last_seen).await?),
        Err(error) => Err(error),
    }
}

/// A restore gives every object a new revision, even one that nothing else writes.
async fn was_restored(client: &Client, since: Revision) -> Result<bool, ApiError> {
    let service = client.find::<Service>(&services::api_server()).await?;
    Ok(service.is_some_and(|service| service.metadata.revision > since))
}
