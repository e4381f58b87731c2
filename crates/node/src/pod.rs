//! A pod as its node sees it: the fields that the agent acts on, in a few kilobytes.

mod container;
mod resize;
mod runtime_spec;
mod status;
mod volume;

use std::time::Duration;

use flyball_api::{
    Labels, Resources, SmolStr, kind,
    kinds::{ContainerView, PodSpecView, Requirements, RestartPolicy, null_as_default},
};
use flyball_runtime::{Failure, HostAlias};
use k8s_openapi::api::core::v1::{Affinity, PodDNSConfig, PodOS, PodSecurityContext};
use serde::{Deserialize, Serialize};

pub use self::{container::*, resize::*, status::*, volume::*};

const DEFAULT_GRACE_SECONDS: i64 = 30;
const MAX_HOSTNAME_BYTES: usize = 63;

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
    pub ephemeral_containers: Box<[Container]>,
    pub volumes: Box<[Volume]>,
    pub image_pull_secrets: Box<[LocalRef]>,
    pub priority: i32,
    pub resources: Requirements,
    pub overhead: Resources,
    pub node_selector: Labels,
    pub affinity: Option<Box<Affinity>>,
    pub restart_policy: RestartPolicy,
    pub termination_grace_period_seconds: Option<i64>,
    pub active_deadline_seconds: Option<i64>,
    pub readiness_gates: Vec<ReadinessGate>,
    pub service_account_name: SmolStr,
    pub hostname: Option<SmolStr>,
    pub subdomain: Option<SmolStr>,
    #[serde(rename = "setHostnameAsFQDN")]
    pub set_hostname_as_fqdn: bool,
    pub host_aliases: Box<[HostAlias]>,
    pub dns_policy: DnsPolicy,
    pub dns_config: Option<Box<PodDNSConfig>>,
    pub host_network: bool,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    pub share_process_namespace: bool,
    pub host_users: Option<bool>,
    pub os: Option<Box<PodOS>>,
    pub enable_service_links: Option<bool>,
    pub runtime_class_name: Option<SmolStr>,
    pub security_context: Option<Box<PodSecurityContext>>,
    /// Not a field of the API: why the node has not admitted a resize. While it is set, the containers here have the
    /// resources that were admitted before.
    #[serde(skip)]
    pub pending_resize: Option<Box<Failure>>,
}

impl PodSpec {
    /// What the pod asks of a node, in the form that the scheduler's rules read.
    pub fn view(&self) -> PodSpecView {
        let view = |container: &Container| ContainerView {
            name: container.name.clone(),
            resources: container.resources.clone(),
            ports: container.ports.to_vec(),
            restart_policy: container.restart_policy,
        };
        PodSpecView {
            containers: self.containers.iter().map(view).collect(),
            init_containers: self.init_containers.iter().map(view).collect(),
            resources: self.resources.clone(),
            overhead: self.overhead.clone(),
            node_selector: self.node_selector.clone(),
            affinity: self.affinity.clone(),
            ..PodSpecView::default()
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DnsPolicy {
    #[default]
    ClusterFirst,
    ClusterFirstWithHostNet,
    /// The node's own settings.
    Default,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReadinessGate {
    pub condition_type: SmolStr,
}

/// Which list of the pod a container is in, and how it is started and stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Runs to completion before the next container starts.
    Init,
    /// Starts among the init containers, and outlasts the main ones.
    Sidecar,
    Main,
    /// Added to a running pod for debugging. It runs once, and has no effect on the pod's phase or readiness.
    Ephemeral,
}

impl Pod {
    /// Every container, init containers first and ephemeral ones last. The agent knows a container by its
    /// index in this order.
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().chain(&self.spec.containers).chain(&self.spec.ephemeral_containers)
    }

    pub fn container(&self, index: usize) -> &Container {
        self.containers().nth(index).expect("a pod never loses a container")
    }

    pub fn role(&self, index: usize) -> Role {
        match self.spec.init_containers.get(index) {
            Some(container) if container.restart_policy == Some(RestartPolicy::Always) => Role::Sidecar,
            Some(_) => Role::Init,
            None if index < self.spec.init_containers.len() + self.spec.containers.len() => Role::Main,
            None => Role::Ephemeral,
        }
    }

    pub fn restart_policy(&self, index: usize) -> RestartPolicy {
        match (self.role(index), self.spec.restart_policy) {
            (Role::Sidecar, _) => RestartPolicy::Always,
            (Role::Init, RestartPolicy::Always) => RestartPolicy::OnFailure,
            (Role::Ephemeral, _) => RestartPolicy::Never,
            (_, policy) => policy,
        }
    }

    /// How long its containers get to stop.
    pub fn grace(&self) -> Duration {
        let asked =
            self.metadata.deletion_grace_period_seconds.or(self.spec.termination_grace_period_seconds);
        seconds(asked.unwrap_or(DEFAULT_GRACE_SECONDS))
    }

    /// What the whole pod requests and is limited to. It has a CPU or memory limit only if it sets one itself, or
    /// if each of its containers does.
    pub fn resources(&self) -> Requirements {
        let view = self.spec.view();
        let mut limits = view.limits();
        for name in ["cpu", "memory"] {
            let mut containers = view.containers.iter().chain(&view.init_containers);
            if view.resources.limits.amount(name).is_zero()
                && containers.any(|it| it.resources.limits.amount(name).is_zero())
            {
                limits.remove(name);
            }
        }
        Requirements { requests: view.requests(), limits }
    }

    /// A pod's name may be longer than a host's.
    pub fn hostname(&self) -> &str {
        let name = self.spec.hostname.as_ref().unwrap_or(&self.metadata.name).as_str();
        name.get(..MAX_HOSTNAME_BYTES).map_or(name, |cut| cut.trim_end_matches(['-', '.']))
    }
}

/// A duration from the API. A negative one counts as zero.
pub fn seconds(count: impl TryInto<u64>) -> Duration {
    Duration::from_secs(count.try_into().unwrap_or(0))
}
