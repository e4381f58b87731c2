//! The status that a pod should have. Clients match on its reasons, which are Kubernetes' own.

use flyball_api::{
    Condition, Conditions, SmolStr, intern,
    kinds::{Phase, Requirements},
};
use flyball_node::{
    clock::Now,
    pod::{Address, ContainerStatus, Pod, PodStatus, Role, State, Terminated},
};
use flyball_runtime::{Exit, Failure, Machine, Run, RunId};
use itertools::Itertools;
use jiff::Timestamp;

use super::{
    ForcedFailure, Observed, TerminationCause, Volumes,
    lifecycle::{CRASH_LOOP, Lifecycle, PodContainer, PodContainers},
};

/// Conditions that others own are kept as they are.
pub fn status(pod: &Pod, observed: &Observed, machine: &Machine, now: Now) -> PodStatus {
    let shows_running = pod.status.containers().any(|status| matches!(status.state, State::Running { .. }));
    if pod.status.is_finished() && !shows_running {
        return pod.status.clone();
    }
    let report = Report { pod, observed, containers: PodContainers::new(pod, observed), machine, now };
    let phase = report.phase();
    let (reason, message) = report.explanation();
    let start_time = Some(whole_second(observed.started_at));
    if report.forced_failure().is_some_and(|forced_failure| !forced_failure.is_eviction()) {
        return PodStatus { phase, reason, message, start_time, ..pod.status.clone() };
    }
    let pod_ip = observed
        .sandbox
        .as_ref()
        .map(|sandbox| sandbox.address)
        .or(observed.last_address)
        .or(pod.status.pod_ip);
    let inits = report.containers.iter().filter(|container| container.is_init());
    let ephemerals = report.containers.with_role(Role::Ephemeral);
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
        init_container_statuses: inits.map(|container| report.container(container)).collect(),
        container_statuses: report.containers.mains().map(|container| report.container(container)).collect(),
        ephemeral_container_statuses: ephemerals.map(|container| report.container(container)).collect(),
        qos_class: pod.status.qos_class,
    }
}

struct Report<'a> {
    pod: &'a Pod,
    observed: &'a Observed,
    containers: PodContainers<'a>,
    machine: &'a Machine,
    now: Now,
}

impl Report<'_> {
    /// A final phase promises that nothing runs any more, so it waits for the last sidecar.
    fn phase(&self) -> Phase {
        if self.pod.status.is_finished() {
            self.pod.status.phase
        } else if self.observed.is_terminated() {
            let succeeded = !self.exceeded_deadline()
                && self.forced_failure().is_none()
                && self.containers.mains().all(PodContainer::has_succeeded);
            if succeeded { Phase::Succeeded } else { Phase::Failed }
        } else if self.containers.mains().all(|container| container.observed.run.is_some()) {
            Phase::Running
        } else {
            Phase::Pending
        }
    }

    fn exceeded_deadline(&self) -> bool {
        self.observed
            .termination
            .is_some_and(|termination| termination.cause == TerminationCause::DeadlineExceeded)
    }

    fn forced_failure(&self) -> Option<&ForcedFailure> {
        let has_finished = self
            .observed
            .termination
            .is_some_and(|termination| termination.cause == TerminationCause::Finished);
        self.observed.forced_failure.as_deref().filter(|_| !has_finished)
    }

    fn explanation(&self) -> (Option<SmolStr>, Option<String>) {
        if self.exceeded_deadline() {
            (Some(TerminationCause::DEADLINE_REASON.into()), Some(TerminationCause::DEADLINE_MESSAGE.into()))
        } else if let Some(ForcedFailure { reason, message }) = self.forced_failure() {
            (Some(reason.clone()), Some(message.clone()))
        } else {
            (self.pod.status.reason.clone(), self.pod.status.message.clone())
        }
    }

    fn conditions(&self, phase: Phase) -> Conditions {
        let has_sandbox = self.observed.sandbox.is_some() && !self.observed.is_terminated();
        let containers_ready = self.containers_ready(phase);
        let ready = self.closed_gates().filter(|_| containers_ready.is_true());
        let ready = ready.unwrap_or_else(|| Condition { type_: "Ready".into(), ..containers_ready.clone() });
        let disruption = self.forced_failure().map(|forced_failure| {
            Condition::disruption_target("TerminationByKubelet", &forced_failure.message)
        });
        let mut conditions = self.pod.status.conditions.clone();
        let (pending, in_progress) = (self.resize_pending(), self.resize_in_progress());
        for (type_, condition) in
            [(Condition::RESIZE_PENDING, &pending), (Condition::RESIZE_IN_PROGRESS, &in_progress)]
        {
            if condition.is_none() {
                conditions.remove(type_);
            }
        }
        for condition in [
            Condition::new("PodReadyToStartContainers", has_sandbox),
            self.initialized(phase),
            ready,
            containers_ready,
            Condition::new("PodScheduled", true),
        ]
        .into_iter()
        .chain(disruption)
        .chain(pending)
        {
            let observed_generation = self.pod.metadata.generation;
            conditions.set(Condition { observed_generation, ..condition }, whole_second(self.now.time));
        }
        if let Some(in_progress) = in_progress {
            conditions.set(in_progress, whole_second(self.now.time));
        }
        conditions
    }

    fn resize_pending(&self) -> Option<Condition> {
        let pending = self.pod.spec.pending_resize.as_ref().filter(|_| !self.observed.is_terminated())?;
        Some(Condition::new(Condition::RESIZE_PENDING, true).because(&pending.reason, &pending.message))
    }

    fn resize_in_progress(&self) -> Option<Condition> {
        let resize = &self.observed.resize;
        let is_outdated = self.containers.iter().any(|container| container.outdated_resources().is_some());
        if self.observed.termination.is_some()
            || !(is_outdated || resize.in_flight || resize.failure().is_some())
        {
            return None;
        }
        // While a later resize is pending, this one still belongs to the generation that asked for it.
        let reported = self.pod.status.conditions.get(Condition::RESIZE_IN_PROGRESS);
        let reported = reported.filter(|_| self.pod.spec.pending_resize.is_some());
        let observed_generation = reported.map_or(self.pod.metadata.generation, |it| it.observed_generation);
        let condition =
            Condition { observed_generation, ..Condition::new(Condition::RESIZE_IN_PROGRESS, true) };
        Some(match resize.failure() {
            Some(failure) => condition.because(&failure.reason, &failure.message),
            None => condition,
        })
    }

    /// The fields take memory in the API server, so they are left out where they tell nothing: in a pod without
    /// requests or limits, which cannot be resized, and in a simulated pod until its spec has changed.
    fn reports_resources(&self) -> bool {
        let Pod { metadata, status, .. } = self.pod;
        // A deletion also counts as a generation.
        let has_changed = metadata.generation > 1 + i64::from(metadata.is_deleting());
        let is_reported = status.containers().any(|container| container.resources.is_some());
        (self.machine.runs_programs() || has_changed || is_reported)
            && self.pod.containers().any(|container| container.resources != Requirements::default())
    }

    fn initialized(&self, phase: Phase) -> Condition {
        let condition = unless_any(
            "Initialized",
            self.containers.uninitialized(),
            "ContainersNotInitialized",
            "incomplete",
        );
        if phase == Phase::Succeeded { condition.because("PodCompleted", "") } else { condition }
    }

    fn containers_ready(&self, phase: Phase) -> Condition {
        let unready = self.containers.iter().filter(|container| {
            matches!(container.role, Role::Sidecar | Role::Main) && !container.is_ready()
        });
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

    fn container(&self, container: &PodContainer) -> ContainerStatus {
        let run = container.observed.run.as_ref();
        let state_of = |run: Option<&Run>| run.map(|run| self.state(run)).unwrap_or_default();
        let (state, last_state) = match self.waiting(container) {
            Some(_) if self.observed.is_terminated() => (self.never_started(), State::default()),
            Some(failure) => (State::Waiting(failure), state_of(run)),
            None => (state_of(run), state_of(container.observed.previous.as_deref())),
        };
        let admitted = (container.role != Role::Ephemeral && self.reports_resources())
            .then_some(&container.spec.resources);
        let requests = admitted.map(|admitted| &admitted.requests).filter(|requests| !requests.is_empty());
        ContainerStatus {
            name: container.spec.name.clone(),
            state,
            last_state,
            ready: container.is_ready(),
            started: container.has_started(),
            restart_count: run.map_or(0, |run| run.id.attempt),
            image: run.map_or(&container.spec.image, |run| &run.image).clone(),
            image_id: run.map(|run| run.image_id.clone()).unwrap_or_default(),
            container_id: run.map(|run| self.container_id(run)),
            resources: admitted
                .map(|admitted| intern(container.outdated_resources().unwrap_or(admitted).clone())),
            allocated_resources: requests.cloned().map(intern),
        }
    }

    fn waiting(&self, container: &PodContainer) -> Option<Failure> {
        let Lifecycle::Due { at, streak, .. } = container.lifecycle else { return None };
        if at.is_some_and(|at| self.now.instant < at) {
            let pause = CRASH_LOOP.after(streak.saturating_sub(1)).as_secs();
            let message = format!("back-off {pause}s restarting failed container {}", container.spec.name);
            return Some(Failure::new("CrashLoopBackOff", message));
        }
        if let Some(failure) =
            container.observed.progress.failure().or(self.observed.sandbox_progress.failure())
        {
            return Some(failure.clone());
        }
        let reason =
            if self.pod.spec.init_containers.is_empty() { "ContainerCreating" } else { "PodInitializing" };
        match &self.observed.volumes {
            Volumes::Failed(message) => Some(Failure::new(reason, message)),
            _ => container.observed.run.is_none().then(|| Failure::new(reason, "")),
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
        if self
            .observed
            .termination
            .is_some_and(|termination| termination.cause == TerminationCause::Finished)
        {
            return State::Waiting(Failure::new("PodInitializing", ""));
        }
        let Exit { code: exit_code, reason, .. } = Exit::lost(self.now.time);
        let message = "The pod ended before the container started".into();
        State::Terminated(Box::new(Terminated { exit_code, reason, message, ..Terminated::default() }))
    }

    fn container_id(&self, run: &Run) -> SmolStr {
        let RunId { pod, container, attempt } = &run.id;
        let made_up = || format!("{}://{pod}-{container}-{attempt}", self.machine.runtime).into();
        run.container_id.clone().unwrap_or_else(made_up)
    }
}

/// A condition that is true unless some containers fail it, which its message then names.
fn unless_any<'a>(
    type_: &str,
    failing: impl Iterator<Item = &'a PodContainer<'a>>,
    reason: &str,
    adjective: &str,
) -> Condition {
    match failing.map(|container| &container.spec.name).join(" ").as_str() {
        "" => Condition::new(type_, true),
        names => Condition::new(type_, false)
            .because(reason, format!("containers with {adjective} status: [{names}]")),
    }
}

/// Truncates a time as the API stores it, so that a status equals its stored copy.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
