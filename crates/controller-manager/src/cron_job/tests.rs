use expect_test::expect;
use flyball_control_loop::{Sandbox, Verb};
use serde_json::{Value, json};

use super::*;
use crate::testing::{merged, owned_by, template};

/// Every minute, unless `spec` says otherwise.
fn sandbox(spec: Value) -> Sandbox {
    sandbox_at("1970-01-01T00:00:00Z", spec)
}

fn sandbox_at(time: &str, spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(CronJobs);
    sandbox.advance(time.parse::<Timestamp>().unwrap().as_second().unsigned_abs());
    let job = json!({"metadata": {"labels": {"team": "a"}}, "spec": {"template": template("v1")}});
    sandbox.put::<CronJob>(
        "cron",
        json!({"spec": merged(json!({"schedule": "* * * * *", "jobTemplate": job}), spec)}),
    );
    sandbox.settle();
    sandbox
}

/// The names of the Jobs that exist after this many seconds.
fn after(sandbox: &mut Sandbox, seconds: u64) -> String {
    sandbox.advance(seconds);
    sandbox.converge();
    sandbox.list::<Job>().iter().map(|job| job.metadata.name.as_str()).collect::<Vec<_>>().join(" ")
}

fn finish(sandbox: &mut Sandbox, job: &str, ending: &str) {
    let completion = (ending == Job::COMPLETE).then(|| sandbox.now());
    let conditions = json!([{"type": ending, "status": "True"}]);
    sandbox.put::<Job>(job, json!({"status": {"conditions": conditions, "completionTime": completion}}));
}

fn has_event(sandbox: &mut Sandbox, reason: &str) -> bool {
    sandbox.events().iter().any(|event| event.starts_with(&format!("cron {reason}:")))
}

#[test]
fn a_job_starts_at_its_slot_and_is_followed_in_the_status() {
    let mut sandbox = sandbox(json!({}));
    assert_eq!(after(&mut sandbox, 59), "");
    sandbox.advance(1);
    expect![[r#"
        create Job cron-1: Due
        then patch CronJob cron/status: Status
        wait: NextSlot
        wake at 120s"#]]
    .assert_eq(&sandbox.step().unwrap());
    sandbox.converge();
    let job = sandbox.get::<Job>("cron-1").metadata;
    assert_eq!((job.label("team"), job.annotation(SCHEDULED_FOR)), (Some("a"), Some("1970-01-01T00:01:00Z")));
    assert_eq!(sandbox.get::<CronJob>("cron").status.active[0].uid.as_deref(), Some(job.uid.as_str()));

    sandbox.advance(5);
    finish(&mut sandbox, "cron-1", Job::COMPLETE);
    sandbox.converge();
    let at = |second| Timestamp::from_second(second).ok();
    let expected = CronJobStatus { active: vec![], last_schedule_time: at(60), last_successful_time: at(65) };
    assert_eq!(sandbox.get::<CronJob>("cron").status, expected);
    assert!(has_event(&mut sandbox, "SawCompletedJob"));
}

#[test]
fn the_concurrency_policy_decides_about_a_job_that_still_runs() {
    for (policy, jobs) in [("Allow", "cron-1 cron-2"), ("Forbid", "cron-1"), ("Replace", "cron-2")] {
        let mut sandbox = sandbox(json!({"concurrencyPolicy": policy}));
        after(&mut sandbox, 60);
        assert_eq!(after(&mut sandbox, 60), jobs, "{policy}");
    }
}

#[test]
fn a_forbidden_run_is_made_up_unless_its_deadline_has_passed() {
    for (deadline, jobs) in [(None, "cron-1 cron-2"), (Some(20), "cron-1 cron-2"), (Some(19), "cron-1")] {
        let mut sandbox =
            sandbox(json!({"concurrencyPolicy": "Forbid", "startingDeadlineSeconds": deadline}));
        after(&mut sandbox, 60);
        after(&mut sandbox, 80);
        finish(&mut sandbox, "cron-1", Job::FAILED);
        assert_eq!(after(&mut sandbox, 0), jobs);
        assert_eq!(has_event(&mut sandbox, "MissSchedule"), jobs == "cron-1");
    }
}

#[test]
fn a_job_made_by_hand_neither_blocks_a_run_nor_is_replaced() {
    for policy in ["Forbid", "Replace"] {
        let mut sandbox = sandbox(json!({"concurrencyPolicy": policy}));
        sandbox.put::<Job>(
            "by-hand",
            json!({"metadata": {"ownerReferences": owned_by::<CronJob>(&sandbox, "cron")}}),
        );
        assert_eq!(after(&mut sandbox, 60), "by-hand cron-1");
    }
}

#[test]
fn years_of_missed_runs_make_one_job() {
    let mut sandbox = sandbox(json!({"suspend": true}));
    assert_eq!(after(&mut sandbox, 60 * 5_000_000 + 30), "");
    sandbox.put::<CronJob>("cron", json!({"spec": {"suspend": false}}));
    assert_eq!(after(&mut sandbox, 0), "cron-5000000");
    assert!(has_event(&mut sandbox, "TooManyMissedTimes"));
}

#[test]
fn a_schedule_that_cannot_run_is_an_event() {
    for (spec, reason) in [
        (json!({"schedule": "0 0 31 2 *"}), "InvalidSchedule"),
        (json!({"schedule": "often"}), "UnparseableSchedule"),
        (json!({"timeZone": "Moon/Tycho"}), "UnknownTimeZone"),
    ] {
        let mut sandbox = sandbox(spec);
        assert_eq!(after(&mut sandbox, 400 * 86_400), "");
        assert!(has_event(&mut sandbox, reason), "{reason}");
    }
}

#[test]
fn a_change_of_the_clocks_makes_no_second_run() {
    for (start, expected) in [
        ("2026-10-24T12:00:00Z", &["2026-10-25T02:30:00+02:00", "2026-10-26T02:30:00+01:00"][..]),
        ("2026-03-28T12:00:00Z", &["2026-03-30T02:30:00+02:00"]),
    ] {
        let mut sandbox = sandbox_at(start, json!({"schedule": "30 2 * * *", "timeZone": "Europe/Paris"}));
        for _ in 0..96 {
            after(&mut sandbox, 1800);
        }
        let jobs = sandbox.list::<Job>();
        assert_eq!(
            jobs.iter().filter_map(|job| job.metadata.annotation(SCHEDULED_FOR)).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn a_slot_runs_once_though_a_crash_kept_it_out_of_the_status() {
    let mut sandbox = sandbox(json!({"concurrencyPolicy": "Replace", "successfulJobsHistoryLimit": 0}));
    sandbox.forbid(|write| matches!(write.verb, Verb::Patch(_)));
    sandbox.advance(60);
    sandbox.settle();
    finish(&mut sandbox, "cron-1", Job::COMPLETE);
    sandbox.settle();

    sandbox.forbid(|_| false);
    sandbox.restart();
    assert_eq!(after(&mut sandbox, 1), "");
    assert_eq!(sandbox.events().iter().filter(|event| event.contains("Created job")).count(), 1);
}

#[test]
fn an_unowned_job_of_the_same_name_is_left_alone() {
    let mut sandbox = sandbox(json!({"concurrencyPolicy": "Replace"}));
    sandbox.put::<Job>("cron-2", json!({}));
    after(&mut sandbox, 60);
    assert_eq!(after(&mut sandbox, 60), "cron-1 cron-2");
    assert_eq!(after(&mut sandbox, 60), "cron-2 cron-3");
}

#[test]
fn each_ending_has_its_own_history_limit() {
    let mut sandbox = sandbox(json!({"successfulJobsHistoryLimit": 2, "failedJobsHistoryLimit": 1}));
    for minute in 1..=6 {
        after(&mut sandbox, 60);
        finish(
            &mut sandbox,
            &format!("cron-{minute}"),
            if minute <= 2 { Job::FAILED } else { Job::COMPLETE },
        );
    }
    assert_eq!(after(&mut sandbox, 60), "cron-2 cron-5 cron-6 cron-7");
}

const DAYS_400: u64 = 400 * 86_400;

#[test]
fn a_schedule_counts_from_when_it_was_set() {
    let mut sandbox = sandbox(json!({"schedule": "0 12 * * *"}));
    sandbox.advance(330);
    let metadata = json!({"annotations": {CronJob::SCHEDULE_SET: sandbox.now()}});
    sandbox.put::<CronJob>("cron", json!({"metadata": metadata, "spec": {"schedule": "5 * * * *"}}));
    assert_eq!(after(&mut sandbox, 0), "");
    sandbox.advance(3600);
    sandbox.restart();
    assert_eq!(after(&mut sandbox, 0), "cron-65", "a slot that came after the edit is made up");
}

#[test]
fn a_run_under_a_clock_that_was_ahead_silences_nothing() {
    let mut sandbox = sandbox(json!({"successfulJobsHistoryLimit": 1}));
    sandbox.advance(90);
    let right = sandbox.now();
    assert_eq!(after(&mut sandbox, DAYS_400), "cron-576001");
    finish(&mut sandbox, "cron-576001", Job::COMPLETE);
    sandbox.converge();

    sandbox.set_clock(right);
    assert_eq!(after(&mut sandbox, 0), "cron-576001");
    assert_eq!(after(&mut sandbox, 30), "cron-2 cron-576001");
    finish(&mut sandbox, "cron-2", Job::COMPLETE);
    assert_eq!(after(&mut sandbox, 0), "cron-2");
    let status = sandbox.get::<CronJob>("cron").status;
    assert_eq!([status.last_schedule_time, status.last_successful_time], [Some(sandbox.now()); 2]);
}

#[test]
fn a_cron_job_that_was_made_under_a_clock_that_was_ahead_runs() {
    let mut sandbox = sandbox_at("1971-02-05T00:00:00Z", json!({}));
    sandbox.set_clock(Timestamp::from_second(90).unwrap());
    assert_eq!(after(&mut sandbox, 0), "");
    sandbox.advance(30);
    sandbox.restart();
    assert_eq!(after(&mut sandbox, 0), "cron-2");
}
