//! The process runtime, with real processes and the real shim.

#![allow(clippy::unwrap_used)]

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, path::Path, process::Command, time::Duration};

use flyball_api::Kind;
use flyball_node::pod::Pod;
use flyball_runtime::{ContainerSpec, DnsConfig, Failure, Mount, Run, Runtime, Sandbox, Signal};
use flyball_runtime_process::ProcessRuntime;
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

const AGENT: &str = env!("CARGO_BIN_EXE_flyball-node-agent");
const TIMEOUT: Duration = Duration::from_secs(120);

struct Node {
    // Dropped before the state, so that its lock is free for `stop-pods`.
    runtime: ProcessRuntime,
    pod: Pod,
    state: State,
}

/// Leaves no process behind.
struct State(TempDir);

impl State {
    async fn open(&self) -> ProcessRuntime {
        // A process that another test is spawning holds a copy of a freed lock until it execs.
        eventually(async || {
            ProcessRuntime::open(self.0.path(), "127.77.0.0/24".parse().unwrap(), AGENT.into()).ok()
        })
        .await
    }

    fn stop_pods(&self) -> Result<(), String> {
        let output =
            Command::new(AGENT).arg("stop-pods").env("FLYBALL_STATE_DIR", self.0.path()).output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let _ = (0..10).find(|_| self.stop_pods().is_ok());
    }
}

async fn eventually<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let search = async {
        loop {
            match look().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(10)).await,
            }
        }
    };
    timeout(TIMEOUT, search).await.unwrap()
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The fields of a [`ContainerSpec`] that differ from run to run.
#[derive(Default)]
struct Launch {
    attempt: u32,
    streak: u32,
    command: Vec<String>,
    args: Vec<String>,
    environment: Vec<(String, String)>,
    mounts: Vec<Mount>,
}

async fn run_sandbox(runtime: &ProcessRuntime, pod: &Pod) -> Sandbox {
    runtime.run_sandbox(&pod.sandbox_spec(""), "", DnsConfig::default()).await.unwrap()
}

async fn start(runtime: &ProcessRuntime, pod: &Pod, launch: Launch) -> Result<Run, Failure> {
    let Launch { attempt, streak, command, args, environment, mounts } = launch;
    let spec = ContainerSpec { streak, command, args, environment, mounts, ..pod.container_spec(0, attempt) };
    runtime.start_container(&pod.sandbox_spec(""), spec).await
}

fn shell(script: &str) -> Launch {
    Launch { command: vec!["sh".into(), "-c".into()], args: vec![script.into()], ..Launch::default() }
}

impl Node {
    async fn new(mut container: Value) -> Self {
        (container["name"], container["command"]) = (json!("main"), json!(["given at launch"]));
        let pod = json!({"metadata": {"uid": "u1", "namespace": "n", "name": "p"}, "spec": {"containers": [container]}});
        let (pod, state) = (Pod::decode(&pod.to_string()).unwrap(), State(TempDir::new().unwrap()));
        let runtime = state.open().await;
        run_sandbox(&runtime, &pod).await;
        Self { runtime, pod, state }
    }

    async fn start(&self, launch: Launch) -> Run {
        start(&self.runtime, &self.pod, launch).await.unwrap()
    }

    /// The words of the first line that a run prints.
    async fn first_line(&self, run: &Run) -> Vec<String> {
        eventually(async || self.output(run).first().map(|line| line.split(' ').map(String::from).collect()))
            .await
    }

    fn output(&self, run: &Run) -> Vec<String> {
        let log = fs::read_to_string(self.runtime.log_file(&run.id).unwrap()).unwrap();
        log.lines().filter_map(|line| Some(line.splitn(4, ' ').nth(3)?.to_owned())).collect()
    }

    async fn finish(&self, launch: Launch) -> Vec<String> {
        let run = self.start(launch).await;
        assert_eq!(self.runtime.wait_container(&run.id).await.code, 0, "{:?}", self.output(&run));
        self.output(&run)
    }
}

#[tokio::test]
async fn a_program_gets_its_arguments_as_they_are_and_a_clean_environment() {
    let node = Node::new(json!({})).await;
    let words = |words: &[&str]| words.iter().map(ToString::to_string).collect();
    let echo =
        Launch { command: words(&["echo", "$HOME;", "`id`"]), args: words(&["*"]), ..Launch::default() };
    assert_eq!(node.finish(echo).await, ["$HOME; `id` *"]);

    let environment = vec![("GREETING".into(), "a b".into())];
    let variables =
        node.finish(Launch { command: words(&["env"]), environment, attempt: 1, ..Launch::default() }).await;
    assert_eq!(
        variables.iter().map(|line| line.split_once('=').unwrap().0).collect::<Vec<_>>(),
        ["FLYBALL_OWNER", "GREETING", "HOME", "PATH"]
    );
}

#[tokio::test]
async fn only_the_pods_that_are_asked_for_are_measured() {
    let node = Node::new(json!({})).await;
    node.finish(shell("head -c 1000000 /dev/urandom > data")).await;
    let used = node.runtime.disk_usage(std::slice::from_ref(&node.pod.metadata.uid)).await.unwrap();
    assert!(matches!(used[..], [(_, 1_000_000..)]), "{used:?}");
    assert_eq!(node.runtime.disk_usage(&["other".into()]).await.unwrap(), []);
}

#[tokio::test]
async fn an_exit_keeps_its_code_and_message() {
    let node = Node::new(json!({"terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "FallbackToLogsOnError"})).await;
    let missing = Launch { command: vec!["no-such-program".into()], ..Launch::default() };
    for (attempt, (launch, code, reason, message)) in (0..).zip([
        (shell("echo bye > dev/termination-log"), 0, "Completed", "bye\n"),
        (shell("echo oops >&2; exit 3"), 3, "Error", "oops\n"),
        (shell("kill -9 $$"), 137, "Error", ""),
        (
            missing,
            128,
            "StartError",
            "cannot run \"no-such-program\": No such file or directory (os error 2)",
        ),
    ]) {
        let run = node.start(Launch { attempt, ..launch }).await;
        let exit = node.runtime.wait_container(&run.id).await;
        assert_eq!((exit.code, &*exit.reason, &*exit.message), (code, reason, message));
    }
    let runs = node.runtime.recover(Vec::new()).await.unwrap().remove(0).runs;
    assert_eq!(runs.iter().map(|run| run.id.attempt).collect::<Vec<_>>(), [2, 3]);
}

#[tokio::test]
async fn every_descendant_ends_with_the_container() {
    let node = Node::new(json!({})).await;
    let run = node.start(shell("trap '' TERM; sleep 600 & a=$!; setsid sleep 600 & echo $a $!; wait")).await;
    let descendants = node.first_line(&run).await;
    node.runtime.stop_container(&run.id, Signal::Terminate).await.unwrap();
    node.runtime.stop_container(&run.id, Signal::Kill).await.unwrap();
    assert_eq!(node.runtime.wait_container(&run.id).await.code, 137);
    assert!(!descendants.iter().any(|pid| is_alive(pid)));
    node.runtime.stop_container(&run.id, Signal::Kill).await.unwrap();
}

#[tokio::test]
async fn a_later_agent_adopts_the_run_and_its_address() {
    let node = Node::new(json!({})).await;
    let run = node
        .start(Launch { attempt: 4, streak: 2, ..shell("trap 'exit 7' TERM; echo up; sleep 600 & wait") })
        .await;
    node.first_line(&run).await;
    drop(node.runtime);

    let runtime = node.state.open().await;
    let recovered = runtime.recover(Vec::new()).await.unwrap().remove(0);
    assert_eq!((recovered.key.to_string(), recovered.runs), ("n/p".into(), vec![run.clone()]));
    let mut other = node.pod.clone();
    other.metadata.uid = "u2".into();
    assert_ne!(run_sandbox(&runtime, &other).await.address, recovered.sandbox.unwrap().address);
    runtime.stop_container(&run.id, Signal::Terminate).await.unwrap();
    assert_eq!(runtime.wait_container(&run.id).await.code, 7);

    for pod in ["u1", "u2"] {
        runtime.remove_sandbox(&pod.into()).await.unwrap();
    }
    assert!(runtime.recover(Vec::new()).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_run_whose_shim_was_never_spawned_is_still_to_come() {
    let node = Node::new(json!({})).await;
    drop(node.runtime);
    let without_shim = eventually(async || {
        ProcessRuntime::open(node.state.0.path(), "127.77.0.0/24".parse().unwrap(), "/absent".into()).ok()
    })
    .await;
    start(&without_shim, &node.pod, shell("exit 5")).await.unwrap_err();
    drop(without_shim);

    let runtime = node.state.open().await;
    assert_eq!(runtime.recover(Vec::new()).await.unwrap().remove(0).runs, []);
    let run = start(&runtime, &node.pod, shell("exit 5")).await.unwrap();
    assert_eq!(runtime.wait_container(&run.id).await.code, 5);
}

#[test]
fn a_state_folder_whose_path_is_not_text_is_refused() {
    let parent = TempDir::new().unwrap();
    let state = parent.path().join(OsStr::from_bytes(b"caf\xe9"));
    let refusal = ProcessRuntime::open(&state, "127.77.0.0/24".parse().unwrap(), AGENT.into()).err().unwrap();
    assert!(refusal.to_string().contains("is not UTF-8"));
}

#[tokio::test]
async fn a_program_does_not_outlive_its_shim() {
    let node = Node::new(json!({})).await;
    let run = node.start(shell("setsid sh -c 'echo $0 $1 $$; exec sleep 600' $PPID $$ & wait")).await;
    let pids = node.first_line(&run).await;
    kill_process(Pid::from_raw(pids[0].parse().unwrap()).unwrap(), rustix::process::Signal::KILL).unwrap();
    let exit = node.runtime.wait_container(&run.id).await;
    assert_eq!((&*exit.reason, exit.interrupted), ("ContainerStatusUnknown", false), "its restarts back off");
    eventually(async || (!is_alive(&pids[1]) && !is_alive(&pids[2])).then_some(())).await;
}

#[tokio::test]
async fn a_later_agent_ends_the_probes_that_were_under_way_and_nothing_else() {
    let node = Node::new(json!({})).await;
    let run = node.start(shell("echo $$ $HOME; exec sleep 600")).await;
    let words = node.first_line(&run).await;
    let command = ["sh", "-c", "sleep 600 & echo $! > pid; wait"].map(String::from);
    let mut probe = node.runtime.exec(&run.id, &command);
    let read_pid =
        async || Some(fs::read_to_string(format!("{}/pid", words[1])).ok()?.strip_suffix('\n')?.to_owned());
    let pid = tokio::select! {
        _ = &mut probe => panic!("the probe ended"),
        pid = eventually(read_pid) => pid,
    };
    // An agent that is killed runs no destructor.
    std::mem::forget(probe);
    drop(node.runtime);

    let _later = node.state.open().await;
    eventually(async || (!is_alive(&pid)).then_some(())).await;
    assert!(is_alive(&words[0]));
}

#[tokio::test]
async fn stop_pods_ends_what_a_stopped_agent_left() {
    let node = Node::new(json!({})).await;
    let run = node.start(shell("trap '' TERM; echo $$; exec sleep 600")).await;
    let pid = node.first_line(&run).await.remove(0);
    assert!(node.state.stop_pods().unwrap_err().contains("a running node agent is using"));
    assert!(is_alive(&pid));
    drop(node.runtime);

    eventually(async || node.state.stop_pods().ok()).await;
    assert!(!is_alive(&pid));
    assert!(node.state.open().await.wait_container(&run.id).await.interrupted);
}

#[tokio::test]
async fn mounts_appear_in_the_working_folder_and_survive_its_removal() {
    let (node, volume) = (Node::new(json!({"workingDir": "/tmp"})).await, TempDir::new().unwrap());
    let mounts = |targets: &[&str]| {
        targets
            .iter()
            .map(|&target| Mount { source: volume.path().into(), target: target.into(), ..Mount::default() })
            .collect()
    };
    for attempt in 0..2 {
        node.finish(Launch { attempt, mounts: mounts(&["/tmp/data/"]), ..shell("echo x >> data/file") })
            .await;
    }
    for targets in [&["/"][..], &["/a/../../b"], &["/a", "/a-b", "/a/b"]] {
        let launch = Launch { attempt: 2, mounts: mounts(targets), ..shell("true") };
        assert_eq!(start(&node.runtime, &node.pod, launch).await.unwrap_err().reason, "NeedsCriRuntime");
    }
    node.runtime.remove_sandbox(&node.pod.metadata.uid).await.unwrap();
    assert_eq!(fs::read_to_string(volume.path().join("file")).unwrap(), "x\nx\n");
}

#[tokio::test]
async fn a_command_runs_as_the_container_and_leaves_nothing_behind() {
    let node = Node::new(json!({"securityContext": {"allowPrivilegeEscalation": false}})).await;
    let run = node.start(shell("grep NoNewPrivs /proc/self/status > mark; echo up; exec sleep 600")).await;
    node.first_line(&run).await;
    let exec = async |script: &str| {
        node.runtime.exec(&run.id, &["sh".into(), "-c".into(), script.into()]).await.unwrap()
    };
    let executed = exec("cat mark; exit 1").await;
    assert_eq!((executed.succeeded, &*executed.output), (false, "NoNewPrivs:\t1\n"));
    let executed = exec("sleep 600 & echo $!").await;
    assert!(executed.succeeded);
    eventually(async || (!is_alive(executed.output.trim())).then_some(())).await;
}

#[tokio::test]
async fn usage_counts_the_descendants() {
    let node = Node::new(json!({})).await;
    node.start(shell("(while :; do :; done) & wait")).await;
    let busy = async || {
        let (_, counters) = node.runtime.sample().await.unwrap().runs.pop()?;
        (counters.cpu >= Duration::from_millis(50)).then_some(counters)
    };
    assert!(eventually(busy).await.memory_bytes > 0);
}

#[test]
fn a_range_that_processes_cannot_bind_is_refused() {
    let refusal = ProcessRuntime::open(Path::new("unused"), "10.0.0.0/24".parse().unwrap(), AGENT.into())
        .err()
        .unwrap();
    assert!(refusal.to_string().contains("outside 127.0.0.0/8"));
}
