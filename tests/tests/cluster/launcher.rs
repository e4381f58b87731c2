//! `flyball up`, `down` and `status`.

use std::{
    fs,
    net::TcpListener,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
    thread,
};

use flyball_api::kinds::{ConfigMap, Node};
use flyball_demo::Page;
use flyball_tests::{Cluster, Run, eventually, program, state, until};
use rustix::process::Signal;

use crate::{SERVER_ONLY, config_map, hello, hello_pods};

fn names(cluster: &Cluster) -> Vec<String> {
    cluster.daemons().into_iter().map(|(name, _)| name).collect()
}

async fn node_names(cluster: &Cluster) -> Vec<String> {
    cluster.list::<Node>().await.iter().map(|node| node.metadata.name.to_string()).collect()
}

fn port(cluster: &Cluster) -> u16 {
    cluster.kubeconfig().server.rsplit(':').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_full_log_is_rotated_and_its_daemon_writes_on() {
    let cluster = Cluster::up(SERVER_ONLY);
    cluster.flyball("down").succeeds();
    let (log, earlier) = (|name| cluster.dir().join("logs").join(name), "an earlier line\n".repeat(700_000));
    for name in ["apiserver-0.log", "containerd-0.log"] {
        fs::write(log(name), &earlier).unwrap();
    }
    cluster.flyball("up").succeeds();
    for (name, older) in
        [("apiserver-0.log", "apiserver-0.log.1"), ("containerd-0.log", "containerd-0.log.1")]
    {
        until("the log is rotated", async || log(name).metadata().unwrap().len() < 1 << 20).await;
        assert!(fs::read_to_string(log(older)).unwrap().starts_with(&earlier));
    }
    cluster.flyball("down").succeeds();
    let latest = fs::read_to_string(log("apiserver-0.log")).unwrap();
    assert!(latest.contains("shutting down") && !latest.contains('\0'));
}

#[test]
fn up_starts_only_what_is_not_running() {
    let cluster = Cluster::unstarted();
    let up = || cluster.flyball("up --port 0 --nodes 1").succeeds();
    let said =
        thread::scope(|scope| [scope.spawn(up), scope.spawn(up)].map(|it| it.join().unwrap())).concat();
    assert_eq!([said.matches("Started").count(), said.matches("already running").count()], [1, 1], "{said}");
    assert_eq!(fs::metadata(cluster.dir()).unwrap().permissions().mode() & 0o777, 0o700);
    let before = cluster.daemons();
    let status = cluster.flyball("status").succeeds();
    assert_eq!([status.matches("running").count(), status.matches("node-0").count()], [5, 1], "{status}");

    cluster.signal("scheduler-0", Signal::KILL);
    cluster.flyball("status").fails_with("not running: scheduler-0;");
    // The same folder by another name.
    let link = cluster.dir().with_file_name("link");
    symlink(cluster.dir(), &link).unwrap();
    let said = Command::new(program("flyball")).args(["up", "--dir"]).arg(link).succeeds();
    assert!(said.starts_with("Started scheduler-0 in"), "{said}");
    assert_eq!(cluster.daemons()[..4], before[..4]);
}

#[tokio::test]
async fn down_stops_daemons_and_pods_and_keeps_the_data() {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    cluster.apply(&hello(1));
    let pod = hello_pods(&cluster).await.remove(0);
    let mut pids: Vec<_> = cluster.daemons().into_iter().map(|(_, pid)| pid).collect();
    pids.push(Page::fetch(&pod).await.unwrap().pid);
    cluster.signal("node-agent-0", Signal::KILL);
    cluster.freeze("scheduler-0").await;

    cluster.flyball("down").succeeds();
    assert_eq!(pids.into_iter().filter_map(state).count(), 0);
    cluster.flyball("get pods").fails_with("`flyball up`");

    cluster.flyball("up").succeeds();
    assert_eq!(names(&cluster), ["apiserver-0", "controller-manager-0", "node-agent-0", "scheduler-0"]);
    until("the pod serves again", async || match hello_pods(&cluster).await.first() {
        Some(pod) => Page::fetch(pod).await.is_ok(),
        None => false,
    })
    .await;
}

#[tokio::test]
async fn lower_counts_stop_the_surplus() {
    let cluster = Cluster::up("");
    cluster.apply(&hello(4));
    let evicted = hello_pods(&cluster).await.into_iter().find(|pod| pod.node().unwrap() == "node-1").unwrap();
    let pids = [
        Page::fetch(&evicted).await.unwrap().pid,
        cluster.pid("node-agent-1"),
        cluster.pid("controller-manager-1"),
    ];

    cluster.flyball("up --nodes 1 --managers 1").succeeds();
    assert_eq!(pids.map(state), [None; 3]);
    assert_eq!(names(&cluster), ["apiserver-0", "controller-manager-0", "node-agent-0", "scheduler-0"]);
    assert_eq!(node_names(&cluster).await, ["node-0"]);
    assert!(hello_pods(&cluster).await.iter().all(|pod| pod.node().unwrap() == "node-0"));
}

#[tokio::test]
async fn one_agent_plays_as_many_simulated_nodes_as_are_asked_for() {
    let cluster = Cluster::up("--runtime simulated --managers 0 --schedulers 0");
    for count in [3, 1, 0] {
        cluster.flyball(&format!("up --nodes {count}")).succeeds();
        assert_eq!(node_names(&cluster).await, ["node-0", "node-1", "node-2"][..count]);
        assert_eq!(names(&cluster), ["apiserver-0", "node-agent-0"][..=count.min(1)]);
    }
    cluster.flyball("up --runtime process").fails_with("cannot change");
}

#[tokio::test]
async fn a_taken_port_is_refused_if_it_was_asked_for_and_avoided_if_not() {
    let cluster = Cluster::up("--nodes 0 --managers 0");
    cluster.apply(&config_map("kept", "a"));
    let (first, scheduler) = (port(&cluster), cluster.pid("scheduler-0"));
    cluster.signal("apiserver-0", Signal::KILL);
    let squatter = eventually("the port is free", async || TcpListener::bind(("127.0.0.1", first)).ok());
    let _squatter = squatter.await;

    cluster.flyball(&format!("up --port {first}")).fails_with(&format!("port {first} is in use"));
    cluster.flyball("up").succeeds();
    assert_ne!(port(&cluster), first);
    assert_ne!(cluster.pid("scheduler-0"), scheduler, "it must follow the API server to the new port");
    assert!(cluster.find::<ConfigMap>("kept").await.is_some());
}

#[tokio::test]
async fn a_data_folder_in_use_is_refused_and_unharmed() {
    let owner = Cluster::up(SERVER_ONLY);
    owner.apply(&config_map("kept", "a"));
    let intruder = Cluster::unstarted();
    fs::create_dir(intruder.dir()).unwrap();
    symlink(owner.dir().join("data"), intruder.dir().join("data")).unwrap();

    let said = intruder.flyball("up --port 0").fails();
    assert!(said.contains("apiserver-0 ended") && said.contains("in use"), "{said}");
    assert_eq!(intruder.daemons(), []);
    owner.flyball("down").succeeds();
    owner.flyball("up").succeeds();
    assert!(owner.find::<ConfigMap>("kept").await.is_some());
}

#[test]
fn a_failed_up_leaves_the_cluster_as_it_was() {
    let cluster = Cluster::up(SERVER_ONLY);
    let before = cluster.daemons();
    cluster.flyball("up --nodes 1 --managers 1").env("FLYBALL_LEASE_SECONDS", "soon").fails_with("'soon'");
    for (flags, cause) in
        [("--store etcd", "sled"), ("--runtime cri", "cannot change"), ("--apiservers 2", "one API server")]
    {
        cluster.flyball(&format!("up {flags}")).fails_with(cause);
    }
    assert_eq!(cluster.daemons(), before);
    assert!(cluster.flyball("up").succeeds().contains("already running"));
}

#[test]
fn a_pid_file_counts_only_for_that_daemon_of_that_folder() {
    let (cluster, other) = (Cluster::up(SERVER_ONLY), Cluster::up(SERVER_ONLY));
    cluster.flyball("down").succeeds();
    let strangers = [other.pid("apiserver-0").to_string(), std::process::id().to_string()];
    for text in strangers.iter().map(String::as_str).chain(["", "0", "-1", "4294967295"]) {
        fs::write(cluster.pid_file("apiserver-0"), text).unwrap();
        cluster.flyball("down").succeeds();
    }
    fs::write(cluster.pid_file("apiserver-0"), &strangers[0]).unwrap();
    assert!(cluster.flyball("up").succeeds().starts_with("Started apiserver-0"));
    other.flyball("status").succeeds();
}

#[test]
fn a_folder_with_another_kubeconfig_is_left_alone() {
    let cluster = Cluster::unstarted();
    let precious = cluster.dir().join("kubeconfig");
    fs::create_dir(cluster.dir()).unwrap();
    fs::write(&precious, "mine").unwrap();
    cluster.flyball("up --port 0").fails_with("choose another --dir");
    assert_eq!(fs::read_to_string(precious).unwrap(), "mine");
}
