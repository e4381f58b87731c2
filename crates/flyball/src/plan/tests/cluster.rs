//! The "real" cluster of these tests: every daemon in memory, with the node agent on its simulated runtime.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use clap::Parser;
use flyball_api::{Kind, proto::Selection};
use flyball_apiserver::Config;
use flyball_client::Client;
use flyball_control_loop::Clock;
use flyball_forecast::plan::{Report, plan};
use flyball_manifests::{Manifest, Session, apply::Batch};
use flyball_memory_cluster::{Cluster, Daemon, Identity, controller_options};
use flyball_runtime::SimulatedRuntime;
use flyball_store::MemoryStore;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{task::JoinHandle, time::sleep};

use crate::{
    plan::{Plan, text},
    terminal::Palette,
};

pub struct TestCluster {
    pub server: Cluster,
    pub admin: Client,
    /// Who plans.
    pub user: Client,
    pub agents: Vec<JoinHandle<()>>,
    clock: Clock,
}

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    plan: Plan,
}

impl TestCluster {
    /// Each node has 64 CPUs. The containers of a pod whose name starts with `crash` keep exiting, and those of
    /// one whose name starts with `slow` never do.
    pub async fn start(nodes: u8, seed: u64) -> Self {
        let clock = Clock::starting_at(Timestamp::constant(1_800_000_000, 0));
        let config = Config { random: fastrand::Rng::with_seed(seed), ..Config::default() };
        let cluster = Cluster::start(Arc::new(MemoryStore::new()), clock, config).await.unwrap();
        cluster.spawn(&Daemon::controller_manager(controller_options()));
        cluster.spawn(&Daemon::scheduler());
        let agent = |number| {
            let runtime =
                SimulatedRuntime::new(format!("10.0.{number}.0/24").parse().unwrap(), clock).unwrap();
            let runtime = runtime.scripted(|pod, lasts| match pod {
                _ if pod.starts_with("crash") => Some((Duration::ZERO, 1)),
                _ => (!lasts && !pod.starts_with("slow")).then_some((Duration::ZERO, 0)),
            });
            cluster.spawn(&Daemon::node(&format!("node-{number}"), Arc::new(runtime)))
        };
        let (agents, admin) =
            ((0..nodes).map(agent).collect(), cluster.client(Identity::administrator("admin")));
        sleep(Duration::from_secs(1)).await;
        Self { user: admin.clone(), admin, agents, server: cluster, clock }
    }

    /// As `flyball apply` does. Returns which objects it refused, and whether it had begun to write by then.
    pub async fn try_apply(&self, objects: &[Value]) -> (Vec<String>, bool) {
        let (plan, session, manifests) = prepare(&self.admin, &list(objects), "").await;
        let batch = Batch::new(session, manifests, plan.args.options());
        let trials = batch.manifests.iter().zip(batch.check_all().await);
        let mut refused: Vec<String> =
            trials.filter(|(_, trial)| trial.is_err()).map(|(it, _)| it.name().into()).collect();
        let writes = refused.is_empty();
        for manifest in batch.manifests.iter().filter(|_| writes) {
            refused.extend(
                batch.write(manifest, &mut Vec::new()).await.is_err().then(|| manifest.name().into()),
            );
        }
        (refused, writes)
    }

    /// Applies sound objects, and gives the cluster a moment.
    pub async fn apply(&self, objects: &[Value]) {
        assert_eq!(self.try_apply(objects).await, (Vec::new(), true));
        sleep(Duration::from_secs(5)).await;
    }

    pub async fn plan(&self, objects: &[Value], flags: &str) -> Result<Report> {
        self.plan_file(&list(objects), flags).await
    }

    /// Also insists that the cluster is not written to.
    pub async fn plan_file(&self, text: &str, flags: &str) -> Result<Report> {
        // The clock stands still during a plan, so only a daemon whose timer fired just now could write.
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
        let revision = self.server.api().cache().revision();
        let (command, session, manifests) = prepare(&self.user, text, flags).await;
        let report = plan(session, manifests, command.args.options(), &command.drain, self.clock.now()).await;
        assert_eq!(self.server.api().cache().revision(), revision, "the plan has written");
        report
    }

    /// What the command prints, less its assumptions.
    pub async fn output(&self, objects: &[Value], flags: &str) -> String {
        self.output_of_file(&list(objects), flags).await
    }

    pub async fn output_of_file(&self, text: &str, flags: &str) -> String {
        match self.plan_file(text, flags).await {
            Ok(report) => text::render(&Report { assumptions: &[], ..report }, Palette::default()),
            Err(error) => format!("{error:#}"),
        }
    }

    pub async fn all<K: Kind>(&self) -> Vec<K> {
        let objects = self.admin.list_all(Selection::all(K::resource())).await.unwrap();
        objects.iter().map(|object| flyball_client::decode(object).unwrap()).collect()
    }
}

fn list(objects: &[Value]) -> String {
    if objects.is_empty() {
        return String::new();
    }
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

async fn prepare(client: &Client, text: &str, flags: &str) -> (Plan, Session, Vec<Manifest>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let words = ["plan", "-f", file.path().to_str().unwrap()].into_iter().chain(flags.split_whitespace());
    let Line { plan } = Line::parse_from(words);
    let mut manifests = if text.is_empty() { Vec::new() } else { plan.args.files.read().unwrap() };
    manifests.iter_mut().for_each(|manifest| manifest.origin = "file".into());
    let session = Session::open(client.clone(), plan.args.session.namespace.clone(), None).await.unwrap();
    (plan, session, manifests)
}

pub fn object(api_version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (api_version.into(), kind.into());
    fields["metadata"]["name"] = name.into();
    fields
}

pub fn pod_spec(cpus: u8) -> Value {
    json!({"containers": [{"name": "main", "image": "app:1", "resources": {"requests": {"cpu": cpus}}}]})
}

/// A Deployment, StatefulSet, ReplicaSet, DaemonSet or Job, whose pods have its name as the label `app`.
pub fn workload(kind: &str, name: &str, replicas: u32, cpus: u8) -> Value {
    let labels = json!({"app": name});
    let mut spec = json!({"template": {"metadata": {"labels": labels}, "spec": pod_spec(cpus)}});
    if kind == "Job" {
        (spec["completions"], spec["parallelism"]) = (replicas.into(), replicas.into());
        spec["template"]["spec"]["restartPolicy"] = "Never".into();
        return object("batch/v1", kind, name, json!({"spec": spec}));
    }
    spec["selector"] = json!({"matchLabels": labels});
    if kind != "DaemonSet" {
        spec["replicas"] = replicas.into();
    }
    object("apps/v1", kind, name, json!({"spec": spec}))
}

/// Sets the field at a path such as `spec.template.spec.containers.0.image`.
pub fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    let field = path.split('.').fold(&mut object, |parent, step| match step.parse::<usize>() {
        Ok(index) => &mut parent[index],
        Err(_) => &mut parent[step],
    });
    *field = value.into();
    object
}

pub const IMAGE: &str = "spec.template.spec.containers.0.image";

pub fn quota(hard: Value) -> Value {
    object("v1", "ResourceQuota", "limits", json!({"spec": {"hard": hard}}))
}

pub fn budget(app: &str, min_available: u32) -> Value {
    let spec = json!({"minAvailable": min_available, "selector": {"matchLabels": {"app": app}}});
    object("policy/v1", "PodDisruptionBudget", app, json!({"spec": spec}))
}

pub fn urgent_class() -> Value {
    object("scheduling.k8s.io/v1", "PriorityClass", "urgent", json!({"value": 1000}))
}
