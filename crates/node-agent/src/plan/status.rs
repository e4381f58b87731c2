//! The status that a pod should have. Clients match on its reasons, which are Kubernetes' own.

use flyball_api::{Condition, Conditions, SmolStr, kinds::Phase};
use itertools::Itertools;
use jiff::Timestamp;

use super::{
    Cause, Expulsion, Observed, Volumes,
    standing::{CRASH_LOOP, Member, Members, Standing},
};
use crate::{
    pod::{Address, ContainerStatus, Hindrance, Pod, PodStatus, Role, State, Terminated},
    runtime::{Exit, Machine, Run, RunId},
};

/// Conditions that others own are kept as they are.
pub fn status(pod: &Pod, observed: &Observed, machine: &Machine, now: Timestamp) -> PodStatus {
    let shows_running = pod.status.containers().any(|status| matches!(status.state, State::Running { .. }));
    if pod.status.is_finished() && !shows_running {
        return pod.status.clone();
    }
    let report = Report { pod, observed, members: Members::new(pod, observed), machine, now };
    let phase = report.phase();
    let (reason, message) = report.explanation();
    let start_time = Some(whole_second(observed.started_at));
    if report.expulsion().is_some_and(|expulsion| !expulsion.is_eviction()) {
        return PodStatus { phase, reason, message, start_time, ..pod.status.clone() };
    }
    let pod_ip = observed
        .sandbox
        .as_ref()
        .map(|sandbox| sandbox.address)
        .or(observed.last_address)
        .or(pod.status.pod_ip);
    let inits = report.members.iter().filter(|member| member.is_init());
    let ephemerals = report.members.playing(Role::Ephemeral);
    PodStatus {
        phase,
        reason,
        message,
        observed_generation: pod.metadata.generation,
        conditions: report.conditions(phase),
        host_ip: Some(machine.address),
        host_ips: [Address { ip: machine.address }].into(),
        pod_ip,
        pod_ips: pod_ip.into_iter().map(|ip| Address { ip }).collect(),
        start_time,
        init_container_statuses: inits.map(|member| report.container(member)).collect(),
        container_statuses: report.members.mains().map(|member| report.container(member)).collect(),
        ephemeral_container_statuses: ephemerals.map(|member| report.container(member)).collect(),
        qos_class: pod.status.qos_class,
    }
}

struct Report<'a> {
    pod: &'a Pod,
    observed: &'a Observed,
    members: Members<'a>,
    machine: &'a Machine,
    now: Timestamp,
}

impl Report<'_> {
    /// A final phase promises that nothing runs any more, so it waits for the last sidecar.
    fn phase(&self) -> Phase {
        if self.pod.status.is_finished() {
            self.pod.status.phase
        } else if self.observed.is_over() {
            let succeeded = !self.ran_out_of_time()
                && self.expulsion().is_none()
                && self.members.mains().all(Member::has_succeeded);
            if succeeded { Phase::Succeeded } else { Phase::Failed }
        } else if self.members.mains().all(|member| member.observed.run.is_some()) {
            Phase::Running
        } else {
            Phase::Pending
        }
    }

    fn ran_out_of_time(&self) -> bool {
        self.observed.ending.is_some_and(|ending| ending.cause == Cause::DeadlineExceeded)
    }

    fn expulsion(&self) -> Option<&Expulsion> {
        let has_finished = self.observed.ending.is_some_and(|ending| ending.cause == Cause::Finished);
        self.observed.expulsion.as_deref().filter(|_| !has_finished)
    }

    fn explanation(&self) -> (Option<SmolStr>, Option<String>) {
        if self.ran_out_of_time() {
            (Some(Cause::DEADLINE_REASON.into()), Some(Cause::DEADLINE_MESSAGE.into()))
        } else if let Some(Expulsion { reason, message }) = self.expulsion() {
            (Some(reason.clone()), Some(message.clone()))
        } else {
            (self.pod.status.reason.clone(), self.pod.status.message.clone())
        }
    }

    fn conditions(&self, phase: Phase) -> Conditions {
        let has_sandbox = self.observed.sandbox.is_some() && !self.observed.is_over();
        let containers_ready = self.containers_ready(phase);
        let ready = self.closed_gates().filter(|_| containers_ready.is_true());
        let ready = ready.unwrap_or_else(|| Condition { type_: "Ready".into(), ..containers_ready.clone() });
        let disruption = self.expulsion().map(|expulsion| {
            Condition::new("DisruptionTarget", true).because("TerminationByKubelet", &expulsion.message)
        });
        let mut conditions = self.pod.status.conditions.clone();
        for condition in [
            Condition::new("PodReadyToStartContainers", has_sandbox),
            self.initialized(phase),
            ready,
            containers_ready,
            Condition::new("PodScheduled", true),
        ]
        .into_iter()
        .chain(disruption)
        {
            let observed_generation = self.pod.metadata.generation;
            conditions.set(Condition { observed_generation, ..condition }, whole_second(self.now));
        }
        conditions
    }

    fn initialized(&self, phase: Phase) -> Condition {
        let condition =
            unless_any("Initialized", self.members.uninitialized(), "ContainersNotInitialized", "incomplete");
        if phase == Phase::Succeeded { condition.because("PodCompleted", "") } else { condition }
    }

    fn containers_ready(&self, phase: Phase) -> Condition {
        let unready = self
            .members
            .iter()
            .filter(|member| matches!(member.role, Role::Sidecar | Role::Main) && !member.is_ready());
        match phase {
            Phase::Succeeded => Condition::new("ContainersReady", false).because("PodCompleted", ""),
            Phase::Failed => Condition::new("ContainersReady", false).because("PodFailed", ""),
            _ => unless_any("ContainersReady", unready, "ContainersNotReady", "unready"),
        }
    }

    fn closed_gates(&self) -> Option<Condition> {
        let gates = self.pod.spec.readiness_gates.iter().map(|gate| &gate.condition_type);
        let closed = gates.filter(|gate| !self.pod.status.conditions.is_true(gate)).join(" ");
        let message = format!("readiness gates that are not true: [{closed}]");
        (!closed.is_empty())
            .then(|| Condition::new("Ready", false).because("ReadinessGatesNotReady", message))
    }

    fn container(&self, member: &Member) -> ContainerStatus {
        let run = member.observed.run.as_ref();
        let state_of = |run: Option<&Run>| run.map(|run| self.state(run)).unwrap_or_default();
        let (state, last_state) = match self.waiting(member) {
            Some(_) if self.observed.is_over() => (self.never_started(), State::default()),
            Some(hindrance) => (State::Waiting(hindrance), state_of(run)),
            None => (state_of(run), state_of(member.observed.previous.as_deref())),
        };
        ContainerStatus {
            name: member.spec.name.clone(),
            state,
            last_state,
            ready: member.is_ready(),
            started: member.has_started(),
            restart_count: run.map_or(0, |run| run.id.attempt),
            image: run.map_or(&member.spec.image, |run| &run.image).clone(),
            image_id: run.map(|run| run.image_id.clone()).unwrap_or_default(),
            container_id: run.map(|run| self.container_id(run)),
        }
    }

    fn waiting(&self, member: &Member) -> Option<Hindrance> {
        let Standing::Due { at, streak, .. } = member.standing else { return None };
        if self.now < at {
            let pause = CRASH_LOOP.after(streak.saturating_sub(1)).as_secs();
            let message = format!("back-off {pause}s restarting failed container {}", member.spec.name);
            return Some(Hindrance::new("CrashLoopBackOff", message));
        }
        if let Some(hindrance) =
            member.observed.effort.hindrance().or(self.observed.sandbox_effort.hindrance())
        {
            return Some(hindrance.clone());
        }
        let reason =
            if self.pod.spec.init_containers.is_empty() { "ContainerCreating" } else { "PodInitializing" };
        match &self.observed.volumes {
            Volumes::Hindered(message) => Some(Hindrance::new(reason, message)),
            _ => member.observed.run.is_none().then(|| Hindrance::new(reason, "")),
        }
    }

    fn state(&self, run: &Run) -> State {
        let started_at = whole_second(run.started_at);
        let Some(exit) = &run.exit else { return State::Running { started_at } };
        State::Terminated(Box::new(Terminated {
            exit_code: exit.code,
            reason: exit.reason.clone(),
            message: exit.message.clone(),
            started_at: Some(started_at),
            finished_at: Some(whole_second(exit.finished_at)),
            container_id: Some(self.container_id(run)),
        }))
    }

    /// What a container shows when its pod is over. After an init container has failed, those that
    /// waited for it still wait.
    fn never_started(&self) -> State {
        if self.observed.ending.is_some_and(|ending| ending.cause == Cause::Finished) {
            return State::Waiting(Hindrance::new("PodInitializing", ""));
        }
        let Exit { code: exit_code, reason, .. } = Exit::lost(self.now);
        let message = "The pod ended before the container started".into();
        State::Terminated(Box::new(Terminated { exit_code, reason, message, ..Terminated::default() }))
    }

    fn container_id(&self, run: &Run) -> SmolStr {
        let RunId { pod, container, attempt } = &run.id;
        let made_up = || format!("{}://{pod}-{container}-{attempt}", self.machine.runtime).into();
        run.container_id.clone().unwrap_or_else(made_up)
    }
}

/// A condition that holds unless there are culprits, which its message then names.
fn unless_any<'a>(
    type_: &str,
    culprits: impl Iterator<Item = &'a Member<'a>>,
    reason: &str,
    adjective: &str,
) -> Condition {
    match culprits.map(|member| &member.spec.name).join(" ").as_str() {
        "" => Condition::new(type_, true),
        names => Condition::new(type_, false)
            .because(reason, format!("containers with {adjective} status: [{names}]")),
    }
}

/// As the API stores times, so that a status equals its stored copy.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
