//! Events expire, a fixed time after their last write.
//!
//! That goes by the time of day, so that a restart prolongs nothing. But an age that is negative or very
//! great may come from a wrong clock. Such an event is kept for the fixed time from when that is noticed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use flyball_api::{ApiError, Revision, time::MAX_OVERDUE};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::registry::EVENTS;
use crate::{Object, Selection, write::Writer};

/// Events that fall due within this time of each other are found by one scan.
const MAX_DELAY: Duration = Duration::from_secs(60);
const MAX_CONCURRENT_DELETIONS: usize = 32;

pub async fn run(writer: &Arc<Writer>, ttl: Duration) -> Result<(), ApiError> {
    let mut implausible_since = BTreeMap::<Revision, Instant>::new();
    loop {
        writer.cache().wait_until(|| !writer.cache().is_empty(&EVENTS)).await;
        let (events, now) =
            (writer.cache().select(&Selection::all(EVENTS)), writer.clock().now().as_second());
        let previous = std::mem::take(&mut implausible_since);
        // An event that is written from now on expires later than any of these.
        let (mut expired, mut next) = (Vec::new(), ttl);
        for event in events {
            let age = plausible_age(&event, now, ttl).unwrap_or_else(|| {
                let since = previous.get(&event.revision()).copied().unwrap_or_else(Instant::now);
                implausible_since.insert(event.revision(), since);
                since.elapsed()
            });
            match ttl.saturating_sub(age) {
                Duration::ZERO => expired.push(event),
                left => next = next.min(left),
            }
        }
        let deletions = stream::iter(expired).map(Ok);
        let delete = |event| async move { super::delete_if_unchanged(writer, &event).await };
        deletions.try_for_each_concurrent(MAX_CONCURRENT_DELETIONS, delete).await?;
        tokio::time::sleep(next.max(ttl.clamp(Duration::from_secs(1), MAX_DELAY))).await;
    }
}

fn plausible_age(event: &Object, now: i64, ttl: Duration) -> Option<Duration> {
    let age = Duration::from_secs(now.saturating_sub(event.stored().written_second).try_into().ok()?);
    (age <= ttl + MAX_OVERDUE).then_some(age)
}
