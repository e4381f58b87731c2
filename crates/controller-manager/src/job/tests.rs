mod clocks;
mod crashes;
mod indexed;

use expect_test::expect;
use flyball_api::{
    kinds::{ConfigMap, JobStatus, Phase},
    well_known::finalizers,
};
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::{merged, owned_by, pod_names, report, template, workload};

fn unplanned(spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(Jobs::default()).and(FinalizerRemover).and(JobExpiry);
    sandbox.put::<Job>("work", workload("v1", spec));
    sandbox
}

fn sandbox(spec: Value) -> Sandbox {
    let mut sandbox = unplanned(spec);
    start(&mut sandbox);
    sandbox
}

/// Converges, and has a node run the pods that are pending. Returns the active ones.
fn start(sandbox: &mut Sandbox) -> Vec<String> {
    sandbox.settle();
    for pod in pod_names(sandbox, |pod| pod.is_active() && pod.status.phase == Phase::Pending) {
        report(sandbox, &pod, Phase::Running, true);
    }
    sandbox.converge();
    active(sandbox)
}

fn active(sandbox: &Sandbox) -> Vec<String> {
    pod_names(sandbox, PodView::is_active)
}

/// What a node does when a pod's container ends.
fn exit(sandbox: &mut Sandbox, pod: &str, code: i32) {
    let state = json!({"terminated": {"exitCode": code, "finishedAt": sandbox.now()}});
    sandbox.put::<PodView>(pod, json!({"status": {"containerStatuses": [{"name": "main", "state": state}]}}));
    report(sandbox, pod, if code == 0 { Phase::Succeeded } else { Phase::Failed }, false);
    if sandbox.get::<PodView>(pod).metadata.is_deleting() {
        sandbox.delete::<PodView>(pod);
    }
}

fn exit_first(sandbox: &mut Sandbox, code: i32) -> Vec<String> {
    let pod = active(sandbox).remove(0);
    exit(sandbox, &pod, code);
    start(sandbox)
}

fn stop_terminating(sandbox: &mut Sandbox) {
    for pod in pod_names(sandbox, job_pod::is_terminating) {
        exit(sandbox, &pod, 143);
    }
}

fn edit(sandbox: &mut Sandbox, spec: Value) -> Vec<String> {
    sandbox.put::<Job>("work", json!({"spec": spec}));
    start(sandbox)
}

fn status(sandbox: &Sandbox) -> JobStatus {
    sandbox.get::<Job>("work").status
}

/// The counts that are not zero, and the conditions that hold.
fn summary(sandbox: &mut Sandbox) -> String {
    sandbox.converge();
    let JobStatus { active, terminating, succeeded, failed, conditions, .. } = status(sandbox);
    let counts = [
        ("active", active),
        ("terminating", terminating.unwrap_or_default()),
        ("succeeded", succeeded),
        ("failed", failed),
    ];
    let counts =
        counts.into_iter().filter(|(_, count)| *count > 0).map(|(name, count)| format!("{count} {name}"));
    let holding = conditions.0.iter().filter(|condition| condition.is_true());
    counts
        .chain(holding.map(|condition| format!("{}: {}", condition.type_, condition.reason)))
        .collect::<Vec<_>>()
        .join(", ")
}

fn on_exit(action: &str, operator: &str, code: i32) -> Value {
    json!({"action": action, "onExitCodes": {"operator": operator, "values": [code]}})
}

#[test]
fn a_result_is_listed_then_released_then_counted() {
    let mut sandbox = sandbox(json!({"completions": 1}));
    assert_eq!(status(&sandbox).ready, Some(1));
    sandbox.advance(7);
    exit(&mut sandbox, "work-2", 0);
    expect![[r#"
        patch Job work/status: Status
        then patch Pod work-2: Recorded"#]]
    .assert_eq(&sandbox.step().unwrap());
    assert_eq!(
        summary(&mut sandbox),
        "1 succeeded, SuccessCriteriaMet: CompletionsReached, Complete: CompletionsReached"
    );
    assert_eq!(status(&sandbox).completion_time, Some(sandbox.now()));
    assert_eq!(
        sandbox.events(),
        ["work SuccessfulCreate: Created pod: work-2", "work Completed: Job completed"]
    );
}

#[test]
fn runs_no_more_than_parallelism_or_than_the_completions_that_are_left() {
    let mut sandbox = sandbox(json!({"completions": 5, "parallelism": 3}));
    assert_eq!([0; 5].map(|code| exit_first(&mut sandbox, code).len()), [3, 3, 2, 1, 0]);
    assert_eq!((sandbox.list::<PodView>().len(), status(&sandbox).succeeded), (5, 5));
}

#[test]
fn a_work_queue_starts_nothing_after_a_success_and_waits_for_the_rest() {
    let mut sandbox = sandbox(json!({"parallelism": 2}));
    exit_first(&mut sandbox, 0);
    assert_eq!(summary(&mut sandbox), "1 active, 1 succeeded");
    exit_first(&mut sandbox, 1);
    assert!(summary(&mut sandbox).ends_with("Complete: CompletionsReached"));
}

#[test]
fn retries_wait_ever_longer_until_the_backoff_limit() {
    let mut sandbox = sandbox(json!({"completions": 1, "backoffLimit": 8}));
    for delay in [10, 20, 40, 80, 160, 320, 600, 600] {
        exit_first(&mut sandbox, 1);
        sandbox.advance(delay - 1);
        assert_eq!(start(&mut sandbox).len(), 0, "{delay}");
        sandbox.advance(1);
        assert_eq!(start(&mut sandbox).len(), 1, "{delay}");
    }
    exit_first(&mut sandbox, 1);
    assert_eq!(
        summary(&mut sandbox),
        "9 failed, FailureTarget: BackoffLimitExceeded, Failed: BackoffLimitExceeded"
    );
    assert_eq!(status(&sandbox).completion_time, None);
}

#[test]
fn pods_that_are_deleted_delay_their_successors_too() {
    let evictions_are_free = json!({"podFailurePolicy": {"rules": [on_exit("Ignore", "In", 143)]}});
    for spec in [json!({}), evictions_are_free] {
        let mut sandbox = sandbox(spec.clone());
        let mut evictions = Vec::new();
        for second in 0..100 {
            sandbox.settle();
            if let Some(pod) = active(&sandbox).first() {
                evictions.push(second);
                report(&mut sandbox, pod, Phase::Running, true);
                sandbox.delete::<PodView>(pod);
                stop_terminating(&mut sandbox);
            }
            sandbox.advance(1);
        }
        assert_eq!(evictions, [0, 10, 30, 70], "{spec}");
    }
}

#[test]
fn a_success_ends_the_delay() {
    let mut sandbox = sandbox(json!({"completions": 5, "parallelism": 2}));
    assert_eq!(exit_first(&mut sandbox, 1).len(), 1);
    sandbox.advance(1);
    assert_eq!(exit_first(&mut sandbox, 0).len(), 2);
}

#[test]
fn restarts_within_a_pod_count_towards_the_limit() {
    for (limit, restarts, fails) in [(3, 2, false), (3, 3, true), (0, 0, false), (0, 1, true)] {
        let mut sandbox =
            sandbox(json!({"backoffLimit": limit, "template": {"spec": {"restartPolicy": "OnFailure"}}}));
        sandbox
            .put::<PodView>("work-2", json!({"status": {"containerStatuses": [{"restartCount": restarts}]}}));
        assert_eq!(summary(&mut sandbox).contains("BackoffLimitExceeded"), fails, "{restarts} of {limit}");
    }
}

#[test]
fn failure_is_final_only_when_the_last_pod_has_stopped() {
    let mut sandbox = sandbox(json!({"parallelism": 2, "activeDeadlineSeconds": 30}));
    sandbox.advance(29);
    assert_eq!(summary(&mut sandbox), "2 active");
    sandbox.advance(1);
    assert_eq!(summary(&mut sandbox), "2 terminating, 2 failed, FailureTarget: DeadlineExceeded");
    stop_terminating(&mut sandbox);
    assert_eq!(summary(&mut sandbox), "2 failed, FailureTarget: DeadlineExceeded, Failed: DeadlineExceeded");
    assert!(sandbox.events().last().unwrap().starts_with("work DeadlineExceeded:"));
    assert_eq!(sandbox.list::<PodView>(), []);
}

#[test]
fn a_deadline_of_zero_starts_no_pod() {
    let mut sandbox = unplanned(json!({"activeDeadlineSeconds": 0}));
    assert_eq!(summary(&mut sandbox), "FailureTarget: DeadlineExceeded, Failed: DeadlineExceeded");
}

#[test]
fn suspension_stops_pods_and_the_deadline_and_costs_no_failure() {
    let mut sandbox = sandbox(json!({"suspend": true, "activeDeadlineSeconds": 30, "backoffLimit": 0}));
    assert_eq!(
        (summary(&mut sandbox).as_str(), status(&sandbox).start_time),
        ("Suspended: JobSuspended", None)
    );
    for _ in 0..2 {
        sandbox.advance(100);
        assert_eq!(edit(&mut sandbox, json!({"suspend": false})).len(), 1);
        assert_eq!(
            (summary(&mut sandbox).as_str(), status(&sandbox).start_time),
            ("1 active", Some(sandbox.now()))
        );
        edit(&mut sandbox, json!({"suspend": true}));
        stop_terminating(&mut sandbox);
        assert_eq!(summary(&mut sandbox), "Suspended: JobSuspended");
    }
}

#[test]
fn lowering_parallelism_costs_no_failure() {
    let mut sandbox = sandbox(json!({"parallelism": 3, "backoffLimit": 0}));
    edit(&mut sandbox, json!({"parallelism": 1}));
    stop_terminating(&mut sandbox);
    assert_eq!(summary(&mut sandbox), "1 active");
}

#[test]
fn the_first_matching_failure_rule_decides() {
    let disruption = json!({"action": "Ignore", "onPodConditions": [{"type": "Ready", "status": "False"}]});
    let elsewhere = merged(on_exit("FailJob", "In", 7), json!({"onExitCodes": {"containerName": "other"}}));
    let fatal = "1 failed, FailureTarget: PodFailurePolicy, Failed: PodFailurePolicy";
    for (rules, expected) in [
        (json!([on_exit("FailJob", "In", 7)]), fatal),
        (json!([on_exit("FailJob", "NotIn", 1)]), fatal),
        (json!([on_exit("FailJob", "NotIn", 7)]), "1 failed"),
        (json!([elsewhere]), "1 failed"),
        (json!([on_exit("Count", "In", 7), on_exit("FailJob", "In", 7)]), "1 failed"),
        (json!([on_exit("Ignore", "In", 7), on_exit("FailJob", "In", 7)]), ""),
        (json!([disruption]), ""),
    ] {
        let mut sandbox = sandbox(json!({"podFailurePolicy": {"rules": rules}}));
        exit_first(&mut sandbox, 7);
        assert_eq!(summary(&mut sandbox), expected, "{rules}");
    }
}

#[test]
fn the_replacement_policy_decides_when_a_deleted_pod_has_failed() {
    for (policy, meanwhile) in
        [("TerminatingOrFailed", "1 active, 1 terminating, 1 failed"), ("Failed", "1 terminating")]
    {
        let mut sandbox = sandbox(json!({"podReplacementPolicy": policy}));
        sandbox.delete::<PodView>("work-2");
        sandbox.advance(10);
        assert_eq!(summary(&mut sandbox), meanwhile);
        stop_terminating(&mut sandbox);
        sandbox.advance(10);
        assert_eq!(summary(&mut sandbox), "1 active, 1 failed");
    }
}

#[test]
fn an_adopted_pod_is_counted() {
    let mut sandbox = unplanned(json!({"completions": 1}));
    sandbox.put::<PodView>("orphan", template("v1"));
    assert_eq!(start(&mut sandbox), ["orphan"]);
    exit_first(&mut sandbox, 0);
    assert_eq!(status(&sandbox).succeeded, 1);
}

#[test]
fn a_pod_that_finished_before_its_adoption_is_counted() {
    let mut sandbox = unplanned(json!({"completions": 2, "parallelism": 2}));
    sandbox.put::<PodView>("orphan", template("v1"));
    exit(&mut sandbox, "orphan", 0);
    assert_eq!(summary(&mut sandbox), "1 active, 1 succeeded");
}

#[test]
fn pods_that_no_job_will_count_lose_the_finalizer() {
    let changes: [fn(&mut Sandbox); 3] = [
        |sandbox| sandbox.remove::<Job>("work"),
        |sandbox| {
            sandbox.put::<Job>("work", json!({"metadata": {"finalizers": ["foregroundDeletion"]}}));
            sandbox.delete::<Job>("work");
        },
        |sandbox| {
            drop(sandbox.put::<PodView>("work-2", json!({"metadata": {"labels": {"app": "debugging"}}})))
        },
    ];
    for change in changes {
        let mut sandbox = sandbox(json!({"template": {"metadata": {"finalizers": ["theirs"]}}}));
        change(&mut sandbox);
        sandbox.settle();
        assert_eq!(sandbox.get::<PodView>("work-2").metadata.finalizers, ["theirs"]);
    }
}

#[test]
fn what_another_controller_manages_is_left_alone() {
    let mut sandbox = unplanned(json!({"managedBy": "example.com/queue"}));
    sandbox.put::<Job>("work", json!({"status": {"conditions": [{"type": "Complete", "status": "True"}]}}));
    sandbox.put::<Job>("waiting", workload("v1", json!({"managedBy": "example.com/queue"})));
    sandbox.put::<ConfigMap>("other", json!({}));
    for (pod, owner) in
        [("a", owned_by::<Job>(&sandbox, "work")), ("b", owned_by::<ConfigMap>(&sandbox, "other"))]
    {
        sandbox.put::<PodView>(
            pod,
            json!({"metadata": {"ownerReferences": owner, "finalizers": [finalizers::JOB_TRACKING]}}),
        );
    }
    assert_eq!(sandbox.settle(), "idle");
}

#[test]
fn a_finished_job_lives_out_its_time_to_live() {
    let mut sandbox = sandbox(json!({"ttlSecondsAfterFinished": 60}));
    sandbox.advance(100);
    exit_first(&mut sandbox, 0);
    sandbox.advance(59);
    edit(&mut sandbox, json!({"ttlSecondsAfterFinished": 61}));
    sandbox.advance(1);
    assert_eq!(sandbox.settle(), "idle");
    sandbox.advance(1);
    expect!["delete Job work: TimeToLive"].assert_eq(&sandbox.settle());
    assert_eq!(sandbox.get::<Job>("work").metadata.finalizers, ["foregroundDeletion"]);
}

#[test]
fn the_status_follows_a_foreground_deletion() {
    let mut sandbox = sandbox(json!({}));
    sandbox.put::<Job>("work", json!({"metadata": {"finalizers": ["foregroundDeletion"]}}));
    sandbox.delete::<Job>("work");
    sandbox.delete::<PodView>(&active(&sandbox)[0]);
    sandbox.converge();
    let status = sandbox.get::<Job>("work").status;
    assert_eq!((status.active, status.terminating), (0, Some(1)));
}
