//! Events expire, a fixed time after their last write.
//!
//! That goes by the time of day, so that a restart prolongs nothing. But an age that is negative or very
//! great may come from a wrong clock. Such an event is kept for the fixed time from when that is noticed.

use std::{collections::BTreeMap, time::Duration};

use flyball_api::{ApiError, Revision, time::MAX_OVERDUE};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::registry::EVENTS;
use crate::{Api, Object, Selection};

/// Events that fall due within this time of each other are found by one scan.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const DELETIONS_AT_ONCE: usize = 32;

pub async fn expire(api: Api) -> Result<(), ApiError> {
    let ttl = api.0.config.event_ttl;
    let mut doubted_since = BTreeMap::<Revision, Instant>::new();
    loop {
        api.cache().wait_until(|| !api.cache().is_empty(&EVENTS)).await;
        let (events, now) = (api.cache().select(&Selection::all(EVENTS)), api.now().as_second());
        let doubted_before = std::mem::take(&mut doubted_since);
        // An event that is written from now on expires later than any of these.
        let (mut expired, mut next) = (Vec::new(), ttl);
        for event in events {
            let age = believable_age(&event, now, ttl).unwrap_or_else(|| {
                let since = doubted_before.get(&event.revision()).copied().unwrap_or_else(Instant::now);
                doubted_since.insert(event.revision(), since);
                since.elapsed()
            });
            match ttl.saturating_sub(age) {
                Duration::ZERO => expired.push(event),
                left => next = next.min(left),
            }
        }
        let deletions = stream::iter(expired).map(Ok);
        deletions
            .try_for_each_concurrent(DELETIONS_AT_ONCE, |event| {
                let api = &api;
                async move { super::remove(api, &event).await }
            })
            .await?;
        tokio::time::sleep(next.max(ttl.clamp(Duration::from_secs(1), LONGEST_DELAY))).await;
    }
}

fn believable_age(event: &Object, now: i64, ttl: Duration) -> Option<Duration> {
    let age = Duration::from_secs(now.saturating_sub(event.stored().written_second).try_into().ok()?);
    (age <= ttl + MAX_OVERDUE).then_some(age)
}
