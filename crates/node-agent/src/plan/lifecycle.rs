//! Each container's lifecycle under its restart policy, and how far the pod's initialization has got.

use std::time::Duration;

use flyball_api::kinds::{Requirements, RestartPolicy};
use flyball_client::Backoff;
use flyball_node::pod::{Container, Pod, Role};
use tokio::time::Instant;

use super::{Observed, ObservedContainer, RunTimes, StopReason};

/// The delays after the second short run in a row and the later ones. The first restart is at once.
pub const CRASH_LOOP: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(300) };
/// A run that lasts this long resets the backoff.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifecycle {
    /// To be started at `at`, once the init containers before it allow.
    Due {
        /// Unset if it is due at once.
        at: Option<Instant>,
        attempt: u32,
        streak: u32,
    },
    Running,
    Done {
        succeeded: bool,
    },
}

pub struct PodContainer<'a> {
    pub index: usize,
    pub role: Role,
    pub spec: &'a Container,
    pub observed: &'a ObservedContainer,
    pub lifecycle: Lifecycle,
}

impl PodContainer<'_> {
    pub fn is_init(&self) -> bool {
        matches!(self.role, Role::Init | Role::Sidecar)
    }

    pub fn has_started(&self) -> bool {
        self.lifecycle == Lifecycle::Running && self.observed.health.started
    }

    pub fn has_succeeded(&self) -> bool {
        self.lifecycle == Lifecycle::Done { succeeded: true }
    }

    pub fn is_ready(&self) -> bool {
        match self.role {
            Role::Init => self.has_succeeded(),
            Role::Sidecar | Role::Main => self.has_started() && self.observed.health.ready,
            Role::Ephemeral => false,
        }
    }

    pub fn stop_reason(&self) -> Option<StopReason> {
        let is_outdated = self.observed.run.as_ref().is_some_and(|run| run.image != self.spec.image);
        let is_resized = self.outdated_resources().is_some_and(|old| self.spec.must_restart_to_resize(old));
        let change =
            is_outdated.then_some(StopReason::ImageChanged).or(is_resized.then_some(StopReason::Resized));
        self.observed.health.stop_reason.or(change)
    }

    /// What the container runs with, if that is not what was admitted.
    pub fn outdated_resources(&self) -> Option<&Requirements> {
        let run = self.observed.run.as_ref().filter(|run| run.is_running())?;
        run.resources.as_deref().filter(|&actual| *actual != self.spec.resources)
    }

    /// A container that is about to stop gets its resources with its next run.
    pub fn resizes_in_place(&self) -> bool {
        self.outdated_resources().is_some() && self.observed.stop.is_none() && self.stop_reason().is_none()
    }

    pub fn gives_up_memory(&self) -> bool {
        let limit = self.spec.resources.limits.amount("memory");
        self.outdated_resources().is_some_and(|old| limit < old.limits.amount("memory"))
    }

    fn unblocks_next(&self) -> bool {
        if self.role == Role::Sidecar { self.has_started() } else { self.has_succeeded() }
    }
}

pub struct PodContainers<'a> {
    all: Vec<PodContainer<'a>>,
    /// The index of the init container that those after it wait for.
    awaited: Option<usize>,
}

impl<'a> PodContainers<'a> {
    pub fn new(pod: &'a Pod, observed: &'a Observed) -> Self {
        let is_terminating = observed.termination.is_some();
        let container = |(index, (spec, observed))| PodContainer {
            index,
            role: pod.role(index),
            spec,
            observed,
            lifecycle: lifecycle(observed, pod.role(index), pod.restart_policy(index), is_terminating),
        };
        let all: Vec<_> = pod.containers().zip(&observed.containers).enumerate().map(container).collect();
        // A sidecar that fails after later containers have begun holds nothing up.
        let has_run = |container: &PodContainer| {
            container.role != Role::Ephemeral
                && container.observed.run.is_some()
                && (is_terminating || !container.observed.is_from_lost_sandbox)
        };
        let awaited = all[all.iter().rposition(has_run).unwrap_or(0)..]
            .iter()
            .find(|container| container.is_init() && !container.unblocks_next())
            .map(|container| container.index);
        Self { all, awaited }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &PodContainer<'a>> {
        self.all.iter()
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &PodContainer<'a>> {
        self.iter().filter(move |container| container.role == role)
    }

    pub fn mains(&self) -> impl Iterator<Item = &PodContainer<'a>> {
        self.with_role(Role::Main)
    }

    pub fn startable(&self) -> impl Iterator<Item = &PodContainer<'a>> {
        self.iter().filter(|container| {
            self.awaited.is_none_or(|awaited| container.index <= awaited || container.role == Role::Ephemeral)
        })
    }

    /// The init containers that have not yet finished, and the sidecars that have not yet started.
    pub fn uninitialized(&self) -> impl Iterator<Item = &PodContainer<'a>> {
        self.iter().skip(self.awaited.unwrap_or(usize::MAX)).filter(|container| container.is_init())
    }

    /// Every main container is done, or none will ever start.
    pub fn have_finished(&self) -> bool {
        let is_done = |container: &PodContainer| matches!(container.lifecycle, Lifecycle::Done { .. });
        self.mains().all(is_done)
            || self.with_role(Role::Init).any(|init| is_done(init) && !init.has_succeeded())
    }
}

fn lifecycle(
    observed: &ObservedContainer,
    role: Role,
    policy: RestartPolicy,
    is_terminating: bool,
) -> Lifecycle {
    let Some(run) = &observed.run else { return Lifecycle::Due { at: None, attempt: 0, streak: 0 } };
    let (Some(exit), Some(RunTimes { started, exited: Some(exited) })) = (&run.exit, observed.times) else {
        return Lifecycle::Running;
    };
    let stop_reason = observed.stop.and_then(|stop| stop.reason);
    // A probe or a hook also fails when the program has just ended by itself.
    let was_stopped = observed.stop.is_some_and(|stop| stop_reason.is_some() && stop.since <= exited);
    let succeeded = exit.code == 0 && !exit.interrupted && !was_stopped;
    let is_needed_again = role == Role::Init && succeeded && observed.is_from_lost_sandbox;
    let must_rerun =
        is_needed_again || matches!(stop_reason, Some(StopReason::ImageChanged | StopReason::Resized));
    let policy_restarts = match policy {
        RestartPolicy::Always => true,
        RestartPolicy::OnFailure => !succeeded,
        RestartPolicy::Never => false,
    };
    if is_terminating || !(must_rerun || policy_restarts) {
        return Lifecycle::Done { succeeded };
    }
    let attempt = run.id.attempt.saturating_add(1);
    if must_rerun || exit.interrupted {
        return Lifecycle::Due { at: None, attempt, streak: 0 };
    }
    let streak = if exited < started + BACKOFF_RESET_AFTER { run.streak } else { 0 };
    let at = (streak > 0).then(|| exited + CRASH_LOOP.after(streak));
    Lifecycle::Due { at, attempt, streak: streak.saturating_add(1) }
}
