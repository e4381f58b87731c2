//! Follows the agent's one watch, and hands each change to the task that it concerns.

use std::{any::Any, collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context as _;
use flyball_api::{
    FieldSelector, Kind, Meta, Object, ObjectKey, Revision, SmolStr, Uid,
    kinds::{Node, Service},
};
use flyball_client::Client;
use flyball_control_loop::{AnyChange, Clock, Informer, Interests, Snapshot};
use futures::FutureExt;
use http::uri::Authority;
use itertools::Itertools;
use tokio::{sync::mpsc, task::JoinSet, time::Instant};
use tracing::error;

use crate::{
    admission::{self, Ledger},
    context::Context,
    csi::Csi,
    node::{self, Registration},
    plan::Expulsion,
    pod::{Container, Pod, PodSpec},
    pressure, proxy,
    runtime::{Recovered, Runtime},
    supplies, tunnel,
    worker::Worker,
};

/// The heartbeats of many nodes are spread over the period in groups, each of which shares a call and a flush.
const NODES_PER_BEAT: usize = 100;

pub struct Agent {
    pub client: Client,
    pub runtime: Arc<dyn Runtime>,
    pub clock: Clock,
    pub nodes: Nodes,
    /// How often each node's Lease is renewed.
    pub heartbeat: Duration,
    /// Where pods reach the API server, if not through its Service.
    pub api_server: Option<Authority>,
    /// Unset if the node takes no CSI drivers.
    pub csi: Option<Arc<Csi>>,
    pub eviction: pressure::Options,
}

/// One node called `name` or, with a count, that many called `name-0` and up.
pub struct Nodes {
    pub name: SmolStr,
    pub count: Option<u32>,
}

impl Nodes {
    fn names(&self) -> Vec<SmolStr> {
        match self.count {
            Some(count) => (0..count).map(|number| format!("{}-{number}", self.name).into()).collect(),
            None => vec![self.name.clone()],
        }
    }

    /// Whether this agent played the node when its count was higher.
    fn is_surplus(&self, node: &Node, runtime: &str) -> bool {
        let number = node.metadata.name.rsplit_once('-').filter(|(stem, _)| *stem == self.name);
        let number = number.and_then(|(_, number)| number.parse::<u32>().ok());
        number.zip(self.count).is_some_and(|(number, count)| number >= count)
            && node.metadata.label(node::RUNTIME_LABEL) == Some(runtime)
    }
}

impl Agent {
    /// Calls `ready` once every node is registered, and runs until it is dropped, which stops no pod.
    /// With the simulated runtime it needs no thread of its own, and runs on a paused clock.
    pub async fn run(self, ready: impl FnOnce()) -> anyhow::Result<()> {
        let mut informer = Informer::new(&self.client, self.interests());
        let changes = informer.next().await;
        let context = Arc::new(Context::new(&self));
        context.set_condition(node::readiness(self.runtime.health().await));
        let mut dispatcher = Dispatcher {
            context,
            revision: informer.snapshot().revision(),
            nodes: BTreeMap::new(),
            ledger: Ledger::default(),
            tasks: JoinSet::new(),
            workers: JoinSet::new(),
            leaving: BTreeMap::new(),
        };
        let mut unregistered = dispatcher.keep_nodes(&self, informer.snapshot());
        if self.runtime.machine().isolates {
            // Taking over waits for a runtime that is away, and the node is not ready meanwhile.
            dispatcher.tasks.spawn(node::watch_runtime(dispatcher.context.clone()));
        }
        dispatcher.take_over(changes).await?;
        dispatcher.start_services(&self.nodes.name);
        dispatcher.start_storage(&self);
        let mut ready = Some(ready);
        loop {
            tokio::select! {
                biased;
                _ = unregistered.recv(), if ready.is_some() => ready.take().into_iter().for_each(|ready| ready()),
                Some(ended) = dispatcher.tasks.join_next() => {
                    if let Err(error) = ended {
                        error!(%error, "a task has failed");
                    }
                }
                Some(ended) = dispatcher.workers.join_next() => match ended {
                    Ok(uid) => dispatcher.pod_has_left(&uid),
                    Err(error) => error!(%error, "a pod's worker has failed"),
                },
                changes = informer.next() => {
                    changes.iter().for_each(|change| dispatcher.dispatch(change));
                    dispatcher.revision = informer.snapshot().revision();
                }
            }
        }
    }

    fn interests(&self) -> Interests {
        let mut interests = Interests::default();
        interests.resync();
        if self.nodes.count.is_some() {
            interests.all::<Node>().select::<Pod>(|pods| pods.fields("spec.nodeName!="));
        } else {
            let own = |field| FieldSelector::equal(field, &self.nodes.name);
            interests.select::<Node>(|nodes| nodes.fields(own("metadata.name")));
            interests.select::<Pod>(|pods| pods.fields(own("spec.nodeName")));
        }
        if self.runtime.machine().runs_programs() {
            interests.all::<Service>();
        }
        interests
    }
}

struct Dispatcher {
    context: Arc<Context>,
    /// Of the snapshot whose changes were last handed on in full.
    revision: Revision,
    nodes: BTreeMap<SmolStr, Registration>,
    ledger: Ledger,
    tasks: JoinSet<()>,
    workers: JoinSet<Uid>,
    /// The pods that the API no longer had, until their workers have cleaned up. A store that is put back can
    /// bring one back meanwhile, which waits here so that two workers never share a sandbox.
    leaving: BTreeMap<Uid, Option<Arc<Pod>>>,
}

impl Dispatcher {
    /// The returned channel closes once the nodes are registered and the surplus ones removed.
    fn keep_nodes(&mut self, agent: &Agent, snapshot: &Snapshot) -> mpsc::Receiver<()> {
        let (pending, unregistered) = mpsc::channel(1);
        let (names, lease_client) = (agent.nodes.names(), agent.client.separate());
        let start = Instant::now();
        for (number, name) in names.iter().enumerate() {
            let existing = snapshot.get::<Node>(&ObjectKey::cluster_wide(name.clone()));
            let registration = Registration::new(existing);
            let keeper = registration.keeper(self.context.clone(), name.clone());
            self.nodes.insert(name.clone(), registration);
            let offset =
                agent.heartbeat.mul_f64((number - number % NODES_PER_BEAT) as f64 / names.len() as f64);
            let heartbeat = keeper.clone().heartbeat(
                lease_client.clone(),
                agent.heartbeat,
                start + (agent.heartbeat - offset),
            );
            // As two tasks they would wake in a random order, which no simulation can replay.
            let both = futures::future::join(heartbeat, keeper.maintain(pending.clone()));
            self.tasks.spawn(async { both.await.0 });
        }
        let runtime = agent.runtime.machine().runtime;
        for node in snapshot.all::<Node>().filter(|node| agent.nodes.is_surplus(node, runtime)) {
            self.tasks.spawn(node::remove(self.context.clone(), node.metadata.clone(), pending.clone()));
        }
        unregistered
    }

    /// Matches the opening snapshot with what the runtime already holds.
    async fn take_over(&mut self, changes: Vec<AnyChange>) -> anyhow::Result<()> {
        let (pods, others): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| change.of::<Pod>().is_some());
        others.into_iter().for_each(|change| self.dispatch(change));
        let pods = pods.into_iter().filter_map(new_state::<Pod>);
        let pods = pods.filter(|pod| self.nodes.contains_key(&pod.spec.node_name)).collect_vec();
        let recovered = self.context.runtime.recover(&pods).await.context("cannot take over the pods")?;
        let mut recovered: BTreeMap<Uid, _> =
            recovered.into_iter().map(|pod| (pod.uid.clone(), pod)).collect();
        // The pods that are already here keep their room, and the older ones get what is left.
        let seniority = |pod: &Arc<Pod>| {
            let is_here = recovered.contains_key(&pod.metadata.uid) || pod.status.start_time.is_some();
            (!is_here, pod.metadata.creation_timestamp)
        };
        let known = recovered.keys().chain(pods.iter().map(|pod| &pod.metadata.uid)).cloned().collect();
        self.tasks.spawn(supplies::release_strays(self.context.clone(), known));
        for pod in pods.into_iter().sorted_by_key(seniority) {
            let found = recovered.remove(&pod.metadata.uid);
            self.start_worker(pod, found);
        }
        for (uid, orphan) in recovered {
            self.start_worker(Arc::new(stand_in(&orphan)), Some(orphan));
            self.forget_pod(&uid);
        }
        Ok(())
    }

    fn start_services(&mut self, node: &SmolStr) {
        self.tasks.spawn(tunnel::attend(self.context.clone(), self.nodes.keys().cloned().collect()));
        if self.context.runtime.machine().isolates {
            let runtime = self.context.runtime.clone();
            self.tasks.spawn(async move { runtime.upkeep().await });
        }
        if self.context.runtime.machine().runs_programs() {
            if self.context.runtime.network().is_none() {
                self.tasks.spawn(proxy::run(self.context.clone(), node.clone()));
            }
            self.tasks.spawn(supplies::manage_folders(self.context.clone(), node.clone()));
        }
    }

    fn start_storage(&mut self, agent: &Agent) {
        if agent.runtime.machine().runs_programs() {
            self.tasks.spawn(pressure::watch(self.context.clone(), agent.eviction.clone()));
        }
        if let Some((csi, node)) = agent.csi.clone().zip(self.nodes.get(&agent.nodes.name)) {
            let (context, node) = (self.context.clone(), node.node.subscribe());
            self.tasks.spawn(async move { csi.run(&context, node).await });
        }
    }

    fn dispatch(&mut self, change: &AnyChange) {
        let meta = change.metadata().latest();
        if let Some(pod) = new_state::<Pod>(change) {
            self.update_pod(pod);
        } else if change.resource == Pod::resource().id && change.new.is_none() {
            self.forget_pod(&meta.uid);
        } else if change.resource == Service::resource().id {
            let mut services = self.context.services.lock();
            match new_state(change) {
                Some(service) => services.insert(meta.key(), service),
                None => services.remove(&meta.key()),
            };
        } else if let Some(node) = self.nodes.get(&meta.name).filter(|_| change.of::<Node>().is_some()) {
            node.update(new_state(change), self.revision);
        }
    }

    fn update_pod(&mut self, pod: Arc<Pod>) {
        if let Some(worker) = self.context.pods.lock().get(&pod.metadata.uid) {
            self.ledger.update(&pod);
            worker.update(pod);
            return;
        }
        if let Some(returned) = self.leaving.get_mut(&pod.metadata.uid) {
            *returned = Some(pod);
        } else if self.nodes.contains_key(&pod.spec.node_name) {
            self.start_worker(pod, None);
        }
    }

    fn start_worker(&mut self, pod: Arc<Pod>, recovered: Option<Recovered>) {
        let is_over = pod.status.is_finished() || pod.metadata.is_deleting();
        let is_new = recovered.is_none() && pod.status.start_time.is_none() && !is_over;
        let (worker, handle) = Worker::new(self.context.clone(), pod.clone(), recovered);
        let machine = self.context.runtime.machine();
        if machine.runs_programs() {
            let node = self.nodes.get(&pod.spec.node_name).and_then(|it| it.node.borrow().clone());
            let objection = || {
                let unmet = admission::wrong_os(&pod).or_else(|| self.context.runtime.objection(&pod));
                unmet.or_else(|| self.ledger.objection(&pod.spec.view(), node.as_deref(), &machine.capacity))
            };
            match is_new.then(objection).flatten() {
                Some(objection) => handle.expel(Expulsion::refusal(objection)),
                None => self.ledger.enter(&pod),
            }
        }
        self.context.pods.lock().insert(pod.metadata.uid.clone(), handle);
        let uid = pod.metadata.uid.clone();
        self.workers.spawn(worker.run().map(|()| uid));
    }

    fn forget_pod(&mut self, uid: &Uid) {
        if self.context.pods.lock().remove(uid).is_some() || self.leaving.contains_key(uid) {
            self.leaving.insert(uid.clone(), None);
        }
        self.ledger.remove(uid);
    }

    fn pod_has_left(&mut self, uid: &Uid) {
        if let Some(returned) = self.leaving.remove(uid).flatten() {
            self.update_pod(returned);
        }
    }
}

fn new_state<K: Kind>(change: &AnyChange) -> Option<Arc<K>> {
    let object: Arc<dyn Object> = change.new.clone()?;
    (object as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// Enough of a pod that was removed while no agent ran to have its containers stopped.
fn stand_in(orphan: &Recovered) -> Pod {
    let names = orphan.runs.iter().map(|run| &run.id.container).unique();
    let containers = names.map(|name| Container { name: name.clone(), ..Container::default() }).collect();
    Pod {
        metadata: Meta { uid: orphan.uid.clone(), ..Meta::named(&orphan.key) },
        spec: PodSpec { containers, ..PodSpec::default() },
        ..Pod::default()
    }
}
