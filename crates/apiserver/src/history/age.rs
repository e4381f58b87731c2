//! How old records are, whatever the clock has said.
//!
//! A record expires by the time that API servers have run since it was written, which they count in the store.
//! The time of day in a record is only for showing, and gives way to an estimate where it cannot be true.

use std::time::Duration;

use flyball_api::Revision;
use flyball_store::{Expected, Transaction};
use tokio::time::Instant;
use tracing::debug;

use super::record::Entry;
use crate::{Api, layout};

const MAX_PERIOD: Duration = Duration::from_hours(1);
/// How far apart the clocks of two API servers may be.
const CLOCK_SKEW_SECONDS: i64 = 60;

/// Revisions, the latest first, each with the seconds for which servers have run since.
pub struct Ages(Vec<(Revision, u64)>);

impl Ages {
    pub fn stored(api: &Api) -> Self {
        let stored = api.cache().hidden(layout::HISTORY_AGE);
        Self(stored.and_then(|stored| serde_json::from_slice(&stored.value).ok()).unwrap_or_default())
    }

    /// The least that it can be. However far a timer jumps, this grows by one period.
    pub fn of(&self, entry: &Entry) -> Duration {
        let later = &self.0[..self.0.partition_point(|(revision, _)| *revision >= entry.revision)];
        Duration::from_secs(later.last().map_or(0, |(_, seconds)| *seconds))
    }

    /// Adds a period, if no server has for that long, and returns when to try next.
    pub async fn advance(api: &Api, running_since: Instant) -> Instant {
        let limit = api.0.config.record.age;
        let period = if limit.as_secs() < 4 { MAX_PERIOD } else { (limit / 4).min(MAX_PERIOD) };
        let stored = api.cache().hidden(layout::HISTORY_AGE);
        let due = stored.as_ref().map_or(running_since, |stored| stored.arrived) + period;
        if Instant::now() < due {
            return due;
        }
        let is_empty = api.cache().hidden_under(layout::HISTORY).is_empty();
        if is_empty && stored.is_none() {
            return Instant::now() + period;
        }
        let unchanged = stored.map_or(Expected::Absent, |stored| Expected::Revision(stored.revision.0));
        let transaction = Transaction::new().require(layout::HISTORY_AGE, unchanged);
        let transaction = if is_empty {
            transaction.delete(layout::HISTORY_AGE)
        } else {
            let older = Self::stored(api)
                .0
                .into_iter()
                .map(|(revision, seconds)| (revision, seconds + period.as_secs()));
            let mut ages: Vec<_> = [(api.cache().revision(), 0)].into_iter().chain(older).collect();
            ages.truncate(ages.partition_point(|(_, seconds)| *seconds < limit.as_secs()) + 1);
            transaction.put(layout::HISTORY_AGE, serde_json::to_vec(&ages).expect("ages are plain data"))
        };
        if let Err(error) = api.commit(transaction).await {
            debug!(%error, "the history does not age for now");
        }
        Instant::now() + period
    }
}

/// The records that have not expired, the latest first.
///
/// One is not believed if it claims to be from later than this server had it, or from before an earlier record.
/// It gets the latest time at which it can have been written.
pub fn current_entries(api: &Api) -> Vec<Entry> {
    let (ages, now) = (Ages::stored(api), api.now().as_second());
    let age = |entry: &Entry| ages.of(entry).max(entry.arrived.elapsed());
    let latest_possible = |entry: &Entry| now.saturating_sub_unsigned(age(entry).as_secs());
    let mut entries = Entry::all(api.cache());
    entries.retain(|entry| age(entry) < api.0.config.record.age);

    let mut floor = i64::MIN;
    let mut believe = |entry: &Entry| {
        let possible = floor.saturating_sub(CLOCK_SKEW_SECONDS)..=latest_possible(entry) + CLOCK_SKEW_SECONDS;
        entry
            .stated_second()
            .filter(|second| possible.contains(second))
            .inspect(|&second| floor = floor.max(second))
    };
    let believed: Vec<_> = entries.iter().rev().map(&mut believe).collect();
    let mut ceiling = i64::MAX;
    for (entry, believed) in entries.iter_mut().zip(believed.into_iter().rev()) {
        ceiling = believed.unwrap_or_else(|| ceiling.min(latest_possible(entry)));
        entry.second = Some(ceiling);
    }
    entries
}
