//! A pod as its node sees it: the fields that the agent acts on, in a few kilobytes.

mod container;
mod status;
mod volume;

use std::time::Duration;

use flyball_api::{
    SmolStr, kind,
    kinds::{RestartPolicy, null_as_default},
};
use k8s_openapi::api::core::v1::PodSecurityContext;
use serde::{Deserialize, Serialize};

pub use self::{container::*, status::*, volume::*};

const DEFAULT_GRACE_SECONDS: i64 = 30;

kind! {
    Pod("v1", "Pod", "pods", Namespaced) {
        spec: PodSpec,
        status: PodStatus,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: SmolStr,
    pub init_containers: Box<[Container]>,
    #[serde(deserialize_with = "null_as_default")]
    pub containers: Box<[Container]>,
    pub volumes: Box<[Volume]>,
    pub restart_policy: RestartPolicy,
    pub termination_grace_period_seconds: Option<i64>,
    pub active_deadline_seconds: Option<i64>,
    pub readiness_gates: Vec<ReadinessGate>,
    pub service_account_name: SmolStr,
    pub hostname: Option<SmolStr>,
    pub host_network: bool,
    pub host_users: Option<bool>,
    pub enable_service_links: Option<bool>,
    pub runtime_class_name: Option<SmolStr>,
    pub security_context: Option<Box<PodSecurityContext>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReadinessGate {
    pub condition_type: SmolStr,
}

/// The part that a container plays in its pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Runs to completion before the next container starts.
    Init,
    /// Starts among the init containers, and outlasts the main ones.
    Sidecar,
    Main,
}

impl Pod {
    /// Every container, init containers first. The agent knows a container by its index in this order.
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().chain(&self.spec.containers)
    }

    pub fn container(&self, index: usize) -> &Container {
        let inits = &self.spec.init_containers;
        inits.get(index).unwrap_or_else(|| &self.spec.containers[index - inits.len()])
    }

    pub fn role(&self, index: usize) -> Role {
        match self.spec.init_containers.get(index) {
            Some(container) if container.restart_policy == Some(RestartPolicy::Always) => Role::Sidecar,
            Some(_) => Role::Init,
            None => Role::Main,
        }
    }

    pub fn restart_policy(&self, index: usize) -> RestartPolicy {
        match (self.role(index), self.spec.restart_policy) {
            (Role::Sidecar, _) => RestartPolicy::Always,
            (Role::Init, RestartPolicy::Always) => RestartPolicy::OnFailure,
            (_, policy) => policy,
        }
    }

    /// How long its containers get to stop.
    pub fn grace(&self) -> Duration {
        let asked =
            self.metadata.deletion_grace_period_seconds.or(self.spec.termination_grace_period_seconds);
        seconds(asked.unwrap_or(DEFAULT_GRACE_SECONDS))
    }

    pub fn hostname(&self) -> &str {
        self.spec.hostname.as_ref().unwrap_or(&self.metadata.name)
    }
}

/// A span from the API, where a negative one counts as none.
pub fn seconds(count: impl TryInto<u64>) -> Duration {
    Duration::from_secs(count.try_into().unwrap_or(0))
}
