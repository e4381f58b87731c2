//! Leader election on ordinary Leases, with terms that fence a deposed leader's writes.
//!
//! A term is a hidden key, written in the commit that acquires the Lease; its number is that commit's
//! revision. Renewals leave it alone, and a leader's every write requires it. The term is released, with the
//! Lease, when the campaign ends for whatever reason, or when the server that granted it starts again.
//!
//! A Lease whose holder is lost without that expires once a candidate has seen it unchanged for its duration,
//! on this server's monotonic clock. The times written in a Lease are for people to read.
//!
//! A leader that loses its server comes back through another, and gets a new term without that wait.

mod lease;

use std::time::Duration;

use flyball_api::{ApiError, FieldSelector, Revision};
use futures::StreamExt;
use futures::stream::{BoxStream, ReadyChunks};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

pub use self::lease::Leases;
use crate::registry::LEASES;
use crate::{Candidacy, Progress, Selection, Term, Watch, WatchStart};

const MAX_DURATION_SECONDS: u32 = 86_400;
const MAX_IDENTITY_BYTES: usize = 512;

/// See [`Api::campaign`](crate::Api::campaign). The candidate must be authorized already.
pub async fn campaign(
    leases: Leases,
    candidacy: Candidacy,
    heartbeats: BoxStream<'static, ()>,
    shutdown: CancellationToken,
) -> Result<BoxStream<'static, Term>, ApiError> {
    let Candidacy { lease, identity, duration_seconds } = &candidacy;
    if !(1..=MAX_DURATION_SECONDS).contains(duration_seconds) {
        return Err(ApiError::bad_request(format_args!("a lease lasts 1 to {MAX_DURATION_SECONDS} seconds")));
    }
    if !(1..=MAX_IDENTITY_BYTES).contains(&identity.len()) {
        return Err(ApiError::bad_request(format_args!("an identity takes 1 to {MAX_IDENTITY_BYTES} bytes")));
    }
    leases.check_creatable(&candidacy).await?;

    let fields = FieldSelector::equal("metadata.name", &lease.name);
    let selection = Selection { namespace: lease.namespace.clone(), fields, ..Selection::all(LEASES) };
    let (winner, terms) = mpsc::channel(1);
    let campaign = Campaign {
        lease_changes: leases.cache().watch(vec![selection], WatchStart::Now, Progress::Never).await?,
        duration: Duration::from_secs((*duration_seconds).into()),
        heartbeats: heartbeats.ready_chunks(64),
        last_heard: Instant::now(),
        leases,
        candidacy,
        shutdown,
        winner,
    };
    tokio::spawn(campaign.run());
    Ok(ReceiverStream::new(terms).boxed())
}

struct Campaign {
    leases: Leases,
    shutdown: CancellationToken,
    candidacy: Candidacy,
    duration: Duration,
    heartbeats: ReadyChunks<BoxStream<'static, ()>>,
    last_heard: Instant,
    lease_changes: Watch,
    winner: mpsc::Sender<Term>,
}

#[derive(PartialEq, Eq)]
enum Wakeup {
    Heartbeat,
    /// The Lease has changed, or may have expired.
    Lease,
}

impl Campaign {
    async fn run(mut self) {
        let Some(term) = self.stand_by().await else { return };
        let (lease, holder) = (term.lease.clone(), self.candidacy.identity.clone());
        info!(%lease, ?holder, term = %term.revision, "term granted");
        if self.winner.send(term.clone()).await.is_ok() {
            self.lead(&term).await;
        }
        match self.leases.release(&term, &holder).await {
            Ok(()) => info!(%lease, ?holder, term = %term.revision, "term over"),
            Err(error) => warn!(%lease, ?holder, %error, "cannot release the term, which is left to expire"),
        }
    }

    async fn stand_by(&mut self) -> Option<Term> {
        let (mut seen, mut since) = (Revision::ZERO, Instant::now());
        // A term that was never renewed may have just been won by another candidate with the same identity, and the
        // two must not keep taking it from each other.
        let found = self.leases.read(&self.candidacy.lease);
        let mut may_reclaim = found.holder() == self.candidacy.identity && found.was_renewed();
        loop {
            let state = self.leases.read(&self.candidacy.lease);
            if state.revision != seen {
                (seen, since) = (state.revision, Instant::now());
            }
            let is_own = may_reclaim && state.holder() == self.candidacy.identity;
            let expiry = Some(since + state.held_for()).filter(|&expiry| !is_own && Instant::now() < expiry);
            // A candidate that may be frozen would only keep the Lease from one that is not.
            if expiry.is_none() && self.last_heard.elapsed() < self.duration / 2 {
                match self.leases.acquire(&self.candidacy, state).await {
                    Ok(term) => return Some(term),
                    // The change that won the race is about to wake this campaign.
                    Err(error) if error.is_stale_view() => {}
                    Err(error) => {
                        warn!(lease = %self.candidacy.lease, %error, "cannot acquire the lease");
                        may_reclaim |= error.is_outcome_unknown();
                    }
                }
            }
            self.wait(expiry).await?;
        }
    }

    async fn lead(&mut self, term: &Term) {
        while let Some(wakeup) = self.wait(None).await
            && self.leases.is_held(term, &self.candidacy.identity)
        {
            // Leading goes on without the renewal: the term is safe until somebody else takes the Lease.
            if wakeup == Wakeup::Heartbeat
                && let Err(error) = self.leases.renew(term).await
            {
                warn!(lease = %term.lease, %error, "cannot renew the lease");
            }
        }
    }

    /// Returns nothing when the campaign is over.
    async fn wait(&mut self, expiry: Option<Instant>) -> Option<Wakeup> {
        let silence = self.last_heard + self.duration;
        tokio::select! {
            biased;
            () = self.winner.closed() => None,
            () = self.shutdown.cancelled() => None,
            heard = self.heartbeats.next() => {
                self.last_heard = Instant::now();
                heard.map(|_| Wakeup::Heartbeat)
            }
            () = sleep_until(silence) => None,
            change = self.lease_changes.next() => change?.ok().map(|_| Wakeup::Lease),
            () = sleep_until(expiry.unwrap_or(silence)), if expiry.is_some() => Some(Wakeup::Lease),
        }
    }
}
