//! What each daemon of a local cluster takes of the machine. No reading is given of a cluster that has lost a daemon.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use flyball_tests::Cluster;

const LOG_LINES_SHOWN: usize = 20;

/// The cluster at one moment.
pub struct Usage {
    at: Instant,
    pub daemons: BTreeMap<String, Process>,
    driver: Process,
}

pub struct Process {
    pub pid: i32,
    cpu: Duration,
    pub resident_mib: f64,
    /// The most that was ever resident, as the kernel recorded it.
    pub peak_mib: f64,
}

/// What was spent between two readings.
pub struct Cost {
    pub time: Duration,
    pub cpu: BTreeMap<String, Duration>,
    /// The CPU of the benchmark itself.
    pub driver: Duration,
}

impl Usage {
    pub fn of(cluster: &Cluster) -> Result<Self> {
        let read = |(name, pid): (String, i32)| -> Result<(String, Process)> {
            let process = Process::read(pid).with_context(|| death_report(cluster, &name))?;
            Ok((name, process))
        };
        Ok(Self {
            at: Instant::now(),
            daemons: cluster.daemons().into_iter().map(read).collect::<Result<_>>()?,
            driver: Process::read(std::process::id().cast_signed()).context("cannot read /proc")?,
        })
    }

    /// A daemon that has started since `earlier` counts from its start.
    pub fn since(&self, earlier: &Self) -> Cost {
        let spent = |(name, now): (&String, &Process)| {
            let then = earlier.daemons.get(name).filter(|then| then.pid == now.pid);
            (name.clone(), now.cpu - then.map_or(Duration::ZERO, |then| then.cpu))
        };
        Cost {
            time: self.at - earlier.at,
            cpu: self.daemons.iter().map(spent).collect(),
            driver: self.driver.cpu - earlier.driver.cpu,
        }
    }
}

impl Process {
    /// `None` once the process has exited, since it then has no memory.
    fn read(pid: i32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let mib = |field: &str| {
            let kib: f64 = status.split_once(field)?.1.split_whitespace().next()?.parse().ok()?;
            Some(kib / 1024.0)
        };
        Some(Self { pid, cpu: cpu_clock(pid)?, resident_mib: mib("\nVmRSS:")?, peak_mib: mib("\nVmHWM:")? })
    }
}

/// The times in `/proc` come in steps of 10 ms, which is more than some measurements take.
#[allow(unsafe_code)]
fn cpu_clock(pid: i32) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes to the local variable that it is handed.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &raw mut clock) == 0 && libc::clock_gettime(clock, &raw mut time) == 0
    };
    is_read.then_some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
}

fn death_report(cluster: &Cluster, daemon: &str) -> String {
    let log = fs::read_to_string(cluster.dir().join(format!("logs/{daemon}.log"))).unwrap_or_default();
    let mut end: Vec<_> = log.lines().rev().take(LOG_LINES_SHOWN).collect();
    end.reverse();
    format!("{daemon} has died. Its log ends:\n{}", end.join("\n"))
}
