//! How old records are, whatever the clock has said.
//!
//! A record expires by the time that API servers have run since it was written, which they count in the store.
//! The time of day in a record is only for showing, and gives way to an estimate where it cannot be true.

use std::time::Duration;

use flyball_api::Revision;
use flyball_store::Transaction;
use jiff::Timestamp;
use tokio::time::Instant;
use tracing::debug;

use super::record::Entry;
use crate::commit::{Committer, unchanged};
use crate::{Cache, layout};

const MAX_PERIOD: Duration = Duration::from_hours(1);
/// How far apart the clocks of two API servers may be.
const CLOCK_SKEW_SECONDS: i64 = 60;

/// Revisions, the latest first, each with the seconds for which servers have run since.
pub struct Ages(Vec<(Revision, u64)>);

impl Ages {
    pub fn stored(cache: &Cache) -> Self {
        let stored = cache.hidden(layout::HISTORY_AGE);
        Self(stored.and_then(|stored| serde_json::from_slice(&stored.value).ok()).unwrap_or_default())
    }

    /// A lower bound on the age of a record. However far a timer jumps, this grows by one period.
    pub fn of(&self, entry: &Entry) -> Duration {
        let later = &self.0[..self.0.partition_point(|(revision, _)| *revision >= entry.revision)];
        Duration::from_secs(later.last().map_or(0, |(_, seconds)| *seconds))
    }

    /// Adds a period, if no server has for that long, and returns when to try next.
    pub async fn advance(committer: &Committer, limit: Duration, running_since: Instant) -> Instant {
        let cache = committer.cache();
        let period = if limit.as_secs() < 4 { MAX_PERIOD } else { (limit / 4).min(MAX_PERIOD) };
        let stored = cache.hidden(layout::HISTORY_AGE);
        let due = stored.as_ref().map_or(running_since, |stored| stored.arrived) + period;
        if Instant::now() < due {
            return due;
        }
        let is_empty = cache.hidden_under(layout::HISTORY).is_empty();
        if is_empty && stored.is_none() {
            return Instant::now() + period;
        }
        let transaction =
            Transaction::new().require(layout::HISTORY_AGE, unchanged(stored.map(|stored| stored.revision)));
        let transaction = if is_empty {
            transaction.delete(layout::HISTORY_AGE)
        } else {
            let older = Self::stored(cache)
                .0
                .into_iter()
                .map(|(revision, seconds)| (revision, seconds + period.as_secs()));
            let mut ages: Vec<_> = [(cache.revision(), 0)].into_iter().chain(older).collect();
            ages.truncate(ages.partition_point(|(_, seconds)| *seconds < limit.as_secs()) + 1);
            transaction.put(layout::HISTORY_AGE, serde_json::to_vec(&ages).expect("ages are plain data"))
        };
        if let Err(error) = committer.commit(transaction).await {
            debug!(%error, "the history does not age for now");
        }
        Instant::now() + period
    }
}

/// The records that have not expired, the latest first.
///
/// A record's time is not trusted if it is later than this server has had the record, or before an earlier record's.
/// It then gets the latest time at which it can have been written.
pub fn unexpired(cache: &Cache, now: Timestamp, limit: Duration) -> Vec<Entry> {
    let (ages, now) = (Ages::stored(cache), now.as_second());
    let age = |entry: &Entry| ages.of(entry).max(entry.arrived.elapsed());
    let latest_possible = |entry: &Entry| now.saturating_sub_unsigned(age(entry).as_secs());
    let mut entries = Entry::all(cache);
    entries.retain(|entry| age(entry) < limit);

    let mut floor = i64::MIN;
    let mut trusted_time = |entry: &Entry| {
        let possible = floor.saturating_sub(CLOCK_SKEW_SECONDS)..=latest_possible(entry) + CLOCK_SKEW_SECONDS;
        entry
            .stated_second()
            .filter(|second| possible.contains(second))
            .inspect(|&second| floor = floor.max(second))
    };
    let trusted: Vec<_> = entries.iter().rev().map(&mut trusted_time).collect();
    let mut ceiling = i64::MAX;
    for (entry, trusted) in entries.iter_mut().zip(trusted.into_iter().rev()) {
        ceiling = trusted.unwrap_or_else(|| ceiling.min(latest_possible(entry)));
        entry.second = Some(ceiling);
    }
    entries
}
