//! Over seeded random clusters and edits, what a plan predicts is what applying then does.
//!
//! `FLYBALL_PLAN_SEEDS` is how many seeds to run, and `FLYBALL_PLAN_FIRST_SEED` the first.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    time::Duration,
};

use fastrand::Rng;
use flyball_api::{
    Kind, ObjectKey, Uid,
    kinds::{Event, Node, PodView},
    proto::{CreateRequest, PatchRequest, Target},
};
use flyball_forecast::{
    ProblemKind, Workload,
    plan::{Outcome, Report},
};
use flyball_memory_cluster::in_virtual_time;
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::cluster::{IMAGE, TestCluster, budget, object, pod_spec, quota, urgent_class, with, workload};

const SEEDS: u64 = 12;
const EDITS: usize = 6;
/// A node has room for three pods, so that how many fit does not depend on which of the equal nodes each took.
const CPUS: u8 = 20;
const APPS: [(&str, &str); 4] =
    [("Deployment", "web"), ("Deployment", "api"), ("StatefulSet", "db"), ("ReplicaSet", "cache")];
/// Longer than the pause between two tries of a refused write.
const RETRY: Duration = Duration::from_secs(130);

#[test]
fn what_is_predicted_is_what_happens() {
    let setting = |name| env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let first = setting("FLYBALL_PLAN_FIRST_SEED").unwrap_or(0);
    for seed in first..first + setting("FLYBALL_PLAN_SEEDS").unwrap_or(SEEDS) {
        in_virtual_time(run(seed));
    }
}

async fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let nodes = random.u8(2..=4);
    let cluster = TestCluster::start(nodes, seed).await;
    let mut user = User { apps: BTreeMap::new(), random, nodes };
    let first: Vec<_> = (0..3).map(|_| user.change_app()).collect();
    cluster.apply(&[urgent_class()]).await;
    for app in first {
        cluster.apply(&[app]).await;
    }
    let mut before = Observation::of(&cluster).await;
    for step in 0..EDITS {
        let (objects, drained) = user.edit();
        let flags = drained.iter().map(|node| format!("--drain {node}")).join(" ");
        let report = cluster.plan(&objects, &flags).await.unwrap();
        let case = format!(
            "seed {seed}, edit {step}: {} {flags}\n{}",
            json!(objects),
            serde_json::to_string(&report).unwrap()
        );

        let (refused, has_written) =
            if objects.is_empty() { (Vec::new(), true) } else { cluster.try_apply(&objects).await };
        assert_eq!((refusals(&report), !report.stops_before_writing), (refused, has_written), "{case}");
        let blocked = match &drained {
            Some(node) => drain(&cluster, node).await,
            None => BTreeMap::new(),
        };
        let after = Observation::of(&cluster).await;
        let named = objects.iter().filter(|it| has_written && it["kind"] != "PodDisruptionBudget");
        let named: Vec<_> = named.filter_map(|it| it["metadata"]["name"].as_str()).collect();
        let (expected, actual) = (predicted(&report), after.since(&before, &named, &blocked));
        if expected == actual {
            assert_refusals(&report, &before, &after, &case);
        } else {
            // Which of several rivals gets the last of something is a matter of timing, in any cluster.
            let only_the_winner_differs = match Race::behind(&expected, &actual, &after) {
                Some(Race::ForQuota) => growth(&expected) == growth(&actual),
                Some(Race::ForRoom) => before.placed() + placed(&report) == after.placed(),
                None => false,
            };
            assert!(only_the_winner_differs, "expected {expected:?}, found {actual:?}, in {case}");
            eprintln!("seed {seed}, edit {step}: a race had another winner");
        }
        before = match drained {
            Some(node) => {
                cordon(&cluster, &node, false).await;
                Observation::of(&cluster).await
            }
            None => after,
        };
    }
}

/// Several workloads wanted new pods at once, and there was not enough for all.
enum Race {
    ForQuota,
    ForRoom,
}

impl Race {
    fn behind(expected: &CountsByApp, actual: &CountsByApp, after: &Observation) -> Option<Self> {
        let creators = expected.iter().chain(actual).filter(|(_, counts)| counts.created > 0);
        let creators: BTreeSet<_> = creators.map(|(app, _)| app).collect();
        let competitors = creators.iter().copied().chain(&after.refused).unique().count();
        if !creators.is_empty() && !after.refused.is_empty() && competitors > 1 {
            return Some(Self::ForQuota);
        }
        (creators.len() > 1 && actual.values().any(|counts| counts.unschedulable > 0))
            .then_some(Self::ForRoom)
    }
}

/// How many more pods would have a node.
fn placed(report: &Report) -> isize {
    let change = |workload: &Workload| {
        let arrived = workload.created.iter().chain(&workload.started).filter(|it| it.node.is_some());
        let left = workload.deleted.iter().filter(|it| it.placement.node.is_some());
        arrived.count().cast_signed() - left.count().cast_signed()
    };
    report.workloads.iter().map(change).sum()
}

fn growth(by_app: &CountsByApp) -> isize {
    by_app.values().map(|counts| counts.created.cast_signed() - counts.deleted.cast_signed()).sum()
}

fn assert_refusals(report: &Report, before: &Observation, after: &Observation, case: &str) {
    let reported = report.workloads.iter().map(|it| it.id.name.as_str());
    for app in reported.chain(after.refused.iter().map(String::as_str)) {
        let mut problems = report.workloads.iter().filter(|it| it.id.name == app).flat_map(|it| &it.problems);
        let is_predicted = problems.any(|problem| problem.kind == ProblemKind::Refused);
        let was_refused_before = !is_predicted && before.refused.contains(app);
        assert!(
            is_predicted == after.refused.contains(app) || was_refused_before,
            "refusal for {app} in {case}"
        );
    }
}

struct User {
    random: Rng,
    nodes: u8,
    apps: BTreeMap<&'static str, Value>,
}

impl User {
    /// Some manifests, or a node to drain.
    fn edit(&mut self) -> (Vec<Value>, Option<String>) {
        let (image, name) = (format!("app:{}", self.random.u8(..3)), format!("one{}", self.random.u8(..4)));
        let objects = match self.random.u8(..16) {
            0..3 => return (Vec::new(), Some(format!("node-{}", self.random.u8(..self.nodes)))),
            3 => vec![quota(json!({"pods": self.random.u8(2..14)}))],
            4 => vec![quota(json!({"pods": self.random.u8(2..14)})), self.bare_pod(&name)],
            5 => vec![budget(self.random.choice(APPS).unwrap().1, self.random.u32(1..4))],
            6 => vec![with(workload("DaemonSet", "agent", 0, 1), IMAGE, image)],
            7 => vec![with(workload("Job", &format!("job{}", self.random.u8(..2)), 2, 0), IMAGE, image)],
            8 => vec![self.bare_pod(&name)],
            9 => vec![
                quota(json!({"pods": 20})),
                with(workload("Deployment", "bad", 1, 1), "spec.replicas", -1),
            ],
            _ => vec![self.change_app()],
        };
        (objects, None)
    }

    fn bare_pod(&mut self, name: &str) -> Value {
        let spec = with(pod_spec(CPUS), "nodeSelector", self.some_nodes());
        object("v1", "Pod", name, json!({"metadata": {"labels": {"app": name}}, "spec": spec}))
    }

    fn some_nodes(&mut self) -> Value {
        if self.random.u8(..6) == 0 { json!({"disk": "none"}) } else { json!({}) }
    }

    fn change_app(&mut self) -> Value {
        let (kind, name) = self.random.choice(APPS).unwrap();
        let replicas = self.random.u32(..=5);
        let app = self.apps.remove(name).unwrap_or_else(|| workload(kind, name, replicas, CPUS));
        let app = match self.random.u8(..9) {
            0..3 => with(app, "spec.replicas", replicas),
            3..5 => with(app, IMAGE, format!("app:{}", self.random.u8(..3))),
            5 => with(app, "spec.template.spec.priorityClassName", "urgent"),
            6 => with(app, "spec.template.spec.nodeSelector", self.some_nodes()),
            7 if kind == "Deployment" => with(app, "spec.strategy.rollingUpdate.maxUnavailable", 1),
            _ => with(with(app, "spec.minReadySeconds", self.random.u8(..10)), IMAGE, "app:4"),
        };
        self.apps.insert(name, app.clone());
        app
    }
}

/// By workload.
type CountsByApp = BTreeMap<String, PodCounts>;

/// Of one workload's pods.
#[derive(Debug, Default, PartialEq)]
struct PodCounts {
    created: usize,
    deleted: usize,
    /// Of those that were created, or of all if the edit names the workload.
    unschedulable: usize,
    blocked: usize,
}

fn refusals(report: &Report) -> Vec<String> {
    let refused = report.objects.iter().filter(|object| matches!(object.outcome, Outcome::Refused { .. }));
    refused.map(|object| object.name.rsplit('/').next().unwrap().into()).collect()
}

fn predicted(report: &Report) -> CountsByApp {
    let by_app = report.workloads.iter().map(|workload| {
        let count =
            |kind| workload.problems.iter().filter(|it| it.kind == kind).map(|it| it.pods.len()).sum();
        let counts = PodCounts {
            created: workload.created.len(),
            deleted: workload.deleted.len(),
            unschedulable: count(ProblemKind::Unschedulable),
            blocked: count(ProblemKind::Blocked),
        };
        (workload.id.name.to_string(), counts)
    });
    by_app.filter(|(_, counts)| *counts != PodCounts::default()).collect()
}

/// The real cluster, once it has settled.
struct Observation {
    pods: BTreeMap<Uid, PodView>,
    /// The workloads whose pods are being refused again and again.
    refused: BTreeSet<String>,
}

impl Observation {
    async fn of(cluster: &TestCluster) -> Self {
        sleep(RETRY).await;
        let settled = cluster.server.api().cache().revision();
        sleep(RETRY).await;
        let events = cluster.all::<Event>().await.into_iter();
        let refusals =
            events.filter(|event| event.reason == "FailedCreate" && event.metadata.revision > settled);
        let app = |event: Event| event.involved_object.name.unwrap().split('-').next().unwrap().to_owned();
        let pods = cluster.all::<PodView>().await.into_iter().map(|pod| (pod.metadata.uid.clone(), pod));
        Self { pods: pods.collect(), refused: refusals.map(app).collect() }
    }

    fn placed(&self) -> isize {
        self.pods.values().filter_map(PodView::node).count().cast_signed()
    }

    fn since(&self, before: &Self, named: &[&str], blocked: &BTreeMap<Uid, PodView>) -> CountsByApp {
        let mut by_app = CountsByApp::new();
        let app = |pod: &PodView| pod.metadata.label("app").unwrap().to_owned();
        for (uid, pod) in &self.pods {
            let is_new = !before.pods.contains_key(uid);
            if is_new || (pod.node().is_none() && named.contains(&app(pod).as_str())) {
                let counts = by_app.entry(app(pod)).or_default();
                counts.created += usize::from(is_new);
                counts.unschedulable += usize::from(pod.node().is_none());
            }
        }
        for (_, pod) in before.pods.iter().filter(|(uid, _)| !self.pods.contains_key(*uid)) {
            by_app.entry(app(pod)).or_default().deleted += 1;
        }
        blocked.values().for_each(|pod| by_app.entry(app(pod)).or_default().blocked += 1);
        by_app
    }
}

async fn cordon(cluster: &TestCluster, node: &str, is_closed: bool) {
    let target = Some(Target::new(Node::resource(), &ObjectKey::cluster_wide(node)));
    let json = json!({"spec": {"unschedulable": is_closed}}).to_string();
    cluster.admin.patch(PatchRequest { target, json, ..Default::default() }).await.unwrap();
}

/// Returns the pods that would not go.
async fn drain(cluster: &TestCluster, node: &str) -> BTreeMap<Uid, PodView> {
    cordon(cluster, node, true).await;
    let remaining = async || {
        let mut pods = cluster.all::<PodView>().await;
        pods.retain(|pod| {
            pod.node().is_some_and(|it| it == node) && pod.metadata.label("app") != Some("agent")
        });
        pods
    };
    for _ in 0..5 {
        let evictions = remaining().await.into_iter().map(|pod| {
            let target = Some(Target::new(PodView::resource(), &pod.metadata.key()).subresource("eviction"));
            let json = object("policy/v1", "Eviction", &pod.metadata.name, json!({})).to_string();
            cluster.admin.create(CreateRequest { target, json, options: None })
        });
        futures::future::join_all(evictions).await;
        sleep(Duration::from_secs(15)).await;
    }
    remaining().await.into_iter().map(|pod| (pod.metadata.uid.clone(), pod)).collect()
}
