//! The part of a pod's status that its node writes. Encoded, it is the merge patch that writes it.

use std::{net::IpAddr, sync::Arc};

use flyball_api::{
    Conditions, Resources, SmolStr, Uid, interned,
    kinds::{Phase, Requirements},
};
use flyball_runtime::{Exit, Failure, QosClass, Run, RunId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Phase,
    pub reason: Option<SmolStr>,
    pub message: Option<String>,
    pub observed_generation: i64,
    pub conditions: Conditions,
    #[serde(rename = "hostIP")]
    pub host_ip: Option<IpAddr>,
    #[serde(rename = "hostIPs")]
    pub host_ips: Box<[Address]>,
    #[serde(rename = "podIP")]
    pub pod_ip: Option<IpAddr>,
    #[serde(rename = "podIPs")]
    pub pod_ips: Box<[Address]>,
    pub start_time: Option<Timestamp>,
    pub init_container_statuses: Box<[ContainerStatus]>,
    pub container_statuses: Box<[ContainerStatus]>,
    pub ephemeral_container_statuses: Box<[ContainerStatus]>,
    /// Only the API server sets it.
    #[serde(skip_serializing)]
    pub qos_class: QosClass,
}

impl PodStatus {
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses
            .iter()
            .chain(&self.container_statuses)
            .chain(&self.ephemeral_container_statuses)
    }

    pub fn container(&self, name: &str) -> Option<&ContainerStatus> {
        self.containers().find(|container| container.name == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub ip: IpAddr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: SmolStr,
    pub state: State,
    pub last_state: State,
    pub ready: bool,
    pub started: bool,
    pub restart_count: u32,
    pub image: SmolStr,
    #[serde(rename = "imageID")]
    pub image_id: SmolStr,
    #[serde(rename = "containerID", skip_serializing_if = "Option::is_none")]
    pub container_id: Option<SmolStr>,
    /// What the container runs with, or would start with. If unset, the spec says it.
    #[serde(deserialize_with = "interned", skip_serializing_if = "Option::is_none")]
    pub resources: Option<Arc<Requirements>>,
    /// The requests that the node has admitted, if there are any.
    #[serde(deserialize_with = "interned", skip_serializing_if = "Option::is_none")]
    pub allocated_resources: Option<Arc<Resources>>,
}

impl ContainerStatus {
    pub fn shows_running(&self, attempt: u32) -> bool {
        matches!(self.state, State::Running { .. }) && self.restart_count == attempt
    }

    /// The latest run that this status reports.
    pub fn latest_run(&self, pod: &Uid) -> Option<Run> {
        let (started_at, exit) = match (&self.state, &self.last_state) {
            (State::Running { started_at }, _) => (*started_at, None),
            (State::Terminated(ended), _) | (_, State::Terminated(ended)) => {
                let (reason, message) = (ended.reason.clone(), ended.message.clone());
                (
                    ended.started_at?,
                    Some(Exit { reason, message, ..Exit::new(ended.exit_code, ended.finished_at?) }),
                )
            }
            _ => return None,
        };
        let id = RunId { pod: pod.clone(), container: self.name.clone(), attempt: self.restart_count };
        let (image_id, container_id) = (self.image_id.clone(), self.container_id.clone());
        let resources = self.resources.clone();
        Some(Run { image_id, container_id, resources, exit, ..Run::new(id, self.image.clone(), started_at) })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum State {
    Waiting(Failure),
    Running {
        started_at: Timestamp,
    },
    Terminated(Box<Terminated>),
    #[serde(untagged)]
    Unknown {},
}

impl Default for State {
    fn default() -> Self {
        Self::Unknown {}
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    pub exit_code: i32,
    pub reason: SmolStr,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    #[serde(rename = "containerID", skip_serializing_if = "Option::is_none")]
    pub container_id: Option<SmolStr>,
}
