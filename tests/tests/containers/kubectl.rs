//! kubectl's commands that reach into a node.

use std::process::Stdio;

use flyball_tests::{
    Run, block_until,
    rig::{BUSYBOX, Options, Rig},
    streams::{self, Checks, Client, PODS},
};

fn one_node() -> Rig {
    Rig::with(Options { nodes: 1, ..Options::default() })
}

async fn with_pods(rig: &Rig, check: impl FnOnce(Checks)) {
    rig.apply(&streams::manifest(BUSYBOX, "0.0.0.0"));
    for pod in PODS {
        rig.ready(pod).await;
    }
    check(Checks { kubectl: &|arguments| rig.kubectl(arguments), scratch: rig.dir() });
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn exec_and_cp() {
    let rig = one_node();
    with_pods(&rig, |checks| {
        checks.exec();
        checks.terminal();
        checks.a_dropped_client_ends_its_command();
        checks.cp();
    })
    .await;

    let restricted = r#"{"spec": {"securityContext": {"runAsUser": 1234}}}"#;
    rig.kubectl(&format!("run meek --image {BUSYBOX}"))
        .args(["--overrides", restricted, "sleep", "1000"])
        .succeeds();
    rig.ready("meek").await;
    assert_eq!(rig.exec("meek", "id -u; hostname").succeeds(), "1234\nmeek\n");
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn attach_port_forward_and_debug() {
    let rig = Rig::start();
    with_pods(&rig, |checks| {
        checks.attach();
        checks.port_forward();
        checks.proxy();
    })
    .await;

    let debug = |what: &str, script: &str| {
        let mut command = rig.kubectl(&format!("debug {what} -q -i --profile general --image {BUSYBOX}"));
        let mut client = Client::spawn(command.stdin(Stdio::piped()));
        // The end of the input would detach it, perhaps before the answer.
        client.press(&format!("{script}; exit\n"));
        client.lines().collect::<Vec<_>>()
    };
    assert_eq!(debug("web --target main", "cat /proc/1/root/site/small"), ["hello"]);
    assert_eq!(debug("web --copy-to twin", "hostname"), ["twin"]);
    assert_eq!(
        debug("node/node-1", "hostname; ls /host/run/resolv.conf"),
        ["node-1", "/host/run/resolv.conf"]
    );
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn logs_and_top() {
    let rig = one_node();
    // /dev/shm lasts as long as the pod.
    let script = "echo x >>/dev/shm/runs; seq 3; echo run $(wc -l </dev/shm/runs)
        until [ -e /go ]; do sleep 0.1; done; echo last words >&2; exit 1";
    rig.kubectl(&format!("run talker --image {BUSYBOX} -- sh -c")).arg(script).succeeds();
    rig.ready("talker").await;
    let logs = |flags: &str| rig.kubectl(&format!("logs talker {flags}"));
    block_until("the first run has spoken", || logs("").succeeds() == "1\n2\n3\nrun 1\n");
    assert_eq!(logs("--tail 2").succeeds(), "3\nrun 1\n");
    logs("--previous").fails_with("previous terminated container");

    let mut follower = Client::spawn(&mut logs("--follow --tail 1"));
    let mut lines = follower.lines();
    assert_eq!(lines.next().unwrap(), "run 1");
    // The container's exit may take this command with it.
    rig.exec("talker", "touch /go").output().unwrap();
    assert_eq!(lines.collect::<Vec<_>>(), ["last words"]);

    block_until("the second run has spoken", || logs("--tail 1").succeeds() == "run 2\n");
    assert_eq!(logs("--previous --tail 2").succeeds(), "run 1\nlast words\n");

    for (what, row) in [("pods", "talker"), ("nodes", "node-0")] {
        block_until("there are metrics", || {
            let table = rig.kubectl(&format!("top {what} --no-headers")).output().unwrap().stdout;
            String::from_utf8(table).unwrap().lines().any(|line| line.starts_with(row) && line.contains("Mi"))
        });
    }
}
