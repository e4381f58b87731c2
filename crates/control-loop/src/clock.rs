//! The one place where the time is read. Planners are handed it.

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, Default)]
pub enum Clock {
    #[default]
    System,
    /// Shows `start` at `since`, and from there follows tokio's clock, which a test can pause.
    Virtual { start: Timestamp, since: Instant },
}

impl Clock {
    pub fn starting_at(start: Timestamp) -> Self {
        Self::Virtual { start, since: Instant::now() }
    }

    pub fn now(&self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Virtual { start, since } => *start + since.elapsed(),
        }
    }
}

/// `seconds` after `time`, or the end of time: users choose both, so the sum must not overflow.
pub fn after_seconds(time: Timestamp, seconds: impl Into<i64>) -> Timestamp {
    time.saturating_add(SignedDuration::from_secs(seconds.into()))
        .expect("only a calendar span can be refused")
}
