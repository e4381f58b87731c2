//! Evicts pods when the node runs short of memory or disk, and those that outgrow their storage limits.
//!
//! At rest it reads `/proc/meminfo` and the free space of two file systems. A pod's files are counted only if it
//! has a limit, or the node is short.

mod signal;
#[cfg(test)]
mod tests;
mod victim;

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::Path,
    sync::Arc,
    time::Duration,
};

use flyball_api::{Condition, Uid};
use flyball_files::{self as files, blocking};
use flyball_node::pod::Pod;
use flyball_runtime::{Machine, RunId, host::Memory};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use self::{
    signal::{Level, Signal, Thresholds},
    victim::PodUsage,
};
use crate::context::Context;

const CHECK_PERIOD: Duration = Duration::from_secs(2);
const LIMIT_PERIOD: Duration = Duration::from_secs(10);
/// The longest that the next eviction waits for the last one to free its memory or disk.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_THRESHOLDS: &str = "memory.available<100Mi,nodefs.available<10%,nodefs.inodesFree<5%,imagefs.available<15%,imagefs.inodesFree<5%";

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Eviction")]
#[group(id = "eviction")]
pub struct Options {
    /// Evict pods below these levels, as in `memory.available<100Mi,nodefs.available<10%`
    /// [default: Kubernetes' with cri, otherwise none]
    #[arg(long, env = "FLYBALL_EVICTION_HARD", value_name = "LIST")]
    eviction_hard: Option<Thresholds>,

    /// How long the node goes on reporting a pressure after it has passed
    #[arg(long, env = "FLYBALL_EVICTION_TRANSITION_SECONDS", value_name = "SECONDS", default_value_t = 300)]
    eviction_transition_seconds: u32,
}

pub(crate) async fn run(context: Arc<Context>, options: Options) {
    let isolates = context.runtime.machine().isolates;
    let default = || isolates.then(|| DEFAULT_THRESHOLDS.parse().expect("a test parses them"));
    let thresholds = options.eviction_hard.or_else(default);
    let mut tracker = PressureTracker::new(Duration::from_secs(options.eviction_transition_seconds.into()));
    let mut limits_checked = Instant::now();
    loop {
        if limits_checked.elapsed() >= LIMIT_PERIOD {
            enforce_limits(&context).await;
            limits_checked = Instant::now();
        }
        if let Some(thresholds) = &thresholds
            && let Err(error) = evict_if_short(&context, thresholds, &mut tracker).await
        {
            warn!(%error, "cannot measure memory and disk");
            sleep(LIMIT_PERIOD).await;
        }
        sleep(if thresholds.is_some() { CHECK_PERIOD } else { LIMIT_PERIOD }).await;
    }
}

/// Keeps reporting a pressure for the transition period, so that a node at its threshold does not flap.
struct PressureTracker {
    transition: Duration,
    last_short: BTreeMap<Signal, Instant>,
}

impl PressureTracker {
    fn new(transition: Duration) -> Self {
        Self { transition, last_short: BTreeMap::new() }
    }

    fn conditions(&mut self, short: impl Iterator<Item = Signal>, now: Instant) -> [Condition; 2] {
        self.last_short.retain(|_, last| now - *last < self.transition);
        self.last_short.extend(short.map(|signal| (signal, now)));
        let memory = self.last_short.contains_key(&Signal::Memory);
        let disk = self.last_short.keys().any(|signal| *signal != Signal::Memory);
        [
            Condition::new("MemoryPressure", memory).because(
                if memory { "KubeletHasInsufficientMemory" } else { "KubeletHasSufficientMemory" },
                "",
            ),
            Condition::new("DiskPressure", disk)
                .because(if disk { "KubeletHasDiskPressure" } else { "KubeletHasNoDiskPressure" }, ""),
        ]
    }
}

/// Reports the pressures, and evicts at most one pod.
async fn evict_if_short(
    context: &Context,
    thresholds: &Thresholds,
    tracker: &mut PressureTracker,
) -> io::Result<()> {
    let machine = context.runtime.machine();
    let mut shortages = thresholds.shortages(|signal| level(machine, signal))?;
    for condition in tracker.conditions(shortages.iter().map(|it| it.signal), Instant::now()) {
        context.set_condition(condition);
    }
    if shortages.first().is_some_and(|shortage| shortage.signal != Signal::Memory) {
        if let Err(error) = context.runtime.reclaim_disk().await {
            warn!(%error, "cannot remove unused images");
        }
        shortages = thresholds.shortages(|signal| level(machine, signal))?;
    }
    let Some(shortage) = shortages.first() else { return Ok(()) };
    let usages = match shortage.signal {
        Signal::Memory => memory_use(context).await?,
        _ => disk_use(context, live_pods(context)).await,
    };
    if let Some((pod, message)) = victim::choose(shortage, &usages) {
        evict(context, pod, message);
        _ = timeout(EVICTION_TIMEOUT, wait_until_freed(context, &pod.metadata.uid)).await;
    }
    Ok(())
}

async fn enforce_limits(context: &Context) {
    let has_tmpfs = context.runtime.machine().isolates;
    let limited: Vec<_> =
        live_pods(context).into_iter().filter(|pod| victim::has_limits(pod, has_tmpfs)).collect();
    if !limited.is_empty() {
        for used in disk_use(context, limited).await {
            used.exceeded_limit().into_iter().for_each(|message| evict(context, &used.pod, message));
        }
    }
}

fn evict(context: &Context, pod: &Pod, message: String) {
    info!(pod = %pod.metadata.key(), message, "evicting");
    context.evict(&pod.metadata.uid, message);
}

async fn wait_until_freed(context: &Context, pod: &Uid) {
    let volumes = context.runtime.machine().volumes_of(pod).unwrap_or_default();
    while context.pod(pod).is_some_and(|pod| !pod.status.is_finished()) || volumes.exists() {
        sleep(Duration::from_millis(100)).await;
    }
}

/// `None` for what the node does not have.
fn level(machine: &Machine, signal: Signal) -> io::Result<Option<Level>> {
    let disk = |path: Option<&Path>| path.map(rustix::fs::statvfs).transpose();
    let disk = match signal {
        Signal::Memory => {
            return Memory::read().map(|it| Some(Level { free: it.available, total: it.total }));
        }
        Signal::NodeBytes | Signal::NodeFiles => disk(machine.state())?,
        Signal::ImageBytes | Signal::ImageFiles => {
            disk(machine.image_root.as_deref().filter(|it| it.exists()))?
        }
    };
    let level = disk.map(|disk| match signal.counts_files() {
        true => Level { free: disk.f_favail, total: disk.f_files },
        false => Level {
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
            total: disk.f_blocks.saturating_mul(disk.f_frsize),
        },
    });
    // Some file systems have no fixed number of inodes.
    Ok(level.filter(|level| level.total > 0))
}

fn live_pods(context: &Context) -> Vec<Arc<Pod>> {
    context.all_pods().into_iter().filter(|pod| !pod.status.is_finished()).collect()
}

async fn memory_use(context: &Context) -> io::Result<Vec<PodUsage>> {
    let runs = context.runtime.sample().await?.runs;
    Ok(sum_by_pod(live_pods(context), runs.iter().map(|(run, used)| (&run.id, used.memory_bytes))))
}

/// A measurement that fails is left out, so that it does not keep a full node from evicting.
async fn disk_use(context: &Context, pods: Vec<Arc<Pod>>) -> Vec<PodUsage> {
    let uids: Vec<Uid> = pods.iter().map(|pod| pod.metadata.uid.clone()).collect();
    let runs = context.runtime.disk_usage(&uids).await;
    let runs = runs.inspect_err(|error| warn!(%error, "cannot measure containers"));
    let mut usages = sum_by_pod(pods, runs.iter().flatten().map(|(run, bytes)| (run, *bytes)));
    for PodUsage { pod, volumes, .. } in &mut usages {
        let folder = context.runtime.machine().volumes_of(&pod.metadata.uid).unwrap_or_default();
        for (name, _) in victim::volumes_on_disk(pod, context.runtime.machine().isolates) {
            let volume = folder.join(name);
            match blocking(move || files::measure(&volume)).await {
                Ok(size) => _ = volumes.insert(name.clone(), size),
                Err(error) => warn!(pod = %pod.metadata.key(), volume = %name, %error, "cannot measure"),
            }
        }
    }
    usages
}

fn sum_by_pod<'a>(pods: Vec<Arc<Pod>>, runs: impl Iterator<Item = (&'a RunId, u64)>) -> Vec<PodUsage> {
    let mut by_pod = HashMap::<_, BTreeMap<_, u64>>::new();
    for (run, bytes) in runs {
        *by_pod.entry(&run.pod).or_default().entry(run.container.clone()).or_default() += bytes;
    }
    let containers = |pod: &Pod| by_pod.get(&pod.metadata.uid).cloned().unwrap_or_default();
    pods.into_iter()
        .map(|pod| PodUsage { containers: containers(&pod), volumes: BTreeMap::new(), pod })
        .collect()
}
