//! When a group waits for more commits to join it.
//!
//! A flush, and the wake-ups around it, cost as much for one commit as for ten. So under steady load from
//! many writers, each group waits a moment. A few writers would only be slowed down, since each of them
//! is waiting for its answer already, and so a wait that gathers few is not repeated for a while.

use std::time::{Duration, Instant};

const WAIT: Duration = Duration::from_millis(3);
/// Load is steady once this many groups have each begun within `WAIT` of the last.
const STEADY_GROUPS: u32 = 16;
const WORTHWHILE_GROUP: usize = 5;
/// This many waits in a row must have gathered few, since many writers too pause now and then.
const DISAPPOINTMENTS: u32 = 4;
const RETRY_AFTER: Duration = Duration::from_millis(250);

pub struct Patience {
    last_flush: Instant,
    steady_groups: u32,
    disappointments: u32,
    not_before: Instant,
    has_waited: bool,
}

impl Patience {
    pub fn new(now: Instant) -> Self {
        Self { last_flush: now, steady_groups: 0, disappointments: 0, not_before: now, has_waited: false }
    }

    /// For a group whose first request has just come.
    pub fn wait(&mut self, now: Instant) -> Option<Duration> {
        let is_close = now < self.last_flush + WAIT;
        self.steady_groups =
            if is_close { self.steady_groups.saturating_add(1) } else { self.steady_groups / 2 };
        self.steady_groups = self.steady_groups.min(4 * STEADY_GROUPS);
        self.has_waited = is_close && self.steady_groups >= STEADY_GROUPS && now >= self.not_before;
        self.has_waited.then_some(WAIT)
    }

    pub fn flushed(&mut self, group: usize, now: Instant) {
        self.last_flush = now;
        if self.has_waited {
            self.disappointments = if group < WORTHWHILE_GROUP { self.disappointments + 1 } else { 0 };
            if self.disappointments == DISAPPOINTMENTS {
                (self.disappointments, self.not_before) = (0, now + RETRY_AFTER);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand groups wait, if they come in runs of this length, with a pause after each run.
    fn waits(writers: usize, run: usize) -> usize {
        let mut now = Instant::now();
        let mut patience = Patience::new(now);
        let has_waited = |number: &usize| {
            now += Duration::from_millis(if number.is_multiple_of(run) { 50 } else { 1 });
            let wait = patience.wait(now);
            now += wait.unwrap_or_default();
            patience.flushed(if wait.is_some() { writers } else { 1 }, now);
            wait.is_some()
        };
        (0..1000).filter(has_waited).count()
    }

    #[test]
    fn only_steady_load_from_many_writers_is_kept_waiting() {
        assert_eq!([waits(16, 1000), waits(16, 6), waits(1, 1000), waits(4, 1000)], [984, 0, 16, 16]);
    }
}
