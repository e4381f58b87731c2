//! The phases of each shape. A burst hides a cost that is paid once for each batch of changes, so most
//! shapes also take single changes once they are built.

use std::time::Duration;

use anyhow::Result;
use flyball_api::kinds::{Deployment, EndpointSlice, PodView, ReplicaSet, Service};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    objects::{deployment, replica_set, template},
    simulated::{Simulated, all, concurrently, named, ready_replicas},
    usage::Cost,
};

/// The nodes that the unschedulable pods find full.
pub const FULL_NODES: u32 = 2;
/// A simulated node takes this many pods of this request, and still has room for an ordinary one.
const LARGE_PODS_PER_NODE: u32 = 63;
const LARGE_REQUEST: &str = "1010m";
/// CPU is read this long after a phase, so that deferred events and status writes count.
const SETTLE_TIME: Duration = Duration::from_millis(500);
const SUBJECT: &str = "subject";
const ORDINARY: &str = "ordinary";

pub struct ShapeRun<'a> {
    pub cluster: &'a Simulated,
    pub size: u32,
    pub steps: u32,
    pub phases: &'a mut Vec<Phase>,
}

pub struct Phase {
    pub name: &'static str,
    pub items: u32,
    pub cost: Cost,
}

impl ShapeRun<'_> {
    pub async fn replica_set(&mut self) -> Result<()> {
        let Self { cluster, size, steps, .. } = *self;
        self.phase("create", size, start(cluster, replica_set(SUBJECT, size), size)).await?;
        self.phase("add one pod", steps, scale_through(cluster, SUBJECT, size + 1..=size + steps)).await?;
        self.phase("delete", size + steps, remove(cluster)).await
    }

    pub async fn deployments(&mut self) -> Result<()> {
        let Self { cluster, size, steps, .. } = *self;
        let name = |index: u32| format!("{SUBJECT}-{index}");
        let create = |index: u32| cluster.create::<Deployment>(deployment(&name(index), 1));
        self.phase("create", size, async {
            concurrently((0..size).map(create)).await?;
            cluster.await_total("pods Ready", all::<Deployment>(), size, ready_replicas).await
        })
        .await?;
        self.phase("add one", steps, async {
            for index in size..size + steps {
                create(index).await?;
                cluster
                    .await_total("pods Ready", named::<Deployment>(&name(index)), 1, ready_replicas)
                    .await?;
            }
            Ok(())
        })
        .await?;
        self.phase("delete", size + steps, async {
            let names: Vec<_> = (0..size + steps).map(name).collect();
            concurrently(names.iter().map(|name| cluster.delete::<Deployment>(name))).await?;
            cluster.await_no_pods().await
        })
        .await
    }

    pub async fn service(&mut self) -> Result<()> {
        let Self { cluster, size, steps, .. } = *self;
        let spec = json!({"selector": {"app": SUBJECT}, "ports": [{"port": 80, "targetPort": "http"}]});
        cluster.create::<Service>(json!({"metadata": {"name": SUBJECT}, "spec": spec})).await?;
        let await_endpoints = |goal: u32| {
            let slices = all::<EndpointSlice>().labels(format!("{}={SUBJECT}", EndpointSlice::SERVICE_NAME));
            cluster.await_total("endpoints ready", slices, goal, ready_endpoints)
        };
        self.phase("create", size, async {
            start(cluster, replica_set(SUBJECT, size), size).await?;
            await_endpoints(size).await
        })
        .await?;
        self.phase("add one pod", steps, async {
            scale_through(cluster, SUBJECT, size + 1..=size + steps).await?;
            await_endpoints(size + steps).await
        })
        .await?;
        self.phase("delete", size + steps, async {
            remove(cluster).await?;
            await_endpoints(0).await
        })
        .await
    }

    pub async fn anti_affinity(&mut self) -> Result<()> {
        let Self { cluster, size, .. } = *self;
        let mut exclusive = replica_set(SUBJECT, size);
        let term =
            json!({"labelSelector": exclusive["spec"]["selector"], "topologyKey": "kubernetes.io/hostname"});
        template(&mut exclusive)["affinity"] =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        self.phase("create", size, start(cluster, exclusive, size)).await?;
        self.add_and_remove_a_pod().await?;
        self.phase("delete", size, remove(cluster)).await
    }

    /// The pods wait for CPU, so every pod that leaves gives them cause to be tried again.
    pub async fn unschedulable(&mut self) -> Result<()> {
        let Self { cluster, size, .. } = *self;
        let replicas = size + FULL_NODES * LARGE_PODS_PER_NODE;
        let mut large = replica_set(SUBJECT, replicas);
        template(&mut large)["containers"][0]["resources"]["requests"]["cpu"] = LARGE_REQUEST.into();
        self.phase("create", replicas, async {
            start(cluster, large, replicas - size).await?;
            let unbound = all::<PodView>().fields("spec.nodeName=");
            cluster.await_total("pods marked unschedulable", unbound, size, count_unschedulable).await
        })
        .await?;
        self.add_and_remove_a_pod().await?;
        self.phase("nodes arrive", size, async {
            cluster.grow_to(replicas.div_ceil(LARGE_PODS_PER_NODE)).await?;
            await_ready(cluster, SUBJECT, replicas).await
        })
        .await
    }

    async fn add_and_remove_a_pod(&mut self) -> Result<()> {
        let Self { cluster, steps, .. } = *self;
        cluster.create::<ReplicaSet>(replica_set(ORDINARY, 0)).await?;
        let counts = (0..steps).flat_map(|_| [1, 0]);
        self.phase("a pod comes and goes", steps, scale_through(cluster, ORDINARY, counts)).await
    }

    async fn phase(
        &mut self,
        name: &'static str,
        items: u32,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (before, began) = (self.cluster.usage()?, Instant::now());
        work.await?;
        let time = began.elapsed();
        sleep(SETTLE_TIME).await;
        self.phases.push(Phase { name, items, cost: Cost { time, ..self.cluster.usage()?.since(&before) } });
        Ok(())
    }
}

impl Phase {
    /// The CPU of each daemon.
    pub fn micros_per_item(&self) -> impl Iterator<Item = f64> {
        self.cost.cpu.values().map(|cpu| cpu.as_secs_f64() * 1e6 / f64::from(self.items))
    }
}

async fn start(cluster: &Simulated, subject: Value, ready: u32) -> Result<()> {
    cluster.create::<ReplicaSet>(subject).await?;
    await_ready(cluster, SUBJECT, ready).await
}

async fn scale_through(cluster: &Simulated, name: &str, counts: impl Iterator<Item = u32>) -> Result<()> {
    for replicas in counts {
        cluster.merge::<ReplicaSet>(name, json!({"spec": {"replicas": replicas}})).await?;
        await_ready(cluster, name, replicas).await?;
    }
    Ok(())
}

async fn remove(cluster: &Simulated) -> Result<()> {
    cluster.delete::<ReplicaSet>(SUBJECT).await?;
    cluster.await_no_pods().await
}

async fn await_ready(cluster: &Simulated, name: &str, pods: u32) -> Result<()> {
    cluster.await_total("pods Ready", named::<ReplicaSet>(name), pods, ready_replicas).await
}

fn ready_endpoints(slice: &Value) -> u64 {
    let endpoints = slice["endpoints"].as_array().into_iter().flatten();
    endpoints.map(|endpoint| u64::from(endpoint["conditions"]["ready"] == true)).sum()
}

fn count_unschedulable(pod: &Value) -> u64 {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["reason"] == "Unschedulable").into()
}
