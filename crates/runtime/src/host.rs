//! The machine that real programs run on: what it has, what it has used, and the agent's folder on it.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use flyball_api::{Quantity, Resources};
use rustix::param::clock_ticks_per_second;

use crate::Counters;

/// Returns the folder's canonical path. That goes into the API, CRI and variables as text, so it must be UTF-8.
pub fn make_state_folder(state: &Path) -> anyhow::Result<PathBuf> {
    for folder in ["pods", "volumes"] {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(state.join(folder));
        made.with_context(|| format!("cannot make the state folder {}", state.display()))?;
    }
    let state = state.canonicalize()?;
    ensure!(state.to_str().is_some(), "the path of the state folder, {state:?}, is not UTF-8");
    Ok(state)
}

pub fn lock(state: &Path) -> anyhow::Result<File> {
    let file =
        File::create(state.join("lock")).with_context(|| format!("cannot lock {}", state.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("a running node agent is using {}", state.display()),
        locked => Ok(locked.map(|()| file)?),
    }
}

/// The fields of a Node's `nodeInfo` that tell one machine from another, as far as they can be read.
pub fn identity() -> impl Iterator<Item = (&'static str, String)> {
    let read = |path| Some(fs::read_to_string(path).ok()?.trim().to_owned());
    let release = read("/etc/os-release").unwrap_or_default();
    let system =
        release.lines().find_map(|line| Some(line.strip_prefix("PRETTY_NAME=")?.trim_matches('"').into()));
    let fields = [
        ("osImage", system),
        ("machineID", read("/etc/machine-id")),
        ("systemUUID", read("/sys/class/dmi/id/product_uuid")),
        ("bootID", read("/proc/sys/kernel/random/boot_id")),
    ];
    fields.into_iter().filter_map(|(field, value)| Some((field, value?)))
}

pub fn has_se_linux() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

pub fn capacity(state: &Path, pods: u32) -> io::Result<Resources> {
    let disk = rustix::fs::statvfs(state)?;
    let bytes = |count: u64| Quantity::from_bytes(count.try_into().unwrap_or(i64::MAX));
    let cores = thread::available_parallelism()?.get().try_into().unwrap_or(i64::MAX);
    Ok(Resources::from_iter([
        ("cpu", Quantity::from_units(cores)),
        ("memory", bytes(Memory::read()?.total)),
        ("ephemeral-storage", bytes(disk.f_blocks.saturating_mul(disk.f_frsize))),
        ("pods", Quantity::from_units(pods.into())),
    ]))
}

pub fn counters() -> io::Result<Counters> {
    const IDLE_COLUMNS: [usize; 2] = [3, 4];
    let stat = fs::read_to_string("/proc/stat")?;
    let columns = stat.split_ascii_whitespace().skip(1).take(7).enumerate();
    let busy = columns.filter(|(column, _)| !IDLE_COLUMNS.contains(column));
    let cpu = cpu_time(busy.filter_map(|(_, ticks)| ticks.parse::<u64>().ok()).sum());
    let memory = Memory::read()?;
    Ok(Counters { cpu, memory_bytes: memory.total.saturating_sub(memory.available) })
}

pub fn cpu_time(ticks: u64) -> Duration {
    Duration::from_millis(ticks.saturating_mul(1000) / clock_ticks_per_second())
}

/// In bytes.
pub struct Memory {
    pub total: u64,
    pub available: u64,
}

impl Memory {
    pub fn read() -> io::Result<Self> {
        let text = fs::read_to_string("/proc/meminfo")?;
        let bytes = |label: &str| {
            let kibibytes = text.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
            let bytes = kibibytes.and_then(|count| count.trim().parse::<u64>().ok()).map(|count| count << 10);
            bytes.ok_or_else(|| io::Error::other(format!("/proc/meminfo lacks {label}")))
        };
        Ok(Self { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
    }
}
