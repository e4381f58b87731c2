//! What a local cluster takes of the machine at one moment.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

const MEBIBYTE: f64 = (1 << 20) as f64;
/// The unit of the times in `/proc/PID/stat`, on every architecture that Flyball runs on.
const TICKS_PER_SECOND: f64 = 100.0;
const BLOCK_BYTES: u64 = 512;

pub struct Sample {
    pub at: Duration,
    /// Each daemon's own memory, and each folder's disk. Logs are left out, since they grow until they are rotated,
    /// and so is the store's journal, which grows until each compaction.
    pub mebibytes: BTreeMap<String, f64>,
    cpu_seconds: f64,
}

impl Sample {
    pub fn take(dir: &Path, began: Instant) -> Result<Self> {
        let mut sample = Self { at: began.elapsed(), mebibytes: BTreeMap::new(), cpu_seconds: 0.0 };
        for file in fs::read_dir(dir.join("pids"))? {
            let file = file?.path();
            let (name, pid) = (file.file_stem().unwrap_or_default().display(), fs::read_to_string(&file)?);
            let (memory, seconds) = process(pid.trim()).with_context(|| format!("{name} has stopped"))?;
            sample.mebibytes.insert(name.to_string(), memory);
            sample.cpu_seconds += seconds;
        }
        for (name, folder) in [("store disk", "data"), ("nodes' disk", "nodes")] {
            sample.mebibytes.insert(name.into(), bytes_under(&dir.join(folder)) as f64 / MEBIBYTE);
        }
        Ok(sample)
    }

    pub fn headings(&self) -> String {
        let names: String = self.mebibytes.keys().map(|name| format!("  {name}")).collect();
        format!("minute  rounds  cores{names}  (MiB)")
    }

    pub fn row(&self, previous: &Self, rounds: u32) -> String {
        let cores = (self.cpu_seconds - previous.cpu_seconds) / (self.at - previous.at).as_secs_f64();
        let cells: String =
            self.mebibytes.iter().map(|(name, size)| format!("  {size:>0$.1}", name.len())).collect();
        format!("{:>6.1}  {rounds:>6}  {cores:>5.2}{cells}", self.at.as_secs_f64() / 60.0)
    }
}

/// Resident memory that no file backs, in MiB, and processor time in seconds.
fn process(pid: &str) -> Option<(f64, f64)> {
    let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let (status, stat) = (read("status")?, read("stat")?);
    let kibibytes: f64 = status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()?;
    let user_and_system = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: Option<f64> = user_and_system.map(|ticks| ticks.parse::<f64>().ok()).sum();
    Some((kibibytes / 1024.0, ticks? / TICKS_PER_SECOND))
}

/// Files that are deleted during the walk count as empty.
fn bytes_under(path: &Path) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else { return 0 };
    let entries = (metadata.is_dir() && !path.ends_with("store/journal"))
        .then(|| fs::read_dir(path))
        .into_iter()
        .flatten()
        .flatten()
        .flatten();
    metadata.blocks() * BLOCK_BYTES + entries.map(|entry| bytes_under(&entry.path())).sum::<u64>()
}
