//! All that the agent knows about a pod beyond what the API says.

use std::net::IpAddr;

use flyball_api::{SmolStr, intern, kinds::Requirements};
use flyball_client::Backoff;
use flyball_node::{
    clock::Now,
    pod::{Container, Pod, PodStatus},
};
use flyball_runtime::{Exit, Failure, RecoveredPod, Run, Sandbox};
use jiff::Timestamp;
use tokio::time::Instant;

use super::Operation;
use crate::image;

#[derive(Clone, Debug)]
pub struct Observed {
    /// When a node first accepted the pod.
    pub started_at: Timestamp,
    /// The same moment, from which `activeDeadlineSeconds` counts.
    pub started: Instant,
    pub sandbox: Option<Sandbox>,
    pub sandbox_progress: Progress,
    pub sandbox_is_dead: bool,
    /// The address of the sandbox that was stopped.
    pub last_address: Option<IpAddr>,
    pub volumes: Volumes,
    /// In the order of [`Pod::containers`].
    pub containers: Vec<ObservedContainer>,
    pub resize: Progress,
    pub forced_failure: Option<Box<ForcedFailure>>,
    pub termination: Option<Termination>,
    pub deletion: Progress,
    /// The API no longer has the pod.
    pub gone: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Volumes {
    Preparing,
    Failed(String),
    Ready,
}

#[derive(Clone, Debug, Default)]
pub struct ObservedContainer {
    /// The latest run.
    pub run: Option<Run>,
    /// Set whenever `run` is.
    pub times: Option<RunTimes>,
    pub previous: Option<Box<Run>>,
    /// The latest run was in a sandbox that has been lost, together with whatever that run prepared there.
    pub is_from_lost_sandbox: bool,
    /// The progress of starting the next run.
    pub progress: Progress,
    pub backing_off: bool,
    pub health: Health,
    pub stop: Option<Stop>,
}

/// When a run started and exited, by the clock that cannot be set.
#[derive(Clone, Copy, Debug)]
pub struct RunTimes {
    pub started: Instant,
    pub exited: Option<Instant>,
}

impl RunTimes {
    fn of(run: &Run, now: Now) -> Self {
        let exited = run.exit.as_ref().map(|exit| now.instant_of(exit.finished_at));
        Self { started: now.instant_of(run.started_at), exited }
    }
}

/// What hooks and probes have found out about a run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Health {
    /// The postStart hook and the startup probe have passed.
    pub started: bool,
    pub ready: bool,
    pub stop_reason: Option<StopReason>,
}

impl Health {
    pub const HEALTHY: Self = Self { started: true, ready: true, stop_reason: None };

    /// A container without a hook or a probe counts as started, or as ready, at once.
    pub fn at_start(container: &Container) -> Self {
        let started = container.lifecycle.post_start.is_none() && container.startup_probe.is_none();
        Self { started, ready: container.readiness_probe.is_none(), stop_reason: None }
    }
}

/// Why a container is stopped while its pod goes on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    PostStart,
    Startup,
    Liveness,
    ImageChanged,
    /// Its `resizePolicy` asks for a restart.
    Resized,
    /// Its sandbox has died.
    SandboxLost,
}

#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub since: Instant,
    pub reason: Option<StopReason>,
    pub stage: StopStage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopStage {
    PreStopRunning,
    PreStopDone,
    Terminated { at: Instant },
    Killed,
}

#[derive(Clone, Copy, Debug)]
pub struct Termination {
    pub since: Instant,
    pub cause: TerminationCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TerminationCause {
    Finished,
    Deleted,
    DeadlineExceeded,
    ForcedToFail,
}

impl TerminationCause {
    pub const DEADLINE_REASON: &str = "DeadlineExceeded";
    pub const DEADLINE_MESSAGE: &str = "The pod outlasted its activeDeadlineSeconds";
}

/// Why the node fails the pod: it was rejected on admission, or evicted.
#[derive(Clone, Debug, PartialEq)]
pub struct ForcedFailure {
    pub reason: SmolStr,
    pub message: String,
}

impl ForcedFailure {
    pub const EVICTED: &str = "Evicted";

    pub fn rejection(Failure { reason, message }: Failure) -> Self {
        Self { reason, message: format!("Pod was rejected: {message}") }
    }

    /// The eviction that a status reports, if any.
    fn from_status(status: &PodStatus) -> Option<Self> {
        let reason = status.reason.clone().filter(|reason| reason == Self::EVICTED)?;
        Some(Self { reason, message: status.message.clone().unwrap_or_default() })
    }

    /// Otherwise the pod was rejected on admission.
    pub fn is_eviction(&self) -> bool {
        self.reason == Self::EVICTED
    }

    /// The reasons of events are a fixed set, and a resource may have any name.
    pub fn event_reason(&self) -> &'static str {
        let known = [
            Self::EVICTED,
            "NodeAffinity",
            "NodePorts",
            "OutOfcpu",
            "OutOfmemory",
            "OutOfpods",
            "PodOSNotSupported",
            "SysctlForbidden",
        ];
        known.into_iter().find(|known| self.reason == *known).unwrap_or("Rejected")
    }
}

/// Whether an operation is in flight, and how its last try failed.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub in_flight: bool,
    pub failed_try: Option<Box<FailedTry>>,
}

#[derive(Clone, Debug)]
pub struct FailedTry {
    pub failure: Failure,
    pub failures: u32,
    pub at: Instant,
    /// Unset if the next try need not wait.
    pub retry_at: Option<Instant>,
}

impl Progress {
    pub fn fail(&mut self, failure: Failure, backoff: Backoff, now: Instant) {
        let failures = self.failed_try.as_ref().map_or(0, |failed_try| failed_try.failures).saturating_add(1);
        let failed_try =
            FailedTry { failure, failures, at: now, retry_at: Some(now + backoff.after(failures)) };
        *self = Self { in_flight: false, failed_try: Some(failed_try.into()) };
    }

    /// Skips the rest of the backoff, because the cause of the failure may be gone.
    pub fn retry_now(&mut self) {
        if let Some(failed_try) = &mut self.failed_try {
            failed_try.retry_at = None;
        }
    }

    fn back_off_pull(&mut self) {
        if let Some(failed_try) = &mut self.failed_try {
            failed_try.failure = image::backing_off(&failed_try.failure);
        }
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failed_try.as_ref().map(|failed_try| &failed_try.failure)
    }
}

impl Observed {
    /// Rebuilds a pod's state from what the runtime still has, and otherwise from the pod's status.
    pub fn new(pod: &Pod, recovered: Option<RecoveredPod>, now: Now) -> Self {
        let (sandbox, runs) = recovered.map(|found| (found.sandbox, found.runs)).unwrap_or_default();
        let containers =
            pod.containers().map(|container| {
                let mut runs = runs.iter().rev().filter(|run| run.id.container == container.name).cloned();
                let status = pod.status.container(&container.name);
                let reported = status.and_then(|status| status.latest_run(&pod.metadata.uid));
                let latest_reported = reported.as_ref().map_or(0, |run| run.id.attempt);
                let Some(mut run) =
                    runs.next().filter(|run| run.is_running() || run.id.attempt >= latest_reported)
                else {
                    return ObservedContainer::lost(reported, now);
                };
                // An earlier release kept no record. Taking the spec for it means that an upgrade restarts nothing.
                run.resources.get_or_insert_with(|| {
                    let reported = status.and_then(|status| status.resources.clone());
                    reported.unwrap_or_else(|| intern(container.resources.clone()))
                });
                // Until probes say otherwise, a run stays as healthy as it was last reported.
                let health = status
                    .filter(|status| status.shows_running(run.id.attempt))
                    .map(|status| Health { started: status.started, ready: status.ready, stop_reason: None });
                let previous = runs.next().map(Box::new);
                ObservedContainer {
                    times: Some(RunTimes::of(&run, now)),
                    run: Some(run),
                    previous,
                    is_from_lost_sandbox: sandbox.is_none(),
                    health: health.unwrap_or(Health::at_start(container)),
                    ..Default::default()
                }
            });
        let started_at = pod.status.start_time.unwrap_or(now.time);
        Self {
            started_at,
            started: now.instant_of(started_at),
            containers: containers.collect(),
            sandbox,
            sandbox_progress: Progress::default(),
            sandbox_is_dead: false,
            last_address: None,
            volumes: Volumes::Preparing,
            resize: Progress::default(),
            forced_failure: ForcedFailure::from_status(&pod.status).map(Box::new),
            termination: None,
            deletion: Progress::default(),
            gone: false,
        }
    }

    /// Adds an entry for each ephemeral container that the pod has gained.
    pub fn extend_to(&mut self, pod: &Pod) {
        self.containers.resize_with(pod.containers().count(), ObservedContainer::default);
    }

    /// Notes that an operation is being performed.
    pub fn begin(&mut self, operation: Operation, now: Instant) {
        match operation {
            Operation::RunSandbox => self.sandbox_progress.in_flight = true,
            Operation::Start { index, .. } => self.containers[index].progress.in_flight = true,
            Operation::BackOff(index) => self.containers[index].backing_off = true,
            Operation::BackOffPull(index) => self.containers[index].progress.back_off_pull(),
            Operation::Resize => self.resize.in_flight = true,
            Operation::AbandonSandbox => {
                (self.sandbox, self.sandbox_is_dead, self.volumes) = (None, false, Volumes::Preparing);
                self.containers.iter_mut().for_each(|container| container.is_from_lost_sandbox = true);
            }
            Operation::End(cause) => self.termination = Some(Termination { since: now, cause }),
            Operation::Stop { index, stop_reason, hook } => {
                let stage = if hook { StopStage::PreStopRunning } else { StopStage::PreStopDone };
                self.containers[index].stop = Some(Stop { since: now, reason: stop_reason, stage });
            }
            Operation::Terminate(index) => self.containers[index].reach(StopStage::Terminated { at: now }),
            Operation::Kill(index) => self.containers[index].reach(StopStage::Killed),
            Operation::StopSandbox => self.last_address = self.sandbox.take().map(|sandbox| sandbox.address),
            Operation::Delete => self.deletion.in_flight = true,
            Operation::Forget => {}
        }
    }

    /// Each container's latest run.
    pub fn runs(&self) -> impl Iterator<Item = &Run> + Clone {
        self.containers.iter().filter_map(|container| container.run.as_ref())
    }

    pub fn is_starting(&self) -> bool {
        self.sandbox_progress.in_flight
            || self.containers.iter().any(|container| container.progress.in_flight)
    }

    /// Nothing runs, and nothing will.
    pub fn is_terminated(&self) -> bool {
        self.termination.is_some() && self.is_idle()
    }

    pub fn is_idle(&self) -> bool {
        !self.is_starting() && !self.containers.iter().any(ObservedContainer::is_running)
    }
}

impl ObservedContainer {
    fn lost(mut run: Option<Run>, now: Now) -> Self {
        if let Some(run) = &mut run {
            run.exit.get_or_insert_with(|| Exit::lost(now.time));
        }
        let times = run.as_ref().map(|run| RunTimes::of(run, now));
        Self { is_from_lost_sandbox: run.is_some(), run, times, ..Self::default() }
    }

    pub fn is_running(&self) -> bool {
        self.run.as_ref().is_some_and(Run::is_running)
    }

    pub fn record_start(&mut self, run: Run, now: Now) {
        let (previous, times) = (self.run.take().map(Box::new), Some(RunTimes::of(&run, now)));
        *self = Self { previous, run: Some(run), times, ..Self::default() };
    }

    pub fn record_resize(&mut self, resources: Requirements) {
        if let Some(run) = &mut self.run {
            run.resources = Some(intern(resources));
        }
    }

    pub fn record_exit(&mut self, exit: Exit, now: Now) {
        if let (Some(run), Some(times)) = (&mut self.run, &mut self.times) {
            times.exited = Some(now.instant_of(exit.finished_at).max(times.started));
            run.exit = Some(exit);
        }
    }

    pub fn finish_hook(&mut self) {
        if self.stop.is_some_and(|stop| stop.stage == StopStage::PreStopRunning) {
            self.reach(StopStage::PreStopDone);
        }
    }

    fn reach(&mut self, stage: StopStage) {
        if let Some(stop) = &mut self.stop {
            stop.stage = stage;
        }
    }
}
