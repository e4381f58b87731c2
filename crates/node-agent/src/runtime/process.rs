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
mod limits;
mod procfs;
mod program;
mod record;
mod run_folder;
pub mod shim;
mod workplace;

use std::{
    fs::{self, File},
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use async_trait::async_trait;
use flyball_api::{ObjectKey, SmolStr, Uid};
use futures::future::join_all;
use ipnet::Ipv4Net;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use self::{limits::Host, program::Program, run_folder::RunFolder, shim::Order};
use super::{
    Executed, Exit, Launch, Machine, Recovered, Run, RunId, Runtime, Sample, Sandbox, Signal,
    addresses::Addresses,
    host,
    streams::{Channel, Input, Output, Streams, alongside},
};
use crate::{
    files::{self, blocking},
    pod::{Hindrance, Pod},
};

const MOST_PODS: u32 = 250;
const SANDBOX_FILE: &str = "sandbox.json";
/// How long [`stop_pods`] waits between SIGTERM and SIGKILL.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

pub struct ProcessRuntime {
    pods: PathBuf,
    shim: PathBuf,
    machine: Machine,
    host: Host,
    addresses: Mutex<Addresses>,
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
        let addresses = Addresses::new(pod_range)?;
        let state = host::make_state_folder(state)?;
        let machine = Machine {
            runtime: "process",
            version: concat!("process://", env!("CARGO_PKG_VERSION")).into(),
            address: addresses.node(),
            pod_range: Some(pod_range.trunc()),
            capacity: host::capacity(&state, addresses.capacity().min(MOST_PODS))?,
            kernel: host::kernel(),
            volume_root: Some(state.join("volumes")),
            image_root: None,
            isolates: false,
        };
        let (pods, host) = (state.join("pods"), Host::this());
        Ok(Self { pods, shim, machine, host, addresses: addresses.into(), _lock: take_over(&state)? })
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

/// Ends the containers that an agent left running. The next agent restarts them by their policy.
pub async fn stop_pods(state: &Path) -> anyhow::Result<()> {
    if !state.exists() {
        return Ok(());
    }
    let state = state.canonicalize()?;
    let _lock = take_over(&state)?;
    let stop = async |run: &RunFolder| {
        run.send(Order::ShutDown)?;
        if timeout(SHUTDOWN_GRACE, run.wait()).await.is_err() {
            run.send(Order::Kill)?;
            run.wait().await;
        }
        io::Result::Ok(())
    };
    let stop_all = async |runs: Vec<RunFolder>| {
        anyhow::Ok(join_all(runs.iter().map(&stop)).await.into_iter().collect::<io::Result<()>>()?)
    };
    let pods = state.join("pods");
    crate::csi::unmount_all(&state, async |pod| stop_all(RunFolder::of_pod(&pods.join(pod.as_str()))?).await)
        .await?;
    stop_all(RunFolder::of_pods(&pods)?).await
}

/// Locks the state folder, and ends the probes and hooks of an agent that was killed.
fn take_over(state: &Path) -> anyhow::Result<File> {
    host::lock(state).inspect(|_| procfs::kill_owned(&state.join("pods")))
}

#[async_trait]
impl Runtime for ProcessRuntime {
    fn machine(&self) -> &Machine {
        &self.machine
    }

    async fn recover(&self, _: &[Arc<Pod>]) -> io::Result<Vec<Recovered>> {
        let pods = self.pods.clone();
        let recover = move || files::entries(&pods)?.iter().map(|folder| recover_pod(folder)).collect();
        let recovered: Vec<Recovered> = blocking(recover).await?;
        for pod in &recovered {
            if let Some(sandbox) = &pod.sandbox {
                self.addresses.lock().restore(&pod.uid, sandbox.address);
            }
        }
        Ok(recovered)
    }

    async fn run_sandbox(&self, pod: &Pod, _: &str) -> Result<Sandbox, Hindrance> {
        let ObjectKey { namespace, name } = pod.metadata.key();
        let (address, folder) = (self.addresses.lock().assign(pod)?, self.pod_folder(&pod.metadata.uid));
        let sandbox = Sandbox { caveats: self.host.caveats(pod), ..sandbox(&folder, address) };
        let record = SandboxRecord { namespace, name, address: Some(address) };
        let make = move || {
            fs::create_dir_all(&folder).and_then(|()| files::write_json(&folder.join(SANDBOX_FILE), &record))
        };
        let failed =
            |error| Hindrance::new("ContainerCreating", format!("cannot make the pod's folder: {error}"));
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

    async fn start_container(&self, pod: &Pod, launch: Launch) -> Result<Run, Hindrance> {
        let container = pod.container(launch.index);
        let no_new_privileges = self.host.admit(pod, container)?;
        let run = Run::begin(pod, &launch, Timestamp::now());
        let (work, folder) = (self.container_folder(&run.id).join("work"), self.run_folder(&run.id));
        let workplace = workplace::Workplace::plan(work, container, &launch.mounts)?;
        let program = Program::new(container, launch, &workplace, no_new_privileges);
        let start = async {
            let prepare = {
                let (folder, run) = (folder.clone(), run.clone());
                move || workplace.build().and_then(|()| folder.create(&run, &program))
            };
            shim::spawn(&self.shim, &folder, blocking(prepare).await?).await
        };
        start.await.map_err(|error: io::Error| Hindrance::new("CreateContainerError", error))?;
        Ok(Run { exit: folder.exit(), ..run })
    }

    async fn stop_container(&self, run: &RunId, signal: Signal) -> io::Result<()> {
        self.run_folder(run).send(match signal {
            Signal::Terminate => Order::Terminate,
            Signal::Kill => Order::Kill,
        })
    }

    async fn wait_container(&self, run: &RunId) -> Exit {
        self.run_folder(run).wait().await
    }

    async fn exec(&self, run: &RunId, command: &[String]) -> io::Result<Executed> {
        self.run_folder(run).program()?.exec(command, &self.pods).await
    }

    async fn run_command(&self, run: &RunId, command: &[String], streams: Streams) -> io::Result<i32> {
        let folder = self.run_folder(run);
        let program = folder.program()?;
        tokio::select! {
            code = program.converse(command, &self.pods, streams) => code,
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
        let mut socket = TcpStream::connect((address, port)).await?;
        socket.set_nodelay(true)?;
        let (reader, mut writer) = socket.split();
        let upload = async {
            input.copy_to(&mut writer).await;
            writer.shutdown().await
        };
        alongside(output.copy_from(Channel::Stdout, Some(reader)), upload).await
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
}

fn sandbox(pod_folder: &Path, address: IpAddr) -> Sandbox {
    Sandbox { address, folder: Some(pod_folder.join("volumes").into()), caveats: Vec::new() }
}

/// A folder without a record was half made or half removed, and counts as a stopped sandbox.
fn recover_pod(folder: &Path) -> io::Result<Recovered> {
    let uid = Uid::from(&*folder.file_name().unwrap_or_default().to_string_lossy());
    let record = files::read_json::<SandboxRecord>(&folder.join(SANDBOX_FILE)).ok();
    let mut runs: Vec<_> =
        RunFolder::of_pod(folder)?.iter().filter(|it| it.has_begun()).filter_map(RunFolder::run).collect();
    runs.sort_by_key(|run| run.id.attempt);
    let sandbox = record.as_ref().and_then(|record| record.address).map(|address| sandbox(folder, address));
    let key = record.map(|record| ObjectKey::new(record.namespace, record.name)).unwrap_or_default();
    Ok(Recovered { uid, key, sandbox, runs })
}
