//! The one place where the time is read. Planners are handed it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

/// Where a manager reads the time of day.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Clock {
    /// The machine's clock.
    #[default]
    System,
    /// Shows `start` at `since`, and from there follows tokio's clock, which a test can pause.
    Virtual {
        /// The time of day at the start.
        start: Timestamp,
        /// The start, on tokio's clock.
        since: Instant,
    },
}

impl Clock {
    /// A virtual clock that shows `start` now.
    pub fn starting_at(start: Timestamp) -> Self {
        Self::Virtual { start, since: Instant::now() }
    }

    /// The time of day.
    pub fn now(&self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Virtual { start, since } => *start + since.elapsed(),
        }
    }
}

/// Notices when the time of day is set, or the machine has slept.
pub(crate) struct JumpDetector {
    term_start: Timestamp,
}

impl JumpDetector {
    /// An error of this size does no harm to timers and backoffs.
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
