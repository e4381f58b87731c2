//! What the agent asks of whatever runs containers. The calls follow CRI's.

mod addresses;
pub mod cri;
pub mod host;
pub mod process;
mod simulated;
pub mod streams;

use std::{
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use flyball_api::{ObjectKey, Resources, SmolStr, Uid};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::streams::{Input, Output, Streams};
pub use self::{cri::CriRuntime, process::ProcessRuntime, simulated::SimulatedRuntime};
pub use crate::image::Credentials;
use crate::network::Network;
use crate::pod::{ContainerStatus, Hindrance, Pod, Propagation, Recursion, State, Terminated, VolumeMount};

/// Each call may be repeated, and what it starts outlives the agent.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn machine(&self) -> &Machine;

    /// What an earlier agent left behind. Called once, first, with the pods bound to this agent's nodes.
    async fn recover(&self, bound: &[Arc<Pod>]) -> io::Result<Vec<Recovered>>;

    /// Why the runtime cannot take pods now.
    async fn health(&self) -> Result<(), String> {
        Ok(())
    }

    /// Does the runtime's chores, for as long as it has any.
    async fn upkeep(&self) {}

    /// Unset if pods have no network of their own.
    fn network(&self) -> Option<Arc<Network>> {
        None
    }

    /// Unset if containers have no images.
    fn images(&self) -> Option<&dyn Images> {
        None
    }

    /// A setting that cannot be applied here, and so fails the pod.
    fn objection(&self, _pod: &Pod) -> Option<Hindrance> {
        None
    }

    /// `handler` is that of the pod's RuntimeClass, or empty. Any earlier sandbox of the pod is stopped,
    /// and the new one has the same folder.
    async fn run_sandbox(&self, pod: &Pod, handler: &str) -> Result<Sandbox, Hindrance>;

    /// Until the sandbox dies.
    async fn wait_sandbox(&self, _pod: &Uid) {
        std::future::pending().await
    }

    /// Frees the address of a pod whose containers have all exited, if it has one. Their logs stay.
    async fn stop_sandbox(&self, pod: &Uid) -> io::Result<()>;

    /// Removes every trace of a pod whose containers have all exited.
    async fn remove_sandbox(&self, pod: &Uid) -> io::Result<()>;

    /// Starts a run, and forgets the container's runs but this one and the one before. A program that
    /// cannot be executed makes a run that has exited.
    async fn start_container(&self, pod: &Pod, launch: Launch) -> Result<Run, Hindrance>;

    /// Need not wait for the run to exit.
    async fn stop_container(&self, run: &RunId, signal: Signal) -> io::Result<()>;

    async fn wait_container(&self, run: &RunId) -> Exit;

    /// Until the run's process is dead, where that is known sooner than how the run ended. It may never end.
    async fn wait_process(&self, _run: &RunId) {
        std::future::pending().await
    }

    /// Runs a command in a container, to its end or until the future is dropped. The error
    /// [`io::ErrorKind::NotConnected`] says that the runtime is away, and nothing about the container.
    async fn exec(&self, run: &RunId, command: &[String]) -> io::Result<Executed>;

    /// Runs a caller's command in a container, and returns its exit code. Dropping the future kills it.
    async fn run_command(&self, _run: &RunId, _command: &[String], _: Streams) -> io::Result<i32> {
        Err(runs_nothing())
    }

    /// Joins a caller to a run's own streams, until either leaves.
    async fn attach(&self, _run: &RunId, _: Streams) -> io::Result<()> {
        Err(runs_nothing())
    }

    /// Joins a caller to a TCP port of a pod, until the pod closes the connection.
    async fn connect(&self, _pod: &Uid, _port: u16, _: Input, _: Output) -> io::Result<()> {
        Err(runs_nothing())
    }

    /// The run's output, in CRI's log format.
    fn log_file(&self, run: &RunId) -> Option<PathBuf>;

    /// An empty file that goes with the run, and is made when its postStart hook has succeeded.
    fn post_start_marker(&self, _run: &RunId) -> Option<PathBuf> {
        None
    }

    async fn sample(&self) -> io::Result<Sample>;

    /// The bytes that each run's writable layer and log take.
    async fn disk_usage(&self) -> io::Result<Vec<(RunId, u64)>> {
        Ok(Vec::new())
    }

    /// Removes the containers of finished pods, and every image that no container uses.
    async fn reclaim_disk(&self) -> io::Result<()> {
        Ok(())
    }
}

#[async_trait]
pub trait Images: Send + Sync {
    async fn has(&self, image: &str) -> io::Result<bool>;

    /// Dropping the future ends the pull.
    async fn pull(&self, image: &str, credentials: Option<&Credentials>) -> io::Result<()>;
}

fn runs_nothing() -> io::Error {
    io::Error::other("the node is simulated, and runs no programs")
}

/// What a runtime offers to each of its nodes.
#[derive(Clone, Debug)]
pub struct Machine {
    pub runtime: &'static str,
    /// Of the program that runs the containers, such as `containerd://2.1.4`.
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
    /// For the pod's own volumes. It goes with the sandbox.
    pub folder: Option<Arc<Path>>,
    /// What the pod asks for and will not get, in words for the user.
    pub caveats: Vec<String>,
}

#[derive(Debug)]
pub struct Recovered {
    pub uid: Uid,
    pub key: ObjectKey,
    /// Unset if it was stopped.
    pub sandbox: Option<Sandbox>,
    /// Each container's runs come oldest first.
    pub runs: Vec<Run>,
}

/// A container's specification, with everything that it refers to resolved.
#[derive(Default)]
pub struct Launch {
    pub index: usize,
    pub attempt: u32,
    pub streak: u32,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    /// Raw block volumes.
    pub devices: Vec<Mount>,
}

#[derive(Clone, Debug, Default)]
pub struct Mount {
    pub source: PathBuf,
    pub target: String,
    pub read_only: bool,
    /// Whether the mounts below the source are read-only too.
    pub recursion: Recursion,
    pub propagation: Propagation,
}

impl Mount {
    pub fn new(source: PathBuf, asked: &VolumeMount) -> Self {
        Self {
            source,
            target: asked.mount_path.clone(),
            read_only: asked.read_only,
            recursion: asked.recursive_read_only,
            propagation: asked.mount_propagation,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub pod: Uid,
    pub container: SmolStr,
    /// How many runs came before.
    pub attempt: u32,
}

/// One life of a container, from a start to an exit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    /// As the pod names it.
    pub image: SmolStr,
    pub image_id: SmolStr,
    /// The runtime's own name for the run, as `RUNTIME://ID`, if it has one.
    pub container_id: Option<SmolStr>,
    /// How many short runs in a row came just before.
    pub streak: u32,
    pub started_at: Timestamp,
    pub exit: Option<Exit>,
}

impl Run {
    pub fn new(id: RunId, image: SmolStr, started_at: Timestamp) -> Self {
        Self {
            id,
            image,
            image_id: SmolStr::default(),
            container_id: None,
            streak: 0,
            started_at,
            exit: None,
        }
    }

    pub fn begin(pod: &Pod, launch: &Launch, now: Timestamp) -> Self {
        let container = pod.container(launch.index);
        let id = RunId {
            pod: pod.metadata.uid.clone(),
            container: container.name.clone(),
            attempt: launch.attempt,
        };
        Self { streak: launch.streak, ..Self::new(id, container.image.clone(), now) }
    }

    /// The latest run that a status tells of.
    pub fn recall(pod: &Uid, status: &ContainerStatus) -> Option<Self> {
        let (started_at, exit) = match (&status.state, &status.last_state) {
            (State::Running { started_at }, _) => (*started_at, None),
            (State::Terminated(ended), _) | (_, State::Terminated(ended)) => {
                (ended.started_at?, Some(Exit::recall(ended)?))
            }
            _ => return None,
        };
        let id = RunId { pod: pod.clone(), container: status.name.clone(), attempt: status.restart_count };
        let (image_id, container_id) = (status.image_id.clone(), status.container_id.clone());
        Some(Self { image_id, container_id, exit, ..Self::new(id, status.image.clone(), started_at) })
    }

    pub fn is_running(&self) -> bool {
        self.exit.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// 128 and the signal's number, if a signal ended it.
    pub code: i32,
    pub reason: SmolStr,
    pub message: String,
    pub finished_at: Timestamp,
    /// The node ended the run, which therefore neither succeeded nor crashed.
    pub interrupted: bool,
}

impl Exit {
    pub fn new(code: i32, now: Timestamp) -> Self {
        let reason = if code == 0 { "Completed" } else { "Error" };
        Self { code, reason: reason.into(), message: String::new(), finished_at: now, interrupted: false }
    }

    /// Of a run that is gone and left no word, as after a power cut.
    pub fn lost(now: Timestamp) -> Self {
        Self {
            reason: "ContainerStatusUnknown".into(),
            message: "The container is gone and left no exit code".into(),
            interrupted: true,
            ..Self::new(137, now)
        }
    }

    fn recall(ended: &Terminated) -> Option<Self> {
        let exit = Self::new(ended.exit_code, ended.finished_at?);
        Some(Self { reason: ended.reason.clone(), message: ended.message.clone(), ..exit })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Terminate,
    Kill,
}

#[derive(Debug)]
pub struct Executed {
    pub succeeded: bool,
    /// The beginning of what the command printed.
    pub output: String,
}

/// What the machine and each running container have used so far.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub machine: Counters,
    pub runs: Vec<(Run, Counters)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub cpu: Duration,
    pub memory_bytes: u64,
}
