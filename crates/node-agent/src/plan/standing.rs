//! Where each container stands under its restart policy, and how far the pod's initialization has got.

use std::time::Duration;

use flyball_api::kinds::RestartPolicy;
use flyball_client::Backoff;
use jiff::Timestamp;

use super::{Fault, Observed, ObservedContainer, after};
use crate::pod::{Container, Pod, Role};

/// The pauses after the second short run in a row and the later ones. The first restart is at once.
pub const CRASH_LOOP: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(300) };
/// A run that lasts this long is not short.
const STEADY_RUN: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// To be started, with these numbers, once its turn and the time have come.
    Due {
        at: Timestamp,
        attempt: u32,
        streak: u32,
    },
    Running,
    Done {
        succeeded: bool,
    },
}

pub struct Member<'a> {
    pub index: usize,
    pub role: Role,
    pub spec: &'a Container,
    pub observed: &'a ObservedContainer,
    pub standing: Standing,
}

impl Member<'_> {
    pub fn is_init(&self) -> bool {
        matches!(self.role, Role::Init | Role::Sidecar)
    }

    pub fn has_started(&self) -> bool {
        self.standing == Standing::Running && self.observed.vitals.started
    }

    pub fn has_succeeded(&self) -> bool {
        self.standing == Standing::Done { succeeded: true }
    }

    pub fn is_ready(&self) -> bool {
        match self.role {
            Role::Init => self.has_succeeded(),
            Role::Sidecar | Role::Main => self.has_started() && self.observed.vitals.ready,
            Role::Ephemeral => false,
        }
    }

    pub fn fault(&self) -> Option<Fault> {
        let is_outdated = self.observed.run.as_ref().is_some_and(|run| run.image != self.spec.image);
        self.observed.vitals.fault.or(is_outdated.then_some(Fault::Outdated))
    }

    fn lets_the_next_start(&self) -> bool {
        if self.role == Role::Sidecar { self.has_started() } else { self.has_succeeded() }
    }
}

pub struct Members<'a> {
    all: Vec<Member<'a>>,
    /// The index of the init container that those after it wait for.
    awaited: Option<usize>,
}

impl<'a> Members<'a> {
    pub fn new(pod: &'a Pod, observed: &'a Observed) -> Self {
        let is_ending = observed.ending.is_some();
        let member = |(index, (spec, observed))| Member {
            index,
            role: pod.role(index),
            spec,
            observed,
            standing: standing(observed, pod.role(index), pod.restart_policy(index), is_ending),
        };
        let all: Vec<_> = pod.containers().zip(&observed.containers).enumerate().map(member).collect();
        // A sidecar that fails after later containers have begun holds nothing up.
        let has_begun = |member: &Member| {
            member.role != Role::Ephemeral
                && member.observed.run.is_some()
                && (is_ending || !member.observed.is_from_lost_sandbox)
        };
        let awaited = all[all.iter().rposition(has_begun).unwrap_or(0)..]
            .iter()
            .find(|member| member.is_init() && !member.lets_the_next_start())
            .map(|member| member.index);
        Self { all, awaited }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Member<'a>> {
        self.all.iter()
    }

    pub fn playing(&self, role: Role) -> impl Iterator<Item = &Member<'a>> {
        self.iter().filter(move |member| member.role == role)
    }

    pub fn mains(&self) -> impl Iterator<Item = &Member<'a>> {
        self.playing(Role::Main)
    }

    pub fn whose_turn_has_come(&self) -> impl Iterator<Item = &Member<'a>> {
        self.iter().filter(|member| {
            self.awaited.is_none_or(|awaited| member.index <= awaited || member.role == Role::Ephemeral)
        })
    }

    /// The init containers that have yet to do their part.
    pub fn uninitialized(&self) -> impl Iterator<Item = &Member<'a>> {
        self.iter().skip(self.awaited.unwrap_or(usize::MAX)).filter(|member| member.is_init())
    }

    /// Every main container is done, or none will ever start.
    pub fn have_finished(&self) -> bool {
        let is_done = |member: &Member| matches!(member.standing, Standing::Done { .. });
        self.mains().all(is_done)
            || self.playing(Role::Init).any(|init| is_done(init) && !init.has_succeeded())
    }
}

fn standing(observed: &ObservedContainer, role: Role, policy: RestartPolicy, is_ending: bool) -> Standing {
    let Some(run) = &observed.run else { return Standing::Due { at: Timestamp::MIN, attempt: 0, streak: 0 } };
    let Some(exit) = &run.exit else { return Standing::Running };
    let fault = observed.stop.and_then(|stop| stop.fault);
    // A probe or a hook also fails when the program has just ended by itself.
    let was_stopped = observed.stop.is_some_and(|stop| fault.is_some() && stop.since <= exit.finished_at);
    let succeeded = exit.code == 0 && !exit.interrupted && !was_stopped;
    let is_needed_again = role == Role::Init && succeeded && observed.is_from_lost_sandbox;
    let is_owed_a_run = is_needed_again || fault == Some(Fault::Outdated);
    let policy_restarts = match policy {
        RestartPolicy::Always => true,
        RestartPolicy::OnFailure => !succeeded,
        RestartPolicy::Never => false,
    };
    if is_ending || !(is_owed_a_run || policy_restarts) {
        return Standing::Done { succeeded };
    }
    let attempt = run.id.attempt.saturating_add(1);
    if is_owed_a_run || exit.interrupted {
        return Standing::Due { at: Timestamp::MIN, attempt, streak: 0 };
    }
    let streak = if exit.finished_at < after(run.started_at, STEADY_RUN) { run.streak } else { 0 };
    let at = if streak == 0 { Timestamp::MIN } else { after(exit.finished_at, CRASH_LOOP.after(streak)) };
    Standing::Due { at, attempt, streak: streak.saturating_add(1) }
}
