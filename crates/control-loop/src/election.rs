//! A replica's side of the election for a Lease. The API server does the judging.

use std::time::Duration;

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_client::Client;
use futures::{StreamExt, stream};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Streaming;

/// So that two in a row can be late without the Lease running out.
const HEARTBEATS_PER_DURATION: u32 = 3;

/// A place in the election. Dropping it withdraws the candidate, and ends its term if it has one.
pub(crate) struct Campaign {
    verdicts: Streaming<proto::Term>,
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
        Ok(Self { verdicts: client.elections().campaign(heartbeats).await?.into_inner(), _heartbeats })
    }

    pub async fn won(&mut self) -> Result<proto::Term, ApiError> {
        self.verdicts
            .message()
            .await?
            .ok_or_else(|| ApiError::new(ErrorReason::Unreachable, "the server ended the campaign"))
    }

    /// Waits for the end of a term that was won, and says why it ended.
    pub async fn lost(&mut self) -> ApiError {
        loop {
            if let Err(why) = self.won().await {
                return why;
            }
        }
    }
}
