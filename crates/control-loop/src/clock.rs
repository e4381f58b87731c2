//! The one place where the time is read. Planners are handed it.

use jiff::Timestamp;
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
