//! How long a cluster goes without a leader: from the signal to the first write of a successor.
//!
//! Work that only a leader can do is created right after each signal, and a watch waits for its result.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use flyball_api::{
    Kind, ObjectKey,
    kinds::{Lease, Namespace, PodView, ServiceAccount},
    proto::{CreateRequest, Selection, Target, WatchRequest},
};
use flyball_client::Client;
use flyball_tests::{Cluster, Run, state};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::report::Figure;

#[derive(clap::Args)]
pub struct Args {
    /// How often each leader is killed
    #[arg(long, default_value_t = 10, value_name = "N", value_parser = value_parser!(u32).range(1..=25))]
    kills: u32,
    /// How often each leader is frozen
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u32).range(1..=25))]
    freezes: u32,
}

#[derive(Clone, Copy)]
enum Leader {
    Manager,
    Scheduler,
}

pub async fn run(args: &Args, programs: &Path) -> Result<()> {
    for (store, servers) in [("sled", 1), ("etcd", 3)] {
        let (cluster, replicas) = (Cluster::of(programs), "--managers 2 --schedulers 2 --nodes 1");
        let up = format!("up --port 0 --runtime simulated --store {store} --apiservers {servers} {replicas}");
        cluster.flyball(&up).succeeds();
        for leader in [Leader::Manager, Leader::Scheduler] {
            for (fault, signal, rounds) in
                [("killed", Signal::KILL, args.kills), ("frozen", Signal::STOP, args.freezes)]
            {
                let mut times = Vec::new();
                for _ in 0..rounds {
                    times.push(leader.failover(&cluster, signal).await?);
                }
                println!("{store}   {:<26}{fault}   {}", leader.lease(), Figure::Times(times));
            }
        }
    }
    println!("\nTimes are medians, with the least and the most.");
    Ok(())
}

impl Leader {
    async fn failover(self, cluster: &Cluster, signal: Signal) -> Result<Duration> {
        let client = cluster.client();
        self.get_work_done(&client).await?;
        let lease = ObjectKey::new("kube-system", self.lease());
        let holder = client.find::<Lease>(&lease).await?.and_then(|lease| lease.spec.holder_identity);
        let holder = holder.context("no replica leads")?;

        let began = Instant::now();
        cluster.signal(&holder, signal);
        self.get_work_done(&client).await?;
        let took = began.elapsed();

        if signal == Signal::STOP {
            cluster.signal(&holder, Signal::KILL);
        }
        // `up` would hide the death of any other daemon.
        for (daemon, pid) in cluster.daemons() {
            ensure!(daemon == holder || state(pid).is_some(), "{daemon} has died");
        }
        cluster.flyball("up").succeeds();
        Ok(took)
    }

    fn lease(self) -> &'static str {
        match self {
            Self::Manager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        }
    }

    async fn get_work_done(self, client: &Client) -> Result<()> {
        let metadata = json!({"generateName": "work-"});
        let result = match self {
            Self::Manager => {
                let namespace = create::<Namespace>(client, "", json!({"metadata": metadata})).await?;
                Selection::all(ServiceAccount::resource()).namespace(&namespace)
            }
            Self::Scheduler => {
                let spec = json!({"containers": [{"name": "main", "image": "none"}]});
                let pod =
                    create::<PodView>(client, "default", json!({"metadata": metadata, "spec": spec})).await?;
                Selection::all(PodView::resource()).fields(format!("metadata.name={pod},spec.nodeName!="))
            }
        };
        let mut watch = client.watch(WatchRequest { selections: vec![result], ..Default::default() }).await?;
        while watch.message().await?.context("the watch has ended")?.changes.is_empty() {}
        Ok(())
    }
}

/// Returns the new object's name.
async fn create<K: Kind>(client: &Client, namespace: &str, object: Value) -> Result<String> {
    let target = Some(Target::new(K::resource(), &ObjectKey::new(namespace, "")));
    let created = client.create(CreateRequest { target, json: object.to_string(), options: None }).await?;
    Ok(created.object.context("the answer has no object")?.name)
}
