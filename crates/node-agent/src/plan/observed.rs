//! All that the agent knows about a pod beyond what the API says.

use std::net::IpAddr;

use flyball_api::SmolStr;
use flyball_client::Backoff;
use jiff::Timestamp;

use super::{Operation, after};
use crate::{
    image,
    pod::{Container, Hindrance, Pod, PodStatus},
    runtime::{Exit, Recovered, Run, Sandbox},
};

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// When a node first took the pod on.
    pub started_at: Timestamp,
    pub sandbox: Option<Sandbox>,
    pub sandbox_effort: Effort,
    pub sandbox_is_dead: bool,
    /// Of the sandbox that was stopped.
    pub last_address: Option<IpAddr>,
    pub volumes: Volumes,
    /// In the order of [`Pod::containers`].
    pub containers: Vec<ObservedContainer>,
    pub expulsion: Option<Box<Expulsion>>,
    pub ending: Option<Ending>,
    pub deletion: Effort,
    /// The API no longer has the pod.
    pub gone: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Volumes {
    #[default]
    Preparing,
    Hindered(String),
    Ready,
}

#[derive(Clone, Debug, Default)]
pub struct ObservedContainer {
    /// The latest run.
    pub run: Option<Run>,
    pub previous: Option<Box<Run>>,
    /// The latest run was in a sandbox that is no more, and whatever it prepared there went with it.
    pub is_from_lost_sandbox: bool,
    /// To start the next run.
    pub effort: Effort,
    pub backing_off: bool,
    pub vitals: Vitals,
    pub stop: Option<Stop>,
}

/// What hooks and probes have found out about a run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Vitals {
    /// The postStart hook and the startup probe have passed.
    pub started: bool,
    pub ready: bool,
    pub fault: Option<Fault>,
}

impl Vitals {
    pub const HEALTHY: Self = Self { started: true, ready: true, fault: None };

    /// What is not probed for is taken for granted.
    pub fn at_start(container: &Container) -> Self {
        let started = container.lifecycle.post_start.is_none() && container.startup_probe.is_none();
        Self { started, ready: container.readiness_probe.is_none(), fault: None }
    }
}

/// Why a container is stopped while its pod goes on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    PostStart,
    Startup,
    Liveness,
    Outdated,
    /// Its sandbox has died.
    Homeless,
}

#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub since: Timestamp,
    pub fault: Option<Fault>,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    InHook,
    Hooked,
    Terminated { at: Timestamp },
    Killed,
}

#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub since: Timestamp,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Finished,
    Deleted,
    DeadlineExceeded,
    Expelled,
}

impl Cause {
    pub const DEADLINE_REASON: &str = "DeadlineExceeded";
    pub const DEADLINE_MESSAGE: &str = "The pod outlasted its activeDeadlineSeconds";
}

/// Why the node will not have the pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Expulsion {
    pub reason: SmolStr,
    pub message: String,
}

impl Expulsion {
    pub const EVICTED: &str = "Evicted";

    pub fn refusal(Hindrance { reason, message }: Hindrance) -> Self {
        Self { reason, message: format!("Pod was rejected: {message}") }
    }

    /// The eviction that a status tells of.
    fn recall(status: &PodStatus) -> Option<Self> {
        let reason = status.reason.clone().filter(|reason| reason == Self::EVICTED)?;
        Some(Self { reason, message: status.message.clone().unwrap_or_default() })
    }

    /// Otherwise the pod was refused when it came.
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

/// How an operation that can fail is going.
#[derive(Clone, Debug, Default)]
pub struct Effort {
    pub underway: bool,
    pub setback: Option<Box<Setback>>,
}

#[derive(Clone, Debug)]
pub struct Setback {
    pub hindrance: Hindrance,
    pub failures: u32,
    pub at: Timestamp,
    pub retry_at: Timestamp,
}

impl Effort {
    pub fn fail(&mut self, hindrance: Hindrance, backoff: Backoff, now: Timestamp) {
        let failures = self.setback.as_ref().map_or(0, |setback| setback.failures).saturating_add(1);
        let setback = Setback { hindrance, failures, at: now, retry_at: after(now, backoff.after(failures)) };
        *self = Self { underway: false, setback: Some(setback.into()) };
    }

    /// What stood in the way may be gone.
    pub fn hasten(&mut self) {
        if let Some(setback) = &mut self.setback {
            setback.retry_at = Timestamp::MIN;
        }
    }

    fn clamp_to(&mut self, now: Timestamp) {
        if let Some(setback) = self.setback.as_mut().filter(|setback| setback.at > now) {
            (setback.at, setback.retry_at) = (now, setback.retry_at.min(now));
        }
    }

    fn back_off_pull(&mut self) {
        if let Some(setback) = &mut self.setback {
            setback.hindrance = image::backing_off(&setback.hindrance);
        }
    }

    pub fn hindrance(&self) -> Option<&Hindrance> {
        self.setback.as_ref().map(|setback| &setback.hindrance)
    }
}

impl Observed {
    /// Pieces a pod's past together from what the runtime still has, and otherwise from its status.
    pub fn new(pod: &Pod, recovered: Option<Recovered>, now: Timestamp) -> Self {
        let (sandbox, runs) = recovered.map(|found| (found.sandbox, found.runs)).unwrap_or_default();
        let containers = pod.containers().map(|container| {
            let mut runs = runs.iter().rev().filter(|run| run.id.container == container.name).cloned();
            let status = pod.status.container(&container.name);
            let recalled = status.and_then(|status| Run::recall(&pod.metadata.uid, status));
            let latest_reported = recalled.as_ref().map_or(0, |run| run.id.attempt);
            let Some(run) = runs.next().filter(|run| run.is_running() || run.id.attempt >= latest_reported)
            else {
                return ObservedContainer::lost(recalled, now);
            };
            // Until probes say otherwise, a run stays as healthy as it was last reported.
            let vitals = status.filter(|status| status.shows_running(run.id.attempt)).map(|status| Vitals {
                started: status.started,
                ready: status.ready,
                fault: None,
            });
            let previous = runs.next().map(Box::new);
            ObservedContainer {
                run: Some(run),
                previous,
                is_from_lost_sandbox: sandbox.is_none(),
                vitals: vitals.unwrap_or(Vitals::at_start(container)),
                ..Default::default()
            }
        });
        let started_at = pod.status.start_time.unwrap_or(now);
        let expulsion = Expulsion::recall(&pod.status).map(Box::new);
        Self { started_at, containers: containers.collect(), sandbox, expulsion, ..Self::default() }
    }

    /// Makes room for the ephemeral containers that the pod has gained.
    pub fn extend_to(&mut self, pod: &Pod) {
        self.containers.resize_with(pod.containers().count(), ObservedContainer::default);
    }

    /// What lies in the future was noted before the clock was set back. Waits then count from now.
    pub fn clamp_to(&mut self, now: Timestamp) {
        let clamp = |time: &mut Timestamp| *time = now.min(*time);
        self.ending.iter_mut().for_each(|ending| clamp(&mut ending.since));
        self.sandbox_effort.clamp_to(now);
        self.deletion.clamp_to(now);
        for container in &mut self.containers {
            container.effort.clamp_to(now);
            if let Some(exit) = container.run.as_mut().and_then(|run| run.exit.as_mut()) {
                clamp(&mut exit.finished_at);
            }
            if let Some(stop) = &mut container.stop {
                clamp(&mut stop.since);
                if let Stage::Terminated { at } = &mut stop.stage {
                    clamp(at);
                }
            }
        }
    }

    /// Notes that an operation is being performed.
    pub fn begin(&mut self, operation: Operation, now: Timestamp) {
        match operation {
            Operation::RunSandbox => self.sandbox_effort.underway = true,
            Operation::Start { index, .. } => self.containers[index].effort.underway = true,
            Operation::BackOff(index) => self.containers[index].backing_off = true,
            Operation::BackOffPull(index) => self.containers[index].effort.back_off_pull(),
            Operation::AbandonSandbox => {
                (self.sandbox, self.sandbox_is_dead, self.volumes) = (None, false, Volumes::Preparing);
                self.containers.iter_mut().for_each(|container| container.is_from_lost_sandbox = true);
            }
            Operation::End(cause) => self.ending = Some(Ending { since: now, cause }),
            Operation::Stop { index, fault, hook } => {
                let stage = if hook { Stage::InHook } else { Stage::Hooked };
                self.containers[index].stop = Some(Stop { since: now, fault, stage });
            }
            Operation::Terminate(index) => self.containers[index].reach(Stage::Terminated { at: now }),
            Operation::Kill(index) => self.containers[index].reach(Stage::Killed),
            Operation::StopSandbox => self.last_address = self.sandbox.take().map(|sandbox| sandbox.address),
            Operation::Delete => self.deletion.underway = true,
            Operation::Forget => {}
        }
    }

    pub fn is_starting(&self) -> bool {
        self.sandbox_effort.underway || self.containers.iter().any(|container| container.effort.underway)
    }

    /// Nothing runs, and nothing will.
    pub fn is_over(&self) -> bool {
        self.ending.is_some() && self.is_still()
    }

    pub fn is_still(&self) -> bool {
        !self.is_starting() && !self.containers.iter().any(ObservedContainer::is_running)
    }
}

impl ObservedContainer {
    fn lost(mut run: Option<Run>, now: Timestamp) -> Self {
        if let Some(run) = &mut run {
            run.exit.get_or_insert_with(|| Exit::lost(now));
        }
        Self { is_from_lost_sandbox: run.is_some(), run, ..Self::default() }
    }

    pub fn is_running(&self) -> bool {
        self.run.as_ref().is_some_and(Run::is_running)
    }

    pub fn succeed_with(&mut self, run: Run) {
        *self = Self { previous: self.run.take().map(Box::new), run: Some(run), ..Self::default() };
    }

    pub fn finish_hook(&mut self) {
        if self.stop.is_some_and(|stop| stop.stage == Stage::InHook) {
            self.reach(Stage::Hooked);
        }
    }

    fn reach(&mut self, stage: Stage) {
        if let Some(stop) = &mut self.stop {
            stop.stage = stage;
        }
    }
}
