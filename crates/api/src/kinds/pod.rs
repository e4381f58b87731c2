//! Pods: in full, for whoever creates one, and as the slim view that the control plane and `flyball why` list.

use std::{borrow::Cow, fmt, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;

use super::Toleration;
use crate::{
    Condition, Conditions, Labels, Resources, SharedList, interned, kind, shared::without_spare_capacity,
};

kind! {
    /// Every field, in the types of `k8s-openapi`. It takes tens of kilobytes. To cache many pods, use [`PodView`].
    Pod("v1", "Pod", "pods", Namespaced) {
        spec: core::PodSpec,
        status: core::PodStatus,
    }
    /// What the control plane needs to know about a pod.
    PodView("v1", "Pod", "pods", Namespaced) {
        spec: PodSpecView,
        status: PodStatusView,
    }
}

/// Decodes a pod template that is held as JSON. Going through text reuses the decoder of the kinds above.
pub fn decode_pod_template(template: &Value) -> serde_json::Result<core::PodTemplateSpec> {
    serde_json::from_str(&template.to_string())
}

impl Condition {
    pub const DISRUPTION_TARGET: &str = "DisruptionTarget";
    /// The node has not admitted the resources in a pod's spec.
    pub const RESIZE_PENDING: &str = "PodResizePending";
    /// The reason of a pending resize that the node could not admit even if it had no other pod.
    pub const RESIZE_INFEASIBLE: &str = "Infeasible";
    /// The node has admitted resources that a running container does not have yet.
    pub const RESIZE_IN_PROGRESS: &str = "PodResizeInProgress";

    /// Says that a pod is about to end through no fault of its own, which a Job's failure policy may ignore.
    pub fn disruption_target(reason: &str, message: impl Into<String>) -> Self {
        Self::new(Self::DISRUPTION_TARGET, true).because(reason, message)
    }
}

impl PodView {
    pub fn node(&self) -> Option<&SmolStr> {
        self.spec.node_name.as_ref()
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Neither finished nor being deleted.
    pub fn is_active(&self) -> bool {
        !self.is_finished() && !self.metadata.is_deleting()
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_true("Ready")
    }

    /// When a ready pod became so.
    pub fn ready_since(&self) -> Option<Timestamp> {
        let ready = self.status.conditions.get("Ready").filter(|ready| ready.is_true())?;
        Some(ready.last_transition_time.unwrap_or(self.metadata.creation_timestamp))
    }

    /// Sets the [`Condition::disruption_target`].
    pub fn mark_disrupted(&mut self, reason: &str, message: &str, now: Timestamp) {
        self.status.conditions.set(Condition::disruption_target(reason, message), now);
    }

    /// Those of the init containers come first.
    pub fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatusView> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses)
    }

    pub fn container_status(&self, name: &str) -> Option<&ContainerStatusView> {
        self.container_statuses().find(|container| container.name == name)
    }

    /// The spec, with the resources that count against a node or a quota. During a resize, those are the larger of
    /// what each container asks for and what it has. A resize that is infeasible does not count.
    pub fn counted_spec(&self) -> Cow<'_, PodSpecView> {
        let lasting = self.spec.lasting_containers();
        let changed: Vec<_> =
            lasting.filter_map(|it| Some((&it.name, self.counted_resources(it)?))).collect();
        let mut spec = Cow::Borrowed(&self.spec);
        for (name, resources) in changed {
            let PodSpecView { containers, init_containers, .. } = spec.to_mut();
            if let Some(container) = containers.iter_mut().chain(init_containers).find(|it| it.name == *name)
            {
                container.resources = resources;
            }
        }
        spec
    }

    /// `None` unless the container is being resized.
    fn counted_resources(&self, container: &ContainerView) -> Option<Requirements> {
        let (status, asked) = (self.container_status(&container.name)?, &container.resources);
        let actual = status.resources.as_deref()?;
        let allocated = status.allocated_resources.as_deref().unwrap_or(&actual.requests);
        if actual == asked && *allocated == asked.requests {
            return None;
        }
        let mut counted = actual.clone();
        counted.requests.raise_to(allocated);
        if !self.is_resize_infeasible() {
            counted.requests.raise_to(&asked.requests);
            counted.limits.raise_to(&asked.limits);
        }
        Some(counted)
    }

    /// A verdict on an earlier spec says nothing of this one, which would otherwise get past every quota.
    fn is_resize_infeasible(&self) -> bool {
        self.status.conditions.get(Condition::RESIZE_PENDING).is_some_and(|pending| {
            let is_outdated = (1..self.metadata.generation).contains(&pending.observed_generation);
            pending.reason == Condition::RESIZE_INFEASIBLE && !is_outdated
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpecView {
    pub node_name: Option<SmolStr>,
    pub scheduler_name: SmolStr,
    pub scheduling_gates: Vec<core::PodSchedulingGate>,
    pub priority: i32,
    pub priority_class_name: SmolStr,
    pub preemption_policy: Option<PreemptionPolicy>,
    pub node_selector: Labels,
    pub affinity: Option<Box<core::Affinity>>,
    pub tolerations: SharedList<Toleration>,
    pub topology_spread_constraints: Vec<core::TopologySpreadConstraint>,
    pub containers: SharedList<ContainerView>,
    #[serde(deserialize_with = "without_spare_capacity")]
    pub init_containers: Vec<ContainerView>,
    /// Amounts for the pod as a whole, which stand in for the sum of its containers'.
    pub resources: Requirements,
    pub overhead: Resources,
    #[serde(deserialize_with = "without_spare_capacity")]
    pub volumes: Vec<VolumeView>,
    pub restart_policy: RestartPolicy,
    pub active_deadline_seconds: Option<i64>,
    pub hostname: SmolStr,
    pub subdomain: SmolStr,
}

impl PodSpecView {
    /// The most that the pod asks of its node at any moment.
    pub fn requests(&self) -> Resources {
        let mut requests = self.peak(|requirements| &requirements.requests);
        requests.add(&self.overhead);
        requests
    }

    /// Overhead adds only to the limits that are set.
    pub fn limits(&self) -> Resources {
        let limits = self.peak(|requirements| &requirements.limits);
        limits.iter().map(|(name, &limit)| (name.clone(), limit + self.overhead.amount(name))).collect()
    }

    /// The containers that run for as long as the pod does.
    pub fn lasting_containers(&self) -> impl Iterator<Item = &ContainerView> {
        self.containers.iter().chain(self.init_containers.iter().filter(|container| container.is_sidecar()))
    }

    /// Each init container runs beside the sidecars before it, and the main containers beside them all.
    fn peak(&self, amounts: fn(&Requirements) -> &Resources) -> Resources {
        let (mut running, mut peak) = (Resources::new(), Resources::new());
        for container in &self.init_containers {
            let mut together = running.clone();
            together.add(amounts(&container.resources));
            peak.raise_to(&together);
            if container.is_sidecar() {
                running = together;
            }
        }
        self.containers.iter().for_each(|container| running.add(amounts(&container.resources)));
        peak.raise_to(&running);
        amounts(&self.resources).iter().for_each(|(name, &amount)| peak.insert(name.clone(), amount));
        peak
    }
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerView {
    pub name: SmolStr,
    pub resources: Requirements,
    #[serde(deserialize_with = "without_spare_capacity")]
    pub ports: Vec<PortView>,
    pub restart_policy: Option<RestartPolicy>,
}

impl ContainerView {
    /// For an init container: whether it keeps running beside the main ones.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy == Some(RestartPolicy::Always)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Requirements {
    pub requests: Resources,
    pub limits: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PortView {
    pub name: SmolStr,
    pub protocol: Protocol,
    pub container_port: u16,
    pub host_port: Option<u16>,
    #[serde(rename = "hostIP")]
    pub host_ip: SmolStr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeView {
    pub name: SmolStr,
    pub persistent_volume_claim: Option<core::PersistentVolumeClaimVolumeSource>,
    pub ephemeral: Option<Box<core::EphemeralVolumeSource>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatusView {
    pub phase: Phase,
    pub reason: SmolStr,
    pub message: String,
    pub conditions: Conditions,
    #[serde(rename = "podIP")]
    pub pod_ip: Option<SmolStr>,
    pub start_time: Option<Timestamp>,
    pub nominated_node_name: Option<SmolStr>,
    #[serde(deserialize_with = "without_spare_capacity")]
    pub container_statuses: Vec<ContainerStatusView>,
    #[serde(deserialize_with = "without_spare_capacity")]
    pub init_container_statuses: Vec<ContainerStatusView>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatusView {
    pub name: SmolStr,
    pub ready: bool,
    pub started: Option<bool>,
    pub restart_count: i32,
    pub state: ContainerStateView,
    pub last_state: ContainerStateView,
    /// What the container runs with.
    #[serde(deserialize_with = "interned", skip_serializing_if = "Option::is_none")]
    pub resources: Option<Arc<Requirements>>,
    /// The requests that its node has admitted.
    #[serde(deserialize_with = "interned", skip_serializing_if = "Option::is_none")]
    pub allocated_resources: Option<Arc<Resources>>,
}

impl ContainerStatusView {
    pub fn has_succeeded(&self) -> bool {
        self.state.terminated.as_ref().is_some_and(|exit| exit.exit_code == 0)
    }

    pub fn is_in_crash_loop_back_off(&self) -> bool {
        self.state.waiting.as_ref().is_some_and(|waiting| waiting.reason == "CrashLoopBackOff")
    }
}

/// The large states are boxed, because most cached containers are running.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerStateView {
    pub waiting: Option<Box<Waiting>>,
    pub running: Option<Running>,
    pub terminated: Option<Box<Terminated>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Waiting {
    pub reason: SmolStr,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Running {
    pub started_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    pub exit_code: i32,
    pub reason: SmolStr,
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RestartPolicy {
    #[default]
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PreemptionPolicy {
    PreemptLowerPriority,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

/// As the API spells it.
impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Kind;

    #[test]
    fn requests_are_the_peak_of_the_pods_life() {
        let plain = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu}}});
        let sidecar = |cpu: &str| json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": cpu}}});
        let cpu = |spec: Value| {
            PodView::decode(&json!({"spec": spec}).to_string())
                .unwrap()
                .spec
                .requests()
                .amount("cpu")
                .to_string()
        };
        assert_eq!(cpu(json!({"containers": [plain("1"), plain("500m")]})), "1500m");
        assert_eq!(cpu(json!({"initContainers": [plain("3"), plain("2")], "containers": [plain("1")]})), "3");
        assert_eq!(
            cpu(json!({"initContainers": [sidecar("1"), plain("3")], "containers": [plain("1")]})),
            "4"
        );
        assert_eq!(
            cpu(json!({"initContainers": [plain("3"), sidecar("2")], "containers": [plain("2")]})),
            "4"
        );
        assert_eq!(cpu(json!({"overhead": {"cpu": "1"}, "resources": {"requests": {"cpu": "5"}}})), "6");
    }
}
