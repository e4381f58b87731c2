//! A cluster on a machine whose clock is wrong for a while.

use std::{env::consts::ARCH, fs, path::Path};

use flyball_tests::{Cluster, Run, until};

use crate::{config_map, hello, hello_pods};

#[tokio::test]
#[ignore = "needs libfaketime: cargo xtask e2e clients"]
async fn a_cluster_that_starts_under_a_wrong_clock_mends_itself_and_keeps_its_history() {
    let library = format!("/usr/lib/{ARCH}-linux-gnu/faketime/libfaketimeMT.so.1");
    assert!(Path::new(&library).exists(), "{library} is missing");
    for offset in ["+400d", "-400d"] {
        let cluster = Cluster::up("--nodes 0 --managers 0 --schedulers 0");
        cluster.apply(&config_map("a", "first"));
        cluster.apply(&config_map("a", "second"));
        let history = cluster.flyball("history configmaps").succeeds();
        cluster.flyball("down").succeeds();

        let clock = cluster.scratch().join("clock");
        let set_clock = |offset: &str| {
            cluster.write("next", offset);
            fs::rename(cluster.scratch().join("next"), &clock).unwrap();
        };
        set_clock(offset);
        let mut up = cluster.flyball("up --runtime process --nodes 1 --managers 1 --schedulers 1");
        up.env("LD_PRELOAD", &library).env("FAKETIME_TIMESTAMP_FILE", &clock);
        up.env("FAKETIME_CACHE_DURATION", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1").succeeds();
        let daemons = cluster.daemons();

        set_clock("+0d");
        let is_served = || cluster.flyball("get nodes").output().unwrap().status.success();
        until("the administrator is served", async || is_served()).await;
        assert_eq!(cluster.flyball("history configmaps").succeeds(), history);
        cluster.apply(&hello(1));
        hello_pods(&cluster).await;
        assert_eq!(cluster.daemons(), daemons);
    }
}
