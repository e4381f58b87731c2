//! Watches the agent's Nodes, their pods and the Services, and hands each change to the task that it concerns.

use std::{any::Any, collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context as _;
use flyball_api::{
    FieldSelector, Kind, Meta, Object, ObjectKey, Revision, SmolStr, Uid,
    kinds::{Node, Service},
};
use flyball_client::Client;
use flyball_control_loop::{AnyChange, Clock, Informer, Interests, Snapshot};
use flyball_node::{
    admission::{self, Allocations},
    pod::{Container, Pod, PodSpec},
};
use flyball_node_network::{Network, proxy};
use flyball_node_volumes::csi::Csi;
use flyball_runtime::{Failure, RecoveredPod, Runtime};
use futures::FutureExt;
use http::uri::Authority;
use itertools::Itertools;
use tokio::{sync::mpsc, task::JoinSet, time::Instant};
use tracing::error;

use crate::{
    context::Context,
    eviction,
    node::{self, NodeWatch},
    plan::ForcedFailure,
    tunnel,
    worker::{Worker, WorkerHandle, fit_sandbox},
};

/// The heartbeats of many nodes are spread over the period in groups, each of which shares a call and a flush.
const NODES_PER_HEARTBEAT_GROUP: usize = 100;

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
    /// Unset if pods have no network of their own. Whoever makes it also runs it.
    pub network: Option<Arc<Network>>,
    pub eviction: eviction::Options,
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

    /// Whether this agent ran the node when its count was higher.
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
            allocations: Allocations::default(),
            tasks: JoinSet::new(),
            workers: JoinSet::new(),
            cleaning_up: BTreeMap::new(),
        };
        let mut unregistered = dispatcher.start_node_reporters(&self, informer.snapshot());
        if self.runtime.machine().isolates {
            // Recovery waits for a runtime that is down, and the node is not ready meanwhile.
            dispatcher.tasks.spawn(node::watch_runtime(dispatcher.context.clone()));
        }
        dispatcher.recover(changes).await?;
        dispatcher.start_services(&self);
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
                    Ok(uid) => dispatcher.worker_ended(&uid),
                    Err(error) => error!(%error, "a pod's worker has failed"),
                },
                changes = informer.next() => {
                    changes.iter().for_each(|change| dispatcher.dispatch(change));
                    if informer.has_relisted() {
                        dispatcher.context.pods.lock().values().for_each(WorkerHandle::relisted);
                    }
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
    /// The revision of the last snapshot whose changes have all been dispatched.
    revision: Revision,
    nodes: BTreeMap<SmolStr, NodeWatch>,
    allocations: Allocations,
    tasks: JoinSet<()>,
    workers: JoinSet<Uid>,
    /// The pods that were removed from the API, until their workers have cleaned up. A store that is put back can
    /// bring one back meanwhile. It then waits here, so that two workers never share a sandbox.
    cleaning_up: BTreeMap<Uid, Option<Arc<Pod>>>,
}

impl Dispatcher {
    /// The returned channel closes once the nodes are registered and the surplus ones removed.
    fn start_node_reporters(&mut self, agent: &Agent, snapshot: &Snapshot) -> mpsc::Receiver<()> {
        let (pending, unregistered) = mpsc::channel(1);
        let (names, lease_client) = (agent.nodes.names(), agent.client.separate());
        let start = Instant::now();
        for (number, name) in names.iter().enumerate() {
            let existing = snapshot.get::<Node>(&ObjectKey::cluster_wide(name.clone()));
            let node_watch = NodeWatch::new(existing);
            let reporter = node_watch.reporter(self.context.clone(), name.clone());
            self.nodes.insert(name.clone(), node_watch);
            let offset = agent
                .heartbeat
                .mul_f64((number - number % NODES_PER_HEARTBEAT_GROUP) as f64 / names.len() as f64);
            let heartbeat = reporter.clone().heartbeat(
                lease_client.clone(),
                agent.heartbeat,
                start + (agent.heartbeat - offset),
            );
            // As two tasks they would wake in a random order, which no simulation can replay.
            let both = futures::future::join(heartbeat, reporter.maintain(pending.clone()));
            self.tasks.spawn(async { both.await.0 });
        }
        let runtime = agent.runtime.machine().runtime;
        for node in snapshot.all::<Node>().filter(|node| agent.nodes.is_surplus(node, runtime)) {
            self.tasks.spawn(node::remove(self.context.clone(), node.metadata.clone(), pending.clone()));
        }
        unregistered
    }

    /// Starts a worker for each pod of the first snapshot, and for each pod that only the runtime still has.
    async fn recover(&mut self, changes: Vec<AnyChange>) -> anyhow::Result<()> {
        let (pods, others): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| change.of::<Pod>().is_some());
        others.into_iter().for_each(|change| self.dispatch(change));
        let pods = pods.into_iter().filter_map(new_state::<Pod>);
        let pods = pods.filter(|pod| self.nodes.contains_key(&pod.spec.node_name)).collect_vec();
        let reported = pods.iter().filter_map(|pod| pod.as_reported()).collect();
        let recovered = self.context.runtime.recover(reported).await.context("cannot take over the pods")?;
        let mut recovered: BTreeMap<Uid, _> =
            recovered.into_iter().map(|pod| (pod.uid.clone(), pod)).collect();
        // Pods that have already started are admitted first, and then the others, oldest first.
        let admission_order = |pod: &Arc<Pod>| {
            let is_here = recovered.contains_key(&pod.metadata.uid) || pod.status.start_time.is_some();
            (!is_here, pod.metadata.creation_timestamp)
        };
        let known = recovered.keys().chain(pods.iter().map(|pod| &pod.metadata.uid)).cloned().collect();
        let volumes = self.context.volumes.clone();
        self.tasks.spawn(async move { volumes.release_orphans(known).await });
        let pods = pods.into_iter().sorted_by_key(admission_order).collect_vec();
        let rejections = pods
            .iter()
            .map(|pod| self.allocate(pod, recovered.contains_key(&pod.metadata.uid)).err())
            .collect_vec();
        for (pod, rejection) in pods.into_iter().zip(rejections) {
            // Every pod has its room by now, so a resize can take only what is left.
            let pod = self.allocations.update(pod, &self.context.runtime.machine().capacity);
            let found = recovered.remove(&pod.metadata.uid);
            if let Some(found) = found.as_ref().filter(|_| self.context.runtime.machine().isolates) {
                // The earlier agent may have ended halfway through a resize.
                fit_sandbox(&self.context, &pod.with_room_for(found.runs.iter())).await;
            }
            self.start_worker(pod, found, rejection);
        }
        for (uid, orphan) in recovered {
            self.start_worker(Arc::new(placeholder_pod(&orphan)), Some(orphan), None);
            self.forget_pod(&uid);
        }
        self.admit_deferred_resizes();
        Ok(())
    }

    fn start_services(&mut self, agent: &Agent) {
        let (context, machine, name) = (&self.context, agent.runtime.machine(), agent.nodes.name.clone());
        self.tasks.spawn(tunnel::serve(context.clone(), self.nodes.keys().cloned().collect()));
        let Some(node) = self.nodes.get(&name).filter(|_| machine.runs_programs()) else { return };
        if agent.network.is_none() {
            self.tasks.spawn(proxy::run(context.client.clone(), name.clone(), machine.clone()));
        }
        let (runtime, volumes, node) =
            (agent.runtime.clone(), context.volumes.clone(), node.node.subscribe());
        self.tasks.spawn(async move { runtime.run_background_tasks().await });
        self.tasks.spawn(async move { volumes.run(name, node).await });
        self.tasks.spawn(eviction::run(context.clone(), agent.eviction.clone()));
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
        self.admit_deferred_resizes();
    }

    fn update_pod(&mut self, pod: Arc<Pod>) {
        if let Some(worker) = self.context.pods.lock().get(&pod.metadata.uid) {
            worker.update(self.allocations.update(pod, &self.context.runtime.machine().capacity));
            return;
        }
        if let Some(returned) = self.cleaning_up.get_mut(&pod.metadata.uid) {
            *returned = Some(pod);
        } else if self.nodes.contains_key(&pod.spec.node_name) {
            let rejection = self.allocate(&pod, false).err();
            let pod = self.allocations.update(pod, &self.context.runtime.machine().capacity);
            self.start_worker(pod, None, rejection);
        }
    }

    fn admit_deferred_resizes(&mut self) {
        while let Some(pod) = self.allocations.admit_deferred(&self.context.runtime.machine().capacity) {
            if let Some(worker) = self.context.pods.lock().get(&pod.metadata.uid) {
                worker.update(pod);
            }
        }
    }

    /// Sets a pod's resources aside. Only a new pod can be rejected.
    fn allocate(&mut self, pod: &Pod, is_recovered: bool) -> Result<(), Failure> {
        if self.context.runtime.machine().runs_programs() {
            let is_terminated = pod.status.is_finished() || pod.metadata.is_deleting();
            if !is_recovered && pod.status.start_time.is_none() && !is_terminated {
                self.admit(pod)?;
            }
            self.allocations.add(pod);
        }
        Ok(())
    }

    fn start_worker(&mut self, pod: Arc<Pod>, recovered: Option<RecoveredPod>, rejection: Option<Failure>) {
        let uid = pod.metadata.uid.clone();
        let (worker, handle) = Worker::new(self.context.clone(), pod, recovered);
        if let Some(failure) = rejection {
            handle.force_failure(ForcedFailure::rejection(failure));
        }
        self.context.pods.lock().insert(uid.clone(), handle);
        self.workers.spawn(worker.run().map(|()| uid));
    }

    fn admit(&self, pod: &Pod) -> Result<(), Failure> {
        let runtime = &self.context.runtime;
        admission::check_os(pod)?;
        runtime.admit(&pod.sandbox_spec(self.context.domain()), &pod.container_specs())?;
        let node = self.nodes.get(&pod.spec.node_name).and_then(|it| it.node.borrow().clone());
        self.allocations.check_fit(&pod.spec.view(), node.as_deref(), &runtime.machine().capacity)
    }

    fn forget_pod(&mut self, uid: &Uid) {
        if self.context.pods.lock().remove(uid).is_some() || self.cleaning_up.contains_key(uid) {
            self.cleaning_up.insert(uid.clone(), None);
        }
        self.allocations.remove(uid);
    }

    fn worker_ended(&mut self, uid: &Uid) {
        if let Some(returned) = self.cleaning_up.remove(uid).flatten() {
            self.update_pod(returned);
        }
    }
}

fn new_state<K: Kind>(change: &AnyChange) -> Option<Arc<K>> {
    let object: Arc<dyn Object> = change.new.clone()?;
    (object as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// Enough of a pod that was removed while no agent ran to have its containers stopped.
fn placeholder_pod(orphan: &RecoveredPod) -> Pod {
    let names = orphan.runs.iter().map(|run| &run.id.container).unique();
    let containers = names.map(|name| Container { name: name.clone(), ..Container::default() }).collect();
    Pod {
        metadata: Meta { uid: orphan.uid.clone(), ..Meta::named(&orphan.key) },
        spec: PodSpec { containers, ..PodSpec::default() },
        ..Pod::default()
    }
}
