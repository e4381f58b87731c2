//! Arithmetic on the times that objects hold.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

/// A deadline that passed longer ago than this suggests a wrong clock, so nothing is deleted at once for it.
pub const MAX_OVERDUE: Duration = Duration::from_secs(24 * 3600);

/// `seconds` after `time`, or the end of time: users choose both, so the sum must not overflow.
pub fn after_seconds(time: Timestamp, seconds: impl Into<i64>) -> Timestamp {
    time.saturating_add(SignedDuration::from_secs(seconds.into()))
        .expect("only a calendar span can be refused")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_stops_at_either_end_of_time() {
        let sums = [i64::MIN, -1, i64::MAX].map(|seconds| after_seconds(Timestamp::UNIX_EPOCH, seconds));
        assert_eq!(
            sums.map(Timestamp::as_second),
            [Timestamp::MIN.as_second(), -1, Timestamp::MAX.as_second()]
        );
    }
}
