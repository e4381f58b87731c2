mod node;

use expect_test::{Expect, expect};
use flyball_api::{Condition, Kind};
use flyball_control_loop::Clock;
use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::{
    pod::{ContainerStatus, Hindrance, State},
    runtime::{Exit, Launch, Recovered, Run, Runtime, Sandbox, SimulatedRuntime},
};

/// One pod on a node where sandboxes and starts succeed at once, and everything else is told.
struct Scene {
    pod: Pod,
    observed: Observed,
    now: Timestamp,
    story: Vec<String>,
}

fn scene(spec: Value) -> Scene {
    let pod = Pod::decode(&json!({"spec": spec}).to_string()).unwrap();
    let observed = Observed::new(&pod, None, Timestamp::UNIX_EPOCH);
    let mut scene = Scene { pod, observed, now: Timestamp::UNIX_EPOCH, story: Vec::new() };
    scene.at(0, |_| {});
    scene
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

impl Scene {
    /// Lets something happen, then plans and reports until nothing more changes.
    fn at(&mut self, second: i64, happen: impl FnOnce(&mut Self)) -> &mut Self {
        self.now = Timestamp::from_second(second).unwrap();
        happen(self);
        self.observed.clamp_to(self.now);
        let runtime = SimulatedRuntime::new("10.0.0.0/24".parse().unwrap(), Clock::System).unwrap();
        let mut deeds = Vec::new();
        for _ in 0..20 {
            let Plan { operations, wake } = plan(&self.pod, &self.observed, self.now);
            deeds.extend(operations.iter().filter_map(|operation| self.perform(*operation)));
            let status = status(&self.pod, &self.observed, runtime.machine(), self.now);
            if matches!(operations[..], [Operation::Forget])
                || operations.is_empty() && status == self.pod.status
            {
                deeds.extend(wake.map(|wake| format!("wake at {}", wake.as_second())));
                self.story.push(format!("{second}: {} => {}", deeds.join(", "), self.summary()));
                return self;
            }
            if operations.is_empty() {
                self.pod.status = serde_json::from_value(json!(status)).unwrap();
            }
        }
        panic!("the pod does not settle: {deeds:?}");
    }

    fn perform(&mut self, operation: Operation) -> Option<String> {
        self.observed.begin(operation, self.now);
        let (verb, index) = match operation {
            Operation::RunSandbox => {
                let sandbox = Sandbox { address: [10, 0, 0, 2].into(), folder: None, caveats: Vec::new() };
                (self.observed.sandbox, self.observed.volumes) = (Some(sandbox), Volumes::Ready);
                self.observed.sandbox_effort = Effort::default();
                return None;
            }
            Operation::Start { index, .. } if self.pod.container(index).image == "absent" => {
                let failure = Hindrance::new(image::PULL_FAILED, "not found");
                self.observed.containers[index].effort.fail(failure, image::PULL_RETRY, self.now);
                ("pull", index)
            }
            Operation::Start { index, attempt, streak } => {
                let launch = Launch { index, attempt, streak, ..Launch::default() };
                self.observed.containers[index].succeed_with(Run::begin(&self.pod, &launch, self.now));
                self.observed.containers[index].vitals = Vitals::at_start(self.pod.container(index));
                ("start", index)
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
                State::Waiting(hindrance) => hindrance.reason.to_string(),
                State::Running { .. } => "running".into(),
                State::Terminated(ended) => format!("exit {}", ended.exit_code),
                State::Unknown {} => "unknown".into(),
            };
            format!("{}{} {state}", status.name, "'".repeat(status.restart_count as usize))
        };
        let status = &self.pod.status;
        let ready = if status.conditions.is_true("Ready") { ", ready" } else { "" };
        let reason = status.reason.iter().map(|reason| format!(", {reason}")).join("");
        format!("{:?}{reason}{ready} [{}]", status.phase, status.containers().map(container).join(", "))
    }

    fn container(&mut self, name: &str) -> &mut ObservedContainer {
        &mut self.observed.containers[self.pod.containers().position(|spec| spec.name == name).unwrap()]
    }

    fn exit(&mut self, second: i64, name: &str, code: i32) -> &mut Self {
        self.at(second, |scene| {
            scene.container(name).run.as_mut().unwrap().exit = Some(Exit::new(code, scene.now))
        })
    }

    fn tick(&mut self, second: i64) -> &mut Self {
        self.at(second, |_| {})
    }

    fn delete(&mut self, second: i64, grace: i64) -> &mut Self {
        self.at(second, |scene| {
            scene.pod.metadata.deletion_timestamp = Some(scene.now);
            scene.pod.metadata.deletion_grace_period_seconds = Some(grace);
        })
    }

    fn expel(&mut self, second: i64, reason: &str) -> &mut Self {
        let expulsion = Expulsion { reason: reason.into(), message: String::new() };
        self.at(second, |scene| scene.observed.expulsion = Some(expulsion.into()))
    }

    fn debug(&mut self, second: i64) -> &mut Self {
        self.at(second, |scene| {
            scene.pod.spec.ephemeral_containers = serde_json::from_value(json!([{"name": "debug"}])).unwrap();
            scene.observed.extend_to(&scene.pod);
        })
    }

    /// A new agent takes over, and the runtime may have lost everything.
    fn take_over(&mut self, second: i64, runtime_remembers: bool) -> &mut Self {
        self.at(second, |scene| {
            let Observed { sandbox, containers, .. } = scene.observed.clone();
            let runs = containers
                .into_iter()
                .flat_map(|kept| kept.previous.map(|run| *run).into_iter().chain(kept.run));
            let recovered =
                Recovered { uid: "".into(), key: Default::default(), sandbox, runs: runs.collect() };
            scene.observed = Observed::new(&scene.pod, runtime_remembers.then_some(recovered), scene.now);
            scene.observed.volumes = Volumes::Ready;
        })
    }

    /// Each `'` is a restart.
    fn tells(&self, expected: Expect) {
        expected.assert_eq(&(self.story.join("\n") + "\n"));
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
        let mut scene = scene(json!({"restartPolicy": policy, "containers": [{"name": "a"}]}));
        assert_eq!(scene.exit(1, "a", code).story[1], expected, "{policy}");
    }
}

#[test]
fn crashes_back_off_up_to_five_minutes_until_a_run_lasts() {
    let mut scene = scene(json!({"containers": [{"name": "a"}]}));
    let mut second = 0;
    let pauses = [0, 0, 0, 0, 0, 0, 0, 599, 600, 0].map(|lifetime| {
        second += lifetime;
        scene.exit(second, "a", 1);
        let pause =
            plan(&scene.pod, &scene.observed, scene.now).wake.map_or(0, |wake| wake.as_second() - second);
        assert_eq!(scene.summary().contains("CrashLoopBackOff"), pause > 0);
        second += pause;
        scene.tick(second);
        pause
    });
    assert_eq!(pauses, [0, 10, 20, 40, 80, 160, 300, 300, 0, 10]);
}

#[test]
fn init_containers_go_in_order_and_sidecars_outlast_the_rest() {
    let inits =
        [json!({"name": "init"}), sidecar(probed("side", "startupProbe")), sidecar(json!({"name": "log"}))];
    scene(json!({"restartPolicy": "OnFailure", "initContainers": inits, "containers": [{"name": "a"}]}))
        .exit(1, "init", 1)
        .exit(2, "init", 0)
        .at(3, |scene| scene.container("side").vitals.started = true)
        .exit(4, "side", 0)
        .exit(5, "a", 0)
        .exit(6, "log", 143)
        .exit(7, "side", 143)
        .tells(expect![[r#"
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
    scene(json!({"restartPolicy": "Never", "initContainers": [{"name": "init"}], "containers": [{"name": "a"}]}))
        .exit(1, "init", 2)
        .tells(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1:  => Failed [init exit 2, a PodInitializing]
        "#]]);
}

#[test]
fn deletion_runs_the_hook_then_signals_then_deletes() {
    let hooked = |name| json!({"name": name, "lifecycle": {"preStop": {"sleep": {"seconds": 99}}}});
    scene(json!({"containers": [hooked("quick"), hooked("slow"), {"name": "deaf"}]}))
        .delete(10, 30)
        .at(11, |scene| scene.container("quick").finish_hook())
        .exit(12, "quick", 0)
        .tick(40)
        .exit(40, "deaf", 137)
        .tick(42)
        .exit(42, "slow", 137)
        .at(43, |scene| scene.observed.gone = true)
        .tells(expect![[r#"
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
    scene(spec.clone()).delete(0, i64::MAX).delete(5, 8).delete(6, 1).tells(expect![[r#"
        0: start a => Running, ready [a running]
        0: TERM a, wake at 253402207200 => Running, ready [a running]
        5: wake at 8 => Running, ready [a running]
        6: KILL a => Running, ready [a running]
    "#]]);
    scene(spec).at(5, |scene| scene.observed.gone = true).tick(7).exit(7, "a", 137).tells(expect![[r#"
        0: start a => Running, ready [a running]
        5: TERM a, wake at 7 => Running, ready [a running]
        7: KILL a => Running, ready [a running]
        7: Forget => Running, ready [a running]
    "#]]);
}

#[test]
fn a_pod_deleted_before_it_started_fails() {
    scene(json!({"initContainers": [{"name": "init"}], "containers": [{"name": "a"}]}))
        .delete(1, 30)
        .exit(2, "init", 0)
        .tells(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1: TERM init, wake at 31 => Pending [init running, a PodInitializing]
            2: Delete => Failed [init exit 0, a exit 137]
        "#]]);
}

#[test]
fn the_active_deadline_fails_the_pod_whatever_the_exit_code() {
    scene(json!({"activeDeadlineSeconds": 20, "containers": [{"name": "a"}]}))
        .take_over(10, true)
        .tick(20)
        .exit(21, "a", 0)
        .tells(expect![[r#"
            0: start a, wake at 20 => Running, ready [a running]
            10: wake at 20 => Running, ready [a running]
            20: TERM a, wake at 50 => Running, DeadlineExceeded, ready [a running]
            21:  => Failed, DeadlineExceeded [a exit 0]
        "#]]);
}

#[test]
fn a_failed_probe_or_a_new_image_restarts_only_that_container() {
    scene(json!({"restartPolicy": "OnFailure", "containers": [probed("a", "livenessProbe"), {"name": "b"}]}))
        .at(10, |scene| scene.container("a").vitals.fault = Some(Fault::Liveness))
        .exit(11, "a", 0)
        .at(20, |scene| scene.pod.spec.containers[1].image = "new".into())
        .exit(21, "b", 0)
        .tells(expect![[r#"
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
        move |scene: &mut Scene| scene.pod.status.conditions.set(Condition::new(type_, holds), scene.now)
    };
    scene(
        json!({"readinessGates": [{"conditionType": "gate"}], "containers": [probed("a", "readinessProbe")]}),
    )
    .at(1, |scene| scene.container("a").vitals.ready = true)
    .at(2, set("gate", true))
    .at(3, set("Ready", false))
    .take_over(4, true)
    .at(5, |scene| scene.container("a").vitals.ready = false)
    .tells(expect![[r#"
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
    scene(spec("Always"))
        .exit(1, "init", 0)
        .exit(2, "a", 1)
        .exit(3, "a", 1)
        .take_over(4, true)
        .tick(13)
        .take_over(20, false)
        .exit(21, "init", 0)
        .tells(expect![[r#"
            0: start init => Pending [init running, a PodInitializing]
            1: start a => Running, ready [init exit 0, a running]
            2: start a => Running, ready [init exit 0, a' running]
            3: back off a, wake at 13 => Running [init exit 0, a' CrashLoopBackOff]
            4: back off a, wake at 13 => Running [init exit 0, a' CrashLoopBackOff]
            13: start a => Running, ready [init exit 0, a'' running]
            20: start init => Running [init' running, a'' exit 137]
            21: start a => Running, ready [init' exit 0, a''' running]
        "#]]);
    scene(spec("Never")).exit(1, "init", 0).take_over(2, false).take_over(3, false).tells(expect![[r#"
        0: start init => Pending [init running, a PodInitializing]
        1: start a => Running, ready [init exit 0, a running]
        2:  => Failed [init exit 0, a exit 137]
        3:  => Failed [init exit 0, a exit 137]
    "#]]);
}

#[test]
fn a_run_that_the_node_ended_has_neither_succeeded_nor_crashed() {
    let interrupt = |scene: &mut Scene| {
        scene.container("a").run.as_mut().unwrap().exit =
            Some(Exit { interrupted: true, ..Exit::new(0, scene.now) });
    };
    let spec = |policy| json!({"restartPolicy": policy, "containers": [{"name": "a"}]});
    scene(spec("OnFailure")).at(1, interrupt).at(2, interrupt).tells(expect![[r#"
        0: start a => Running, ready [a running]
        1: start a => Running, ready [a' running]
        2: start a => Running, ready [a'' running]
    "#]]);
    scene(spec("Never")).at(1, interrupt).tells(expect![[r#"
        0: start a => Running, ready [a running]
        1:  => Failed [a exit 0]
    "#]]);
}

#[test]
fn a_finished_pod_keeps_its_address_and_says_why_it_is_unready() {
    let mut scene = scene(json!({"restartPolicy": "Never", "containers": [{"name": "a"}]}));
    let status = &scene.exit(1, "a", 0).pod.status;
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
fn no_wait_grows_when_the_clock_is_set_back() {
    const AHEAD: i64 = 400 * 24 * 3600;
    let mut crashing = scene(json!({"containers": [{"name": "a"}]}));
    crashing
        .tick(AHEAD)
        .exit(AHEAD, "a", 1)
        .exit(AHEAD, "a", 1)
        .tick(5)
        .tick(15)
        .delete(AHEAD, 30)
        .tick(20)
        .tick(50);
    let story = crashing.story.iter().map(|line| line.split(" =>").next().unwrap()).skip(4).join("; ");
    assert_eq!(
        story,
        "5: wake at 15; 15: start a; 34560000: TERM a, wake at 34560030; 20: wake at 50; 50: KILL a"
    );
}
