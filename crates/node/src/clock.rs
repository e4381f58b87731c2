//! Every deadline on a node is an [`Instant`], so setting the machine's clock makes no wait longer or shorter.
//! The time of day is used for what the API shows, and is converted as soon as it arrives.

use std::{future, time::Duration};

use flyball_control_loop::Clock;
use jiff::Timestamp;
use tokio::time::Instant;

/// Users choose some durations, and an `Instant` can overflow. A wait this long never ends in practice.
const MAX_WAIT: Duration = Duration::from_secs(30 * 365 * 24 * 3600);
/// Less than the two minutes that the shortest token has left when it is renewed.
const MIN_JUMP: Duration = Duration::from_secs(10);

/// One moment, by both clocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Now {
    pub time: Timestamp,
    pub instant: Instant,
}

impl Now {
    pub fn read(clock: &Clock) -> Self {
        Self { time: clock.now(), instant: Instant::now() }
    }

    /// When something happened that was stamped with the time of day. A stamp in the future was made before the
    /// clock was set back, and counts as now.
    pub fn instant_of(self, past: Timestamp) -> Instant {
        let age: Duration = self.time.duration_since(past).try_into().unwrap_or_default();
        self.instant.checked_sub(age.min(MAX_WAIT)).unwrap_or(self.instant)
    }

    /// Whether the clock was set, or the machine was suspended, since `earlier`.
    pub fn has_jumped_since(self, earlier: Self) -> bool {
        let elapsed = self.instant.saturating_duration_since(earlier.instant).as_secs_f64();
        (self.time.duration_since(earlier.time).as_secs_f64() - elapsed).abs() >= MIN_JUMP.as_secs_f64()
    }
}

pub fn after(start: Instant, span: Duration) -> Instant {
    start + span.min(MAX_WAIT)
}

/// Waits for ever if there is no deadline.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => future::pending().await,
    }
}
