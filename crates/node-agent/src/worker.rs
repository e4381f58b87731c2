//! One task for each pod. It plans, starts the operations, and records their outcomes in [`Observed`]. It never
//! waits for an operation, so a slow probe, pull or API server delays nothing else.

mod operations;
mod report;
mod resize;

use std::{cmp::Ordering, net::IpAddr, sync::Arc};

use flyball_api::{ApiError, SmolStr, kinds::Requirements};
use flyball_client::Backoff;
use flyball_control_loop::{Note, Subject};
use flyball_node::{
    client::WRITE_RETRY,
    clock::{Now, sleep_until},
    objects::ObjectReader,
    pod::{Pod, Role},
};
use flyball_node_volumes::{PodVolumes, VolumeEvent};
use flyball_runtime::{Exit, Failure, RecoveredPod, Run, Sandbox, streams::with_background};
use futures::{
    FutureExt, StreamExt,
    channel::mpsc::{self, UnboundedReceiver, UnboundedSender},
    future::BoxFuture,
    stream::FuturesUnordered,
};
use tokio::{
    sync::{Mutex, oneshot, watch},
    time::{Duration, Instant},
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use self::report::StatusReporter;
pub use self::resize::fit_sandbox;
use crate::{
    context::Context,
    image,
    plan::{self, ForcedFailure, Health, Observed, Operation, Volumes},
    probe::{ProbeResult, Prober},
};

const START_RETRY: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };

pub struct Worker {
    context: Arc<Context>,
    pod: Arc<Pod>,
    updates: watch::Receiver<Arc<Pod>>,

    observed: Observed,
    reporter: StatusReporter,
    /// Set while the pod has a sandbox in which programs really run.
    volumes: Option<Arc<PodVolumes>>,
    /// Held by whatever is making or releasing the volumes.
    volume_lock: Arc<Mutex<()>>,
    is_releasing: bool,
    tasks: FuturesUnordered<BoxFuture<'static, ()>>,
    /// For each container: cancelled when its run exits.
    run_tokens: Vec<CancellationToken>,
    /// Cancelled when the pod begins to end.
    termination: CancellationToken,
    outbox: UnboundedSender<Outcome>,
    inbox: UnboundedReceiver<Outcome>,
}

/// Dropping it tells the worker that its pod is gone.
pub struct WorkerHandle {
    pod: watch::Sender<Arc<Pod>>,
    outbox: UnboundedSender<Outcome>,
}

impl WorkerHandle {
    pub fn pod(&self) -> Arc<Pod> {
        self.pod.borrow().clone()
    }

    pub fn update(&self, pod: Arc<Pod>) {
        self.pod.send_replace(pod);
    }

    /// Says that the watch has started over, and that the pod last given to [`update`](Self::update) is from it.
    pub fn relisted(&self) {
        let _ = self.outbox.unbounded_send(Outcome::Relisted);
    }

    /// The address of the pod's sandbox, if one runs. The pod's status may be stale, and others can write it.
    pub fn address(&self) -> impl Future<Output = Option<IpAddr>> + use<> {
        let (answer, address) = oneshot::channel();
        let _ = self.outbox.unbounded_send(Outcome::AddressWanted(answer));
        address.map(Result::ok)
    }

    /// Fails the pod, with no grace period.
    pub fn force_failure(&self, forced_failure: ForcedFailure) {
        // The worker outlives its handle.
        let _ = self.outbox.unbounded_send(Outcome::ForcedToFail(forced_failure));
    }
}

/// A `usize` is a container's index.
enum Outcome {
    Relisted,
    AddressWanted(oneshot::Sender<IpAddr>),
    ForcedToFail(ForcedFailure),
    SandboxRun(Result<Sandbox, Failure>),
    SandboxDied,
    NodeChanged,
    Event(usize, Note),
    Volumes(VolumeEvent),
    Started(usize, Result<Run, Failure>),
    ContainerResized(usize, Requirements),
    Resized(Result<(), Failure>),
    Probed { index: usize, attempt: u32, result: ProbeResult },
    Exited(usize, Exit),
    Reported(Box<report::StatusWrite>),
    DeletionFailed(ApiError),
}

impl Worker {
    pub fn new(
        context: Arc<Context>,
        pod: Arc<Pod>,
        recovered: Option<RecoveredPod>,
    ) -> (Self, WorkerHandle) {
        let ((sender, updates), (outbox, inbox)) = (watch::channel(pod.clone()), mpsc::unbounded());
        let handle = WorkerHandle { pod: sender, outbox: outbox.clone() };
        let worker = Self {
            observed: Observed::new(&pod, recovered, Now::read(&context.clock)),
            run_tokens: pod.containers().map(|_| CancellationToken::new()).collect(),
            termination: CancellationToken::new(),

            reporter: StatusReporter::default(),
            volumes: None,
            volume_lock: Arc::default(),
            is_releasing: false,
            tasks: FuturesUnordered::new(),
            context,
            pod,
            updates,
            outbox,
            inbox,
        };
        (worker, handle)
    }

    /// Returns when the pod is gone from both the API and the node.
    pub async fn run(mut self) {
        self.observed.gone = self.updates.has_changed().is_err();
        self.apply_updates();
        self.watch_sandbox();
        self.start_volumes();
        (0..self.run_tokens.len()).for_each(|index| self.supervise(index));
        loop {
            let now = Now::read(&self.context.clock);
            self.release_if_terminated();
            let plan = plan::plan(&self.pod, &self.observed, now.instant);
            match plan.operations[..] {
                [] => {
                    let report_at = self.report(now);
                    self.wait(plan.wake.into_iter().chain(report_at).min()).await;
                }
                [Operation::Forget] => return Box::pin(self.forget()).await,
                _ => plan.operations.into_iter().for_each(|operation| self.perform(operation, now.instant)),
            }
        }
    }

    /// Waits for an outcome, a change of the pod, or `wake`.
    async fn wait(&mut self, wake: Option<Instant>) {
        loop {
            tokio::select! {
                biased;
                Some(()) = self.tasks.next() => continue,
                Some(outcome) = self.inbox.next() => self.handle(outcome),
                changed = self.updates.changed(), if !self.observed.gone => self.observed.gone = changed.is_err(),
                () = sleep_until(wake) => {}
            }
            break;
        }
        self.apply_updates();
    }

    fn apply_updates(&mut self) {
        while let Some(Some(outcome)) = self.inbox.next().now_or_never() {
            self.handle(outcome);
        }
        let latest = self.updates.borrow_and_update().clone();
        // The watch may be behind the answer to this worker's own write.
        match latest.metadata.revision.cmp(&self.pod.metadata.revision) {
            Ordering::Greater => self.accept_from_watch(latest),
            // The worker and the watch then share one copy, which may have had a deferred resize admitted.
            Ordering::Equal => self.pod = latest,
            Ordering::Less => {}
        }
    }

    fn accept_from_watch(&mut self, pod: Arc<Pod>) {
        // A store that is put back can lose the pod's deletion. A deletion that took effect leaves no grace period.
        if pod.metadata.deletion_grace_period_seconds != Some(0) {
            self.observed.deletion = Default::default();
        }
        self.update(pod);
    }

    fn update(&mut self, pod: Arc<Pod>) {
        let images = pod.containers().zip(self.pod.containers());
        for ((new, old), container) in images.zip(&mut self.observed.containers) {
            if new.image != old.image {
                container.progress.failed_try = None;
            }
        }
        self.follow_resize(&pod);
        self.observed.extend_to(&pod);
        self.run_tokens.resize_with(self.observed.containers.len(), CancellationToken::new);
        self.pod = pod;
    }

    fn handle(&mut self, outcome: Outcome) {
        let now = Now::read(&self.context.clock);
        match outcome {
            // The store may have lost this worker's writes, so the listed pod counts even if it is older.
            Outcome::Relisted => {
                let listed = self.updates.borrow_and_update().clone();
                self.accept_from_watch(listed);
            }
            Outcome::AddressWanted(answer) => {
                if let Some(sandbox) =
                    self.observed.sandbox.as_ref().filter(|_| !self.observed.sandbox_is_dead)
                {
                    let _ = answer.send(sandbox.address);
                }
            }
            Outcome::ForcedToFail(forced_failure) => {
                self.note(None, Note::warning(forced_failure.event_reason(), &forced_failure.message));
                self.observed.forced_failure = Some(forced_failure.into());
            }
            Outcome::SandboxRun(Ok(sandbox)) => {
                self.warn_of_caveats();
                (self.observed.sandbox, self.observed.sandbox_progress) = (Some(sandbox), Default::default());
                self.watch_sandbox();
                self.start_volumes();
            }
            Outcome::SandboxRun(Err(_)) if self.observed.termination.is_some() => {
                self.observed.sandbox_progress.in_flight = false;
            }
            Outcome::SandboxRun(Err(failure)) => {
                self.note(None, Note::warning("FailedCreatePodSandBox", &failure.message));
                self.observed.sandbox_progress.fail(failure, START_RETRY, now.instant);
                let mut conditions = self.context.conditions.subscribe();
                self.spawn_until_terminating(async move {
                    conditions.changed().await.ok().map(|()| Outcome::NodeChanged)
                });
            }
            Outcome::NodeChanged => self.observed.sandbox_progress.retry_now(),
            Outcome::SandboxDied => {
                self.note(
                    None,
                    Note::normal("SandboxChanged", "The pod's sandbox has died, and will be replaced"),
                );
                self.observed.sandbox_is_dead = true;
            }
            Outcome::Event(index, note) => self.note(Some(index), note),
            Outcome::Volumes(event) => self.on_volume_event(event),
            Outcome::Started(index, Ok(run)) => self.on_start(index, run, now),
            Outcome::Started(index, Err(_)) if self.observed.termination.is_some() => {
                self.observed.containers[index].progress.in_flight = false;
            }
            Outcome::Started(index, Err(failure)) => {
                self.note(Some(index), Note::warning(image::event_reason(&failure), &failure.message));
                let retry =
                    if failure.reason == image::PULL_FAILED { image::PULL_RETRY } else { START_RETRY };
                self.observed.containers[index].progress.fail(failure, retry, now.instant);
            }
            Outcome::ContainerResized(index, resources) => {
                self.observed.containers[index].record_resize(resources)
            }
            Outcome::Resized(result) => self.on_resized(result, now.instant),
            Outcome::Probed { index, attempt, result } => self.on_probe_result(index, attempt, result),
            Outcome::Exited(index, exit) => {
                debug!(pod = %self.pod.metadata.key(), container = %self.name(index), code = exit.code, "exited");
                self.run_tokens[index].cancel();
                self.observed.containers[index].record_exit(exit, now);
            }
            Outcome::Reported(write) => self.on_status_written(*write, now.instant),
            Outcome::DeletionFailed(error) => {
                warn!(pod = %self.pod.metadata.key(), %error, "cannot delete");
                self.observed.deletion.fail(Failure::default(), WRITE_RETRY, now.instant);
            }
        }
    }

    fn on_volume_event(&mut self, event: VolumeEvent) {
        match event {
            VolumeEvent::Mounted => self.observed.volumes = Volumes::Ready,
            // What a pod mounts may be deleted together with it.
            VolumeEvent::MountFailed(_) if self.observed.termination.is_some() => {}
            VolumeEvent::MountFailed(message) => {
                self.note(None, Note::warning("FailedMount", &message));
                if self.observed.volumes != Volumes::Ready {
                    self.observed.volumes = Volumes::Failed(message);
                }
            }
            VolumeEvent::ObjectChanged => {
                self.observed.containers.iter_mut().for_each(|container| container.progress.retry_now());
            }
        }
    }

    fn on_start(&mut self, index: usize, run: Run, now: Now) {
        if self.context.runtime.machine().isolates {
            self.note(
                Some(index),
                Note::normal("Created", format!("Created container: {}", self.name(index))),
            );
        }
        let note = match run.exit.as_ref().filter(|exit| exit.reason == "StartError") {
            Some(exit) => Note::warning("Failed", &exit.message),
            None => Note::normal("Started", format!("Started container {}", self.name(index))),
        };
        self.note(Some(index), note);
        let container = &mut self.observed.containers[index];
        container.record_start(run, now);
        container.health = if self.volumes.is_some() {
            Health::at_start(self.pod.container(index))
        } else {
            Health::HEALTHY
        };
        self.run_tokens[index] = CancellationToken::new();
        self.supervise(index);
    }

    fn on_probe_result(&mut self, index: usize, attempt: u32, result: ProbeResult) {
        let container = &mut self.observed.containers[index];
        if !container.run.as_ref().is_some_and(|run| run.is_running() && run.id.attempt == attempt) {
            return;
        }
        match result {
            ProbeResult::Started => container.health.started = true,
            ProbeResult::Ready(ready) => container.health.ready = ready,
            ProbeResult::Unhealthy(stop_reason) => container.health.stop_reason = Some(stop_reason),
            ProbeResult::PreStopDone => container.finish_hook(),
            // A program that was told to stop is expected to fail its probes.
            ProbeResult::ProbeFailed(_) if container.stop.is_some() => {}
            // A container that is told to stop may well stop answering.
            ProbeResult::ProbeFailed(_) if self.pod.metadata.is_deleting() => {}
            ProbeResult::ProbeFailed(message) => self.note(Some(index), Note::warning("Unhealthy", message)),
            ProbeResult::Warning(reason, message) => self.note(Some(index), Note::warning(reason, message)),
        }
    }

    fn warn_of_caveats(&self) {
        let (context, pod) = (&self.context, &self.pod);
        if context.runtime.machine().runs_programs() {
            let caveats =
                context.runtime.caveats(&pod.sandbox_spec(context.domain()), &pod.container_specs());
            for caveat in caveats.into_iter().chain(context.volumes.caveats(pod)) {
                self.note(None, Note::warning(Failure::NEEDS_CRI, caveat));
            }
        }
    }

    fn watch_sandbox(&self) {
        if self.observed.sandbox.is_some() && self.context.runtime.machine().isolates {
            let (runtime, pod) = (self.context.runtime.clone(), self.pod.metadata.uid.clone());
            self.spawn_until_terminating(async move {
                runtime.wait_sandbox(&pod).map(|()| Some(Outcome::SandboxDied)).await
            });
        }
    }

    /// Starts to prepare and refresh the volumes of the sandbox, if there is one.
    fn start_volumes(&mut self) {
        let Some(sandbox) = self.observed.sandbox.as_ref().filter(|_| !self.observed.gone) else { return };
        let Some(folder) = sandbox.folder.clone() else {
            self.observed.volumes = Volumes::Ready;
            return;
        };
        let objects = ObjectReader::new(self.context.objects.clone());
        let volumes =
            Arc::new(PodVolumes::new(self.context.volumes.clone(), objects, sandbox.address, folder));
        let (updates, notify) = (self.updates.clone(), self.notifier(Outcome::Volumes));
        self.volumes = Some(volumes.clone());
        let lock = self.volume_lock.clone().lock_owned();
        let keep = async move {
            let _lock = lock.await;
            volumes.run(updates, notify).await;
        };
        self.tasks.push(keep.boxed());
    }

    /// Begins to watch and probe the container's run, if it is running.
    fn supervise(&mut self, index: usize) {
        let container = &self.observed.containers[index];
        let Some(run) = container.run.as_ref().filter(|run| run.is_running()) else { return };
        let (runtime, id, health) = (self.context.runtime.clone(), run.id.clone(), container.health);
        self.spawn(async move { Some(Outcome::Exited(index, runtime.wait_container(&id).await)) });
        let Some(prober) = self.prober(index) else { return };
        let (runtime, run, attempt) = (self.context.runtime.clone(), run.id.clone(), run.id.attempt);
        let notify = self.notifier(move |result| Outcome::Probed { index, attempt, result });
        // A dead process leaves its Services, and is probed no further, without waiting for the runtime to
        // clean up after it.
        self.spawn_during_run(index, async move {
            with_background(runtime.wait_process(&run), prober.supervise(health)).await;
            notify(ProbeResult::Ready(false));
        });
    }

    /// Only a real program can be probed.
    fn prober(&self, index: usize) -> Option<Prober> {
        let run = self.observed.containers[index].run.as_ref().filter(|_| self.volumes.is_some())?;
        let attempt = run.id.attempt;
        Some(Prober {
            runtime: self.context.runtime.clone(),
            container: self.pod.container(index).clone(),
            address: self.observed.sandbox.as_ref()?.address,
            run: run.id.clone(),
            age: self.observed.containers[index].times?.started.elapsed(),
            notify: Box::new(self.notifier(move |result| Outcome::Probed { index, attempt, result })),
        })
    }

    fn spawn(&self, task: impl Future<Output = Option<Outcome>> + Send + 'static) {
        let notify = self.notifier(|outcome| outcome);
        self.tasks.push(task.map(move |outcome| outcome.into_iter().for_each(notify)).boxed());
    }

    fn spawn_until_terminating(&self, task: impl Future<Output = Option<Outcome>> + Send + 'static) {
        self.spawn(self.termination.clone().run_until_cancelled_owned(task).map(Option::flatten));
    }

    fn spawn_during_run(&self, index: usize, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.push(self.run_tokens[index].clone().run_until_cancelled_owned(task).map(drop).boxed());
    }

    fn notifier<T, F: Fn(T) -> Outcome>(&self, wrap: F) -> impl Fn(T) + use<T, F> {
        let outbox = self.outbox.clone();
        // The inbox lives as long as the tasks that write to it.
        move |event| drop(outbox.unbounded_send(wrap(event)))
    }

    fn name(&self, index: usize) -> &SmolStr {
        &self.pod.container(index).name
    }

    fn note(&self, container: Option<usize>, note: Note) {
        let field_path = container.map(|index| {
            let list = match self.pod.role(index) {
                Role::Init | Role::Sidecar => "initContainers",
                Role::Main => "containers",
                Role::Ephemeral => "ephemeralContainers",
            };
            format!("spec.{list}{{{}}}", self.name(index))
        });
        self.context.client.record(&Subject { field_path, ..Subject::of(&*self.pod) }, note);
    }
}
