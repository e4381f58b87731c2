//! Runs each container's command as a process of the host, under the agent's own user, with no image
//! and no isolation.
//!
//! All state is in files, so an agent can take over from one that was killed at any moment:
//!
//! ```text
//! pods/UID/sandbox.json                  the pod's name and address
//! pods/UID/volumes/NAME/
//! pods/UID/containers/NAME/work/         the working folder, where mounts are links
//! pods/UID/containers/NAME/runs/ATTEMPT/ see `RunFolder`
//! volumes/NAME/                          `local` PersistentVolumes
//! ```

mod attach;
mod console;

mod procfs;
mod program;
mod record;
mod root_folder;
mod run_folder;
pub mod shim;
mod unsupported;

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use async_trait::async_trait;
use flyball_api::{ObjectKey, SmolStr, Uid, kinds::Requirements};
use flyball_files::{self as files, blocking};
use flyball_runtime::{
    ContainerSpec, DnsConfig, ExecResult, Exit, Failure, Machine, RecoveredPod, Run, RunId, Runtime, Sample,
    Sandbox, SandboxSpec, Signal,
    addresses::AddressPool,
    host, log,
    streams::{Input, Output, Streams, relay_socket},
};
use futures::future::join_all;
use ipnet::Ipv4Net;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{net::TcpStream, time::timeout};

use self::{
    program::Program, root_folder::RootFolder, run_folder::RunFolder, shim::ShimCommand,
    unsupported::HostUser,
};

const MAX_PODS: u32 = 250;
const SANDBOX_FILE: &str = "sandbox.json";
/// How long [`StateFolder::stop_pods`] waits between SIGTERM and SIGKILL.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

pub struct ProcessRuntime {
    pods: PathBuf,
    shim: PathBuf,
    machine: Machine,
    host: HostUser,
    addresses: Mutex<AddressPool>,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct SandboxRecord {
    namespace: SmolStr,
    name: SmolStr,
    address: Option<IpAddr>,
}

impl ProcessRuntime {
    /// `shim` is a `flyball-node-agent` binary.
    pub fn open(state: &Path, pod_range: Ipv4Net, shim: PathBuf) -> anyhow::Result<Self> {
        ensure!(
            pod_range.network().is_loopback() && pod_range.broadcast().is_loopback(),
            "the pod range {pod_range} is outside 127.0.0.0/8, so processes could not bind its addresses"
        );
        let addresses = AddressPool::new(pod_range)?;
        let state = host::make_state_folder(state)?;
        let machine = Machine {
            runtime: "process",
            version: concat!("process://", env!("CARGO_PKG_VERSION")).into(),
            address: addresses.node(),
            pod_range: Some(pod_range.trunc()),
            capacity: host::capacity(&state, addresses.capacity().min(MAX_PODS))?,
            kernel: host::kernel(),
            volume_root: Some(state.join("volumes")),
            image_root: None,
            isolates: false,
        };
        let (pods, host) = (state.join("pods"), HostUser::current());
        Ok(Self { pods, shim, machine, host, addresses: addresses.into(), _lock: lock_and_clean_up(&state)? })
    }

    fn pod_folder(&self, pod: &Uid) -> PathBuf {
        self.pods.join(pod.as_str())
    }

    fn container_folder(&self, run: &RunId) -> PathBuf {
        self.pod_folder(&run.pod).join("containers").join(&run.container)
    }

    fn run_folder(&self, run: &RunId) -> RunFolder {
        RunFolder::new(&self.container_folder(run), run.attempt)
    }
}

/// The state folder of an agent that has stopped. No agent can start on it while this exists.
pub struct StateFolder {
    pods: PathBuf,
    _lock: File,
}

impl StateFolder {
    pub fn lock(state: &Path) -> anyhow::Result<Self> {
        let state = state.canonicalize()?;
        Ok(Self { _lock: lock_and_clean_up(&state)?, pods: state.join("pods") })
    }

    /// Ends the containers of the pods that `is_selected` picks. The next agent restarts them by their policy.
    pub async fn stop_pods(&self, is_selected: impl Fn(&Uid) -> bool) -> io::Result<()> {
        let stop = async |run: &RunFolder| {
            run.send(ShimCommand::ShutDown)?;
            if timeout(SHUTDOWN_GRACE, run.wait()).await.is_err() {
                run.send(ShimCommand::Kill)?;
                run.wait().await;
            }
            io::Result::Ok(())
        };
        let mut runs = Vec::new();
        for pod in files::entries(&self.pods)?.iter().filter(|pod| is_selected(&uid_of(pod))) {
            runs.extend(RunFolder::of_pod(pod)?);
        }
        join_all(runs.iter().map(&stop)).await.into_iter().collect()
    }
}

/// Locks the state folder, and ends the probes and hooks of an agent that was killed.
fn lock_and_clean_up(state: &Path) -> anyhow::Result<File> {
    host::lock(state).inspect(|_| procfs::kill_by_owner(&state.join("pods")))
}

#[async_trait]
impl Runtime for ProcessRuntime {
    fn machine(&self) -> &Machine {
        &self.machine
    }

    async fn recover(&self, _: Vec<RecoveredPod>) -> io::Result<Vec<RecoveredPod>> {
        let pods = self.pods.clone();
        let recover = move || files::entries(&pods)?.iter().map(|folder| recover_pod(folder)).collect();
        let recovered: Vec<RecoveredPod> = blocking(recover).await?;
        for pod in &recovered {
            if let Some(sandbox) = &pod.sandbox {
                self.addresses.lock().restore(&pod.uid, sandbox.address);
            }
        }
        Ok(recovered)
    }

    fn caveats(&self, sandbox: &SandboxSpec, containers: &[ContainerSpec]) -> Vec<String> {
        self.host.caveats(sandbox, containers)
    }

    async fn run_sandbox(&self, spec: &SandboxSpec, _: &str, _: DnsConfig) -> Result<Sandbox, Failure> {
        let ObjectKey { namespace, name } = spec.key.clone();
        let (address, folder) = (self.addresses.lock().assign(spec)?, self.pod_folder(&spec.uid));
        let sandbox = sandbox(&folder, address);
        let record = SandboxRecord { namespace, name, address: Some(address) };
        let make = move || {
            fs::create_dir_all(&folder).and_then(|()| files::write_json(&folder.join(SANDBOX_FILE), &record))
        };
        let failed =
            |error| Failure::new("ContainerCreating", format!("cannot make the pod's folder: {error}"));
        blocking(make).await.map(|()| sandbox).map_err(failed)
    }

    async fn stop_sandbox(&self, pod: &Uid) -> io::Result<()> {
        let path = self.pod_folder(pod).join(SANDBOX_FILE);
        blocking(move || match files::read_json::<SandboxRecord>(&path) {
            Ok(running) if running.address.is_some() => {
                record::overwrite(&path, &SandboxRecord { address: None, ..running })
            }
            _ => Ok(()),
        })
        .await?;
        self.addresses.lock().release(pod);
        Ok(())
    }

    async fn remove_sandbox(&self, pod: &Uid) -> io::Result<()> {
        self.addresses.lock().release(pod);
        let folder = self.pod_folder(pod);
        blocking(move || files::remove_tree(&folder)).await
    }

    async fn start_container(&self, sandbox: &SandboxSpec, spec: ContainerSpec) -> Result<Run, Failure> {
        let no_new_privileges = self.host.admit(sandbox, &spec)?;
        let run = Run::start(&spec, Timestamp::now());
        let (work, folder) = (self.container_folder(&run.id).join("work"), self.run_folder(&run.id));
        let root_folder = RootFolder::plan(work, &spec)?;
        let program = Program::new(spec, &root_folder, no_new_privileges);
        let start = async {
            let prepare = {
                let (folder, run) = (folder.clone(), run.clone());
                move || root_folder.build().and_then(|()| folder.create(&run, &program))
            };
            shim::spawn(&self.shim, &folder, blocking(prepare).await?).await
        };
        start.await.map_err(|error: io::Error| Failure::new("CreateContainerError", error))?;
        Ok(Run { exit: folder.exit(), ..run })
    }

    /// A process has no limits, so only the record changes.
    async fn resize_container(&self, _: &SandboxSpec, run: &Run, to: &Requirements) -> io::Result<()> {
        let (folder, resized) =
            (self.run_folder(&run.id), Run { resources: Some(to.clone().into()), ..run.clone() });
        blocking(move || folder.record_run(&resized)).await
    }

    async fn stop_container(&self, run: &RunId, signal: Signal) -> io::Result<()> {
        self.run_folder(run).send(match signal {
            Signal::Terminate => ShimCommand::Terminate,
            Signal::Kill => ShimCommand::Kill,
        })
    }

    async fn wait_container(&self, run: &RunId) -> Exit {
        self.run_folder(run).wait().await
    }

    async fn exec(&self, run: &RunId, command: &[String]) -> io::Result<ExecResult> {
        self.run_folder(run).program()?.exec(command, &self.pods).await
    }

    async fn run_command(&self, run: &RunId, command: &[String], streams: Streams) -> io::Result<i32> {
        let folder = self.run_folder(run);
        let program = folder.program()?;
        tokio::select! {
            code = program.run_interactive(command, &self.pods, streams) => code,
            _ = folder.wait() => Ok(128 + libc::SIGKILL),
        }
    }

    async fn attach(&self, run: &RunId, streams: Streams) -> io::Result<()> {
        attach::attach(&self.run_folder(run), streams).await
    }

    async fn connect(&self, pod: &Uid, port: u16, input: Input, output: Output) -> io::Result<()> {
        let record = files::read_json::<SandboxRecord>(&self.pod_folder(pod).join(SANDBOX_FILE)).ok();
        let address = record.and_then(|record| record.address);
        let address = address.ok_or_else(|| io::Error::other("the pod is not running"))?;
        relay_socket(TcpStream::connect((address, port)).await?, input, output).await
    }

    fn log_file(&self, run: &RunId) -> Option<PathBuf> {
        Some(self.run_folder(run).log())
    }

    fn post_start_marker(&self, run: &RunId) -> Option<PathBuf> {
        Some(self.run_folder(run).0.join("post-start"))
    }

    async fn sample(&self) -> io::Result<Sample> {
        let pods = self.pods.clone();
        blocking(move || {
            let running =
                |folder: &RunFolder| Some((folder.run().filter(Run::is_running)?, folder.processes()?.shim));
            procfs::sample(RunFolder::of_pods(&pods)?.iter().filter_map(running).collect())
        })
        .await
    }

    /// A container's working folder stands in for a writable layer, and is counted with its latest run.
    async fn disk_usage(&self, pods: &[Uid]) -> io::Result<Vec<(RunId, u64)>> {
        let pods: Vec<PathBuf> = pods.iter().map(|pod| self.pod_folder(pod)).collect();
        blocking(move || {
            let runs: io::Result<Vec<_>> = pods.iter().map(|pod| RunFolder::of_pod(pod)).collect();
            let mut by_container = HashMap::<PathBuf, (RunId, u64)>::new();
            for folder in runs?.into_iter().flatten() {
                let Some(Run { id, .. }) = folder.run() else { continue };
                let work = folder.0.ancestors().nth(2).unwrap_or(&folder.0).join("work");
                let (latest, bytes) = by_container.entry(work).or_insert((id.clone(), 0));
                latest.attempt = latest.attempt.max(id.attempt);
                *bytes += log::bytes_on_disk(&folder.log());
            }
            // One container that keeps moving its folders must not hide the use of the others.
            let size = |work: &Path| files::measure(work).unwrap_or_default().bytes;
            Ok(by_container.into_iter().map(|(work, (run, logs))| (run, logs + size(&work))).collect())
        })
        .await
    }
}

fn uid_of(pod_folder: &Path) -> Uid {
    Uid::from(&*pod_folder.file_name().unwrap_or_default().to_string_lossy())
}

fn sandbox(pod_folder: &Path, address: IpAddr) -> Sandbox {
    Sandbox { address, folder: Some(pod_folder.join("volumes").into()) }
}

/// A folder without a record was half made or half removed, and counts as a stopped sandbox.
fn recover_pod(folder: &Path) -> io::Result<RecoveredPod> {
    let record = files::read_json::<SandboxRecord>(&folder.join(SANDBOX_FILE)).ok();
    let mut runs: Vec<_> =
        RunFolder::of_pod(folder)?.iter().filter(|it| it.has_started()).filter_map(RunFolder::run).collect();
    runs.sort_by_key(|run| run.id.attempt);
    let sandbox = record.as_ref().and_then(|record| record.address).map(|address| sandbox(folder, address));
    let key = record.map(|record| ObjectKey::new(record.namespace, record.name)).unwrap_or_default();
    Ok(RecoveredPod { uid: uid_of(folder), key, sandbox, runs })
}
