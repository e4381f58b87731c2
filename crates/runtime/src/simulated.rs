//! A runtime that runs nothing. Containers start at once; those that are meant to finish succeed, and
//! the others last until they are stopped. It uses no thread, file or clock but the one it is given.

use std::{collections::HashMap, io, path::PathBuf, time::Duration};

use async_trait::async_trait;
use flyball_api::{Quantity, Uid, kinds::Requirements};
use flyball_control_loop::Clock;
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::{
    ContainerSpec, DnsConfig, ExecResult, Exit, Failure, Machine, RecoveredPod, Run, RunId, Runtime, Sample,
    Sandbox, SandboxSpec, Signal, addresses::AddressPool,
};

pub struct SimulatedRuntime {
    machine: Machine,
    clock: Clock,
    addresses: Mutex<AddressPool>,
    running: Mutex<HashMap<RunId, SimulatedRun>>,
    script: Option<Box<Script>>,
}

/// Takes a pod's name, and whether the container is long-running. Returns after how long the container exits by
/// itself, if it does, and with which code.
type Script = dyn Fn(&str, bool) -> Option<(Duration, i32)> + Send + Sync;

#[derive(Clone, Default)]
struct SimulatedRun {
    stopped: CancellationToken,
    scripted_exit: Option<(Instant, i32)>,
}

/// The exit code of a program that SIGTERM stops before its work is done.
const TERMINATED: i32 = 143;

impl SimulatedRuntime {
    /// All the nodes share `pod_range`.
    pub fn new(pod_range: Ipv4Net, clock: Clock) -> anyhow::Result<Self> {
        let addresses = AddressPool::new(pod_range)?;
        let capacity = [
            ("cpu", Quantity::from_units(64)),
            ("memory", Quantity::from_bytes(256 << 30)),
            ("ephemeral-storage", Quantity::from_bytes(1 << 40)),
            ("pods", Quantity::from_units(250)),
        ];
        let machine = Machine {
            runtime: "simulated",
            version: concat!("simulated://", env!("CARGO_PKG_VERSION")).into(),
            address: addresses.node(),
            pod_range: None,
            capacity: capacity.into_iter().collect(),
            kernel: String::new(),
            volume_root: None,
            image_root: None,
            isolates: false,
        };
        Ok(Self { machine, clock, addresses: addresses.into(), running: Mutex::default(), script: None })
    }

    /// Lets `script` decide how each run of a container ends.
    pub fn scripted(
        self,
        script: impl Fn(&str, bool) -> Option<(Duration, i32)> + Send + Sync + 'static,
    ) -> Self {
        Self { script: Some(Box::new(script)), ..self }
    }
}

#[async_trait]
impl Runtime for SimulatedRuntime {
    fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Nothing outlives the agent, so the pods' statuses are taken for the truth.
    async fn recover(&self, reported: Vec<RecoveredPod>) -> io::Result<Vec<RecoveredPod>> {
        for pod in &reported {
            if let Some(sandbox) = &pod.sandbox {
                self.addresses.lock().restore(&pod.uid, sandbox.address);
            }
            let running = pod.runs.iter().filter(|run| run.is_running());
            let mut all = self.running.lock();
            running.for_each(|run| _ = all.entry(run.id.clone()).or_default());
        }
        Ok(reported)
    }

    async fn run_sandbox(&self, spec: &SandboxSpec, _: &str, _: DnsConfig) -> Result<Sandbox, Failure> {
        Ok(Sandbox { address: self.addresses.lock().assign(spec)?, folder: None })
    }

    async fn stop_sandbox(&self, pod: &Uid) -> io::Result<()> {
        self.addresses.lock().release(pod);
        Ok(())
    }

    async fn remove_sandbox(&self, pod: &Uid) -> io::Result<()> {
        self.stop_sandbox(pod).await
    }

    async fn start_container(&self, sandbox: &SandboxSpec, spec: ContainerSpec) -> Result<Run, Failure> {
        let mut run = Run::start(&spec, self.clock.now());
        if let Some(script) = &self.script {
            let scripted_exit = script(&sandbox.key.name, spec.is_long_running)
                .map(|(after, code)| (Instant::now() + after, code));
            self.running
                .lock()
                .insert(run.id.clone(), SimulatedRun { scripted_exit, ..SimulatedRun::default() });
        } else if spec.is_long_running {
            self.running.lock().entry(run.id.clone()).or_default();
        } else {
            run.exit = Some(Exit::new(0, run.started_at));
        }
        Ok(run)
    }

    /// The pod's status is the only record.
    async fn resize_container(&self, _: &SandboxSpec, _: &Run, _: &Requirements) -> io::Result<()> {
        Ok(())
    }

    async fn stop_container(&self, run: &RunId, _: Signal) -> io::Result<()> {
        if let Some(simulated) = self.running.lock().remove(run) {
            simulated.stopped.cancel();
        }
        Ok(())
    }

    async fn wait_container(&self, run: &RunId) -> Exit {
        let simulated = self.running.lock().get(run).cloned();
        let code = match simulated {
            Some(SimulatedRun { stopped, scripted_exit: Some((time, code)) }) => {
                stopped.run_until_cancelled(sleep_until(time)).await.map_or(TERMINATED, |()| code)
            }
            Some(SimulatedRun { stopped, scripted_exit: None }) => {
                stopped.cancelled().await;
                0
            }
            None => 0,
        };
        Exit::new(code, self.clock.now())
    }

    async fn exec(&self, _: &RunId, _: &[String]) -> io::Result<ExecResult> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "a simulated container runs no program"))
    }

    fn log_file(&self, _: &RunId) -> Option<PathBuf> {
        None
    }

    async fn sample(&self) -> io::Result<Sample> {
        Ok(Sample::default())
    }
}
