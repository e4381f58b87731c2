//! The interface between the node agent and whatever runs containers, and the runtime that runs nothing.
//!
//! The calls of [`Runtime`] follow CRI's. A runtime never sees a Pod: it is given a [`SandboxSpec`] and
//! [`ContainerSpec`]s, in which variables, volumes and defaults are already resolved. It does not talk to the
//! API server, and it knows nothing of Services or DNS.

pub mod addresses;
pub mod host;
pub mod log;
mod run;
mod simulated;
mod spec;
pub mod streams;

use std::{
    fmt::Display,
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use flyball_api::{ObjectKey, Resources, SmolStr, Uid, kinds::Requirements};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use self::streams::{Input, Output, Streams};
pub use self::{run::*, simulated::SimulatedRuntime, spec::*};

/// Every call is safe to repeat, and the containers outlive the agent.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn machine(&self) -> &Machine;

    /// The pods that an earlier agent left behind. Called once, first. `reported` is what the pods' statuses say
    /// is running, for a runtime that keeps no record of its own.
    async fn recover(&self, reported: Vec<RecoveredPod>) -> io::Result<Vec<RecoveredPod>>;

    /// The error says why the runtime cannot take pods now.
    async fn health(&self) -> Result<(), String> {
        Ok(())
    }

    /// Periodic work, such as rotating logs and removing unused images. It may never return.
    async fn run_background_tasks(&self) {}

    /// `None` if this runtime does not use images.
    fn images(&self) -> Option<&dyn ImageService> {
        None
    }

    /// Fails if the pod has a setting that this runtime can never apply. The pod is then rejected.
    fn admit(&self, _sandbox: &SandboxSpec, _containers: &[ContainerSpec]) -> Result<(), Failure> {
        Ok(())
    }

    /// A message for each setting that the pod will run without.
    fn caveats(&self, _sandbox: &SandboxSpec, _containers: &[ContainerSpec]) -> Vec<String> {
        Vec::new()
    }

    /// `handler` is that of the pod's RuntimeClass, or empty. Any earlier sandbox of the pod is stopped,
    /// and the new one has the same folder.
    async fn run_sandbox(
        &self,
        spec: &SandboxSpec,
        handler: &str,
        dns: DnsConfig,
    ) -> Result<Sandbox, Failure>;

    /// Applies the resources in `spec` to the pod's sandbox, if that runs. It fails if a memory limit is below
    /// what is in use.
    async fn resize_sandbox(&self, _spec: &SandboxSpec) -> io::Result<()> {
        Ok(())
    }

    /// Returns when the sandbox has died.
    async fn wait_sandbox(&self, _pod: &Uid) {
        std::future::pending().await
    }

    /// Frees the address of a pod whose containers have all exited, if it has one. Their logs stay.
    async fn stop_sandbox(&self, pod: &Uid) -> io::Result<()>;

    /// Removes every trace of a pod whose containers have all exited.
    async fn remove_sandbox(&self, pod: &Uid) -> io::Result<()>;

    /// Starts a run, and forgets the container's runs but this one and the one before. A program that
    /// cannot be executed makes a run that has exited.
    async fn start_container(&self, sandbox: &SandboxSpec, spec: ContainerSpec) -> Result<Run, Failure>;

    /// Gives a running container other resources, which [`recover`](Self::recover) then reports. They must fit in
    /// those of its sandbox. It fails if a memory limit is below what is in use.
    async fn resize_container(&self, sandbox: &SandboxSpec, run: &Run, to: &Requirements) -> io::Result<()>;

    /// Need not wait for the run to exit.
    async fn stop_container(&self, run: &RunId, signal: Signal) -> io::Result<()>;

    async fn wait_container(&self, run: &RunId) -> Exit;

    /// Returns when the run's process is dead, if the runtime knows that before it knows the exit code. Otherwise
    /// it never returns.
    async fn wait_process(&self, _run: &RunId) {
        std::future::pending().await
    }

    /// Runs a command in a container, to its end or until the future is dropped. The error
    /// [`io::ErrorKind::NotConnected`] says that the runtime is unavailable, and nothing about the container.
    async fn exec(&self, run: &RunId, command: &[String]) -> io::Result<ExecResult>;

    /// Runs a caller's command in a container, and returns its exit code. Dropping the future kills it.
    async fn run_command(&self, _run: &RunId, _command: &[String], _: Streams) -> io::Result<i32> {
        Err(simulated_error())
    }

    /// Joins a caller to a run's own streams, until either leaves.
    async fn attach(&self, _run: &RunId, _: Streams) -> io::Result<()> {
        Err(simulated_error())
    }

    /// Joins a caller to a TCP port of a pod, until the pod closes the connection.
    async fn connect(&self, _pod: &Uid, _port: u16, _: Input, _: Output) -> io::Result<()> {
        Err(simulated_error())
    }

    /// The run's output, in CRI's log format.
    fn log_file(&self, run: &RunId) -> Option<PathBuf>;

    /// An empty file that goes with the run, and is made when its postStart hook has succeeded.
    fn post_start_marker(&self, _run: &RunId) -> Option<PathBuf> {
        None
    }

    async fn sample(&self) -> io::Result<Sample>;

    /// The bytes that the writable layer and the log take, for each run of these pods.
    async fn disk_usage(&self, _pods: &[Uid]) -> io::Result<Vec<(RunId, u64)>> {
        Ok(Vec::new())
    }

    /// Removes the containers of finished pods, and every image that no container uses.
    async fn reclaim_disk(&self) -> io::Result<()> {
        Ok(())
    }
}

#[async_trait]
pub trait ImageService: Send + Sync {
    async fn has(&self, image: &str) -> io::Result<bool>;

    /// Dropping the future ends the pull.
    async fn pull(&self, image: &str, credentials: Option<&Credentials>) -> io::Result<()>;
}

/// Credentials for a registry, with the field names of Docker's `config.json`. It has no `Debug`, so it cannot
/// reach a log.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Credentials {
    pub username: String,
    pub password: String,
    /// `USERNAME:PASSWORD` in base64.
    pub auth: String,
    #[serde(rename = "identitytoken")]
    pub identity_token: String,
    #[serde(rename = "registrytoken")]
    pub registry_token: String,
}

fn simulated_error() -> io::Error {
    io::Error::other("the node is simulated, and runs no programs")
}

/// Facts about the machine and its runtime, which are the same for each node that the agent runs.
#[derive(Clone, Debug)]
pub struct Machine {
    pub runtime: &'static str,
    /// The name and version of the program that runs the containers, such as `containerd://2.1.4`.
    pub version: String,
    pub address: IpAddr,
    /// Unset where nodes share their addresses, and the control plane gives each a range.
    pub pod_range: Option<Ipv4Net>,
    pub capacity: Resources,
    pub kernel: String,
    /// Where `local` volumes are made. Unset if no program runs, so that nothing is mounted or probed.
    pub volume_root: Option<PathBuf>,
    /// A folder on the file system that holds the images and the containers' writable layers.
    pub image_root: Option<PathBuf>,
    /// Whether pods have mounts and a network of their own.
    pub isolates: bool,
}

impl Machine {
    pub fn runs_programs(&self) -> bool {
        self.volume_root.is_some()
    }

    /// The agent's own folder.
    pub fn state(&self) -> Option<&Path> {
        self.volume_root.as_deref()?.parent()
    }

    /// The folder of the pod's sandboxes, which is known also when it has none.
    pub fn volumes_of(&self, pod: &Uid) -> Option<PathBuf> {
        Some(self.state()?.join("pods").join(pod.as_str()).join("volumes"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sandbox {
    pub address: IpAddr,
    /// The folder for the pod's own volumes, which is removed with the sandbox. Unset if no program runs.
    pub folder: Option<Arc<Path>>,
}

#[derive(Debug)]
pub struct RecoveredPod {
    pub uid: Uid,
    pub key: ObjectKey,
    /// Unset if it was stopped.
    pub sandbox: Option<Sandbox>,
    /// Each container's runs come oldest first.
    pub runs: Vec<Run>,
}

/// Why a pod or a container cannot start. It is also the `waiting` state in a container's status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub reason: SmolStr,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl Failure {
    pub const NEEDS_CRI: &str = "NeedsCriRuntime";

    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason: SmolStr::new_static(reason), message: message.to_string() }
    }

    pub fn no_sandbox(cause: &anyhow::Error) -> Self {
        Self::new("ContainerCreating", format!("cannot make the sandbox: {cause:#}"))
    }

    /// The pod asks for something that a plain process cannot be given.
    pub fn needs_cri(what: impl Display) -> Self {
        Self::new(Self::NEEDS_CRI, format!("{what} needs real containers: use --runtime cri"))
    }
}
