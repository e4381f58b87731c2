//! What the node does to a pod: pulls, lost sandboxes, evictions and ephemeral containers.

use super::*;

#[test]
fn a_failed_pull_shows_its_error_and_then_backs_off() {
    scenario(json!({"containers": [{"name": "a", "image": "absent"}]})).tick(3).tick(10).tick(13).assert_log(
        expect![[r#"
        0: pull a, wake at 3 => Pending [a ErrImagePull]
        3: back off pulling a, wake at 10 => Pending [a ImagePullBackOff]
        10: pull a, wake at 13 => Pending [a ErrImagePull]
        13: back off pulling a, wake at 30 => Pending [a ImagePullBackOff]
    "#]],
    );
}

#[test]
fn a_dead_sandbox_is_replaced_and_initialized_again() {
    scenario(json!({"initContainers": [{"name": "init"}], "containers": [{"name": "a"}]}))
        .exit(1, "init", 0)
        .at(2, |scenario| scenario.observed.sandbox_is_dead = true)
        .exit(3, "a", 0)
        .exit(4, "init", 0)
        .assert_log(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1: start a => Running, ready [init exit 0, a running]
            2: TERM a, wake at 32 => Running, ready [init exit 0, a running]
            3: AbandonSandbox, start init => Running [init' running, a exit 0]
            4: start a => Running, ready [init' exit 0, a' running]
        "#]]);
}

#[test]
fn an_evicted_pod_gets_no_grace_and_fails_however_it_exits() {
    let hooked = json!({"name": "a", "lifecycle": {"preStop": {"sleep": {"seconds": 9}}}});
    let mut scenario = scenario(json!({"containers": [hooked]}));
    scenario.force_failure(1, ForcedFailure::EVICTED).exit(2, "a", 0).assert_log(expect![[r#"
        0: start a => Running, ready [a running]
        1: TERM a, wake at 3 => Running, Evicted, ready [a running]
        2:  => Failed, Evicted [a exit 0]
    "#]]);
    assert!(scenario.pod.status.conditions.is_true("DisruptionTarget"));
}

#[test]
fn an_ephemeral_container_runs_once_and_counts_for_nothing() {
    scenario(json!({"initContainers": [{"name": "init"}], "containers": [{"name": "a"}]}))
        .debug(1)
        .exit(2, "debug", 1)
        .exit(3, "init", 0)
        .assert_log(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1: start debug => Pending [init running, a PodInitializing, debug running]
            2:  => Pending [init running, a PodInitializing, debug exit 1]
            3: start a => Running, ready [init exit 0, a running, debug exit 1]
        "#]]);
    scenario(json!({"restartPolicy": "Never", "containers": [{"name": "a"}]}))
        .debug(1)
        .exit(2, "a", 0)
        .exit(3, "debug", 143)
        .assert_log(expect![[r#"
            0: start a => Running, ready [a running]
            1: start debug => Running, ready [a running, debug running]
            2: TERM debug, wake at 32 => Running [a exit 0, debug running]
            3:  => Succeeded [a exit 0, debug exit 143]
        "#]]);
}

/// Notes an exit that the agent does not live to see.
fn exit_unseen(scenario: &mut Scenario, name: &str, code: i32) {
    scenario.end_run(name, Exit::new(code, scenario.now.time));
}

#[test]
fn a_new_agent_runs_nothing_of_a_pod_whose_failure_was_not_yet_reported() {
    let inits = json!([{"name": "one"}, {"name": "two"}]);
    let mut scenario =
        scenario(json!({"restartPolicy": "Never", "initContainers": inits, "containers": [{"name": "a"}]}));
    exit_unseen(scenario.exit(1, "one", 0), "two", 3);
    scenario.observed.sandbox = None;
    assert_eq!(scenario.recover(2, true).log[2], "2:  => Failed [one exit 0, two exit 3, a PodInitializing]");
}

#[test]
fn a_new_agent_goes_on_ending_a_pod_for_the_same_reason() {
    for policy in ["Never", "Always"] {
        let mut evicted = scenario(json!({"restartPolicy": policy, "containers": [{"name": "a"}]}));
        exit_unseen(evicted.force_failure(1, ForcedFailure::EVICTED), "a", 0);
        assert_eq!(evicted.recover(2, true).summary(), "Failed, Evicted [a exit 0]");

        let spec =
            json!({"restartPolicy": policy, "activeDeadlineSeconds": 1, "containers": [{"name": "a"}]});
        let mut late = scenario(spec);
        exit_unseen(late.tick(1), "a", 0);
        assert_eq!(late.recover(2, true).summary(), "Failed, DeadlineExceeded [a exit 0]");
    }
}

#[test]
fn the_restart_count_goes_on_when_the_runtime_has_lost_the_latest_run() {
    let mut scenario = scenario(json!({"containers": [{"name": "a"}]}));
    scenario.exit(1, "a", 1).container("a").run = None;
    assert_eq!(scenario.recover(2, true).summary(), "Running, ready [a'' running]");
}

#[test]
fn a_probe_that_fails_on_a_program_that_has_ended_does_not_fail_it() {
    let mut scenario =
        scenario(json!({"restartPolicy": "Never", "containers": [probed("a", "livenessProbe")]}));
    let exit = Exit::new(0, scenario.now.time);
    scenario.at(1, |scenario| scenario.container("a").health.stop_reason = Some(StopReason::Liveness));
    scenario.at(2, |scenario| scenario.end_run("a", exit));
    assert_eq!(scenario.summary(), "Succeeded [a exit 0]");
}
