//! The cgroups above containers, which share out the machine by pods' requests and hold them to their limits.
//!
//! ```text
//! PARENT/podUID              Guaranteed
//! PARENT/burstable/podUID    weighs as much as its pods together
//! PARENT/besteffort/podUID   gets only what is left
//! ```
//!
//! The runtime makes them, on its way to a sandbox's own. The agent sets their limits and removes them,
//! through systemd where the runtime does so too. All of it blocks.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::ensure;
use flyball_api::{Resources, Uid, kinds::Requirements};
use flyball_files as files;
use flyball_runtime::{QosClass, SandboxSpec};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::api::{CgroupDriver, LinuxContainerResources};

const ROOT: &str = "/sys/fs/cgroup";
const CLASSES: [QosClass; 3] = [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort];
const PERIOD_MICROS: i64 = 100_000;
/// The kernel's bounds.
const MIN_QUOTA_MICROS: i64 = 1000;
const MAX_QUOTA_MICROS: i64 = (1 << 44) - 1;
const MIN_SHARES: i64 = 2;
const MAX_SHARES: i64 = 1 << 18;

/// The names on the way from the root to a cgroup.
type CgroupPath = Vec<String>;

pub struct Cgroups {
    root: PathBuf,
    parent: CgroupPath,
    driver: CgroupDriver,
    is_v2: bool,
    capacity: Resources,
    /// The CPU that each Burstable pod requests, in thousandths.
    burstable: Mutex<HashMap<Uid, i64>>,
}

/// What a cgroup may use. CPU is in thousandths.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CgroupLimits {
    cpu_request: i64,
    cpu_limit: Option<i64>,
    memory_limit: Option<i64>,
}

impl Cgroups {
    pub fn new(parent: &str, driver: CgroupDriver, capacity: &Resources) -> anyhow::Result<Self> {
        Self::under(ROOT.into(), parent, driver, capacity)
    }

    fn under(root: PathBuf, path: &str, driver: CgroupDriver, capacity: &Resources) -> anyhow::Result<Self> {
        let parent: CgroupPath = path.split('/').filter(|name| !name.is_empty()).map(String::from).collect();
        let is_plain = |name: &String| {
            !name.starts_with('.') && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
        };
        ensure!(
            !parent.is_empty() && parent.iter().all(is_plain),
            "{path:?} is not a cgroup's path, as /kubepods is"
        );
        let is_v2 = root.join("cgroup.controllers").exists();
        Ok(Self { root, parent, driver, is_v2, capacity: capacity.clone(), burstable: Mutex::default() })
    }

    pub fn of_pod(&self, pod: &SandboxSpec) -> String {
        self.path(&self.pod(pod.qos_class, &pod.uid))
    }

    pub fn of_container(&self, pod: &SandboxSpec, container: &Requirements) -> LinuxContainerResources {
        let mut resources = LinuxContainerResources::from(CgroupLimits::new(container));
        if self.is_v2 || self.root.join("memory/memory.memsw.limit_in_bytes").exists() {
            // This counts memory and swap together, so it leaves no swap.
            resources.memory_swap_limit_in_bytes = resources.memory_limit_in_bytes;
        }
        if self.is_v2 {
            resources.unified.insert("memory.oom.group".into(), "1".into());
        }
        // When the node runs out of memory, the kernel first kills those who have requested the least.
        let (requested, all) =
            (container.requests.amount("memory").units(), self.capacity.amount("memory").units());
        resources.oom_score_adj = match pod.qos_class {
            _ if pod.is_node_critical => -997,
            QosClass::Guaranteed => -997,
            QosClass::Burstable => (1000 - requested.saturating_mul(1000) / all.max(1)).clamp(3, 999),
            QosClass::BestEffort => 1000,
        };
        resources
    }

    /// Sets the limits of a pod's cgroup, which exists once its sandbox runs, and the weights of those above it.
    pub fn limit(&self, pod: &SandboxSpec) -> io::Result<()> {
        self.apply(pod, CgroupLimits::new(&pod.resources))
    }

    /// As [`Self::limit`], while containers run. A memory limit below use fails, after the rest has been set.
    pub fn resize(&self, pod: &SandboxSpec) -> io::Result<()> {
        let limits = CgroupLimits::new(&pod.resources);
        // cgroup v1 refuses a limit that is too low. v2 would kill a process to meet it.
        let used = self.is_v2.then(|| self.v2_working_set(&self.pod(pod.qos_class, &pod.uid))).flatten();
        let fits =
            limits.memory_limit.zip(used).map_or(Ok(()), |(limit, used)| check_memory_limit(limit, used));
        self.apply(
            pod,
            CgroupLimits { memory_limit: limits.memory_limit.filter(|_| fits.is_ok()), ..limits },
        )?;
        fits
    }

    fn apply(&self, pod: &SandboxSpec, limits: CgroupLimits) -> io::Result<()> {
        let class = pod.qos_class;
        self.set(&self.pod(class, &pod.uid), limits)?;
        self.set(&self.parent, CgroupLimits::weight(self.capacity.amount("cpu").millis()))?;
        match class {
            QosClass::Guaranteed => Ok(()),
            QosClass::Burstable => {
                self.update_burstable_weight(|all| all.insert(pod.uid.clone(), limits.cpu_request))
            }
            QosClass::BestEffort => self.set(&self.class(class), CgroupLimits::default()),
        }
    }

    pub fn remove(&self, pod: &Uid) -> io::Result<()> {
        CLASSES.iter().try_for_each(|&class| self.destroy(&self.pod(class, pod)))?;
        let was_burstable = self.burstable.lock().contains_key(pod);
        if was_burstable { self.update_burstable_weight(|all| all.remove(pod)) } else { Ok(()) }
    }

    /// Removes the parent cgroups, unless another node's pods are in them too.
    pub fn remove_all(&self) -> io::Result<()> {
        let cgroups = CLASSES.iter().rev().map(|&class| self.class(class));
        for folder in cgroups.flat_map(|cgroup| self.folders(&cgroup)) {
            files::ignore_error(io::ErrorKind::ResourceBusy, fs::remove_dir(folder))?;
        }
        Ok(())
    }

    fn update_burstable_weight<T>(&self, change: impl FnOnce(&mut HashMap<Uid, i64>) -> T) -> io::Result<()> {
        let mut pods = self.burstable.lock();
        change(&mut pods);
        let sum = pods.values().copied().fold(0, i64::saturating_add);
        self.set(&self.class(QosClass::Burstable), CgroupLimits::weight(sum))
    }

    /// The memory in use, less the cache that the kernel drops first.
    fn v2_working_set(&self, cgroup: &[String]) -> Option<u64> {
        let read = |file: &str| fs::read_to_string(self.root.join(&self.path(cgroup)[1..]).join(file)).ok();
        let (used, stat) = (read("memory.current")?, read("memory.stat")?);
        let cache = stat.lines().find_map(|line| line.strip_prefix("inactive_file ")?.parse().ok());
        Some(used.trim().parse::<u64>().ok()?.saturating_sub(cache.unwrap_or(0)))
    }

    fn class(&self, class: QosClass) -> CgroupPath {
        let own = (class != QosClass::Guaranteed).then(|| format!("{class:?}").to_lowercase());
        self.parent.iter().cloned().chain(own).collect()
    }

    fn pod(&self, class: QosClass, pod: &Uid) -> CgroupPath {
        [self.class(class), vec![format!("pod{pod}")]].concat()
    }

    fn path(&self, cgroup: &[String]) -> String {
        let name = |depth: usize| match self.driver {
            CgroupDriver::Cgroupfs => cgroup[depth].clone(),
            CgroupDriver::Systemd => slice(&cgroup[..=depth]),
        };
        format!("/{}", (0..cgroup.len()).map(name).join("/"))
    }

    /// The cgroup's folder in each hierarchy that has it.
    fn folders(&self, cgroup: &[String]) -> Vec<PathBuf> {
        let hierarchies =
            if self.is_v2 { vec![self.root.clone()] } else { files::entries(&self.root).unwrap_or_default() };
        let folders =
            hierarchies.iter().filter(|it| !it.is_symlink()).map(|it| it.join(&self.path(cgroup)[1..]));
        folders.filter(|folder| folder.is_dir()).collect()
    }

    fn set(&self, cgroup: &[String], limits: CgroupLimits) -> io::Result<()> {
        if self.driver == CgroupDriver::Systemd {
            return systemctl(&["set-property", "--runtime", &slice(cgroup)], &limits.properties(self.is_v2));
        }
        for (controller, file, value) in limits.files(self.is_v2) {
            let hierarchy = self.root.join(if self.is_v2 { "" } else { controller });
            let file = hierarchy.join(&self.path(cgroup)[1..]).join(file);
            fs::write(&file, value)
                .map_err(|error| io::Error::other(format!("{}: {error}", file.display())))?;
        }
        Ok(())
    }

    fn destroy(&self, cgroup: &[String]) -> io::Result<()> {
        if self.driver == CgroupDriver::Systemd && !self.folders(cgroup).is_empty() {
            systemctl(&["stop", &slice(cgroup)], &[])?;
            systemctl(&["revert", &slice(cgroup)], &[])?;
        }
        self.folders(cgroup).iter().try_for_each(|folder| remove_with_children(folder))
    }
}

impl CgroupLimits {
    pub fn new(Requirements { requests, limits }: &Requirements) -> Self {
        Self {
            cpu_request: requests.amount("cpu").millis(),
            cpu_limit: Some(limits.amount("cpu").millis()).filter(|&limit| limit > 0),
            memory_limit: Some(limits.amount("memory").units()).filter(|&limit| limit > 0),
        }
    }

    fn weight(cpu_request: i64) -> Self {
        Self { cpu_request, ..Self::default() }
    }

    fn shares(self) -> i64 {
        (self.cpu_request.saturating_mul(1024) / 1000).clamp(MIN_SHARES, MAX_SHARES)
    }

    /// Maps cgroup v1's shares to the weights of v2, which run from 1 to 10,000.
    fn cpu_weight(self) -> i64 {
        1 + (self.shares() - MIN_SHARES) * 9999 / (MAX_SHARES - MIN_SHARES)
    }

    fn quota(self) -> Option<i64> {
        Some(self.cpu_limit?.saturating_mul(PERIOD_MICROS / 1000).clamp(MIN_QUOTA_MICROS, MAX_QUOTA_MICROS))
    }

    /// The controller, name and value of each file to write.
    fn files(self, is_v2: bool) -> impl Iterator<Item = (&'static str, &'static str, String)> {
        let (weight, quota, memory) = if is_v2 {
            (("cpu.weight", self.cpu_weight()), "cpu.max", "memory.max")
        } else {
            (("cpu.shares", self.shares()), "cpu.cfs_quota_us", "memory.limit_in_bytes")
        };
        // The period is the kernel's default.
        [
            ("cpu", weight.0, Some(weight.1)),
            ("cpu", quota, self.quota()),
            ("memory", memory, self.memory_limit),
        ]
        .into_iter()
        .filter_map(|(controller, file, value)| Some((controller, file, value?.to_string())))
    }

    fn properties(self, is_v2: bool) -> Vec<String> {
        let (weight, memory) = if is_v2 {
            (format!("CPUWeight={}", self.cpu_weight()), "MemoryMax")
        } else {
            (format!("CPUShares={}", self.shares()), "MemoryLimit")
        };
        // Rounded up, as a container's quota must fit in its pod's.
        let quota = self.quota().map(|quota| format!("CPUQuota={}%", (quota + 999) / 1000));
        [weight]
            .into_iter()
            .chain(quota)
            .chain(self.memory_limit.map(|bytes| format!("{memory}={bytes}")))
            .collect()
    }
}

impl From<CgroupLimits> for LinuxContainerResources {
    fn from(limits: CgroupLimits) -> Self {
        Self {
            cpu_period: PERIOD_MICROS,
            cpu_quota: limits.quota().unwrap_or_default(),
            cpu_shares: limits.shares(),
            memory_limit_in_bytes: limits.memory_limit.unwrap_or_default(),
            ..Self::default()
        }
    }
}

/// The message goes into a pod's status, so it leaves out the use, which changes all the time.
pub fn check_memory_limit(limit: i64, used: u64) -> io::Result<()> {
    if used < limit.unsigned_abs() {
        return Ok(());
    }
    Err(io::Error::other(format!("more memory is in use than the new limit of {limit} bytes")))
}

/// systemd reads a slice's ancestors from the dashes in its name.
fn slice(cgroup: &[String]) -> String {
    format!("{}.slice", cgroup.iter().map(|name| name.trim_end_matches(".slice").replace('-', "_")).join("-"))
}

fn systemctl(command: &[&str], properties: &[String]) -> io::Result<()> {
    let output = Command::new("systemctl").args(command).args(properties).output()?;
    let message =
        || format!("systemctl {}: {}", command.join(" "), String::from_utf8_lossy(&output.stderr).trim());
    if output.status.success() { Ok(()) } else { Err(io::Error::other(message())) }
}

/// A cgroup's files go with it, but its children do not.
fn remove_with_children(top: &Path) -> io::Result<()> {
    let (mut folders, mut visited) = (vec![top.to_owned()], 0);
    while let Some(folder) = folders.get(visited) {
        folders.extend(files::entries(folder)?.into_iter().filter(|entry| entry.is_dir()));
        visited += 1;
    }
    folders
        .iter()
        .rev()
        .try_for_each(|folder| files::ignore_error(io::ErrorKind::NotFound, fs::remove_dir(folder)))
}
