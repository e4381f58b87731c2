//! The stage that ends an open stream once its caller could no longer open it.
//!
//! A revocation ends it at once, and nothing that was committed afterwards is delivered. Rights are reviewed
//! at most once a second, and by default only when there is something to deliver, so an idle stream costs nothing.

use std::{future::pending, mem, sync::Arc, time::Duration};

use axum::body::{Body, HttpBody};
use flyball_api::{ApiError, ErrorReason};
use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use tokio::time::{Instant, sleep};

use super::{reply::Reply, request::Operation};
use crate::{Cache, User, access, clock::Clock};

/// How long a stream may go on after its holder has lost the right to it.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// Timers stand still while a machine sleeps, and certificates do not.
const MAX_WAIT_FOR_EXPIRY: Duration = Duration::from_mins(10);

/// Authorizes the stream's request again.
pub type Review = Arc<dyn Fn(&User) -> Result<(), ApiError> + Send + Sync>;

#[derive(Clone)]
pub struct StreamGuard {
    cache: Cache,
    clock: Clock,
    user: Arc<User>,
    review: Review,
    reviewed: Instant,
    reviews_while_idle: bool,
    /// How many revocations there had been at the last check.
    revocations_seen: Option<u64>,
}

impl StreamGuard {
    /// For a request that has just been authorized.
    pub fn new(
        cache: &Cache,
        clock: &Clock,
        user: Arc<User>,
        review: Review,
        reviews_while_idle: bool,
    ) -> Self {
        let (cache, clock, reviewed) = (cache.clone(), clock.clone(), Instant::now());
        Self { cache, clock, user, review, reviewed, reviews_while_idle, revocations_seen: None }
    }

    /// Guards what the client goes on sending.
    pub fn guard_input(&self, operation: &mut Operation) {
        match operation {
            Operation::Campaign(_, heartbeats) => self.clone().guard(heartbeats),
            Operation::Answer(_, frames) => self.clone().guard(frames),
            Operation::Http { body, .. } if !body.is_end_stream() => {
                let mut chunks = mem::take(body).into_data_stream().map_err(ApiError::bad_request).boxed();
                self.clone().guard(&mut chunks);
                *body = Body::from_stream(chunks);
            }
            _ => {}
        }
    }

    /// Guards the wait for a reply that may be long in coming.
    pub async fn watch(&mut self, reply: BoxFuture<'_, Result<Reply, ApiError>>) -> Result<Reply, ApiError> {
        tokio::select! {
            biased;
            refusal = self.refusal() => Err(refusal),
            reply = reply => reply,
        }
    }

    pub fn guard_reply(mut self, mut reply: Reply) -> Reply {
        match &mut reply {
            Reply::Watch(_, batches) => self.guard(batches),
            Reply::Messages(messages) => self.guard(messages),
            Reply::Http(response) => {
                if let Some(frames) = &mut response.body_mut().stream {
                    self.guard(frames);
                }
            }
            Reply::Upgrade(_, session) => session.interruption = async move { self.refusal().await }.boxed(),
            _ => {}
        }
        reply
    }

    /// Ends `items` with the error that says why the caller gets no more.
    fn guard<T: Send + 'static>(self, items: &mut BoxStream<'static, Result<T, ApiError>>) {
        let unguarded = mem::replace(items, stream::empty().boxed());
        let guarded = stream::try_unfold((self, unguarded), |(mut guard, mut items)| async move {
            let item = tokio::select! {
                biased;
                item = items.try_next() => item?,
                refusal = guard.refusal() => return Err(refusal),
            };
            guard.check()?;
            Ok(item.map(|item| (item, (guard, items))))
        });
        *items = guarded.boxed();
    }

    /// Resolves when the stream must end.
    async fn refusal(&mut self) -> ApiError {
        loop {
            if let Err(refusal) = self.check() {
                return refusal;
            }
            let next_check = self.next_check();
            let due = async {
                match next_check {
                    Some(wait) => sleep(wait).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = self.cache.revocations().moves_from(self.revocations_seen.unwrap_or_default()) => {}
                () = due => {}
            }
        }
    }

    fn next_check(&self) -> Option<Duration> {
        if self.reviews_while_idle {
            return Some(REVIEW_INTERVAL);
        }
        let left = Duration::try_from(self.clock.now().duration_until(self.user.expiry?)).unwrap_or_default();
        Some(left.clamp(REVIEW_INTERVAL, MAX_WAIT_FOR_EXPIRY))
    }

    fn check(&mut self) -> Result<(), ApiError> {
        let (cache, user) = (&self.cache, &*self.user);
        let revocations = cache.revocations().get();
        if self.revocations_seen.replace(revocations) != Some(revocations) {
            user.lineage.check(cache)?;
        }
        if self.reviewed.elapsed() < REVIEW_INTERVAL {
            return Ok(());
        }
        self.reviewed = Instant::now();
        if user.expiry.is_some_and(|expiry| expiry <= self.clock.now()) || access::is_bearer_gone(cache, user)
        {
            return Err(ApiError::new(ErrorReason::Unauthorized, "Unauthorized"));
        }
        (self.review)(user)
    }
}
