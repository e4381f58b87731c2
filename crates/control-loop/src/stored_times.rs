//! Times in objects, which a clock that was wrong may have written or be reading.

use std::time::Duration;

use flyball_api::time::MAX_OVERDUE;
use jiff::{SignedDuration, Timestamp};
use lru::LruCache;
use parking_lot::Mutex;

use crate::{Context, after_seconds};

/// Stored times are whole seconds, so this is over four hours of a wrong clock's work.
const MAX_FUTURE_TIMES: usize = 16_384;
/// How long a deadline that is past [`MAX_OVERDUE`] waits for a wrong clock to be corrected.
const MAX_DELAY_SECONDS: i64 = 3600;

/// The times in the future that one controller has met, each with when it first did.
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
        // Once it has come, the same second may also be the true start of something else.
        let start = if start > self.now { self.happened_at(start) } else { start };
        let deadline = after_seconds(start, seconds);
        if deadline < term_start - MAX_OVERDUE {
            after_seconds(term_start, seconds.min(MAX_DELAY_SECONDS))
        } else {
            deadline
        }
    }
}

/// Notices when the time of day is set, or the machine has slept.
pub(crate) struct JumpDetector {
    term_start: Timestamp,
}

impl JumpDetector {
    /// Timers and backoffs can stand being out by this much.
    const TOLERANCE: Duration = Duration::from_secs(30);

    pub fn new(term_start: Timestamp) -> Self {
        Self { term_start }
    }

    /// How far the time of day has jumped since the last call. Gradual corrections do not add up.
    pub fn jump(&mut self, now: Timestamp, uptime: Duration) -> Option<SignedDuration> {
        let earlier = std::mem::replace(&mut self.term_start, now - uptime);
        Some(self.term_start.duration_since(earlier)).filter(|jump| jump.unsigned_abs() > Self::TOLERANCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_either_way_is_noticed_and_a_drift_is_not() {
        let mut detector = JumpDetector::new(Timestamp::UNIX_EPOCH);
        let jumps = [(120, 100), (240, 200), (9040, 300), (340, 400), (350, 410)].map(|(now, uptime)| {
            let jump = detector.jump(Timestamp::from_second(now).unwrap(), Duration::from_secs(uptime));
            jump.map(|jump| jump.as_secs())
        });
        assert_eq!(jumps, [None, None, Some(8700), Some(-8800), None]);
    }
}
