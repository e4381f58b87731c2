//! How far a workload is from what its spec asks for, by its own status.

use std::time::Duration;

use flyball_api::kinds::Job;
use flyball_apiserver::{Detail, Object};
use serde::Serialize;
use serde_json::Value;

/// The longest that a Job waits before it replaces a pod that has failed.
const MAX_JOB_BACKOFF: Duration = Duration::from_secs(600);

/// A workload's pods. For a finished Job, and a pod that is meant to finish, success counts as readiness.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Count {
    pub wanted: i64,
    pub ready: i64,
}

#[derive(Debug, Default)]
pub struct Progress {
    pub generation: i64,
    pub count: Count,
    /// The pods that a rollout has yet to replace.
    pub outdated: i64,
    /// Whether its controller has pods still to create.
    pub lacks_pods: bool,
    /// Why a Job has failed.
    pub failure: Option<String>,
    /// How long it may go without a change before one of its timers fires.
    pub next_timer: Duration,
}

impl Count {
    pub fn shortfall(self) -> i64 {
        (self.wanted - self.ready).max(0)
    }
}

impl Progress {
    pub fn of(workload: &Object) -> Self {
        let object = workload.to_value(Detail::WithoutManagedFields);
        let (spec, status) = (&object["spec"], &object["status"]);
        let progress = match workload.served().resource().kind.as_str() {
            "Pod" => Self::of_pod(status),
            "Job" => Self::of_job(spec, status),
            "DaemonSet" => Self::of_daemon_set(spec, status),
            kind => Self::of_replicas(kind, spec, status),
        };
        Self { generation: number(&object["metadata"]["generation"]), ..progress }
    }

    pub fn is_complete(&self) -> bool {
        self.count.shortfall() == 0 && self.outdated == 0
    }

    fn of_pod(status: &Value) -> Self {
        let is_healthy = status["phase"] == "Succeeded" || true_condition(status, "Ready").is_some();
        Self { count: Count { wanted: 1, ready: is_healthy.into() }, ..Self::default() }
    }

    fn of_replicas(kind: &str, spec: &Value, status: &Value) -> Self {
        let [existing, updated, ready] =
            ["replicas", "updatedReplicas", "readyReplicas"].map(|field| number(&status[field]));
        let wanted = if spec["paused"] == true { existing } else { number(&spec["replicas"]) };
        let to_update = match kind {
            "Deployment" if spec["paused"] != true => existing,
            "StatefulSet" if is_rolling(spec) => {
                existing.min(wanted - number(&spec["updateStrategy"]["rollingUpdate"]["partition"]))
            }
            _ => 0,
        };
        Self {
            count: Count { wanted, ready },
            outdated: (to_update - updated).max(0),
            lacks_pods: if kind == "Deployment" { updated } else { existing } < wanted,
            next_timer: time_until_available(spec, ready, number(&status["availableReplicas"])),
            ..Self::default()
        }
    }

    fn of_daemon_set(spec: &Value, status: &Value) -> Self {
        let [wanted, existing, updated, ready] =
            ["desiredNumberScheduled", "currentNumberScheduled", "updatedNumberScheduled", "numberReady"]
                .map(|field| number(&status[field]));
        Self {
            count: Count { wanted, ready },
            outdated: if is_rolling(spec) { (existing - updated).max(0) } else { 0 },
            lacks_pods: existing < wanted || (is_rolling(spec) && updated < wanted),
            next_timer: time_until_available(spec, ready, number(&status["numberAvailable"])),
            ..Self::default()
        }
    }

    fn of_job(spec: &Value, status: &Value) -> Self {
        let [active, ready, succeeded] = ["active", "ready", "succeeded"].map(|field| number(&status[field]));
        if true_condition(status, "Complete").is_some() {
            return Self { count: Count { wanted: succeeded, ready: succeeded }, ..Self::default() };
        }
        if let Some(failed) = true_condition(status, "Failed") {
            return Self {
                failure: Some(failed["message"].as_str().unwrap_or_default().into()),
                ..Self::default()
            };
        }
        let is_ours = spec["managedBy"].as_str().is_none_or(|by| by == Job::BUILT_IN_MANAGER);
        let lacks_pods = active == 0 && is_ours && spec["suspend"] != true && spec["parallelism"] != 0;
        Self {
            count: Count { wanted: active.max(lacks_pods.into()), ready },
            lacks_pods,
            next_timer: if lacks_pods && number(&status["failed"]) > 0 {
                MAX_JOB_BACKOFF
            } else {
                Duration::ZERO
            },
            ..Self::default()
        }
    }
}

fn is_rolling(spec: &Value) -> bool {
    spec["updateStrategy"]["type"] == "RollingUpdate"
}

/// The longest wait until the pods that are ready count as available.
fn time_until_available(spec: &Value, ready: i64, available: i64) -> Duration {
    let seconds = spec["minReadySeconds"].as_u64().filter(|_| ready > available);
    Duration::from_secs(seconds.unwrap_or_default())
}

fn true_condition<'a>(status: &'a Value, type_: &str) -> Option<&'a Value> {
    status["conditions"].as_array()?.iter().find(|it| it["type"] == type_ && it["status"] == "True")
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or_default()
}
