mod node;
mod resize;

use expect_test::{Expect, expect};
use flyball_api::{Condition, Kind};
use flyball_control_loop::Clock;
use flyball_node::{
    clock::Now,
    pod::{ContainerStatus, State},
};
use flyball_runtime::{ContainerSpec, Exit, Failure, RecoveredPod, Run, Runtime, Sandbox, SimulatedRuntime};
use itertools::Itertools;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;

/// One pod on a node where sandboxes and starts succeed at once. The test supplies every other event.
struct Scenario {
    pod: Pod,
    observed: Observed,
    start: Instant,
    now: Now,
    /// How many seconds the time of day has been set forward.
    clock_offset: i64,
    log: Vec<String>,
}

fn scenario(spec: Value) -> Scenario {
    let pod = Pod::decode(&json!({"spec": spec}).to_string()).unwrap();
    let now = Now { time: Timestamp::UNIX_EPOCH, instant: Instant::now() };
    let observed = Observed::new(&pod, None, now);
    let mut scenario = Scenario { pod, observed, start: now.instant, now, clock_offset: 0, log: Vec::new() };
    scenario.at(0, |_| {});
    scenario
}

fn probed(name: &str, probe: &str) -> Value {
    json!({"name": name, probe: {
        "exec": {"command": ["check"]},
        "timeoutSeconds": 1, "periodSeconds": 1, "successThreshold": 1, "failureThreshold": 1,
        "terminationGracePeriodSeconds": 5,
    }})
}

fn sidecar(mut container: Value) -> Value {
    container["restartPolicy"] = "Always".into();
    container
}

impl Scenario {
    /// Lets something happen, then plans and reports until nothing more changes.
    fn at(&mut self, second: i64, happen: impl FnOnce(&mut Self)) -> &mut Self {
        let time = Timestamp::from_second(second + self.clock_offset).unwrap();
        self.now = Now { time, instant: self.start + seconds(second) };
        happen(self);

        let runtime = SimulatedRuntime::new("10.0.0.0/24".parse().unwrap(), Clock::System).unwrap();
        let mut operations_done = Vec::new();
        for _ in 0..20 {
            let Plan { operations, wake } = plan(&self.pod, &self.observed, self.now.instant);
            operations_done.extend(operations.iter().filter_map(|operation| self.perform(*operation)));
            let status = status(&self.pod, &self.observed, runtime.machine(), self.now);
            if matches!(operations[..], [Operation::Forget])
                || operations.is_empty() && status == self.pod.status
            {
                operations_done.extend(wake.map(|wake| format!("wake at {}", self.second(wake))));
                self.log.push(format!("{second}: {} => {}", operations_done.join(", "), self.summary()));
                return self;
            }
            if operations.is_empty() {
                self.pod.status = serde_json::from_value(json!(status)).unwrap();
            }
        }
        panic!("the pod does not settle: {operations_done:?}");
    }

    fn second(&self, instant: Instant) -> i64 {
        (instant - self.start).as_secs().cast_signed()
    }

    fn set_clock(&mut self, offset: i64) -> &mut Self {
        self.clock_offset = offset;
        self
    }

    fn end_run(&mut self, name: &str, exit: Exit) {
        let now = self.now;
        self.container(name).record_exit(exit, now);
    }

    fn perform(&mut self, operation: Operation) -> Option<String> {
        self.observed.begin(operation, self.now.instant);
        let (verb, index) = match operation {
            Operation::RunSandbox => {
                let sandbox = Sandbox { address: [10, 0, 0, 2].into(), folder: None };
                (self.observed.sandbox, self.observed.volumes) = (Some(sandbox), Volumes::Ready);
                self.observed.sandbox_progress = Progress::default();
                return None;
            }
            Operation::Start { index, .. } if self.pod.container(index).image == "absent" => {
                let failure = Failure::new(image::PULL_FAILED, "not found");
                self.observed.containers[index].progress.fail(failure, image::PULL_RETRY, self.now.instant);
                ("pull", index)
            }
            Operation::Start { index, attempt, streak } => {
                let spec = ContainerSpec { streak, ..self.pod.container_spec(index, attempt) };
                self.observed.containers[index].record_start(Run::start(&spec, self.now.time), self.now);
                self.observed.containers[index].health = Health::at_start(self.pod.container(index));
                ("start", index)
            }
            Operation::Resize => {
                let runs = runs_to_resize(&self.pod, &self.observed);
                return Some(format!("resize {}", runs.iter().map(|(_, run)| &run.id.container).join(" ")));
            }
            Operation::BackOff(index) => ("back off", index),
            Operation::BackOffPull(index) => ("back off pulling", index),
            Operation::Stop { index, hook: true, .. } => ("preStop", index),
            Operation::Terminate(index) => ("TERM", index),
            Operation::Kill(index) => ("KILL", index),
            Operation::Stop { .. } | Operation::End(_) | Operation::StopSandbox => return None,
            Operation::AbandonSandbox | Operation::Delete | Operation::Forget => {
                return Some(format!("{operation:?}"));
            }
        };
        Some(format!("{verb} {}", self.pod.container(index).name))
    }

    fn summary(&self) -> String {
        let container = |status: &ContainerStatus| {
            let state = match &status.state {
                State::Waiting(failure) => failure.reason.to_string(),
                State::Running { .. } => "running".into(),
                State::Terminated(ended) => format!("exit {}", ended.exit_code),
                State::Unknown {} => "unknown".into(),
            };
            format!("{}{} {state}", status.name, "'".repeat(status.restart_count as usize))
        };
        let status = &self.pod.status;
        let ready = if status.conditions.is_true("Ready") { ", ready" } else { "" };
        let reason = status.reason.iter().map(|reason| format!(", {reason}")).join("");
        let resizes = status.conditions.0.iter().filter(|it| it.type_.starts_with("PodResize"));
        let resizes =
            resizes.map(|it| format!(", {} {}", it.type_, it.reason).trim_end().to_owned()).join("");
        format!(
            "{:?}{reason}{ready}{resizes} [{}]",
            status.phase,
            status.containers().map(container).join(", ")
        )
    }

    fn container(&mut self, name: &str) -> &mut ObservedContainer {
        &mut self.observed.containers[self.pod.containers().position(|spec| spec.name == name).unwrap()]
    }

    fn exit(&mut self, second: i64, name: &str, code: i32) -> &mut Self {
        self.at(second, |scenario| scenario.end_run(name, Exit::new(code, scenario.now.time)))
    }

    fn tick(&mut self, second: i64) -> &mut Self {
        self.at(second, |_| {})
    }

    fn delete(&mut self, second: i64, grace: i64) -> &mut Self {
        self.at(second, |scenario| {
            scenario.pod.metadata.deletion_timestamp = Some(scenario.now.time);
            scenario.pod.metadata.deletion_grace_period_seconds = Some(grace);
        })
    }

    fn force_failure(&mut self, second: i64, reason: &str) -> &mut Self {
        let forced_failure = ForcedFailure { reason: reason.into(), message: String::new() };
        self.at(second, |scenario| scenario.observed.forced_failure = Some(forced_failure.into()))
    }

    fn debug(&mut self, second: i64) -> &mut Self {
        self.at(second, |scenario| {
            scenario.pod.spec.ephemeral_containers =
                serde_json::from_value(json!([{"name": "debug"}])).unwrap();
            scenario.observed.extend_to(&scenario.pod);
        })
    }

    /// A new agent takes over, and the runtime may have lost everything.
    fn recover(&mut self, second: i64, runtime_remembers: bool) -> &mut Self {
        self.at(second, |scenario| {
            let Observed { sandbox, containers, .. } = scenario.observed.clone();
            let runs = containers
                .into_iter()
                .flat_map(|kept| kept.previous.map(|run| *run).into_iter().chain(kept.run));
            let recovered =
                RecoveredPod { uid: "".into(), key: Default::default(), sandbox, runs: runs.collect() };
            scenario.observed =
                Observed::new(&scenario.pod, runtime_remembers.then_some(recovered), scenario.now);
            scenario.observed.volumes = Volumes::Ready;
        })
    }

    /// Each `'` is a restart.
    fn assert_log(&self, expected: Expect) {
        expected.assert_eq(&(self.log.join("\n") + "\n"));
    }
}

#[test]
fn the_restart_policy_decides_what_an_exit_means() {
    for (policy, code, expected) in [
        ("Always", 0, "1: start a => Running, ready [a' running]"),
        ("OnFailure", 1, "1: start a => Running, ready [a' running]"),
        ("OnFailure", 0, "1:  => Succeeded [a exit 0]"),
        ("Never", 0, "1:  => Succeeded [a exit 0]"),
        ("Never", 3, "1:  => Failed [a exit 3]"),
    ] {
        let mut scenario = scenario(json!({"restartPolicy": policy, "containers": [{"name": "a"}]}));
        assert_eq!(scenario.exit(1, "a", code).log[1], expected, "{policy}");
    }
}

#[test]
fn crashes_back_off_up_to_five_minutes_until_a_run_lasts() {
    let mut scenario = scenario(json!({"containers": [{"name": "a"}]}));
    let mut second = 0;
    let pauses = [0, 0, 0, 0, 0, 0, 0, 599, 600, 0].map(|lifetime| {
        second += lifetime;
        scenario.exit(second, "a", 1);
        let pause = plan(&scenario.pod, &scenario.observed, scenario.now.instant)
            .wake
            .map_or(0, |wake| scenario.second(wake) - second);
        assert_eq!(scenario.summary().contains("CrashLoopBackOff"), pause > 0);
        second += pause;
        scenario.tick(second);
        pause
    });
    assert_eq!(pauses, [0, 10, 20, 40, 80, 160, 300, 300, 0, 10]);
}

#[test]
fn init_containers_go_in_order_and_sidecars_outlast_the_rest() {
    let inits =
        [json!({"name": "init"}), sidecar(probed("side", "startupProbe")), sidecar(json!({"name": "log"}))];
    scenario(json!({"restartPolicy": "OnFailure", "initContainers": inits, "containers": [{"name": "a"}]}))
        .exit(1, "init", 1)
        .exit(2, "init", 0)
        .at(3, |scenario| scenario.container("side").health.started = true)
        .exit(4, "side", 0)
        .exit(5, "a", 0)
        .exit(6, "log", 143)
        .exit(7, "side", 143)
        .assert_log(expect![[r#"
            0: start init => Pending [init running, side PodInitializing, log PodInitializing, a PodInitializing]
            1: start init => Pending [init' running, side PodInitializing, log PodInitializing, a PodInitializing]
            2: start side => Pending [init' exit 0, side running, log PodInitializing, a PodInitializing]
            3: start log, start a => Running, ready [init' exit 0, side running, log running, a running]
            4: start side => Running [init' exit 0, side' running, log running, a running]
            5: TERM log, wake at 35 => Running [init' exit 0, side' running, log running, a exit 0]
            6: TERM side, wake at 35 => Running [init' exit 0, side' running, log exit 143, a exit 0]
            7:  => Succeeded [init' exit 0, side' exit 143, log exit 143, a exit 0]
        "#]]);
}

#[test]
fn a_failed_init_container_fails_a_pod_that_never_restarts() {
    scenario(json!({"restartPolicy": "Never", "initContainers": [{"name": "init"}], "containers": [{"name": "a"}]}))
        .exit(1, "init", 2)
        .assert_log(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1:  => Failed [init exit 2, a PodInitializing]
        "#]]);
}

#[test]
fn deletion_runs_the_hook_then_signals_then_deletes() {
    let hooked = |name| json!({"name": name, "lifecycle": {"preStop": {"sleep": {"seconds": 99}}}});
    scenario(json!({"containers": [hooked("quick"), hooked("slow"), {"name": "deaf"}]}))
        .delete(10, 30)
        .at(11, |scenario| scenario.container("quick").finish_hook())
        .exit(12, "quick", 0)
        .tick(40)
        .exit(40, "deaf", 137)
        .tick(42)
        .exit(42, "slow", 137)
        .at(43, |scenario| scenario.observed.gone = true)
        .assert_log(expect![[r#"
            0: start quick, start slow, start deaf => Running, ready [quick running, slow running, deaf running]
            10: preStop quick, preStop slow, TERM deaf, wake at 40 => Running, ready [quick running, slow running, deaf running]
            11: TERM quick, wake at 40 => Running, ready [quick running, slow running, deaf running]
            12: wake at 40 => Running [quick exit 0, slow running, deaf running]
            40: TERM slow, KILL deaf, wake at 42 => Running [quick exit 0, slow running, deaf running]
            40: wake at 42 => Running [quick exit 0, slow running, deaf exit 137]
            42: KILL slow => Running [quick exit 0, slow running, deaf exit 137]
            42: Delete => Failed [quick exit 0, slow exit 137, deaf exit 137]
            43: Forget => Failed [quick exit 0, slow exit 137, deaf exit 137]
        "#]]);
}

#[test]
fn the_grace_period_can_be_cut_short() {
    let spec = json!({"containers": [{"name": "a"}]});
    scenario(spec.clone()).delete(0, i64::MAX).delete(5, 8).delete(6, 1).assert_log(expect![[r#"
        0: start a => Running, ready [a running]
        0: TERM a, wake at 946080000 => Running, ready [a running]
        5: wake at 8 => Running, ready [a running]
        6: KILL a => Running, ready [a running]
    "#]]);
    scenario(spec).at(5, |scenario| scenario.observed.gone = true).tick(7).exit(7, "a", 137).assert_log(
        expect![[r#"
        0: start a => Running, ready [a running]
        5: TERM a, wake at 7 => Running, ready [a running]
        7: KILL a => Running, ready [a running]
        7: Forget => Running, ready [a running]
    "#]],
    );
}

#[test]
fn a_pod_deleted_before_it_started_fails() {
    scenario(json!({"initContainers": [{"name": "init"}], "containers": [{"name": "a"}]}))
        .delete(1, 30)
        .exit(2, "init", 0)
        .assert_log(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1: TERM init, wake at 31 => Pending [init running, a PodInitializing]
            2: Delete => Failed [init exit 0, a exit 137]
        "#]]);
}

#[test]
fn the_active_deadline_fails_the_pod_whatever_the_exit_code() {
    scenario(json!({"activeDeadlineSeconds": 20, "containers": [{"name": "a"}]}))
        .recover(10, true)
        .tick(20)
        .exit(21, "a", 0)
        .assert_log(expect![[r#"
            0: start a, wake at 20 => Running, ready [a running]
            10: wake at 20 => Running, ready [a running]
            20: TERM a, wake at 50 => Running, DeadlineExceeded, ready [a running]
            21:  => Failed, DeadlineExceeded [a exit 0]
        "#]]);
}

#[test]
fn a_failed_probe_or_a_new_image_restarts_only_that_container() {
    scenario(
        json!({"restartPolicy": "OnFailure", "containers": [probed("a", "livenessProbe"), {"name": "b"}]}),
    )
    .at(10, |scenario| scenario.container("a").health.stop_reason = Some(StopReason::Liveness))
    .exit(11, "a", 0)
    .at(20, |scenario| scenario.pod.spec.containers[1].image = "new".into())
    .exit(21, "b", 0)
    .assert_log(expect![[r#"
            0: start a, start b => Running, ready [a running, b running]
            10: TERM a, wake at 15 => Running, ready [a running, b running]
            11: start a => Running, ready [a' running, b running]
            20: TERM b, wake at 50 => Running, ready [a' running, b running]
            21: start b => Running, ready [a' running, b' running]
        "#]]);
}

#[test]
fn readiness_needs_probes_and_gates_and_is_reasserted() {
    let set = |type_, holds: bool| {
        move |scenario: &mut Scenario| {
            scenario.pod.status.conditions.set(Condition::new(type_, holds), scenario.now.time)
        }
    };
    scenario(
        json!({"readinessGates": [{"conditionType": "gate"}], "containers": [probed("a", "readinessProbe")]}),
    )
    .at(1, |scenario| scenario.container("a").health.ready = true)
    .at(2, set("gate", true))
    .at(3, set("Ready", false))
    .recover(4, true)
    .at(5, |scenario| scenario.container("a").health.ready = false)
    .assert_log(expect![[r#"
        0: start a => Running [a running]
        1:  => Running [a running]
        2:  => Running, ready [a running]
        3:  => Running, ready [a running]
        4:  => Running, ready [a running]
        5:  => Running [a running]
    "#]]);
}

#[test]
fn a_new_agent_changes_nothing_unless_the_runtime_has_lost_the_pod() {
    let spec = |policy| json!({"restartPolicy": policy, "initContainers": [{"name": "init"}], "containers": [{"name": "a"}]});
    scenario(spec("Always"))
        .exit(1, "init", 0)
        .exit(2, "a", 1)
        .exit(3, "a", 1)
        .recover(4, true)
        .tick(13)
        .recover(20, false)
        .exit(21, "init", 0)
        .assert_log(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1: start a => Running, ready [init exit 0, a running]
            2: start a => Running, ready [init exit 0, a' running]
            3: back off a, wake at 13 => Running [init exit 0, a' CrashLoopBackOff]
            4: back off a, wake at 13 => Running [init exit 0, a' CrashLoopBackOff]
            13: start a => Running, ready [init exit 0, a'' running]
            20: start init => Running [init' running, a'' exit 137]
            21: start a => Running, ready [init' exit 0, a''' running]
        "#]]);
    scenario(spec("Never")).exit(1, "init", 0).recover(2, false).recover(3, false).assert_log(expect![[r#"
        0: start init => Pending [init running, a PodInitializing]
        1: start a => Running, ready [init exit 0, a running]
        2:  => Failed [init exit 0, a exit 137]
        3:  => Failed [init exit 0, a exit 137]
    "#]]);
}

#[test]
fn a_run_that_the_node_ended_has_neither_succeeded_nor_crashed() {
    let interrupt = |scenario: &mut Scenario| {
        scenario.end_run("a", Exit { interrupted: true, ..Exit::new(0, scenario.now.time) });
    };
    let spec = |policy| json!({"restartPolicy": policy, "containers": [{"name": "a"}]});
    scenario(spec("OnFailure")).at(1, interrupt).at(2, interrupt).assert_log(expect![[r#"
        0: start a => Running, ready [a running]
        1: start a => Running, ready [a' running]
        2: start a => Running, ready [a'' running]
    "#]]);
    scenario(spec("Never")).at(1, interrupt).assert_log(expect![[r#"
        0: start a => Running, ready [a running]
        1:  => Failed [a exit 0]
    "#]]);
}

#[test]
fn a_finished_pod_keeps_its_address_and_says_why_it_is_unready() {
    let mut scenario = scenario(json!({"restartPolicy": "Never", "containers": [{"name": "a"}]}));
    let status = &scenario.exit(1, "a", 0).pod.status;
    assert_eq!(status.pod_ip, Some([10, 0, 0, 2].into()));
    let conditions =
        status.conditions.0.iter().map(|it| format!("{}={:?} {}", it.type_, it.status, it.reason));
    expect![[r#"
        PodReadyToStartContainers=False
        Initialized=True PodCompleted
        Ready=False PodCompleted
        ContainersReady=False PodCompleted
        PodScheduled=True"#]]
    .assert_eq(&conditions.map(|line| line.trim().to_owned()).join("\n"));
}

#[test]
fn no_wait_changes_when_the_clock_is_set() {
    const YEAR: i64 = 365 * 24 * 3600;
    for offset in [0, YEAR, -YEAR, -3] {
        let mut crashing = scenario(json!({"containers": [{"name": "a"}]}));
        crashing.exit(1, "a", 1).exit(2, "a", 1).set_clock(offset).tick(5).tick(12).delete(20, 30);
        crashing.set_clock(0).tick(25).tick(50);
        let log = crashing.log.iter().map(|line| line.split(" =>").next().unwrap()).skip(3).join("; ");
        assert_eq!(log, "5: wake at 12; 12: start a; 20: TERM a, wake at 50; 25: wake at 50; 50: KILL a");
    }
}

#[test]
fn a_new_agent_waits_one_backoff_at_most_for_an_exit_that_lies_in_the_future() {
    let mut crashing = scenario(json!({"containers": [{"name": "a"}]}));
    crashing.exit(1, "a", 1).exit(2, "a", 1).set_clock(-1_000_000).recover(5, true);
    assert!(crashing.log[3].starts_with("5: back off a, wake at 15 "), "{:?}", crashing.log);
}
