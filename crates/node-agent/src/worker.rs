//! One task for each pod: it plans, begins the operations and folds their outcomes into what it has
//! observed. It never waits for an operation, so a slow probe, pull or API server delays nothing else.

mod operations;
mod report;

use std::{mem, sync::Arc};

use flyball_api::{ApiError, SmolStr};
use flyball_client::Backoff;
use flyball_control_loop::{Note, Subject};
use futures::{
    FutureExt, StreamExt,
    channel::mpsc::{self, UnboundedReceiver, UnboundedSender},
    future::BoxFuture,
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use tokio::{
    sync::{Mutex, watch},
    time::Duration,
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use self::report::Reporter;
use crate::{
    context::{Context, WRITE_RETRY},
    image,
    plan::{self, Expulsion, Observed, Operation, Vitals, Volumes},
    pod::{Hindrance, Pod, Role},
    probe::{Finding, Prober},
    runtime::{Exit, Recovered, Run, Sandbox, streams::alongside},
    supplies::{self, Supplies},
};

const START_RETRY: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };

pub struct Worker {
    context: Arc<Context>,
    pod: Arc<Pod>,
    updates: watch::Receiver<Arc<Pod>>,
    /// As the watch last showed it.
    watched: Arc<Pod>,
    observed: Observed,
    reporter: Reporter,
    /// While programs can run in the sandbox.
    supplies: Option<Arc<Supplies>>,
    /// Held by whatever is making or releasing the volumes.
    volume_work: Arc<Mutex<()>>,
    is_releasing: bool,
    activities: FuturesUnordered<BoxFuture<'static, ()>>,
    /// For each container: cancelled when its run exits.
    lifetimes: Vec<CancellationToken>,
    /// Cancelled when the pod begins to end.
    ending: CancellationToken,
    outbox: UnboundedSender<Outcome>,
    inbox: UnboundedReceiver<Outcome>,
}

/// Dropping it tells the worker that its pod is gone.
pub struct Handle {
    pod: watch::Sender<Arc<Pod>>,
    outbox: UnboundedSender<Outcome>,
}

impl Handle {
    pub fn pod(&self) -> Arc<Pod> {
        self.pod.borrow().clone()
    }

    pub fn update(&self, pod: Arc<Pod>) {
        self.pod.send_replace(pod);
    }

    /// Fails the pod, with no grace period.
    pub fn expel(&self, expulsion: Expulsion) {
        // The worker outlives its handle.
        let _ = self.outbox.unbounded_send(Outcome::Expelled(expulsion));
    }
}

/// A `usize` is a container's index.
enum Outcome {
    Expelled(Expulsion),
    SandboxRun(Result<Sandbox, Hindrance>),
    SandboxDied,
    NodeChanged,
    Noted(usize, Note),
    Supplies(supplies::News),
    Started(usize, Result<Run, Hindrance>),
    Found { index: usize, attempt: u32, finding: Finding },
    Exited(usize, Exit),
    Reported(Box<report::Receipt>),
    DeletionFailed(ApiError),
}

impl Worker {
    pub fn new(context: Arc<Context>, pod: Arc<Pod>, recovered: Option<Recovered>) -> (Self, Handle) {
        let ((sender, updates), (outbox, inbox)) = (watch::channel(pod.clone()), mpsc::unbounded());
        let handle = Handle { pod: sender, outbox: outbox.clone() };
        let worker = Self {
            observed: Observed::new(&pod, recovered, context.clock.now()),
            lifetimes: pod.containers().map(|_| CancellationToken::new()).collect(),
            ending: CancellationToken::new(),
            watched: pod.clone(),
            reporter: Reporter::default(),
            supplies: None,
            volume_work: Arc::default(),
            is_releasing: false,
            activities: FuturesUnordered::new(),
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
        self.catch_up();
        self.watch_sandbox();
        self.furnish();
        (0..self.lifetimes.len()).for_each(|index| self.supervise(index));
        loop {
            let now = self.context.clock.now();
            self.observed.clamp_to(now);
            self.release_when_over();
            let plan = plan::plan(&self.pod, &self.observed, now);
            match plan.operations[..] {
                [] => {
                    let report_at = self.report(now);
                    self.wait(plan.wake.into_iter().chain(report_at).min()).await;
                }
                [Operation::Forget] => return Box::pin(self.forget()).await,
                _ => plan.operations.into_iter().for_each(|operation| self.perform(operation, now)),
            }
        }
    }

    /// Until there is news, or the time to wake.
    async fn wait(&mut self, wake: Option<Timestamp>) {
        loop {
            tokio::select! {
                biased;
                Some(()) = self.activities.next() => continue,
                Some(outcome) = self.inbox.next() => self.absorb(outcome),
                changed = self.updates.changed(), if !self.observed.gone => self.observed.gone = changed.is_err(),
                () = self.context.sleep_until(wake) => {}
            }
            break;
        }
        self.catch_up();
    }

    fn catch_up(&mut self) {
        while let Some(Some(outcome)) = self.inbox.next().now_or_never() {
            self.absorb(outcome);
        }
        let latest = self.updates.borrow_and_update().clone();
        let (revision, earlier) = (latest.metadata.revision, mem::replace(&mut self.watched, latest.clone()));
        // The watch may trail the answer to a write. If it starts over, the store may have lost that write.
        let is_relisted = !Arc::ptr_eq(&latest, &earlier) && revision <= earlier.metadata.revision;
        if is_relisted || revision > self.pod.metadata.revision {
            // The pod's deletion is among the writes that can be lost. One that holds leaves no grace period.
            if latest.metadata.deletion_grace_period_seconds != Some(0) {
                self.observed.deletion = Default::default();
            }
            self.update(latest);
        } else if revision == self.pod.metadata.revision {
            // So that the worker and the watch share one copy.
            self.pod = latest;
        }
    }

    fn update(&mut self, pod: Arc<Pod>) {
        let images = pod.containers().zip(self.pod.containers());
        for ((new, old), container) in images.zip(&mut self.observed.containers) {
            if new.image != old.image {
                container.effort.setback = None;
            }
        }
        self.observed.extend_to(&pod);
        self.lifetimes.resize_with(self.observed.containers.len(), CancellationToken::new);
        self.pod = pod;
    }

    fn absorb(&mut self, outcome: Outcome) {
        let now = self.context.clock.now();
        match outcome {
            Outcome::Expelled(expulsion) => {
                self.note(None, Note::warning(expulsion.event_reason(), &expulsion.message));
                self.observed.expulsion = Some(expulsion.into());
            }
            Outcome::SandboxRun(Ok(mut sandbox)) => {
                for caveat in sandbox.caveats.drain(..) {
                    self.note(None, Note::warning("NeedsCriRuntime", caveat));
                }
                (self.observed.sandbox, self.observed.sandbox_effort) = (Some(sandbox), Default::default());
                self.watch_sandbox();
                self.furnish();
            }
            Outcome::SandboxRun(Err(_)) if self.observed.ending.is_some() => {
                self.observed.sandbox_effort.underway = false;
            }
            Outcome::SandboxRun(Err(hindrance)) => {
                self.note(None, Note::warning("FailedCreatePodSandBox", &hindrance.message));
                self.observed.sandbox_effort.fail(hindrance, START_RETRY, now);
                let mut conditions = self.context.conditions.subscribe();
                self.spawn_until_ending(async move {
                    conditions.changed().await.ok().map(|()| Outcome::NodeChanged)
                });
            }
            Outcome::NodeChanged => self.observed.sandbox_effort.hasten(),
            Outcome::SandboxDied => {
                self.note(
                    None,
                    Note::normal("SandboxChanged", "The pod's sandbox has died, and will be replaced"),
                );
                self.observed.sandbox_is_dead = true;
            }
            Outcome::Noted(index, note) => self.note(Some(index), note),
            Outcome::Supplies(news) => self.absorb_supplies(news),
            Outcome::Started(index, Ok(run)) => self.absorb_start(index, run),
            Outcome::Started(index, Err(_)) if self.observed.ending.is_some() => {
                self.observed.containers[index].effort.underway = false;
            }
            Outcome::Started(index, Err(hindrance)) => {
                self.note(Some(index), Note::warning(image::event_reason(&hindrance), &hindrance.message));
                let retry =
                    if hindrance.reason == image::PULL_FAILED { image::PULL_RETRY } else { START_RETRY };
                self.observed.containers[index].effort.fail(hindrance, retry, now);
            }
            Outcome::Found { index, attempt, finding } => self.absorb_finding(index, attempt, finding),
            Outcome::Exited(index, exit) => {
                debug!(pod = %self.pod.metadata.key(), container = %self.name(index), code = exit.code, "exited");
                self.lifetimes[index].cancel();
                if let Some(run) = &mut self.observed.containers[index].run {
                    run.exit = Some(exit);
                }
            }
            Outcome::Reported(receipt) => self.absorb_receipt(*receipt, now),
            Outcome::DeletionFailed(error) => {
                warn!(pod = %self.pod.metadata.key(), %error, "cannot delete");
                self.observed.deletion.fail(Hindrance::default(), WRITE_RETRY, now);
            }
        }
    }

    fn absorb_supplies(&mut self, news: supplies::News) {
        match news {
            supplies::News::Mounted => self.observed.volumes = Volumes::Ready,
            // What a pod mounts may be deleted together with it.
            supplies::News::MountFailed(_) if self.observed.ending.is_some() => {}
            supplies::News::MountFailed(message) => {
                self.note(None, Note::warning("FailedMount", &message));
                if self.observed.volumes != Volumes::Ready {
                    self.observed.volumes = Volumes::Hindered(message);
                }
            }
            supplies::News::SourceChanged => {
                self.observed.containers.iter_mut().for_each(|container| container.effort.hasten());
            }
        }
    }

    fn absorb_start(&mut self, index: usize, run: Run) {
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
        container.succeed_with(run);
        container.vitals = if self.supplies.is_some() {
            Vitals::at_start(self.pod.container(index))
        } else {
            Vitals::HEALTHY
        };
        self.lifetimes[index] = CancellationToken::new();
        self.supervise(index);
    }

    fn absorb_finding(&mut self, index: usize, attempt: u32, finding: Finding) {
        let container = &mut self.observed.containers[index];
        if !container.run.as_ref().is_some_and(|run| run.is_running() && run.id.attempt == attempt) {
            return;
        }
        match finding {
            Finding::Started => container.vitals.started = true,
            Finding::Ready(ready) => container.vitals.ready = ready,
            Finding::Faulty(fault) => container.vitals.fault = Some(fault),
            Finding::PreStopDone => container.finish_hook(),
            // A program that was told to stop is expected to fail its probes.
            Finding::ProbeFailed(_) if container.stop.is_some() => {}
            // A container that is told to stop may well stop answering.
            Finding::ProbeFailed(_) if self.pod.metadata.is_deleting() => {}
            Finding::ProbeFailed(message) => self.note(Some(index), Note::warning("Unhealthy", message)),
            Finding::Warning(reason, message) => self.note(Some(index), Note::warning(reason, message)),
        }
    }

    fn watch_sandbox(&self) {
        if self.observed.sandbox.is_some() && self.context.runtime.machine().isolates {
            let (runtime, pod) = (self.context.runtime.clone(), self.pod.metadata.uid.clone());
            self.spawn_until_ending(async move {
                runtime.wait_sandbox(&pod).map(|()| Some(Outcome::SandboxDied)).await
            });
        }
    }

    /// Begins to keep the volumes of the sandbox, if there is one.
    fn furnish(&mut self) {
        let Some(sandbox) = self.observed.sandbox.as_ref().filter(|_| !self.observed.gone) else { return };
        let Some(folder) = sandbox.folder.clone() else {
            self.observed.volumes = Volumes::Ready;
            return;
        };
        let supplies = Arc::new(Supplies::new(self.context.clone(), sandbox.address, folder));
        let (updates, tell) = (self.updates.clone(), self.teller(Outcome::Supplies));
        self.supplies = Some(supplies.clone());
        let turn = self.volume_work.clone().lock_owned();
        let keep = async move {
            let _turn = turn.await;
            supplies.keep(updates, tell).await;
        };
        self.activities.push(keep.boxed());
    }

    /// Begins to watch and probe the container's run, if it is running.
    fn supervise(&mut self, index: usize) {
        let container = &self.observed.containers[index];
        let Some(run) = container.run.as_ref().filter(|run| run.is_running()) else { return };
        let (runtime, id, vitals) = (self.context.runtime.clone(), run.id.clone(), container.vitals);
        self.spawn(async move { Some(Outcome::Exited(index, runtime.wait_container(&id).await)) });
        let Some(prober) = self.prober(index) else { return };
        let (runtime, run, attempt) = (self.context.runtime.clone(), run.id.clone(), run.id.attempt);
        let tell = self.teller(move |finding| Outcome::Found { index, attempt, finding });
        // A dead process leaves its Services, and is probed no further, without waiting for the runtime to
        // clean up after it.
        self.spawn_during_run(index, async move {
            alongside(runtime.wait_process(&run), prober.supervise(vitals)).await;
            tell(Finding::Ready(false));
        });
    }

    /// Only a real program can be probed.
    fn prober(&self, index: usize) -> Option<Prober> {
        let run = self.observed.containers[index].run.as_ref().filter(|_| self.supplies.is_some())?;
        let attempt = run.id.attempt;
        Some(Prober {
            runtime: self.context.runtime.clone(),
            container: self.pod.container(index).clone(),
            address: self.observed.sandbox.as_ref()?.address,
            run: run.id.clone(),
            age: self.context.clock.now().duration_since(run.started_at).try_into().unwrap_or_default(),
            tell: Box::new(self.teller(move |finding| Outcome::Found { index, attempt, finding })),
        })
    }

    fn spawn(&self, activity: impl Future<Output = Option<Outcome>> + Send + 'static) {
        let tell = self.teller(|outcome| outcome);
        self.activities.push(activity.map(move |outcome| outcome.into_iter().for_each(tell)).boxed());
    }

    fn spawn_until_ending(&self, activity: impl Future<Output = Option<Outcome>> + Send + 'static) {
        self.spawn(self.ending.clone().run_until_cancelled_owned(activity).map(Option::flatten));
    }

    fn spawn_during_run(&self, index: usize, activity: impl Future<Output = ()> + Send + 'static) {
        self.activities
            .push(self.lifetimes[index].clone().run_until_cancelled_owned(activity).map(drop).boxed());
    }

    fn teller<T, F: Fn(T) -> Outcome>(&self, wrap: F) -> impl Fn(T) + use<T, F> {
        let outbox = self.outbox.clone();
        // The inbox lives as long as the activities that write to it.
        move |news| drop(outbox.unbounded_send(wrap(news)))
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
        self.context.record(&Subject { field_path, ..Subject::of(&*self.pod) }, note);
    }
}
