//! Pauses that double with each failure in a row.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// For reaching an API server that has gone away. It is usually back within moments.
    pub const RECONNECT: Self = Self { first: Duration::from_millis(10), longest: Duration::from_secs(1) };

    /// The pause after this many failures in a row.
    pub fn after(&self, failures: u32) -> Duration {
        match failures.checked_sub(1) {
            None => Duration::ZERO,
            Some(doublings) => self.first.saturating_mul(2_u32.saturating_pow(doublings)).min(self.longest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_up_to_the_longest() {
        let pauses = [0, 1, 2, 3, 8, u32::MAX].map(|failures| Backoff::RECONNECT.after(failures).as_millis());
        assert_eq!(pauses, [0, 10, 20, 40, 1000, 1000]);
    }
}
