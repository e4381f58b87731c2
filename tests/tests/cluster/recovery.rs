//! Daemons that are killed or frozen at the worst moment.

use std::cell::RefCell;

use flyball_api::{
    Kind, ObjectKey, Revision,
    kinds::{ConfigMap, Deployment, Lease, PodView, ReplicaSet},
    proto::{CreateRequest, Selection, Target, WatchRequest},
};
use flyball_client::Client;
use flyball_demo::{Page, leader};
use flyball_tests::{Cluster, Run, eventually, until};
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::{hello, hello_pods};

const WRITERS: usize = 8;

/// Creates ConfigMaps until the server stops answering, and notes each that it acknowledged.
async fn write_until_refused(
    client: &Client,
    prefix: String,
    acknowledged: &RefCell<Vec<(String, Revision)>>,
) {
    for number in 0.. {
        let name = format!("{prefix}-{number}");
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"own": name}});
        let target = Some(Target::new(ConfigMap::resource(), &ObjectKey::new("default", &name)));
        match client.create(CreateRequest { target, json: object.to_string(), options: None }).await {
            Ok(reply) => acknowledged.borrow_mut().push((name, Revision(reply.revision))),
            Err(error) if error.reason == flyball_api::ErrorReason::ServiceUnavailable => return,
            Err(error) => return assert!(error.is_outcome_unknown(), "{error}"),
        }
    }
}

#[tokio::test]
async fn a_killed_api_server_loses_nothing_acknowledged_and_the_daemons_resume() {
    let cluster = Cluster::up("--nodes 1");
    cluster.apply(&hello(1));
    let pod = hello_pods(&cluster).await.remove(0);
    let (server_process, others) = (Page::fetch(&pod).await.unwrap().pid, cluster.daemons().split_off(1));
    let acknowledged = RefCell::new(Vec::new());

    for round in 1..=3 {
        let (client, enough) = (cluster.client(), acknowledged.borrow().len() + 50);
        let writers =
            (0..WRITERS).map(|it| write_until_refused(&client, format!("w{round}-{it}"), &acknowledged));
        let killer = async {
            until("writes are under way", async || acknowledged.borrow().len() >= enough).await;
            cluster.signal("apiserver-0", Signal::KILL);
        };
        tokio::join!(join_all(writers), killer);
        cluster.flyball("up").succeeds();
    }

    let stored = cluster.list::<ConfigMap>().await;
    for (name, revision) in acknowledged.take() {
        let object =
            stored.iter().find(|it| it.metadata.name == name).unwrap_or_else(|| panic!("{name} is lost"));
        assert_eq!((object.metadata.revision, &object.data["own"]), (revision, &name));
    }
    // A new pod needs the controller manager, the scheduler and the node agent.
    cluster.apply(&hello(2));
    assert_eq!(hello_pods(&cluster).await.len(), 2);
    assert_eq!(cluster.daemons().split_off(1), others);
    assert_eq!(Page::fetch(&pod).await.unwrap().pid, server_process);
}

/// The old leader wakes up with work waiting and its successor frozen, so whatever is written next is
/// its own doing. It must win the Lease anew before any of that commits.
#[tokio::test]
async fn a_frozen_leader_is_replaced_and_commits_nothing_once_resumed() {
    let cluster = Cluster::unstarted();
    cluster.flyball("up --port 0 --nodes 0 --schedulers 0").env("FLYBALL_LEASE_SECONDS", "4").succeeds();
    let client = cluster.client();
    let old = eventually("a manager leads", async || leader(&client).await.unwrap()).await;
    cluster.freeze(&old).await;
    let new =
        eventually("the standby leads", async || leader(&client).await.unwrap().filter(|it| *it != old))
            .await;
    until("the new leader works", async || {
        cluster.flyball("get serviceaccounts -o name").succeeds().contains("default")
    })
    .await;

    cluster.freeze(&new).await;
    cluster.apply(&hello(3));
    let applied = cluster.find::<Deployment>("hello").await.unwrap().metadata.revision;
    let selections = vec![
        Selection::all(Lease::resource()).fields("metadata.name=kube-controller-manager"),
        Selection::all(Deployment::resource()),
        Selection::all(ReplicaSet::resource()),
    ];
    let mut stream = client
        .watch(WatchRequest { selections, resume_after: applied.0, ..Default::default() })
        .await
        .unwrap();
    cluster.signal(&old, Signal::CONT);

    'until_elected_again: loop {
        for change in stream.message().await.unwrap().unwrap().changes {
            let object = change.object.unwrap();
            assert_eq!(
                object.resource,
                Lease::resource().id.as_str(),
                "a deposed leader wrote {}",
                object.json
            );
            if Lease::decode(&object.json).unwrap().spec.holder_identity.as_ref() == Some(&old) {
                break 'until_elected_again;
            }
        }
    }
    until("its new term bears fruit", async || cluster.list::<PodView>().await.len() == 3).await;
    let log = std::fs::read_to_string(cluster.dir().join(format!("logs/{old}.log"))).unwrap();
    assert!(log.lines().any(|line| line.contains(" WARN ") && line.contains("deposed")), "{log}");
}
