//! What the other tests take for granted.

use std::{net::TcpListener, path::Path, process::Command};

use flyball_tests::{
    Run,
    namespaces::Network,
    rig::{BUSYBOX, Options, PRIVATE_BUSYBOX, REGISTRY_PASSWORD, REGISTRY_USER, Rig},
};

#[test]
#[ignore = "needs root: cargo xtask e2e containers"]
fn hosts_are_cut_off_and_leave_nothing_behind() {
    let network = Network::new();
    let (one, other) = (network.host("one"), network.host("other"));
    let ping = format!("busybox ping -c 1 -W 1 {}", other.address);
    one.cut_off(&other);
    one.sh(&ping).fails();
    one.rejoin(&other);
    one.sh(&ping.replace("-W 1", "-w 60")).succeeds();

    assert!(TcpListener::bind((other.address, 0)).is_err());
    let guard = other.enter();
    TcpListener::bind((other.address, 0)).unwrap();
    drop(guard);

    let sleeper = one.spawn("sleeper", Command::new("sleep").arg("1000"));
    let first = sleeper.entry();
    assert!(sleeper.restart().is_running() && !first.exists());

    let hierarchy = ["/sys/fs/cgroup/pids", "/sys/fs/cgroup"].into_iter().find(|it| Path::new(it).is_dir());
    let (dir, cgroup) = (network.dir().to_owned(), format!("{}{}", hierarchy.unwrap(), network.cgroup()));
    one.sh(&format!("mkdir -p {cgroup}/a; echo {} >{cgroup}/a/cgroup.procs", sleeper.pid())).succeeds();
    drop(network);
    assert!(!sleeper.is_running() && !dir.exists() && !Path::new(&cgroup).exists());
}

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask e2e containers"]
async fn the_registries_serve_busybox() {
    let rig = Rig::with(Options { nodes: 1, start_agents: false, ..Options::default() });
    let pull = |flags: String| rig.nodes[0].ctr(&format!("images pull --plain-http {flags}"));
    pull(BUSYBOX.into()).succeeds();
    pull(PRIVATE_BUSYBOX.into()).fails();
    pull(format!("--user {REGISTRY_USER}:{REGISTRY_PASSWORD} {PRIVATE_BUSYBOX}")).succeeds();

    rig.restart_control_plane();
    rig.apply("apiVersion: v1\nkind: ConfigMap\nmetadata: {name: note}");
    assert_eq!(rig.object("configmaps", "note").await["kind"], "ConfigMap");
    assert_eq!(rig.object("namespaces", "default").await["kind"], "Namespace");
    assert!(rig.object("pods", "absent").await.is_null());
}
