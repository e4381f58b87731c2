//! Runs real containers, through the Container Runtime Interface.
//!
//! The runtime is the record of what exists: sandboxes and containers carry labels that say whose they
//! are, and each step first looks for what an interrupted try has left. The calls that must not be
//! interrupted are [`detached`]. So the agent and the runtime may restart at any moment. Beside that record
//! there are only files:
//!
//! ```text
//! cri.json                                   how this folder's pods are run
//! calls.lock                                 held while a detached call is under way
//! pods/UID/hosts
//! pods/UID/volumes/NAME/
//! pods/UID/containers/NAME/ATTEMPT/log       and `message`, the termination message
//! pods/UID/containers/NAME/ATTEMPT/run.json  the run as last seen, for when its container is gone
//! volumes/NAME/                              `local` PersistentVolumes
//! seccomp/                                   profiles of the type Localhost
//! ```

mod api;
mod cgroups;
mod chores;
mod command;
mod container;
pub mod detached;
mod features;
mod images;
mod runs;
mod sandbox;
mod security;
mod streams;

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use async_trait::async_trait;
use flyball_api::{SmolStr, Uid};
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tracing::warn;

use self::{
    api::{Connection, failure},
    cgroups::Cgroups,
    features::Features,
    images::ImageStore,
    sandbox::Place,
};
use super::{
    Executed, Exit, Images, Launch, Machine, Recovered, Run, RunId, Runtime, Sample, Sandbox, Signal, host,
    streams::{Input, Output, Streams},
};
use crate::{
    files::{self, blocking},
    network::{self, Network},
    pod::{Hindrance, Pod},
};

const RECORD_FILE: &str = "cri.json";
/// How long a runtime that is still starting is waited for.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// The kubelet's.
const DEFAULT_TIMEOUT_SECONDS: u16 = 120;
const NODE_LABEL: &str = "flyball/node";
const POD_LABEL: &str = "io.kubernetes.pod.uid";
const CONTAINER_LABEL: &str = "io.kubernetes.container.name";

#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "With --runtime cri")]
#[group(id = "cri")]
pub struct Options {
    /// Where the container runtime listens
    #[arg(long, env = "FLYBALL_CRI_SOCKET", value_name = "PATH")]
    #[arg(default_value = "/run/containerd/containerd.sock")]
    pub cri_socket: PathBuf,

    /// How long the runtime may take to answer a call, other than a pull or a container's command
    #[arg(long, env = "FLYBALL_CRI_TIMEOUT_SECONDS", value_name = "SECONDS")]
    #[arg(default_value_t = DEFAULT_TIMEOUT_SECONDS, value_parser = clap::value_parser!(u16).range(1..))]
    #[serde(default = "default_timeout_seconds")]
    pub cri_timeout_seconds: u16,

    /// The cgroup that holds all pods
    #[arg(long, env = "FLYBALL_CGROUP_PARENT", value_name = "PATH", default_value = "/kubepods")]
    pub cgroup_parent: String,

    /// How many pods the node takes
    #[arg(long, env = "FLYBALL_MAX_PODS", value_name = "N", default_value_t = 110)]
    pub max_pods: u16,

    /// Sysctls that pods may set beyond the safe ones: names, or prefixes that end in `*`
    #[arg(long, env = "FLYBALL_ALLOWED_UNSAFE_SYSCTLS", value_name = "NAMES", value_delimiter = ',')]
    pub allowed_unsafe_sysctls: Vec<String>,

    #[command(flatten)]
    pub network: network::Options,
}

fn default_timeout_seconds() -> u16 {
    DEFAULT_TIMEOUT_SECONDS
}

/// All that it takes to find a folder's pods again.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub options: Options,
    pub node: SmolStr,
    pub address: IpAddr,
    pub pod_range: Option<Ipv4Net>,
}

impl Setup {
    /// Of the last agent that used the folder, if that ran real containers.
    pub fn recall(state: &Path) -> anyhow::Result<Option<Self>> {
        let file = state.join(RECORD_FILE);
        let read = files::unless(io::ErrorKind::NotFound, files::read_json(&file));
        read.with_context(|| format!("cannot read {}", file.display()))
    }
}

pub struct CriRuntime {
    socket: PathBuf,
    connection: Connection,
    node: SmolStr,
    state: PathBuf,
    machine: Machine,
    features: Features,
    cgroups: Arc<Cgroups>,
    images: ImageStore,
    network: Arc<Network>,
    /// Of the pods whose sandbox runs.
    places: Mutex<HashMap<Uid, Place>>,
    /// Those that the runtime still has, as they were last seen.
    runs: Mutex<HashMap<RunId, Run>>,
    /// Those of them that this agent has sent SIGKILL.
    killed: Mutex<HashSet<RunId>>,
    _lock: File,
}

impl CriRuntime {
    /// Waits a while for a runtime that is still starting.
    pub async fn open(state: &Path, setup: Setup) -> anyhow::Result<Self> {
        let state = host::make_state_folder(state)?;
        let lock = host::lock(&state)?;
        let options = &setup.options;
        let socket = options.cri_socket.clone();
        let connection = Connection::new(&socket, Duration::from_secs(options.cri_timeout_seconds.into()))?;
        let (features, images) = question(&connection, options).await.with_context(|| {
            let hint = "is containerd running, with its cri plugin enabled?";
            format!("no container runtime answers at {} ({hint})", socket.display())
        })?;
        let machine = Machine {
            runtime: "cri",
            version: format!("{}://{}", features.name, features.version),
            address: setup.address,
            pod_range: setup.pod_range,
            capacity: host::capacity(&state, options.max_pods.into())?,
            kernel: host::kernel(),
            volume_root: Some(state.join("volumes")),
            image_root: images.root.clone(),
            isolates: true,
        };
        let cgroups = Cgroups::new(&options.cgroup_parent, features.cgroup_driver, &machine.capacity)?.into();
        let network = Network::new(options.network.clone(), setup.node.clone(), setup.address, &state)?;
        files::write_json(&state.join(RECORD_FILE), &setup)?;
        let (node, places, runs) = (setup.node, Mutex::default(), Mutex::default());
        Ok(Self {
            socket,
            connection,
            node,
            state,
            machine,
            features,
            cgroups,
            images,
            network,
            places,
            runs,
            killed: Mutex::default(),
            _lock: lock,
        })
    }

    fn containers(&self) -> api::RuntimeServiceClient<api::TimedChannel> {
        self.connection.containers()
    }

    /// Selects what belongs to this node, or to one of its pods.
    fn selector(&self, pod: Option<&Uid>) -> HashMap<String, String> {
        let pod = pod.map(|pod| (POD_LABEL.into(), pod.to_string()));
        [(NODE_LABEL.into(), self.node.to_string())].into_iter().chain(pod).collect()
    }

    /// The names are those that `crictl` and log collectors read.
    fn labels(&self, pod: &Pod) -> HashMap<String, String> {
        let mut labels = self.selector(Some(&pod.metadata.uid));
        labels.insert("io.kubernetes.pod.name".into(), pod.metadata.name.to_string());
        labels.insert("io.kubernetes.pod.namespace".into(), pod.metadata.namespace.to_string());
        labels
    }

    /// Every pod that the runtime or the state folder has a trace of.
    async fn recover_pods(&self) -> io::Result<Vec<Recovered>> {
        let mut pods = self.recover_sandboxes().await?;
        for run in self.recover_runs().await? {
            pods.entry(run.id.pod.clone()).and_modify(|pod| pod.runs.push(run));
        }
        Ok(pods.into_values().collect())
    }

    /// The kernel may refuse to lower a limit below what is in use, which is no reason to stop anything.
    async fn refresh_limits(&self, pod: &Pod) {
        let (cgroups, limited) = (self.cgroups.clone(), pod.clone());
        if let Err(error) = blocking(move || cgroups.limit(&limited)).await {
            warn!(pod = %pod.metadata.key(), %error, "cannot limit a pod");
        }
    }

    fn pod_folder(&self, pod: &Uid) -> PathBuf {
        self.state.join("pods").join(pod.as_str())
    }

    fn log_root(&self, pod: &Uid) -> PathBuf {
        self.pod_folder(pod).join("containers")
    }

    fn run_folder(&self, run: &RunId) -> PathBuf {
        self.log_root(&run.pod).join(&run.container).join(run.attempt.to_string())
    }

    fn log_path(&self, run: &RunId) -> PathBuf {
        self.run_folder(run).join("log")
    }

    fn message_path(&self, run: &RunId) -> PathBuf {
        self.run_folder(run).join("message")
    }
}

/// Asks again while the runtime is starting, or has gone away between two questions.
async fn question(connection: &Connection, options: &Options) -> io::Result<(Features, ImageStore)> {
    let ask = || async {
        connection.status(false).await?;
        let features = Features::ask(connection, options).await?;
        let images = ImageStore::open(connection.clone(), features.sandbox_image.clone()).await?;
        io::Result::Ok((features, images))
    };
    let began = Instant::now();
    loop {
        match ask().await {
            Err(error) if began.elapsed() < START_TIMEOUT && error.kind() != io::ErrorKind::Unsupported => {
                sleep(api::RETRY.first).await;
            }
            answer => return answer,
        }
    }
}

#[async_trait]
impl Runtime for CriRuntime {
    fn machine(&self) -> &Machine {
        &self.machine
    }

    async fn recover(&self, bound: &[Arc<Pod>]) -> io::Result<Vec<Recovered>> {
        self.wait_for_detached_calls().await?;
        let pods = api::persist("take over the pods", || self.recover_pods()).await;
        for pod in bound.iter().filter(|pod| self.sandbox_id(&pod.metadata.uid).is_ok()) {
            self.refresh_limits(pod).await;
        }
        Ok(pods)
    }

    async fn health(&self) -> Result<(), String> {
        self.connection.health().await
    }

    async fn upkeep(&self) {
        tokio::join!(self.rotate_logs(), self.images.collect_garbage());
    }

    fn network(&self) -> Option<Arc<Network>> {
        Some(self.network.clone())
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(&self.images)
    }

    fn objection(&self, pod: &Pod) -> Option<Hindrance> {
        security::objection(pod, pod.containers(), &self.features)
    }

    async fn run_sandbox(&self, pod: &Pod, handler: &str) -> Result<Sandbox, Hindrance> {
        let made = self.make_sandbox(pod, handler).await;
        made.map_err(|error| {
            Hindrance::new("ContainerCreating", format!("cannot make the sandbox: {error:#}"))
        })
    }

    async fn wait_sandbox(&self, pod: &Uid) {
        self.watch_sandbox(pod).await;
    }

    async fn stop_sandbox(&self, pod: &Uid) -> io::Result<()> {
        self.stop_sandboxes(pod).await
    }

    async fn remove_sandbox(&self, pod: &Uid) -> io::Result<()> {
        api::persist("remove a sandbox", || self.remove_sandboxes(pod)).await;
        let folder = self.pod_folder(pod);
        blocking(move || files::remove_tree(&folder)).await
    }

    async fn start_container(&self, pod: &Pod, launch: Launch) -> Result<Run, Hindrance> {
        self.start(pod, launch).await
    }

    async fn stop_container(&self, run: &RunId, signal: Signal) -> io::Result<()> {
        let Ok(container_id) = self.container_id(run) else { return Ok(()) };
        let request = |timeout| api::StopContainerRequest { container_id, timeout };
        api::unless_gone(match signal {
            // The answer comes with the exit, and when to kill is for the planner to say.
            Signal::Terminate => {
                self.connection.containers_without_deadline().stop_container(request(i32::MAX.into())).await
            }
            Signal::Kill => {
                self.killed.lock().insert(run.clone());
                self.containers().stop_container(request(0)).await
            }
        })
    }

    async fn wait_container(&self, run: &RunId) -> Exit {
        self.watch_run(run).await
    }

    async fn wait_process(&self, run: &RunId) {
        let Ok(id) = self.container_id(run) else { return };
        self.connection.wait_for_death(&id).await;
    }

    async fn exec(&self, run: &RunId, command: &[String]) -> io::Result<Executed> {
        const OUTPUT_BYTES: usize = 4096;
        let request = api::ExecSyncRequest { container_id: self.container_id(run)?, cmd: command.into() };
        let answer = match self.connection.containers_without_deadline().exec_sync(request).await {
            Ok(answer) => answer.into_inner(),
            Err(status) if self.connection.is_to_blame(&status).await => {
                return Err(io::Error::new(io::ErrorKind::NotConnected, failure(status)));
            }
            Err(status) => return Err(failure(status)),
        };
        let output: Vec<_> = answer.stdout.into_iter().chain(answer.stderr).take(OUTPUT_BYTES).collect();
        Ok(Executed { succeeded: answer.exit_code == 0, output: String::from_utf8_lossy(&output).into() })
    }

    async fn run_command(&self, run: &RunId, command: &[String], streams: Streams) -> io::Result<i32> {
        let (id, folder) = (self.container_id(run)?, self.run_folder(run));
        command::run(self.connection.channel(), id, command, &folder, streams).await
    }

    async fn attach(&self, run: &RunId, streams: Streams) -> io::Result<()> {
        let (container_id, stdin, tty) =
            (self.container_id(run)?, streams.input.is_some(), streams.sizes.is_some());
        let request = api::AttachRequest { container_id, stdin, tty, stdout: true, stderr: !tty };
        let address = self.containers().attach(request).await.map_err(failure)?.into_inner();
        streams::attach(&address.url, streams).await
    }

    async fn connect(&self, pod: &Uid, port: u16, input: Input, output: Output) -> io::Result<()> {
        let request =
            api::PortForwardRequest { pod_sandbox_id: self.sandbox_id(pod)?, port: vec![port.into()] };
        let address = self.containers().port_forward(request).await.map_err(failure)?.into_inner();
        streams::connect(&address.url, port, input, output).await
    }

    fn log_file(&self, run: &RunId) -> Option<PathBuf> {
        Some(self.log_path(run))
    }

    fn post_start_marker(&self, run: &RunId) -> Option<PathBuf> {
        Some(self.run_folder(run).join("post-start"))
    }

    async fn sample(&self) -> io::Result<Sample> {
        Ok(Sample { runs: self.counters().await?, machine: host::counters()? })
    }

    async fn disk_usage(&self) -> io::Result<Vec<(RunId, u64)>> {
        self.bytes_on_disk().await
    }

    async fn reclaim_disk(&self) -> io::Result<()> {
        self.remove_finished().await?;
        self.images.remove_unused(u64::MAX, images::JUST_USED).await
    }
}
