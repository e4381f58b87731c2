//! Handles timestamps in objects when a clock is wrong: the one that wrote them, or the one that reads them.

use flyball_api::time::MAX_OVERDUE;
use jiff::Timestamp;
use lru::LruCache;
use parking_lot::Mutex;

use crate::{Context, after_seconds};

/// Stored times are whole seconds, so this covers over four hours of writes under a wrong clock.
const MAX_FUTURE_TIMES: usize = 16_384;
/// How long a deadline that is past [`MAX_OVERDUE`] waits for a wrong clock to be corrected.
const MAX_DELAY_SECONDS: i64 = 3600;

/// The future timestamps that one controller has read, each with when it first read it.
pub(crate) struct FutureTimes(Mutex<LruCache<Timestamp, Timestamp>>);

impl Default for FutureTimes {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

impl Context<'_> {
    /// When something happened that an object dates at `stored`. A time in the future, left by a clock that was
    /// ahead, stands for the moment at which this controller first saw it.
    pub fn happened_at(&self, stored: Timestamp) -> Timestamp {
        let mut first_seen = self.future_times.0.lock();
        if stored > self.now && !first_seen.contains(&stored) {
            if first_seen.len() == MAX_FUTURE_TIMES {
                first_seen.pop_lru();
            }
            first_seen.put(stored, self.now);
        }
        first_seen.get(&stored).copied().unwrap_or(stored)
    }

    /// The end of `seconds` that began at the [stored time](Self::happened_at) `start`, for an action that
    /// cannot be taken back.
    ///
    /// A clock that is far ahead cannot be told from a long outage. So a deadline that seems to have passed
    /// over a day before this term waits until the term has lasted for `seconds`, or an hour if that is less.
    pub fn deadline(&self, start: Timestamp, seconds: impl Into<i64>) -> Timestamp {
        let (seconds, term_start) = (seconds.into(), self.now - self.uptime);
        // Once that second has passed, it may also be the real start of another object, so the remembered time
        // is not used.
        let start = if start > self.now { self.happened_at(start) } else { start };
        let deadline = after_seconds(start, seconds);
        if deadline < term_start - MAX_OVERDUE {
            after_seconds(term_start, seconds.min(MAX_DELAY_SECONDS))
        } else {
            deadline
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Snapshot;

    const DAY: i64 = 86_400;

    /// The deadline as a plan sees it at second `now`, `uptime` seconds into its term.
    fn deadline(times: &FutureTimes, (now, uptime): (i64, u64), start: i64, seconds: i64) -> i64 {
        let at = |second| Timestamp::from_second(second).unwrap();
        let cx = Context {
            cluster: &Snapshot::default(),
            now: at(now),
            uptime: Duration::from_secs(uptime),
            refusal: None,
            answers: &[],
            future_times: times,
        };
        cx.deadline(at(start), seconds).as_second()
    }

    #[test]
    fn a_deadline_that_passed_over_a_day_before_the_term_counts_from_its_start() {
        let times = FutureTimes::default();
        for (clock, seconds, expected) in [
            ((10, 5), 60, 60),
            ((DAY + 65, 5), 60, 60),
            ((DAY + 66, 5), 60, DAY + 61 + 60),
            ((9 * DAY, 5), 7200, 9 * DAY - 5 + 3600),
            ((9 * DAY, 9 * DAY as u64), 60, 60),
        ] {
            assert_eq!(deadline(&times, clock, 0, seconds), expected, "at {clock:?}");
        }
    }

    #[test]
    fn a_start_in_the_future_counts_from_when_it_was_first_seen_until_that_time_has_come() {
        let times = FutureTimes::default();
        let deadlines = [(100, 0), (130, 30), (1000, 900)].map(|clock| deadline(&times, clock, 1000, 60));
        assert_eq!(deadlines, [160, 160, 1060]);
    }
}
