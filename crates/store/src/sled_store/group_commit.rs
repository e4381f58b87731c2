//! Group commit: whether a flush waits for more commits to share it.
//!
//! A flush, and the wake-ups around it, cost as much for one commit as for ten. So under steady load from
//! many writers, each group waits a moment. A few writers would only be slowed down, since each of them
//! is waiting for its answer already, and so a wait that gathers few is not repeated for a while.

use std::time::{Duration, Instant};

const DELAY: Duration = Duration::from_millis(3);
/// Load is steady once this many groups have each begun within `DELAY` of the last.
const STEADY_GROUPS: u32 = 16;
const MIN_USEFUL_GROUP_SIZE: usize = 5;
/// This many waits in a row must have gathered few, since many writers too pause now and then.
const MAX_SMALL_GROUPS: u32 = 4;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub struct GroupCommit {
    last_flush: Instant,
    steady_groups: u32,
    small_groups: u32,
    not_before: Instant,
    has_waited: bool,
}

impl GroupCommit {
    pub fn new(now: Instant) -> Self {
        Self { last_flush: now, steady_groups: 0, small_groups: 0, not_before: now, has_waited: false }
    }

    /// For a group whose first request has just come.
    pub fn delay(&mut self, now: Instant) -> Option<Duration> {
        let is_close = now < self.last_flush + DELAY;
        self.steady_groups =
            if is_close { (self.steady_groups + 1).min(4 * STEADY_GROUPS) } else { self.steady_groups / 2 };
        self.has_waited = is_close && self.steady_groups >= STEADY_GROUPS && now >= self.not_before;
        self.has_waited.then_some(DELAY)
    }

    pub fn flushed(&mut self, group: usize, now: Instant) {
        self.last_flush = now;
        if self.has_waited {
            self.small_groups = if group < MIN_USEFUL_GROUP_SIZE { self.small_groups + 1 } else { 0 };
            if self.small_groups == MAX_SMALL_GROUPS {
                (self.small_groups, self.not_before) = (0, now + RETRY_INTERVAL);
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
        let mut group_commit = GroupCommit::new(now);
        let has_waited = |number: &usize| {
            now += Duration::from_millis(if number.is_multiple_of(run) { 50 } else { 1 });
            let wait = group_commit.delay(now);
            now += wait.unwrap_or_default();
            group_commit.flushed(if wait.is_some() { writers } else { 1 }, now);
            wait.is_some()
        };
        (0..1000).filter(has_waited).count()
    }

    #[test]
    fn only_steady_load_from_many_writers_is_kept_waiting() {
        assert_eq!([waits(16, 1000), waits(16, 6), waits(1, 1000), waits(4, 1000)], [984, 0, 16, 16]);
    }
}
