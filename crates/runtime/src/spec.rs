//! What a runtime is asked to run. Each runtime translates these types: into CRI's messages, or into the
//! arguments of a process.

use std::{collections::BTreeMap, path::PathBuf};

use flyball_api::{
    Labels, ObjectKey, SmolStr, Uid,
    kinds::{PortView, Requirements},
};
use serde::{Deserialize, Serialize};

use crate::RunId;

/// What a pod's containers share: namespaces, names and a cgroup.
#[derive(Clone, Debug, Default)]
pub struct SandboxSpec {
    pub uid: Uid,
    pub key: ObjectKey,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    pub runtime_class: Option<SmolStr>,
    pub namespaces: Namespaces,
    /// Unused on the node's network.
    pub hostname: String,
    /// The names that `/etc/hosts` gives to the pod's own address.
    pub own_names: Vec<String>,
    pub host_aliases: Vec<HostAlias>,
    /// The ports that have a `hostPort`.
    pub host_ports: Vec<PortView>,
    pub qos_class: QosClass,
    /// The kernel should kill the pod's containers last when memory runs out.
    pub is_node_critical: bool,
    /// The requests and limits of the whole pod.
    pub resources: Requirements,
    pub security: SandboxSecurity,
}

/// By default the containers share the pod's network and IPC namespaces, and each has its own PID namespace.
#[derive(Clone, Copy, Debug, Default)]
pub struct Namespaces {
    pub host_network: bool,
    pub host_ipc: bool,
    pub host_pid: bool,
    pub shared_pid: bool,
    /// The pod asks for a user namespace, with `hostUsers: false`.
    pub own_users: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostAlias {
    pub ip: SmolStr,
    pub hostnames: Vec<SmolStr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QosClass {
    #[default]
    BestEffort,
    Burstable,
    Guaranteed,
}

/// The lines of a pod's `/etc/resolv.conf`.
#[derive(Debug, Default, PartialEq)]
pub struct DnsConfig {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

/// The user and the label are those of the sandbox's own process. The groups and sysctls hold for every container.
#[derive(Clone, Debug, Default)]
pub struct SandboxSecurity {
    pub user: Option<i64>,
    pub group: Option<i64>,
    pub se_linux: Option<SeLinuxLabel>,
    pub fs_group: Option<i64>,
    pub supplemental_groups: Vec<i64>,
    /// The groups that the image lists for its user are left out.
    pub strict_groups: bool,
    /// Names, in the form with dots, and values.
    pub sysctls: Vec<(String, String)>,
    /// Some container is.
    pub privileged: bool,
}

/// One run of a container. It holds the values of Secrets, so it has no `Debug`.
#[derive(Default)]
pub struct ContainerSpec {
    pub id: RunId,
    /// See [`Run::streak`](crate::Run::streak).
    pub streak: u32,
    pub image: SmolStr,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_dir: SmolStr,
    pub environment: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    /// Raw block volumes.
    pub devices: Vec<Mount>,
    pub ports: Vec<PortView>,
    pub resources: Requirements,
    pub security: ContainerSecurity,
    pub stdio: StdioConfig,
    pub termination_message_path: SmolStr,
    pub termination_message_policy: TerminationMessagePolicy,
    /// The container whose processes this one sees.
    pub target_container: Option<SmolStr>,
    /// It is restarted whenever it exits, so it is not meant to finish.
    pub is_long_running: bool,
}

/// The container's own settings, and the pod's where it has none.
#[derive(Clone, Debug, Default)]
pub struct ContainerSecurity {
    /// If unset, the image decides.
    pub user: Option<i64>,
    pub group: Option<i64>,
    pub run_as_non_root: bool,
    pub privileged: bool,
    pub no_new_privileges: bool,
    /// As the user spelled them.
    pub add_capabilities: Vec<String>,
    pub drop_capabilities: Vec<String>,
    pub read_only_root: bool,
    pub unmasked_proc: bool,
    pub seccomp: Profile,
    /// If unset, the runtime decides.
    pub app_armor: Option<Profile>,
    pub se_linux: Option<SeLinuxLabel>,
}

impl ContainerSecurity {
    pub fn needs_app_armor(&self) -> bool {
        self.app_armor.as_ref().is_some_and(|profile| *profile != Profile::Unconfined)
    }
}

/// A seccomp or AppArmor profile.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Profile {
    #[default]
    Unconfined,
    RuntimeDefault,
    /// The relative path of a seccomp profile, or the name of an AppArmor profile.
    Localhost(String),
}

/// A part that is empty is left to the runtime.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeLinuxLabel {
    pub user: String,
    pub role: String,
    pub type_: String,
    pub level: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StdioConfig {
    pub stdin: bool,
    /// Standard input is closed when the first client that attached has no more to send.
    pub stdin_once: bool,
    pub tty: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum TerminationMessagePolicy {
    #[default]
    File,
    FallbackToLogsOnError,
}

#[derive(Clone, Debug, Default)]
pub struct Mount {
    /// On the node.
    pub source: PathBuf,
    /// In the container.
    pub target: String,
    pub read_only: bool,
    pub recursive_read_only: RecursiveReadOnly,
    pub propagation: MountPropagation,
}

/// Whether the mounts below a read-only mount are read-only too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RecursiveReadOnly {
    #[default]
    Disabled,
    IfPossible,
    Enabled,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountPropagation {
    #[default]
    None,
    HostToContainer,
    Bidirectional,
}
