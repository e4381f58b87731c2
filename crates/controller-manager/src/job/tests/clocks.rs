//! Jobs under a clock that is far ahead for a while.

use jiff::{SignedDuration, Timestamp};

use super::*;

fn far_ahead() -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_hours(400 * 24)
}

fn pass(sandbox: &mut Sandbox, seconds: u64) {
    sandbox.advance(seconds);
    sandbox.settle();
}

fn is_kept(sandbox: &Sandbox) -> bool {
    !sandbox.get::<Job>("work").metadata.is_deleting()
}

#[test]
fn a_short_run_far_ahead_stops_no_job_and_a_long_one_does() {
    let mut sandbox = sandbox(json!({"activeDeadlineSeconds": 7200}));
    sandbox.set_clock(far_ahead());
    for (seconds, pods) in [(3599, 1), (1, 0)] {
        pass(&mut sandbox, seconds);
        assert_eq!(active(&sandbox).len(), pods);
    }
}

#[test]
fn a_short_run_far_ahead_deletes_no_finished_job() {
    let mut sandbox = sandbox(json!({"ttlSecondsAfterFinished": 600}));
    exit_first(&mut sandbox, 0);
    sandbox.set_clock(far_ahead());
    pass(&mut sandbox, 599);
    assert!(is_kept(&sandbox));
    pass(&mut sandbox, 1);
    assert!(!is_kept(&sandbox));
}

#[test]
fn times_from_far_ahead_hold_up_no_retry_deadline_or_expiry() {
    let mut sandbox = unplanned(json!({"activeDeadlineSeconds": 100}));
    sandbox.set_clock(far_ahead());
    start(&mut sandbox);
    assert!(exit_first(&mut sandbox, 1).is_empty());
    sandbox.set_clock(Timestamp::UNIX_EPOCH);
    for (seconds, pods) in [(0, 0), (9, 0), (1, 1), (89, 1), (1, 0)] {
        pass(&mut sandbox, seconds);
        assert_eq!(active(&sandbox).len(), pods, "{}", sandbox.now());
    }

    let mut sandbox = unplanned(json!({"ttlSecondsAfterFinished": 60}));
    sandbox.set_clock(far_ahead());
    start(&mut sandbox);
    exit_first(&mut sandbox, 0);
    sandbox.set_clock(Timestamp::UNIX_EPOCH);
    for (seconds, expected) in [(0, true), (59, true), (1, false)] {
        pass(&mut sandbox, seconds);
        assert_eq!(is_kept(&sandbox), expected);
    }
}
