//! A container's specification.

use std::time::Duration;

use flyball_api::{
    Quantity, SmolStr,
    kinds::{PortView, Requirements, RestartPolicy},
};
use flyball_runtime::{MountPropagation, RecursiveReadOnly, TerminationMessagePolicy};
use k8s_openapi::{api::core::v1::SecurityContext, apimachinery::pkg::util::intstr::IntOrString};
use serde::{Deserialize, Serialize};

use super::{ResizePolicy, seconds};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: SmolStr,
    pub image: SmolStr,
    pub image_pull_policy: PullPolicy,
    pub command: Box<[String]>,
    pub args: Box<[String]>,
    pub working_dir: SmolStr,
    pub env: Box<[EnvVar]>,
    pub env_from: Box<[EnvFromSource]>,
    pub ports: Box<[PortView]>,
    pub resources: Requirements,
    pub resize_policy: Box<[ResizePolicy]>,
    pub volume_mounts: Box<[VolumeMount]>,
    pub volume_devices: Box<[VolumeDevice]>,
    pub restart_policy: Option<RestartPolicy>,
    pub startup_probe: Option<Box<Probe>>,
    pub readiness_probe: Option<Box<Probe>>,
    pub liveness_probe: Option<Box<Probe>>,
    pub lifecycle: Lifecycle,
    pub termination_message_path: SmolStr,
    pub termination_message_policy: TerminationMessagePolicy,
    pub security_context: Option<Box<SecurityContext>>,
    pub stdin: bool,
    pub stdin_once: bool,
    pub tty: bool,
    /// For an ephemeral container: the container whose processes it sees.
    pub target_container_name: Option<SmolStr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum PullPolicy {
    Always,
    #[default]
    IfNotPresent,
    Never,
}

/// Another object of the pod's namespace, or a volume of the pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LocalRef {
    pub name: SmolStr,
    pub optional: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvVar {
    pub name: SmolStr,
    pub value: String,
    pub value_from: Option<Box<EnvVarSource>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvVarSource {
    pub field_ref: Option<FieldRef>,
    pub resource_field_ref: Option<ResourceRef>,
    pub config_map_key_ref: Option<KeyRef>,
    pub secret_key_ref: Option<KeyRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldRef {
    pub field_path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceRef {
    pub container_name: Option<SmolStr>,
    pub resource: SmolStr,
    pub divisor: Quantity,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyRef {
    #[serde(flatten)]
    pub object: LocalRef,
    pub key: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvFromSource {
    pub prefix: SmolStr,
    pub config_map_ref: Option<LocalRef>,
    pub secret_ref: Option<LocalRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: SmolStr,
    pub mount_path: String,
    pub sub_path: String,
    pub sub_path_expr: String,
    pub read_only: bool,
    pub recursive_read_only: RecursiveReadOnly,
    pub mount_propagation: MountPropagation,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeDevice {
    pub name: SmolStr,
    pub device_path: String,
}

impl VolumeMount {
    /// Whether this is the mount of API credentials that the API server adds to every container.
    pub fn is_api_access(&self) -> bool {
        self.name.starts_with(super::API_ACCESS_PREFIX)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    pub post_start: Option<Box<Action>>,
    pub pre_stop: Option<Box<Action>>,
}

/// The API server fills in every number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    #[serde(flatten)]
    pub action: Action,
    #[serde(default)]
    pub initial_delay_seconds: u32,
    pub timeout_seconds: u32,
    pub period_seconds: u32,
    pub success_threshold: u32,
    pub failure_threshold: u32,
    pub termination_grace_period_seconds: Option<i64>,
}

impl Probe {
    pub fn period(&self) -> Duration {
        seconds(self.period_seconds.max(1))
    }
}

/// What a probe or a hook does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Exec { command: Vec<String> },
    HttpGet(HttpGet),
    TcpSocket { host: Option<String>, port: IntOrString },
    Grpc { port: i32, service: Option<String> },
    Sleep { seconds: i64 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HttpGet {
    pub scheme: Scheme,
    pub host: Option<String>,
    pub port: IntOrString,
    pub path: String,
    pub http_headers: Vec<Header>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Scheme {
    #[default]
    Http,
    Https,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub name: String,
    pub value: String,
}
