//! Three API servers on three members of etcd, which are killed, frozen and cut off in turn.

use std::process::Command;

use flyball_tests::{
    Cluster, Run,
    namespaces::{Host, Network},
    until,
};
use rustix::process::Signal;

use crate::{controllers_act, spawn, workload::Workload};

const LARGEST_VALUE: usize = 20_000;

/// Taking the members in turn takes etcd's leader at some point, and the same goes for the other leaders.
#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e faults"]
async fn losing_a_member_or_an_api_server_loses_nothing() {
    let cluster = Cluster::up("--store etcd --apiservers 3 --nodes 0 --schedulers 0");
    let kubeconfig = cluster.dir().join("kubeconfig");
    let workload = Workload::start(&kubeconfig, LARGEST_VALUE);
    for index in 0..3 {
        workload.await_progress().await;
        cluster.signal(&format!("etcd-{index}"), Signal::KILL);
        workload.await_progress().await;
        cluster.signal(&format!("apiserver-{index}"), Signal::KILL);
        workload.await_progress_without(index).await;
        controllers_act(&kubeconfig).await;
        let said = cluster.flyball("up").succeeds();
        assert!(said.starts_with(&format!("Started etcd-{index}, apiserver-{index} in")), "{said}");
    }

    cluster.freeze("etcd-0").await;
    workload.await_progress().await;
    cluster.signal("etcd-0", Signal::CONT);
    for index in 0..2 {
        cluster.freeze(&format!("apiserver-{index}")).await;
        workload.await_progress_without(index).await;
        controllers_act(&kubeconfig).await;
        cluster.signal(&format!("apiserver-{index}"), Signal::CONT);
    }

    cluster.flyball("down").succeeds();
    cluster.flyball("up").succeeds();
    workload.finish().await;
    cluster.flyball("up --apiservers 2").succeeds();
    assert_eq!(cluster.kubeconfig().servers().len(), 2);
    cluster.flyball("status").succeeds();
}

#[tokio::test]
#[ignore = "needs root and etcd: cargo xtask e2e faults"]
async fn partitions_lose_nothing_and_no_side_reads_what_is_stale() {
    let network = Network::new();
    let three = |role| [0, 1, 2].map(|index| network.host(&format!("{role}-{index}")));
    let (members, servers, clients) = (three("etcd"), three("apiserver"), network.host("clients"));
    let _etcd = [0, 1, 2].map(|index| members[index].spawn(&format!("etcd-{index}"), &etcd(&members, index)));
    let daemons = [0, 1, 2].map(|index| {
        let flags = server_flags(&members, &servers, index);
        spawn(&servers[index], &format!("apiserver-{index}"), "apiserver", &flags)
    });
    daemons.iter().for_each(|server| server.ready());
    spawn(&clients, "manager", "controller-manager", "--kubeconfig kubeconfig-0 --identity manager").ready();
    let (_network_guard, kubeconfig) = (clients.enter(), network.dir().join("kubeconfig-0"));
    let workload = Workload::start(&kubeconfig, LARGEST_VALUE);

    // A server is left with a member that is alone, and must find its way to the majority.
    for (index, member) in members.iter().enumerate() {
        workload.await_progress().await;
        let others = [1, 2].map(|step| &members[(index + step) % 3]);
        others.iter().for_each(|other| member.cut_off(other));
        workload.await_progress().await;
        others.iter().for_each(|other| member.rejoin(other));
    }

    // A server still has its clients but no member, for longer than etcd keeps its history.
    let outages = || daemons[0].log().matches("ending the watches").count();
    let before = outages();
    members.iter().for_each(|member| servers[0].cut_off(member));
    until("the server notices", async || outages() > before).await;
    workload.await_progress_without(0).await;
    controllers_act(&kubeconfig).await;
    members.iter().for_each(|member| servers[0].rejoin(member));
    daemons[0].wait_for("loading it afresh");
    workload.await_progress().await;

    clients.cut_off(&servers[1]);
    workload.await_progress_without(1).await;
    controllers_act(&kubeconfig).await;
    clients.rejoin(&servers[1]);
    workload.finish().await;
}

fn etcd(members: &[Host; 3], index: usize) -> Command {
    let url = |index: usize, port| format!("http://{}:{port}", members[index].address);
    let (clients, peers) = (url(index, 2379), url(index, 2380));
    let cluster = [0, 1, 2].map(|index| format!("m{index}={}", url(index, 2380))).join(",");
    let flags = format!(
        "--name m{index} --data-dir /var/lib/etcd --initial-cluster {cluster} --log-level warn
        --listen-client-urls {clients} --advertise-client-urls {clients}
        --listen-peer-urls {peers} --initial-advertise-peer-urls {peers}"
    );
    let mut command = Command::new("etcd");
    command.args(flags.split_whitespace());
    command
}

fn server_flags(members: &[Host; 3], servers: &[Host; 3], index: usize) -> String {
    let etcd = [0, 1, 2].map(|step| format!("http://{}:2379", members[(index + step) % 3].address)).join(",");
    let peers =
        [1, 2].map(|step| format!("--peer https://{}:6443", servers[(index + step) % 3].address)).join(" ");
    format!(
        "--listen {}:6443 {peers} --pki-dir pki --kubeconfig-out kubeconfig-{index}
        --etcd-servers {etcd} --etcd-compact-seconds 2",
        servers[index].address
    )
}
