//! The .deb under a real systemd, on two machines.

use std::{fs, num::NonZeroU32, process::Command};

use flyball_tests::{
    Run, block_until,
    namespaces::Network,
    program,
    rig::{BUSYBOX, prepare_images},
};
use xtask::package::{Compression, package};

use crate::machine::Machine;

const DAEMONS: [&str; 4] = ["apiserver", "controller-manager", "scheduler", "node-agent"];
const INSTALL: &str = "dpkg --install /shared/flyball_*.deb";
const WEB: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}}
      containers:
        - name: web
          image: IMAGE
          command: [sh, -c, 'echo from $NODE >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {type: NodePort, selector: {app: web}, ports: [{port: 8080, nodePort: 30080}]}
---
apiVersion: v1
kind: Secret
metadata: {name: kept}
stringData: {word: sesame}
";

#[test]
#[ignore = "needs root, systemd-nspawn and mmdebstrap: cargo xtask e2e install"]
fn two_bare_machines_become_a_cluster_that_lasts() {
    let network = Network::new();
    prepare_images(network.dir());
    package(&program(""), network.dir(), Compression::None).unwrap();
    fs::write(network.dir().join("web.yaml"), WEB.replace("IMAGE", BUSYBOX)).unwrap();

    let first = Machine::boot(&network, "first");
    first.sh(INSTALL).succeeds();
    the_package_is_whole(&first);
    let init = format!("flyball init --advertise {}", first.address);
    let said = first.sh(&init).succeeds();
    every_daemon_is_ready(&first);
    kubectl(&first, "apply -f web.yaml").succeeds();
    answers(&first, "first");
    the_cluster_explains_itself(&first);

    daemons_come_back_and_leave_pods_alone(&first);
    let objects = lasting_objects(&first);
    an_upgrade_replaces_the_daemons_and_no_pod(&first);
    assert_eq!(lasting_objects(&first), objects);
    first.reboot();
    every_daemon_is_ready(&first);
    answers(&first, "first");
    assert_eq!(lasting_objects(&first), objects);

    first.sh("dpkg --remove flyball").succeeds();
    let endings = "systemctl is-active flyball-apiserver flyball-node-agent || true";
    assert_eq!(first.sh(endings).succeeds(), "inactive\ninactive\n");
    first.sh(INSTALL).succeeds();
    every_daemon_is_ready(&first);
    assert_eq!(lasting_objects(&first), objects);

    let second = Machine::boot(&network, "second");
    second.sh(INSTALL).succeeds();
    let join = join_line(&said);
    bad_joins_are_refused(&first, &second, join);
    second.sh(join).succeeds();
    kubectl(&first, "scale deployment web --replicas 2").succeeds();
    answers(&first, "second");

    first.sh(&format!("{init} --force --no-node")).succeeds();
    assert_eq!(first.sh(endings).succeeds(), "active\ninactive\n");
    assert_eq!(first.sh("ctr --namespace k8s.io tasks list --quiet").succeeds(), "");
}

fn the_package_is_whole(machine: &Machine) {
    let verified = "systemd-analyze verify --man=no /lib/systemd/system/flyball* 2>&1";
    assert_eq!(machine.sh(verified).succeeds(), "");
    let files = machine.sh("dpkg --listfiles flyball").succeeds();
    for file in
        ["man1/flyball-init.1.gz", "man1/flyball-node-agent.1.gz", "completions/flyball.bash", "_flyball"]
    {
        assert!(files.contains(file), "the package lacks {file}");
    }
}

fn every_daemon_is_ready(machine: &Machine) {
    for (daemon, port) in DAEMONS.into_iter().zip(10260..) {
        machine.until(&format!("systemctl is-active flyball-{daemon}"));
        machine.until(&format!("busybox wget -qO- http://127.0.0.1:{port}/readyz"));
    }
}

fn the_cluster_explains_itself(machine: &Machine) {
    let flyball = "KUBECONFIG=/etc/flyball/pki/admin.kubeconfig flyball";
    machine.until(&format!("{flyball} why deploy/web"));
    let plan = format!("sed 's/^  template:/  replicas: 2\\n&/' /shared/web.yaml | {flyball} plan -f - >&2");
    machine.sh(&format!("{plan} --force-conflicts")).fails_with("1 unschedulable");
}

fn daemons_come_back_and_leave_pods_alone(machine: &Machine) {
    let measured = "busybox wget -qO- http://127.0.0.1:10260/metrics http://127.0.0.1:10261/metrics";
    let metrics = machine.sh(measured).succeeds();
    for name in [
        "request_seconds_count",
        "store_commit_seconds_count",
        "watchers",
        "reconcile_seconds_count",
        "leading",
    ] {
        assert!(metrics.contains(name), "no {name} in {metrics}");
    }
    let before = containers(machine);
    for daemon in DAEMONS {
        machine.sh(&format!("systemctl kill --kill-whom=main --signal=KILL flyball-{daemon}")).succeeds();
        machine.until(&format!("systemctl show --property=NRestarts flyball-{daemon} | grep -v =0"));
    }
    every_daemon_is_ready(machine);
    only_frozen_daemons_meet_the_watchdog(machine);
    machine.sh("systemctl stop flyball-node-agent").succeeds();
    answers(machine, "first");
    machine.sh("systemctl start flyball-node-agent").succeeds();
    assert_eq!(containers(machine), before);
}

/// In two rounds, so that each daemon also lives through one, even without its API server.
fn only_frozen_daemons_meet_the_watchdog(machine: &Machine) {
    let timeouts = |daemon: &str| format!("journalctl --unit flyball-{daemon} | grep -c 'Watchdog timeout'");
    for frozen in [&DAEMONS[..1], &DAEMONS[1..]] {
        let pids =
            frozen.iter().map(|daemon| main_pid(machine, daemon).to_string()).collect::<Vec<_>>().join(" ");
        // One script waits, since starting thousands would load the machine.
        let script = format!(
            "kill -STOP {pids}
            for pid in {pids}; do timeout 120 tail --pid $pid --follow /dev/null; done"
        );
        machine.sh(&script).succeeds();
        every_daemon_is_ready(machine);
    }
    for daemon in DAEMONS {
        assert_eq!(machine.sh(&timeouts(daemon)).succeeds(), "1\n", "{daemon}");
    }
}

/// dpkg replaces a program's file even with one that is the same, so the new one can be told by its inode.
fn an_upgrade_replaces_the_daemons_and_no_pod(machine: &Machine) {
    let before = containers(machine);
    for setting in ["disable", "enable"] {
        let old = DAEMONS.map(|daemon| main_pid(machine, daemon));
        machine.sh(&format!("systemctl {setting} flyball.target; {INSTALL}")).succeeds();
        for (daemon, old) in DAEMONS.into_iter().zip(old) {
            machine.until(&format!(
                "pid=$(systemctl show --value --property=MainPID flyball-{daemon})
                [ $pid != {old} ]; [ /proc/$pid/exe -ef /usr/bin/flyball-{daemon} ]"
            ));
        }
        every_daemon_is_ready(machine);
        answers(machine, "first");
        assert_eq!(containers(machine), before);
    }
}

fn main_pid(machine: &Machine, daemon: &str) -> NonZeroU32 {
    let shown = machine.sh(&format!("systemctl show --value --property=MainPID flyball-{daemon}")).succeeds();
    shown.trim().parse().expect("the daemon runs")
}

/// With their pids.
fn containers(machine: &Machine) -> String {
    machine.sh("ctr --namespace k8s.io tasks list | sort").succeeds()
}

fn bad_joins_are_refused(first: &Machine, second: &Machine, join: &str) {
    let (command, token) = join.rsplit_once(' ').unwrap();
    let (pin, secret) = token.rsplit_once('.').unwrap();
    let garbled = |text: &str| format!("{}AAAAAAAA", &text[..text.len() - 8]);
    second
        .sh(&format!("{command} {pin}.{}", garbled(secret)))
        .fails_with("is not one that this cluster made");
    second
        .sh(&format!("{command} {}.{secret}", garbled(pin)))
        .fails_with("is not the one that the token pins");
    let brief = first.sh("flyball token --valid-for 1s").succeeds();
    block_until("the token has expired", || {
        second.sh(&format!("{} --node-name first", join_line(&brief))).fails().contains("expired")
    });
}

fn join_line(said: &str) -> &str {
    said.lines().map(str::trim).find(|line| line.starts_with("flyball join ")).unwrap()
}

/// Waits until the Service's node port leads to a pod on `node`.
fn answers(machine: &Machine, node: &str) {
    let url = format!("http://{}:30080", machine.address);
    machine.until(&format!("timeout 5 busybox wget -qO- {url} | grep 'from {node}'"));
}

fn lasting_objects(machine: &Machine) -> String {
    let kinds = "deployments,replicasets,pods,services,secrets,configmaps,namespaces,nodes";
    kubectl(machine, &format!("get {kinds} -A -o custom-columns=:.metadata.name,:.metadata.uid,:.data.word"))
        .succeeds()
}

fn kubectl(machine: &Machine, arguments: &str) -> Command {
    machine.sh("cp /etc/flyball/pki/admin.kubeconfig /shared/kubeconfig").succeeds();
    let mut command = machine.host.command("kubectl");
    command.args(["--kubeconfig", "kubeconfig", "--cache-dir", "cache"]).args(arguments.split(' '));
    command
}
