//! Runs real containers, through the Container Runtime Interface.
//!
//! The runtime is the record of what exists: sandboxes and containers carry labels that say whose they
//! are, and each step first looks for what an interrupted try has left. The calls that must not be
//! interrupted are [`detached`]. So the agent and the runtime may restart at any moment. Beside that record
//! there are only files:
//!
//! ```text
//! calls.lock                                 held while a detached call is under way
//! pods/UID/hosts
//! pods/UID/volumes/NAME/
//! pods/UID/containers/NAME/ATTEMPT/log       and `message`, the termination message
//! pods/UID/containers/NAME/ATTEMPT/run.json  the run as last seen, for when its container is gone
//! pods/UID/containers/NAME/ATTEMPT/resized.json  the run's resources, if it has been resized
//! volumes/NAME/                              `local` PersistentVolumes
//! seccomp/                                   profiles of the type Localhost
//! ```

mod api;
mod cgroups;

mod command;
mod container;
pub mod detached;
mod features;
mod images;
mod resize;
mod runs;
mod sandbox;
mod security;
mod streams;
mod usage;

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
use flyball_api::{SmolStr, Uid, kinds::Requirements};
use flyball_files::{self as files, blocking};
use flyball_runtime::{
    ContainerSpec, DnsConfig, ExecResult, Exit, Failure, ImageService, Machine, RecoveredPod, Run, RunId,
    Runtime, Sample, Sandbox, SandboxSpec, Signal, host,
    streams::{Input, Output, Streams},
};
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use self::{
    api::{Connection, to_io_error},
    cgroups::Cgroups,
    features::Features,
    images::ImageStore,
    sandbox::RunningSandbox,
};

/// How long a runtime that is still starting is waited for.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// The same as the kubelet's default.
const DEFAULT_TIMEOUT_SECONDS: u16 = 120;
const NODE_LABEL: &str = "flyball/node";
const POD_LABEL: &str = "io.kubernetes.pod.uid";
const CONTAINER_LABEL: &str = "io.kubernetes.container.name";

#[derive(Clone, clap::Args, Serialize, Deserialize)]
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
}

fn default_timeout_seconds() -> u16 {
    DEFAULT_TIMEOUT_SECONDS
}

/// The node whose pods the runtime runs.
pub struct NodeConfig {
    pub name: SmolStr,
    pub address: IpAddr,
    pub pod_range: Option<Ipv4Net>,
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

    /// The sandboxes that are running, by pod.
    sandboxes: Mutex<HashMap<Uid, RunningSandbox>>,
    /// The runs whose containers the runtime still has, as they were last seen.
    runs: Mutex<HashMap<RunId, Run>>,
    /// The runs to which this agent has sent SIGKILL.
    killed: Mutex<HashSet<RunId>>,
    _lock: File,
}

impl CriRuntime {
    /// Waits a while for a runtime that is still starting.
    pub async fn open(state: &Path, options: &Options, node: NodeConfig) -> anyhow::Result<Self> {
        let state = host::make_state_folder(state)?;
        let lock = host::lock(&state)?;

        let socket = options.cri_socket.clone();
        let connection = Connection::new(&socket, Duration::from_secs(options.cri_timeout_seconds.into()))?;
        let (features, images) = query_runtime(&connection, options).await.with_context(|| {
            let hint = "is containerd running, with its cri plugin enabled?";
            format!("no container runtime answers at {} ({hint})", socket.display())
        })?;
        let machine = Machine {
            runtime: "cri",
            version: format!("{}://{}", features.name, features.version),
            address: node.address,
            pod_range: node.pod_range,
            capacity: host::capacity(&state, options.max_pods.into())?,
            kernel: host::kernel(),
            volume_root: Some(state.join("volumes")),
            image_root: images.root.clone(),
            isolates: true,
        };
        let cgroups = Cgroups::new(&options.cgroup_parent, features.cgroup_driver, &machine.capacity)?.into();

        Ok(Self {
            socket,
            connection,
            node: node.name,
            state,
            machine,
            features,
            cgroups,
            images,
            sandboxes: Mutex::default(),
            runs: Mutex::default(),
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
    fn labels(&self, pod: &SandboxSpec) -> HashMap<String, String> {
        let mut labels = self.selector(Some(&pod.uid));
        labels.insert("io.kubernetes.pod.name".into(), pod.key.name.to_string());
        labels.insert("io.kubernetes.pod.namespace".into(), pod.key.namespace.to_string());
        labels
    }

    /// Every pod that the runtime or the state folder has a trace of.
    async fn recover_pods(&self) -> io::Result<Vec<RecoveredPod>> {
        let mut pods = self.recover_sandboxes().await?;
        for run in self.recover_runs().await? {
            pods.entry(run.id.pod.clone()).and_modify(|pod| pod.runs.push(run));
        }
        Ok(pods.into_values().collect())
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

/// Retries while the runtime is starting, or if it goes away between two calls.
async fn query_runtime(connection: &Connection, options: &Options) -> io::Result<(Features, ImageStore)> {
    let ask = || async {
        connection.status(false).await?;
        let features = Features::query(connection, options).await?;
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

    async fn recover(&self, _: Vec<RecoveredPod>) -> io::Result<Vec<RecoveredPod>> {
        self.wait_for_detached_calls().await?;
        Ok(api::retry_forever("take over the pods", || self.recover_pods()).await)
    }

    async fn health(&self) -> Result<(), String> {
        self.connection.health().await
    }

    async fn run_background_tasks(&self) {
        tokio::join!(self.rotate_logs(), self.images.collect_garbage());
    }

    fn images(&self) -> Option<&dyn ImageService> {
        Some(&self.images)
    }

    fn admit(&self, sandbox: &SandboxSpec, containers: &[ContainerSpec]) -> Result<(), Failure> {
        security::admit(sandbox, containers, &self.features)
    }

    async fn run_sandbox(
        &self,
        spec: &SandboxSpec,
        handler: &str,
        dns: DnsConfig,
    ) -> Result<Sandbox, Failure> {
        self.make_sandbox(spec, handler, dns).await.map_err(|error| Failure::no_sandbox(&error))
    }

    async fn resize_sandbox(&self, spec: &SandboxSpec) -> io::Result<()> {
        if self.sandbox_id(&spec.uid).is_ok() {
            self.limit_cgroup(spec, Cgroups::resize).await
        } else {
            Ok(())
        }
    }

    async fn wait_sandbox(&self, pod: &Uid) {
        self.watch_sandbox(pod).await;
    }

    async fn stop_sandbox(&self, pod: &Uid) -> io::Result<()> {
        self.stop_sandboxes(pod).await
    }

    async fn remove_sandbox(&self, pod: &Uid) -> io::Result<()> {
        api::retry_forever("remove a sandbox", || self.remove_sandboxes(pod)).await;
        let folder = self.pod_folder(pod);
        blocking(move || files::remove_tree(&folder)).await
    }

    async fn start_container(&self, sandbox: &SandboxSpec, spec: ContainerSpec) -> Result<Run, Failure> {
        self.start(sandbox, spec).await
    }

    async fn resize_container(&self, sandbox: &SandboxSpec, run: &Run, to: &Requirements) -> io::Result<()> {
        self.resize(sandbox, run, to).await
    }

    async fn stop_container(&self, run: &RunId, signal: Signal) -> io::Result<()> {
        let Ok(container_id) = self.container_id(run) else { return Ok(()) };
        let request = |timeout| api::StopContainerRequest { container_id, timeout };
        api::ignore_not_found(match signal {
            // The call returns only when the container exits. The planner decides when to kill, so there is no
            // timeout.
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
        self.connection.wait_for_exit(&id).await;
    }

    async fn exec(&self, run: &RunId, command: &[String]) -> io::Result<ExecResult> {
        const OUTPUT_BYTES: usize = 4096;
        let request = api::ExecSyncRequest { container_id: self.container_id(run)?, cmd: command.into() };
        let answer = match self.connection.containers_without_deadline().exec_sync(request).await {
            Ok(answer) => answer.into_inner(),
            Err(status) if self.connection.is_unavailable(&status).await => {
                return Err(io::Error::new(io::ErrorKind::NotConnected, to_io_error(status)));
            }
            Err(status) => return Err(to_io_error(status)),
        };
        let output: Vec<_> = answer.stdout.into_iter().chain(answer.stderr).take(OUTPUT_BYTES).collect();
        Ok(ExecResult { succeeded: answer.exit_code == 0, output: String::from_utf8_lossy(&output).into() })
    }

    async fn run_command(&self, run: &RunId, command: &[String], streams: Streams) -> io::Result<i32> {
        let (id, folder) = (self.container_id(run)?, self.run_folder(run));
        command::run(self.connection.channel(), id, command, &folder, streams).await
    }

    async fn attach(&self, run: &RunId, streams: Streams) -> io::Result<()> {
        let (container_id, stdin, tty) =
            (self.container_id(run)?, streams.input.is_some(), streams.sizes.is_some());
        let request = api::AttachRequest { container_id, stdin, tty, stdout: true, stderr: !tty };
        let address = self.containers().attach(request).await.map_err(to_io_error)?.into_inner();
        streams::attach(&address.url, streams).await
    }

    async fn connect(&self, pod: &Uid, port: u16, input: Input, output: Output) -> io::Result<()> {
        let request =
            api::PortForwardRequest { pod_sandbox_id: self.sandbox_id(pod)?, port: vec![port.into()] };
        let address = self.containers().port_forward(request).await.map_err(to_io_error)?.into_inner();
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

    async fn disk_usage(&self, pods: &[Uid]) -> io::Result<Vec<(RunId, u64)>> {
        self.bytes_on_disk(pods).await
    }

    async fn reclaim_disk(&self) -> io::Result<()> {
        self.remove_finished().await?;
        self.images.remove_unused(u64::MAX, images::RECLAIM_MIN_IDLE).await
    }
}
