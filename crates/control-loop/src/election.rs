//! A replica's side of the election for a Lease. The API server decides who leads.

use std::time::Duration;

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_client::Client;
use futures::{StreamExt, stream};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Streaming;

/// With three, two in a row can be late before the Lease expires.
const HEARTBEATS_PER_DURATION: u32 = 3;

/// One entry in the election. Dropping it withdraws the candidate, and ends its term if it has one.
pub(crate) struct Campaign {
    terms: Streaming<proto::Term>,
    _heartbeats: DropGuard,
}

impl Campaign {
    /// The connection's own task sends the heartbeats, so a busy leader keeps its Lease. On one thread
    /// that task runs between turns, each of which must therefore be much shorter than the Lease.
    pub async fn enter(client: &Client, candidacy: proto::Candidacy) -> Result<Self, ApiError> {
        let pause = Duration::from_secs(candidacy.duration_seconds.into()) / HEARTBEATS_PER_DURATION;
        let later = stream::repeat(candidacy.clone()).then(move |heartbeat| async move {
            tokio::time::sleep(pause).await;
            heartbeat
        });
        let withdrawn = CancellationToken::new();
        let heartbeats =
            stream::iter([candidacy]).chain(later).take_until(withdrawn.clone().cancelled_owned());
        let _heartbeats = withdrawn.drop_guard();
        Ok(Self { terms: client.elections().campaign(heartbeats).await?.into_inner(), _heartbeats })
    }

    /// Waits for a term.
    pub async fn won(&mut self) -> Result<proto::Term, ApiError> {
        let ended = || ApiError::new(ErrorReason::Unreachable, "the server ended the campaign");
        self.terms.message().await?.ok_or_else(ended)
    }

    /// Waits for the end of a term that was won, and says why it ended.
    pub async fn lost(&mut self) -> ApiError {
        loop {
            match self.terms.message().await {
                Ok(Some(_)) => {}
                Ok(None) => return ApiError::new(ErrorReason::Deposed, "the server ended the term"),
                Err(status) => return status.into(),
            }
        }
    }
}
