//! Decides what to do next for one pod, from its specification, what is observed of it and the time.
//!
//! The planner reads no clock and touches nothing. Once its operations are begun, with
//! [`Observed::begin`], it does not plan them again.

mod lifecycle;
mod observed;
mod status;
#[cfg(test)]
mod tests;

use std::time::Duration;

use flyball_node::{
    clock::after,
    pod::{Pod, Role, seconds},
};
use flyball_runtime::Run;
use itertools::Itertools;
use tokio::time::Instant;

use self::lifecycle::{Lifecycle, PodContainer, PodContainers};
pub use self::{
    observed::*,
    status::{status, whole_second},
};
use crate::image;

/// Between SIGTERM and SIGKILL, even when the grace period is already spent.
const MIN_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How long a failed pull is shown as such, before it is shown as a back-off.
const PULL_ERROR_DURATION: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub struct Plan {
    pub operations: Vec<Operation>,
    /// When to plan again if nothing happens before.
    pub wake: Option<Instant>,
}

/// A number is a container's index in [`Pod::containers`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    RunSandbox,
    Start {
        index: usize,
        attempt: u32,
        streak: u32,
    },
    /// Tell the user that the container's restart is put off.
    BackOff(usize),
    /// Tell the user that the next pull of the container's image is put off.
    BackOffPull(usize),
    /// Give the running containers, and their sandbox, the resources that were admitted.
    Resize,
    /// Forget a sandbox that has died, so that another can be made.
    AbandonSandbox,
    /// From now on nothing starts, and the grace period runs.
    End(TerminationCause),
    /// Begin to stop the container, with its preStop hook if it has one.
    Stop {
        index: usize,
        stop_reason: Option<StopReason>,
        hook: bool,
    },
    Terminate(usize),
    Kill(usize),
    StopSandbox,
    /// Remove the pod from the API, now that its last status is there.
    Delete,
    /// Remove what is left of a pod that the API no longer has.
    Forget,
}

pub fn plan(pod: &Pod, observed: &Observed, now: Instant) -> Plan {
    let containers = PodContainers::new(pod, observed);
    let mut planner = Planner { pod, observed, containers: &containers, now, plan: Plan::default() };
    match observed.termination {
        Some(termination) => planner.plan_termination(termination),
        None => match planner.termination_cause() {
            Some(cause) => planner.perform(Operation::End(cause)),
            None => planner.plan_running(),
        },
    }
    planner.plan
}

/// The runs that [`Operation::Resize`] changes, each with its container's index. Those that give up memory come first,
/// so that none grows if they cannot.
pub fn runs_to_resize(pod: &Pod, observed: &Observed) -> Vec<(usize, Run)> {
    let containers = PodContainers::new(pod, observed);
    let resized = containers.iter().filter(|container| container.resizes_in_place());
    let ordered = resized.sorted_by_key(|container| !container.gives_up_memory());
    ordered.filter_map(|container| Some((container.index, container.observed.run.clone()?))).collect()
}

struct Planner<'a> {
    pod: &'a Pod,
    observed: &'a Observed,
    containers: &'a PodContainers<'a>,
    now: Instant,
    plan: Plan,
}

impl Planner<'_> {
    fn termination_cause(&mut self) -> Option<TerminationCause> {
        if self.pod.status.is_finished() {
            return Some(TerminationCause::Finished);
        }
        // An earlier agent may have begun to end the pod, and its containers' exits are then no results.
        match self.pod.status.reason.as_deref() {
            Some(TerminationCause::DEADLINE_REASON) => return Some(TerminationCause::DeadlineExceeded),
            Some(ForcedFailure::EVICTED) if self.observed.forced_failure.is_some() => {
                return Some(TerminationCause::ForcedToFail);
            }
            _ if self.containers.have_finished() => return Some(TerminationCause::Finished),
            _ => {}
        }
        if self.observed.gone || self.pod.metadata.is_deleting() {
            return Some(TerminationCause::Deleted);
        }
        if self.observed.forced_failure.is_some() {
            return Some(TerminationCause::ForcedToFail);
        }
        let deadline = after(self.observed.started, seconds(self.pod.spec.active_deadline_seconds?));
        self.is_due(deadline).then_some(TerminationCause::DeadlineExceeded)
    }

    fn plan_running(&mut self) {
        for container in self.containers.iter() {
            if container.lifecycle == Lifecycle::Running {
                self.stop_if_needed(container);
            }
        }
        if self.observed.sandbox.is_none() {
            if self.may_try(&self.observed.sandbox_progress) {
                self.perform(Operation::RunSandbox);
            }
        } else if self.observed.sandbox_is_dead {
            if self.observed.is_idle() {
                self.perform(Operation::AbandonSandbox);
            }
        } else if self.is_resize_due() {
            self.perform(Operation::Resize);
        } else if self.observed.volumes == Volumes::Ready && !self.observed.resize.in_flight {
            self.containers.startable().for_each(|container| self.start_if_due(container));
        }
    }

    /// A start and a resize both set the limits of the sandbox, so they take turns.
    fn is_resize_due(&mut self) -> bool {
        let resize = &self.observed.resize;
        let is_needed =
            resize.failure().is_some() || self.containers.iter().any(PodContainer::resizes_in_place);
        is_needed && !self.observed.is_starting() && self.may_try(resize)
    }

    fn start_if_due(&mut self, container: &PodContainer) {
        let Lifecycle::Due { at, attempt, streak } = container.lifecycle else { return };
        if at.is_some_and(|at| !self.is_due(at)) {
            if !container.observed.backing_off {
                self.perform(Operation::BackOff(container.index));
            }
        } else if self.may_try(&container.observed.progress) {
            self.perform(Operation::Start { index: container.index, attempt, streak });
        } else if let Progress { in_flight: false, failed_try: Some(failed_try) } =
            &container.observed.progress
            && failed_try.failure.reason == image::PULL_FAILED
            && self.is_due(after(failed_try.at, PULL_ERROR_DURATION))
        {
            self.perform(Operation::BackOffPull(container.index));
        }
    }

    fn stop_if_needed(&mut self, container: &PodContainer) {
        if let Some(stop) = container.observed.stop {
            self.advance_stop(container, stop, after(stop.since, self.grace_after(container, stop.reason)));
        } else if let Some(stop_reason) =
            self.observed.sandbox_is_dead.then_some(StopReason::SandboxLost).or(container.stop_reason())
        {
            self.stop(
                container,
                Some(stop_reason),
                after(self.now, self.grace_after(container, Some(stop_reason))),
            );
        }
    }

    /// A probe may set a grace period of its own.
    fn grace_after(&self, container: &PodContainer, stop_reason: Option<StopReason>) -> Duration {
        let probe = match stop_reason {
            Some(StopReason::Startup) => container.spec.startup_probe.as_ref(),
            Some(StopReason::Liveness) => container.spec.liveness_probe.as_ref(),
            _ => None,
        };
        probe.and_then(|probe| probe.termination_grace_period_seconds).map_or(self.pod.grace(), seconds)
    }

    fn plan_termination(&mut self, termination: Termination) {
        let is_urgent = self.observed.gone || self.observed.forced_failure.is_some();
        let grace = if is_urgent { Duration::ZERO } else { self.pod.grace() };
        let deadline = after(termination.since, grace);
        let running = || self.containers.iter().filter(|container| container.lifecycle == Lifecycle::Running);
        let last =
            running().rfind(|container| container.role != Role::Ephemeral).map(|container| container.index);
        for container in running() {
            match container.observed.stop {
                None => self.stop(container, None, deadline),
                Some(stop) => {
                    // Sidecars serve the containers after them, so they go last, in reverse order.
                    let is_needed = container.role == Role::Sidecar && Some(container.index) != last;
                    let waits = is_needed && stop.stage == StopStage::PreStopDone && !self.is_due(deadline);
                    if !waits {
                        self.advance_stop(container, stop, deadline);
                    }
                }
            }
        }
        if self.observed.is_terminated() {
            self.clean_up();
        }
    }

    fn stop(&mut self, container: &PodContainer, stop_reason: Option<StopReason>, deadline: Instant) {
        let hook = container.spec.lifecycle.pre_stop.is_some() && self.now < deadline;
        self.perform(Operation::Stop { index: container.index, stop_reason, hook });
    }

    /// Takes a stop to its next stage, if the time for that has come.
    fn advance_stop(&mut self, container: &PodContainer, stop: Stop, deadline: Instant) {
        match stop.stage {
            StopStage::PreStopRunning if self.is_due(deadline) => {
                self.perform(Operation::Terminate(container.index))
            }
            StopStage::PreStopDone => self.perform(Operation::Terminate(container.index)),
            StopStage::Terminated { at } if self.is_due(deadline.max(after(at, MIN_GRACE_PERIOD))) => {
                self.perform(Operation::Kill(container.index));
            }
            _ => {}
        }
    }

    fn clean_up(&mut self) {
        if self.observed.sandbox.is_some() {
            self.perform(Operation::StopSandbox);
        } else if self.observed.gone {
            self.perform(Operation::Forget);
        } else if self.pod.metadata.is_deleting()
            && self.pod.status.is_finished()
            && self.may_try(&self.observed.deletion)
        {
            self.perform(Operation::Delete);
        }
    }

    fn may_try(&mut self, progress: &Progress) -> bool {
        !progress.in_flight
            && progress
                .failed_try
                .as_ref()
                .and_then(|failed_try| failed_try.retry_at)
                .is_none_or(|at| self.is_due(at))
    }

    /// Whether the deadline has passed. If not, the plan wakes at it.
    fn is_due(&mut self, moment: Instant) -> bool {
        if self.now < moment {
            self.plan.wake = Some(self.plan.wake.map_or(moment, |wake| wake.min(moment)));
        }
        self.now >= moment
    }

    fn perform(&mut self, operation: Operation) {
        self.plan.operations.push(operation);
    }
}
