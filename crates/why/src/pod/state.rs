//! A pod with its containers' states, small enough to list by the thousand.

use flyball_api::{
    Conditions, SmolStr, kind,
    kinds::{Phase, PodSpecView},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A run of this many seconds is no part of a crash loop.
const STEADY_RUN: i64 = 600;
/// The same for a run that may have been stopped from outside, as by a restart of its node.
const STEADY_STOPPED_RUN: i64 = 90;
/// A run shows that a crash loop is over once it has outlasted the one before by this many seconds.
const PROOF: i64 = 10;

kind! {
    PodState("v1", "Pod", "pods", Namespaced) {
        spec: PodSpecView,
        status: Status,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    pub reason: SmolStr,
    pub message: String,
    pub conditions: Conditions,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: SmolStr,
    pub ready: bool,
    pub started: Option<bool>,
    pub restart_count: i32,
    pub state: State,
    pub last_state: State,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub waiting: Option<Wait>,
    pub running: Option<Run>,
    pub terminated: Option<Exit>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wait {
    pub reason: SmolStr,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Run {
    pub started_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exit {
    pub exit_code: i32,
    pub reason: SmolStr,
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

impl PodState {
    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_true("Ready")
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Neither finished nor being deleted.
    pub fn is_active(&self) -> bool {
        !self.is_finished() && !self.metadata.is_deleting()
    }

    /// Whether it has succeeded, or runs as it should. A pod in a crash loop is ready now and then.
    pub fn is_well(&self, now: Timestamp) -> bool {
        let mains = &self.status.container_statuses;
        let is_partly_done = super::runs_to_completion(self)
            && mains.iter().any(ContainerStatus::has_succeeded)
            && mains.iter().all(|container| container.ready || container.has_succeeded());
        let runs = (self.is_ready() || is_partly_done) && self.containers().all(|it| it.crash(now).is_none());
        !self.metadata.is_deleting()
            && (self.status.phase == Phase::Succeeded || (runs && !self.is_finished()))
    }

    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses)
    }

    pub fn container(&self, name: &str) -> Option<&ContainerStatus> {
        self.containers().find(|container| container.name == name)
    }
}

impl Exit {
    /// Whether it is what SIGTERM or SIGKILL brings about.
    fn may_have_been_stopped(&self) -> bool {
        matches!(self.exit_code, 0 | 137 | 143) && self.reason != "OOMKilled"
    }
}

impl ContainerStatus {
    pub fn has_succeeded(&self) -> bool {
        self.state.terminated.as_ref().is_some_and(|exit| exit.exit_code == 0)
    }

    /// The exit that still counts against the container.
    pub fn crash(&self, now: Timestamp) -> Option<&Exit> {
        if let Some(exit) = &self.state.terminated {
            return (exit.exit_code != 0).then_some(exit);
        }
        let last = self.last_state.terminated.as_ref()?;
        if let Some(wait) = &self.state.waiting {
            return (wait.reason == "CrashLoopBackOff").then_some(last);
        }
        let lasted = last.finished_at?.as_second() - last.started_at?.as_second();
        let has_run = now.as_second() - self.state.running.as_ref()?.started_at?.as_second();
        let steady = if last.may_have_been_stopped() { STEADY_STOPPED_RUN } else { STEADY_RUN };
        (self.restart_count >= 2 && lasted < steady && has_run <= lasted + PROOF).then_some(last)
    }
}
