//! Exponential backoff.

use std::time::Duration;

use flyball_api::{ApiError, ErrorReason};

/// With [`Backoff::RECONNECT`] this is about ten seconds, which is enough for an API server to start or
/// restart.
pub const QUIET_FAILURES: u32 = 16;

/// Whether to log the latest of this many consecutive failures: the 1st, 2nd, 4th and so on. An unavailable
/// server is reported only once it has had time to restart.
pub fn is_worth_warning(error: &ApiError, failures: u32) -> bool {
    let is_unavailable = matches!(error.reason, ErrorReason::Unreachable | ErrorReason::ServiceUnavailable);
    failures.is_power_of_two() && (!is_unavailable || failures >= QUIET_FAILURES)
}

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
    fn a_refusal_is_logged_at_once_and_an_absent_server_once_it_stays_away() {
        let logged =
            |reason| Vec::from_iter((1..40).filter(|it| is_worth_warning(&ApiError::new(reason, ""), *it)));
        assert_eq!(logged(ErrorReason::Forbidden), [1, 2, 4, 8, 16, 32]);
        assert_eq!(logged(ErrorReason::Unreachable), [16, 32]);
    }

    #[test]
    fn doubles_up_to_the_longest() {
        let pauses = [0, 1, 2, 3, 8, u32::MAX].map(|failures| Backoff::RECONNECT.after(failures).as_millis());
        assert_eq!(pauses, [0, 10, 20, 40, 1000, 1000]);
    }
}
