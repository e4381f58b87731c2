//! kubectl's streaming commands on the `process` runtime.

use flyball_tests::{
    Cluster, Run,
    streams::{self, Checks},
};

fn with_pods(check: impl FnOnce(Checks)) {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    cluster.apply(&streams::manifest("unused", "$POD_IP"));
    cluster.kubectl("wait pods --all --for=condition=Ready --timeout=120s").succeeds();
    check(Checks { kubectl: &|arguments| cluster.kubectl(arguments), scratch: cluster.dir() });
}

#[test]
#[ignore = "needs kubectl and busybox: cargo xtask e2e clients"]
fn exec_and_cp_work_on_processes() {
    with_pods(|checks| {
        checks.exec();
        checks.terminal();
        checks.a_dropped_client_ends_its_command();
        checks.cp();
    });
}

#[test]
#[ignore = "needs kubectl and busybox: cargo xtask e2e clients"]
fn attach_port_forward_and_proxy_work_on_processes() {
    with_pods(|checks| {
        checks.attach();
        checks.port_forward();
        checks.proxy();
    });
}
