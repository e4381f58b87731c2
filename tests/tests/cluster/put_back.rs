//! A copy of the stopped store is put back while the other daemons run on.

use std::{fs, process::Command};

use flyball_api::{
    ApiError, ErrorReason, Kind, Revision,
    kinds::{ConfigMap, Deployment},
    proto::{Selection, WatchRequest},
};
use flyball_demo::Page;
use flyball_tests::{Cluster, Run, state, until};
use rustix::process::Signal;

use crate::{config_map, hello, hello_pods};

fn is_part_of_the_store(daemon: &str) -> bool {
    daemon.starts_with("apiserver") || daemon.starts_with("etcd")
}

async fn kill_the_store(cluster: &Cluster) {
    for (daemon, pid) in cluster.daemons().into_iter().filter(|(daemon, _)| is_part_of_the_store(daemon)) {
        cluster.signal(&daemon, Signal::KILL);
        until("the daemon is dead", async || state(pid).is_none()).await;
    }
}

async fn revision_of(cluster: &Cluster, name: &str) -> Revision {
    cluster.find::<ConfigMap>(name).await.unwrap().metadata.revision
}

/// The other daemons are frozen until the store has made more commits than it has lost.
async fn is_noticed(flags: &str) {
    let cluster = Cluster::up(flags);
    let (data, copy) = (cluster.dir().join("data"), cluster.scratch().join("copy"));
    cluster.apply(&config_map("kept", "a"));
    kill_the_store(&cluster).await;
    Command::new("cp").arg("-a").args([&data, &copy]).succeeds();
    cluster.flyball("up").succeeds();

    cluster.apply(&(hello(1) + &config_map("lost", "a")));
    let unknown_process = Page::fetch(&hello_pods(&cluster).await[0]).await.unwrap().pid;
    let lost = revision_of(&cluster, "lost").await;
    let others: Vec<_> = cluster.daemons().into_iter().filter(|(it, _)| !is_part_of_the_store(it)).collect();
    for (daemon, _) in &others {
        cluster.freeze(daemon).await;
    }
    kill_the_store(&cluster).await;
    fs::remove_dir_all(&data).unwrap();
    fs::rename(&copy, &data).unwrap();
    cluster.flyball("up").succeeds();
    cluster.apply(&(0..200).map(|number| config_map(&format!("filler-{number}"), "a")).collect::<String>());
    assert!(cluster.find::<Deployment>("hello").await.is_none());
    assert!(revision_of(&cluster, "filler-199").await > lost);

    let resumed = async {
        let selections = vec![Selection::all(ConfigMap::resource())];
        let request = WatchRequest { selections, resume_after: lost.0, ..Default::default() };
        Ok::<_, ApiError>(cluster.client().watch(request).await?.message().await?)
    };
    assert_eq!(resumed.await.unwrap_err().reason, ErrorReason::Expired);

    others.iter().for_each(|(daemon, _)| cluster.signal(daemon, Signal::CONT));
    until("the pod that the API does not know is stopped", async || state(unknown_process).is_none()).await;
    cluster.apply(&hello(2));
    assert_eq!(hello_pods(&cluster).await.len(), 2);
    assert!(others.iter().all(|(daemon, pid)| cluster.pid(daemon) == *pid));
    assert!(cluster.find::<ConfigMap>("kept").await.is_some());
}

#[tokio::test]
async fn every_watcher_notices_a_data_folder_that_was_put_back() {
    is_noticed("--nodes 1").await;
}

#[tokio::test]
#[ignore = "needs etcd: cargo xtask e2e clients"]
async fn every_watcher_notices_an_etcd_that_was_put_back() {
    is_noticed("--nodes 1 --store etcd --apiservers 2").await;
}
