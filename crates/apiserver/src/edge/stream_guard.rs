//! Ends an open stream once its caller could no longer open it.
//!
//! A revocation ends it at once, and nothing that was committed afterwards is delivered. Rights are reviewed
//! at most once a second, and by default only when there is something to deliver, so an idle stream costs nothing.

use std::{future::pending, sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason};
use futures::{Stream, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::{Api, Attributes, Target, User, access};

/// How long a stream may go on after its holder has lost the right to it.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// Timers stand still while a machine sleeps, and certificates do not.
const MAX_WAIT_FOR_EXPIRY: Duration = Duration::from_mins(10);

type Review = Box<dyn Fn(&Api, &User) -> Result<(), ApiError> + Send + Sync>;

pub struct StreamGuard {
    api: Api,
    user: Arc<User>,
    review: Review,
    reviewed: Instant,
    reviews_while_idle: bool,
    /// How many revocations there had been at the last check.
    revocations_seen: Option<u64>,
}

impl StreamGuard {
    /// For a stream that has just been authorized. `review` authorizes it again.
    pub fn new(
        api: &Api,
        user: Arc<User>,
        review: impl Fn(&Api, &User) -> Result<(), ApiError> + Send + Sync + 'static,
    ) -> Self {
        Self {
            api: api.clone(),
            user,
            review: Box::new(review),
            reviewed: Instant::now(),
            reviews_while_idle: false,
            revocations_seen: None,
        }
    }

    /// For a stream that takes `verb` on one object.
    pub fn of(api: &Api, user: Arc<User>, verb: &'static str, target: Target) -> Self {
        Self::new(api, user, move |api, user| api.authorize(user, &Attributes::of(verb, &target)))
    }

    pub fn reviewing_while_idle(self) -> Self {
        Self { reviews_while_idle: true, ..self }
    }

    /// `items`, up to the error that says why the caller gets no more.
    pub fn wrap<T, S>(self, items: S) -> impl Stream<Item = Result<T, ApiError>> + use<T, S>
    where
        S: Stream<Item = Result<T, ApiError>>,
    {
        stream::try_unfold((self, Box::pin(items)), |(mut guard, mut items)| async move {
            let item = tokio::select! {
                biased;
                item = items.try_next() => item?,
                refusal = guard.refusal() => return Err(refusal),
            };
            guard.check()?;
            Ok(item.map(|item| (item, (guard, items))))
        })
    }

    /// Resolves when the stream must end.
    pub async fn refusal(&mut self) -> ApiError {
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
                () = self.api.cache().revocations().moves_from(self.revocations_seen.unwrap_or_default()) => {}
                () = due => {}
            }
        }
    }

    fn next_check(&self) -> Option<Duration> {
        if self.reviews_while_idle {
            return Some(REVIEW_INTERVAL);
        }
        let left = Duration::try_from(self.api.now().duration_until(self.user.expiry?)).unwrap_or_default();
        Some(left.clamp(REVIEW_INTERVAL, MAX_WAIT_FOR_EXPIRY))
    }

    fn check(&mut self) -> Result<(), ApiError> {
        let (api, user) = (&self.api, &*self.user);
        let revocations = api.cache().revocations().get();
        if self.revocations_seen.replace(revocations) != Some(revocations) {
            user.lineage.check(api.cache())?;
        }
        if self.reviewed.elapsed() < REVIEW_INTERVAL {
            return Ok(());
        }
        self.reviewed = Instant::now();
        if user.expiry.is_some_and(|expiry| expiry <= api.now()) || access::is_bearer_gone(api.cache(), user)
        {
            return Err(ApiError::new(ErrorReason::Unauthorized, "Unauthorized"));
        }
        (self.review)(api, user)
    }
}
