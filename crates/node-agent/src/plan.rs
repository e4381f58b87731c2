//! Decides what to do next for one pod, from its specification, what is observed of it and the time.
//!
//! The planner reads no clock and touches nothing. Once its operations are begun, with
//! [`Observed::begin`], it does not plan them again.

mod observed;
mod standing;
mod status;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;

use self::standing::{Member, Members, Standing};
pub use self::{
    observed::*,
    status::{status, whole_second},
};
use crate::{
    image,
    pod::{Pod, Role, seconds},
};

/// Between SIGTERM and SIGKILL, even when the grace period is already spent.
const LEAST_GRACE: Duration = Duration::from_secs(2);
/// How long a failed pull is shown as such, before it is shown as a back-off.
const PULL_ERROR_SHOWN: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub struct Plan {
    pub operations: Vec<Operation>,
    /// When to plan again if nothing happens before.
    pub wake: Option<Timestamp>,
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
    /// Let go of a sandbox that has died, so that another can be made.
    AbandonSandbox,
    /// From now on nothing starts, and the grace period runs.
    End(Cause),
    /// Begin to stop the container, with its preStop hook if it has one.
    Stop {
        index: usize,
        fault: Option<Fault>,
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

pub fn plan(pod: &Pod, observed: &Observed, now: Timestamp) -> Plan {
    let members = Members::new(pod, observed);
    let mut planner = Planner { pod, observed, members: &members, now, plan: Plan::default() };
    match observed.ending {
        Some(ending) => planner.wind_down(ending),
        None => match planner.cause_to_end() {
            Some(cause) => planner.perform(Operation::End(cause)),
            None => planner.keep_up(),
        },
    }
    planner.plan
}

/// A time too far off to represent never comes.
pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}

struct Planner<'a> {
    pod: &'a Pod,
    observed: &'a Observed,
    members: &'a Members<'a>,
    now: Timestamp,
    plan: Plan,
}

impl Planner<'_> {
    fn cause_to_end(&mut self) -> Option<Cause> {
        if self.pod.status.is_finished() {
            return Some(Cause::Finished);
        }
        // An earlier agent may have begun to end the pod, and its containers' exits are then no results.
        match self.pod.status.reason.as_deref() {
            Some(Cause::DEADLINE_REASON) => return Some(Cause::DeadlineExceeded),
            Some(Expulsion::EVICTED) if self.observed.expulsion.is_some() => return Some(Cause::Expelled),
            _ if self.members.have_finished() => return Some(Cause::Finished),
            _ => {}
        }
        if self.observed.gone || self.pod.metadata.is_deleting() {
            return Some(Cause::Deleted);
        }
        if self.observed.expulsion.is_some() {
            return Some(Cause::Expelled);
        }
        let deadline = after(self.observed.started_at, seconds(self.pod.spec.active_deadline_seconds?));
        self.has_come(deadline).then_some(Cause::DeadlineExceeded)
    }

    fn keep_up(&mut self) {
        for member in self.members.iter() {
            if member.standing == Standing::Running {
                self.stop_if_faulty(member);
            }
        }
        if self.observed.sandbox.is_none() {
            if self.may_try(&self.observed.sandbox_effort) {
                self.perform(Operation::RunSandbox);
            }
        } else if self.observed.sandbox_is_dead {
            if self.observed.is_still() {
                self.perform(Operation::AbandonSandbox);
            }
        } else if self.observed.volumes == Volumes::Ready {
            self.members.whose_turn_has_come().for_each(|member| self.start_if_due(member));
        }
    }

    fn start_if_due(&mut self, member: &Member) {
        let Standing::Due { at, attempt, streak } = member.standing else { return };
        if !self.has_come(at) {
            if !member.observed.backing_off {
                self.perform(Operation::BackOff(member.index));
            }
        } else if self.may_try(&member.observed.effort) {
            self.perform(Operation::Start { index: member.index, attempt, streak });
        } else if let Effort { underway: false, setback: Some(setback) } = &member.observed.effort
            && setback.hindrance.reason == image::PULL_FAILED
            && self.has_come(after(setback.at, PULL_ERROR_SHOWN))
        {
            self.perform(Operation::BackOffPull(member.index));
        }
    }

    fn stop_if_faulty(&mut self, member: &Member) {
        if let Some(stop) = member.observed.stop {
            self.press(member, stop, after(stop.since, self.grace_after(member, stop.fault)));
        } else if let Some(fault) =
            self.observed.sandbox_is_dead.then_some(Fault::Homeless).or(member.fault())
        {
            self.stop(member, Some(fault), after(self.now, self.grace_after(member, Some(fault))));
        }
    }

    /// A probe may set a grace period of its own.
    fn grace_after(&self, member: &Member, fault: Option<Fault>) -> Duration {
        let probe = match fault {
            Some(Fault::Startup) => member.spec.startup_probe.as_ref(),
            Some(Fault::Liveness) => member.spec.liveness_probe.as_ref(),
            _ => None,
        };
        probe.and_then(|probe| probe.termination_grace_period_seconds).map_or(self.pod.grace(), seconds)
    }

    fn wind_down(&mut self, ending: Ending) {
        let is_urgent = self.observed.gone || self.observed.expulsion.is_some();
        let grace = if is_urgent { Duration::ZERO } else { self.pod.grace() };
        let deadline = after(ending.since, grace);
        let running = || self.members.iter().filter(|member| member.standing == Standing::Running);
        let last = running().rfind(|member| member.role != Role::Ephemeral).map(|member| member.index);
        for member in running() {
            match member.observed.stop {
                None => self.stop(member, None, deadline),
                Some(stop) => {
                    // Sidecars serve the containers after them, so they go last, in reverse order.
                    let is_needed = member.role == Role::Sidecar && Some(member.index) != last;
                    let waits = is_needed && stop.stage == Stage::Hooked && !self.has_come(deadline);
                    if !waits {
                        self.press(member, stop, deadline);
                    }
                }
            }
        }
        if self.observed.is_over() {
            self.clean_up();
        }
    }

    fn stop(&mut self, member: &Member, fault: Option<Fault>, deadline: Timestamp) {
        let hook = member.spec.lifecycle.pre_stop.is_some() && self.now < deadline;
        self.perform(Operation::Stop { index: member.index, fault, hook });
    }

    /// Takes a stop to its next stage, if the time for that has come.
    fn press(&mut self, member: &Member, stop: Stop, deadline: Timestamp) {
        match stop.stage {
            Stage::InHook if self.has_come(deadline) => self.perform(Operation::Terminate(member.index)),
            Stage::Hooked => self.perform(Operation::Terminate(member.index)),
            Stage::Terminated { at } if self.has_come(deadline.max(after(at, LEAST_GRACE))) => {
                self.perform(Operation::Kill(member.index));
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

    fn may_try(&mut self, effort: &Effort) -> bool {
        !effort.underway && effort.setback.as_ref().is_none_or(|setback| self.has_come(setback.retry_at))
    }

    /// If the moment is yet to come, the plan wakes for it.
    fn has_come(&mut self, moment: Timestamp) -> bool {
        if self.now < moment {
            self.plan.wake = Some(self.plan.wake.map_or(moment, |wake| wake.min(moment)));
        }
        self.now >= moment
    }

    fn perform(&mut self, operation: Operation) {
        self.plan.operations.push(operation);
    }
}
