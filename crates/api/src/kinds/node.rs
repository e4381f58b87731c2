//! Nodes, and the taints that keep pods off them.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::NodeAddress;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::is_default;
use crate::{Conditions, Resources, kind};

kind! {
    Node("v1", "Node", "nodes", Cluster) {
        spec: NodeSpec,
        status: NodeStatus,
    }
}

impl Node {
    /// The label that names the runtime of the node's agent.
    pub const RUNTIME_LABEL: &str = "flyball/runtime";

    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_true("Ready")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSpec {
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
    #[serde(rename = "podCIDR")]
    pub pod_cidr: String,
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub capacity: Resources,
    pub allocatable: Resources,
    pub conditions: Conditions,
    pub addresses: Vec<NodeAddress>,
    /// What the agent has mounted or is about to, by [unique name](crate::csi::VolumeId::unique_name).
    pub volumes_in_use: Vec<SmolStr>,
    #[serde(skip_serializing_if = "is_default")]
    pub volumes_attached: Vec<AttachedVolume>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachedVolume {
    pub name: SmolStr,
    pub device_path: SmolStr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: SmolStr,
    #[serde(default, skip_serializing_if = "is_default")]
    pub value: SmolStr,
    pub effect: TaintEffect,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_added: Option<Timestamp>,
}

impl Taint {
    pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
    pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
    pub const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
    pub const MEMORY_PRESSURE: &str = "node.kubernetes.io/memory-pressure";
    pub const DISK_PRESSURE: &str = "node.kubernetes.io/disk-pressure";
    pub const PID_PRESSURE: &str = "node.kubernetes.io/pid-pressure";
    pub const NETWORK_UNAVAILABLE: &str = "node.kubernetes.io/network-unavailable";
    /// An administrator's statement that the node is powered off, so its pods and volumes can be taken from it.
    pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

    pub fn new(key: &str, effect: TaintEffect) -> Self {
        Self { key: key.into(), value: SmolStr::default(), effect, time_added: None }
    }
}

/// As `kubectl taint` takes it.
impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{:?}", self.key, self.value, self.effect)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Toleration {
    /// Empty for every key.
    pub key: SmolStr,
    pub operator: TolerationOperator,
    pub value: SmolStr,
    /// Unset for every effect.
    pub effect: Option<TaintEffect>,
    pub toleration_seconds: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TolerationOperator {
    #[default]
    Equal,
    Exists,
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.effect.is_none_or(|effect| effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && (self.operator == TolerationOperator::Exists || self.value == taint.value)
    }
}
