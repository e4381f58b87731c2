//! A node whose agent is stopped and killed, whose runtime hangs and whose disk fills.

use std::{
    env, fs,
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use flyball_api::{
    Kind, ObjectKey,
    kinds::Pod,
    proto::{CreateRequest, Target},
};
use flyball_tests::{
    Run, block_until, program,
    rig::{Node, Options, Rig},
};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::lifecycle::{IDLE, apply, has_event, main_status, one_node, pod, shows};

fn setting(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |value| value.parse().unwrap())
}

/// A `Never` pod each of whose containers adds its name to the file `runs/POD`, as it begins and as it ends.
struct Counted {
    name: String,
    has_init: bool,
    code: u8,
}

impl Counted {
    async fn create(&self, rig: &Rig, millis: u32) {
        let Self { name, has_init, code } = self;
        let script = |who| format!("echo {who} >>/runs/{name}; usleep {millis}000; echo end >>/runs/{name}");
        let mounts = json!({"volumeMounts": [{"name": "runs", "mountPath": "/runs"}]});
        let volume = json!({"name": "runs", "hostPath": {"path": rig.dir().join("runs"), "type": "DirectoryOrCreate"}});
        let spec = json!({"restartPolicy": "Never", "nodeName": "node-0", "volumes": [volume]});
        let mut pod = pod(name, &format!("{}; exit {code}", script("main")), mounts, spec);
        if *has_init {
            let mut init = pod["spec"]["containers"][0].clone();
            (init["name"], init["command"][2]) = (json!("init"), json!(script("init")));
            pod["spec"]["initContainers"] = json!([init]);
        }
        let target = Some(Target::new(Pod::resource(), &ObjectKey::new("default", name.as_str())));
        rig.client().create(CreateRequest { target, json: pod.to_string(), options: None }).await.unwrap();
    }

    async fn assert_ran_once(&self, rig: &Rig) {
        let pod = rig.until("pods", &self.name, is_finished).await;
        let (status, phase) = (main_status(&pod), if self.code == 0 { "Succeeded" } else { "Failed" });
        let outcome = json!([
            pod["status"]["phase"],
            status["state"]["terminated"]["exitCode"],
            status["restartCount"]
        ]);
        assert_eq!(outcome, json!([phase, self.code, 0]), "{}: {:#}", self.name, pod["status"]);
        let expected = if self.has_init { "init\nend\nmain\nend\n" } else { "main\nend\n" };
        assert_eq!(
            fs::read_to_string(rig.dir().join("runs").join(&self.name)).unwrap(),
            expected,
            "{}",
            self.name
        );
    }
}

fn is_finished(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

fn containers(node: &Node) -> String {
    node.ctr("containers list --quiet").succeeds()
}

/// `FLYBALL_KILL_ROUNDS` and `FLYBALL_KILL_SEED` make it longer and different.
#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn never_pods_run_exactly_once_whenever_the_agent_is_stopped_or_killed() {
    let (rig, mut random) = (one_node(), fastrand::Rng::with_seed(setting("FLYBALL_KILL_SEED", 1)));
    let node = &rig.nodes[0];
    for round in 0..setting("FLYBALL_KILL_ROUNDS", 6) {
        let mut pods = Vec::new();
        for number in 0..6 {
            let code = if random.bool() { 0 } else { random.u8(1..100) };
            let pod = Counted { name: format!("pod-{round}-{number}"), has_init: random.u8(..3) == 0, code };
            pod.create(&rig, random.u32(..300)).await;
            pods.push(pod);
        }
        // The faults go on until the round's last pod has ended, however slow the machine is.
        for pod in &pods {
            while !is_finished(&rig.object("pods", &pod.name).await) {
                let longest = random.choice([20, 200, 1000]).unwrap();
                sleep(Duration::from_millis(random.u64(..longest))).await;
                if random.bool() {
                    node.agent().stop()
                } else {
                    node.agent().kill()
                }
                node.agent().start();
                if random.u8(..4) > 0 {
                    node.agent().ready();
                }
            }
        }
        for pod in &pods {
            pod.assert_ran_once(&rig).await;
        }
        rig.kubectl("delete pods --all --wait=false").succeeds();
    }
    block_until("no sandbox or container is left", || containers(node).is_empty());
    assert_eq!(
        rig.kubectl("get events --field-selector type=Warning,involvedObject.kind=Pod").succeeds(),
        ""
    );
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_pod_is_not_run_again_because_its_containers_are_gone() {
    let rig = one_node();
    let (node, once) = (&rig.nodes[0], Counted { name: "once".into(), has_init: false, code: 7 });
    once.create(&rig, 0).await;
    once.assert_ran_once(&rig).await;
    node.agent().kill();
    // As if the agent had not lived to report.
    let unreported = json!({"status": {"phase": "Pending", "containerStatuses": null}}).to_string();
    rig.kubectl("patch pod once --subresource status --type merge -p").arg(unreported).succeeds();
    node.command(program("flyball-node-agent"))
        .args(["stop-pods", "--state-dir"])
        .arg(&node.state_dir)
        .succeeds();
    assert_eq!(containers(node), "");
    node.agent().start().ready();
    once.assert_ran_once(&rig).await;
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn an_agent_waits_for_a_runtime_that_goes_away_while_it_takes_over() {
    let rig = one_node();
    let node = &rig.nodes[0];
    node.agent().kill();
    // Between its first questions to the runtime and taking over, the agent waits for the API server.
    rig.apiserver.signal(Signal::STOP);
    let record = node.state_dir.join("cri.json");
    fs::remove_file(&record).unwrap();
    node.agent().start();
    block_until("the agent has questioned the runtime", || record.exists());
    node.containerd.kill();
    rig.apiserver.signal(Signal::CONT);
    node.agent().wait_for("cannot take over the pods");
    node.containerd.start();
    node.agent().ready();
}

/// containerd hears of an exit and of a kill for memory separately. This test forces the rare order.
#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_kill_for_memory_counts_when_the_runtime_hears_of_it_after_the_exit() {
    let rig = one_node();
    let node = &rig.nodes[0];
    for name in (0..).map(|attempt| format!("killed-{attempt}")) {
        let script = "trap 'exit 137' USR1; sleep 3600 & touch /ready; wait";
        let probe = json!({"readinessProbe": {"exec": {"command": ["ls", "/ready"]}, "periodSeconds": 1}});
        apply(&rig, &[pod(&name, script, probe, json!({"restartPolicy": "Never"}))]);
        let running = rig.ready(&name).await;
        let (_, id) = main_status(&running)["containerID"].as_str().unwrap().split_once("://").unwrap();

        let began = Instant::now();
        node.ctr("tasks kill --signal SIGUSR1").arg(id).succeeds();
        block_until("the task is gone", || !node.ctr("tasks list --quiet").succeeds().contains(id));
        publish_oom_event(&rig, id);
        // On a busy machine the event can come later than the agent waits for it, which shows nothing.
        if began.elapsed() < Duration::from_secs(1) {
            let ended = rig.until("pods", &name, is_finished).await;
            return assert_eq!(main_status(&ended)["state"]["terminated"]["reason"], "OOMKilled");
        }
    }
}

/// Sends containerd the event that a container's shim would.
fn publish_oom_event(rig: &Rig, container: &str) {
    // These are the encodings of `TaskOOM` and of the `Any` around it.
    let mut event = Vec::new();
    prost::encoding::string::encode(1, &"containerd.events.TaskOOM".into(), &mut event);
    prost::encoding::message::encode(2, &container.to_owned(), &mut event);
    let file = rig.dir().join("oom-event");
    fs::write(&file, event).unwrap();
    let mut publish = rig.nodes[0].command("containerd");
    publish.args([
        "--address",
        Node::CRI_SOCKET,
        "publish",
        "--namespace",
        "k8s.io",
        "--topic",
        "/tasks/oom",
    ]);
    publish.stdin(fs::File::open(file).unwrap()).succeeds();
}

/// Puts a wrapper over one of a node's programs. It hangs while the returned file exists, if its arguments and
/// `CNI_COMMAND` match the shell pattern in that file.
fn make_hang(rig: &Rig, program: &str) -> PathBuf {
    let name = program.rsplit('/').next().unwrap();
    let [real, wrapper, switch] =
        ["real", "wrapper", "hang"].map(|part| rig.dir().join(format!("{name}.{part}")));
    fs::copy(program, &real).unwrap();
    let script = format!(
        r#"#!/bin/sh
while pattern=$(cat {switch:?} 2>/dev/null); do
    case "$CNI_COMMAND $*" in $pattern) sleep 0.1 ;; *) break ;; esac
done
exec {real:?} "$@"
"#
    );
    fs::write(&wrapper, script).unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    rig.nodes[0].command("mount").arg("--bind").arg(wrapper).arg(program).succeeds();
    switch
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_call_that_hangs_ends_with_an_event_and_is_tried_again() {
    let rig = Rig::with(Options { nodes: 1, agent_flags: "--cri-timeout-seconds 5", ..Options::default() });
    let plugin = make_hang(&rig, "/usr/lib/cni/bridge");
    let runc = make_hang(&rig, rig.nodes[0].sh("command -v runc").succeeds().trim());

    let silent = {
        let _visit = rig.nodes[0].enter();
        TcpListener::bind("127.0.0.1:0").unwrap()
    };
    let image = format!("{}/silent:1", silent.local_addr().unwrap());
    apply(&rig, &[pod("pulling", IDLE, json!({"image": image}), json!({"hostNetwork": true}))]);

    fs::write(&plugin, "ADD*").unwrap();
    let held = Counted { name: "held".into(), has_init: false, code: 7 };
    held.create(&rig, 0).await;
    has_event(&rig, "held", "did not answer RunPodSandbox within 5s");
    fs::remove_file(&plugin).unwrap();
    held.assert_ran_once(&rig).await;

    // This takes a second pod, since cleaning up after the first one's failed sandbox also calls DEL.
    fs::write(&plugin, "DEL*").unwrap();
    let ended = Counted { name: "ended".into(), has_init: false, code: 7 };
    ended.create(&rig, 0).await;
    ended.assert_ran_once(&rig).await;
    has_event(&rig, "ended", "Cannot stop the sandbox");
    fs::remove_file(&plugin).unwrap();

    // The container waits for its Secret in a sandbox that runs.
    let variables = json!({"envFrom": [{"secretRef": {"name": "go"}}]});
    apply(&rig, &[pod("late", "echo once", variables, json!({"restartPolicy": "Never"}))]);
    shows(&rig, "late", "CreateContainerConfigError").await;
    fs::write(&runc, "* create *").unwrap();
    rig.kubectl("create secret generic go").succeeds();
    has_event(&rig, "late", "did not answer StartContainer within 5s");
    fs::remove_file(&runc).unwrap();
    shows(&rig, "late", "Completed").await;
    assert_eq!(rig.kubectl("logs late").succeeds(), "once\n");

    has_event(&rig, "pulling", "nothing was downloaded for 15s");
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_process_that_fills_the_disk_keeps_its_exit_code_and_its_backoff() {
    let rig = Rig::with(Options { nodes: 1, start_agents: false, ..Options::default() });
    let node = &rig.nodes[0];
    node.sh("mkdir /run/small; mount -t tmpfs -o size=2m none /run/small").succeeds();
    let mut agent = Command::new(program("flyball-node-agent"));
    agent.args("--kubeconfig kubeconfig --node-name plain --state-dir /run/small".split(' '));
    node.spawn("plain-agent", agent.env("FLYBALL_EVICTION_HARD", "")).ready();

    let fill = "cat /dev/zero >filler; exit 0";
    apply(&rig, &[pod("once", fill, json!({}), json!({"restartPolicy": "Never"}))]);
    let once = rig.until("pods", "once", is_finished).await;
    assert_eq!(main_status(&once)["state"]["terminated"]["exitCode"], 0);
    rig.kubectl("delete pod once").succeeds();

    // Each run is given room to start in, and takes it.
    apply(&rig, &[pod("again", "cat /dev/zero >>filler; exit 3", json!({}), json!({}))]);
    let again = rig.until("pods", "again", |pod| {
        node.sh("find /run/small -name filler -exec truncate -s -100K {} + || true").succeeds();
        main_status(pod)["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    });
    assert_eq!(main_status(&again.await)["lastState"]["terminated"]["exitCode"], 3);
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn a_healthy_node_raises_no_warning_while_pods_and_namespaces_come_and_go() {
    let rig = one_node();
    let watch = "--kubeconfig kubeconfig --cache-dir cache get events --all-namespaces --watch";
    let events = rig.control.spawn("events", Command::new("kubectl").args(watch.split(' ')));
    let probed = json!({"readinessProbe": {"exec": {"command": ["true"]}, "timeoutSeconds": 60}});
    for (round, awaited) in
        [None, Some("PodScheduled"), Some("PodReadyToStartContainers"), Some("Ready")].iter().enumerate()
    {
        let namespace = format!("passing-{round}");
        let mut pods = vec![pod("job", "true", json!({}), json!({"restartPolicy": "Never"}))];
        pods.extend(["forced", "server"].map(|name| pod(name, IDLE, probed.clone(), json!({}))));
        pods.iter_mut().for_each(|pod| pod["metadata"]["namespace"] = json!(namespace));
        pods.insert(0, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}));
        apply(&rig, &pods);
        if let Some(condition) = awaited {
            rig.kubectl(&format!(
                "wait -n {namespace} pod/server --for condition={condition} --timeout 120s"
            ))
            .succeeds();
            rig.kubectl(&format!("delete -n {namespace} pod/forced --force")).succeeds();
        }
        rig.kubectl(&format!("delete namespace {namespace}")).succeeds();
    }
    let node = &rig.nodes[0];
    block_until("no sandbox or container is left", || containers(node).is_empty());
    let (events, log) = (events.log(), node.agent().log());
    assert!(events.contains("Started container"), "{events}");
    let is_warning = |line: &&str| ["Warning", "WARN", "ERROR"].iter().any(|word| line.contains(word));
    let of_pods = events.lines().filter(|line| line.contains(" pod/"));
    // Whether the kernel has this module is the machine's affair.
    let of_agent = log.lines().filter(|line| !line.contains("br_netfilter"));
    assert_eq!(of_pods.chain(of_agent).filter(is_warning).collect::<Vec<_>>(), [""; 0]);
}
