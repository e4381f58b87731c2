//! What the kernel says about the machine and its processes.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use flyball_runtime::{Counters, Run, Sample, host};
use itertools::Itertools;
use rustix::{
    param::page_size,
    process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal},
};
use serde::{Deserialize, Serialize};

/// The variable by which processes are found after whoever was to end them has been killed. It names
/// the run's folder for a container, and the folder of all pods for a probe or a hook.
pub const OWNER_VARIABLE: &str = "FLYBALL_OWNER";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Tells a process from earlier and later ones that have the same pid.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    pid: i32,
    started_tick: u64,
    boot: String,
}

impl ProcessIdentity {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let pid = pid.as_raw_pid();
        let process =
            Process::read(pid).ok_or_else(|| io::Error::other(format!("cannot read /proc/{pid}/stat")))?;
        let boot = fs::read_to_string(BOOT_ID)?;
        Ok(Self { pid, started_tick: process.started_tick, boot })
    }

    pub fn is_from_earlier_boot(&self) -> bool {
        fs::read_to_string(BOOT_ID).is_ok_and(|boot| boot != self.boot)
    }

    /// Kills the group that this process leads, if the process still exists.
    pub fn kill_group(&self) {
        let Some(pid) = Pid::from_raw(self.pid) else { return };
        let Ok(handle) = pidfd_open(pid, PidfdFlags::empty()) else { return };
        // Once stopped, the leader cannot exit and give up the id before the group is signalled.
        if Self::of(pid).is_ok_and(|now| now == *self) && pidfd_send_signal(handle, Signal::STOP).is_ok() {
            let _ = kill_process_group(pid, Signal::KILL);
        }
    }
}

/// Kills the processes whose [`OWNER_VARIABLE`] is `owner`, and any that they start meanwhile.
pub fn kill_by_owner(owner: &Path) {
    let mark = [OWNER_VARIABLE.as_bytes(), b"=", owner.as_os_str().as_bytes()].concat();
    let kill = |&pid: &i32| {
        // Opened first, so that the signal cannot reach a later process with the same pid.
        let handle = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        environment.split(|&byte| byte == 0).find(|variable| *variable == mark)?;
        pidfd_send_signal(handle, Signal::KILL).ok()
    };
    let mut killed = HashSet::new();
    loop {
        let found = pids().filter(|pid| !killed.contains(pid) && kill(pid).is_some()).collect_vec();
        if found.is_empty() {
            return;
        }
        killed.extend(found);
    }
}

/// The leader must not have been reaped, so that no other session can have its id.
pub fn kill_session(leader: Pid) {
    let is_member = |process: &Process| process.session == leader.as_raw_pid();
    for member in Process::all().filter(is_member).filter_map(|process| Pid::from_raw(process.pid)) {
        // Looked at again once it is held, in case its id has passed on.
        if let Ok(handle) = pidfd_open(member, PidfdFlags::empty())
            && Process::read(member.as_raw_pid()).as_ref().is_some_and(is_member)
        {
            let _ = pidfd_send_signal(handle, Signal::KILL);
        }
    }
}

fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn children(parent: Pid) -> impl Iterator<Item = Pid> {
    let is_child = move |process: &Process| process.parent == parent.as_raw_pid();
    Process::all().filter(is_child).filter_map(|process| Pid::from_raw(process.pid))
}

/// Measures each run as all that descends from its shim.
pub fn sample(shims: Vec<(Run, ProcessIdentity)>) -> io::Result<Sample> {
    let children_of =
        if shims.is_empty() { HashMap::new() } else { Process::all().into_group_map_by(|p| p.parent) };
    let measure = |(run, shim): (Run, ProcessIdentity)| {
        let shim = Process::read(shim.pid).filter(|process| process.started_tick == shim.started_tick)?;
        let (mut ticks, mut pages, mut parents) = (shim.reaped_ticks, 0, vec![shim.pid]);
        while let Some(parent) = parents.pop() {
            for process in children_of.get(&parent).into_iter().flatten() {
                ticks += process.own_ticks + process.reaped_ticks;
                pages += process.resident_pages;
                parents.push(process.pid);
            }
        }
        Some((run, Counters { cpu: host::cpu_time(ticks), memory_bytes: pages * page_size() as u64 }))
    };
    Ok(Sample { machine: host::counters()?, runs: shims.into_iter().filter_map(measure).collect() })
}

struct Process {
    pid: i32,
    parent: i32,
    session: i32,
    own_ticks: u64,
    /// The CPU time of the children that it has waited for.
    reaped_ticks: u64,
    started_tick: u64,
    resident_pages: u64,
}

impl Process {
    fn all() -> impl Iterator<Item = Self> {
        pids().filter_map(Self::read)
    }

    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The second field is the program's name, in brackets, and may hold any byte.
        let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<_> = rest.split_ascii_whitespace().collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: field(4)?.try_into().ok()?,
            session: field(6)?.try_into().ok()?,
            own_ticks: field(14)? + field(15)?,
            reaped_ticks: field(16)? + field(17)?,
            started_tick: field(22)?,
            resident_pages: field(24)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        os::unix::process::{CommandExt, ExitStatusExt},
        process::Command,
    };

    use rustix::process::kill_process;

    use super::*;

    #[test]
    fn a_later_process_with_the_same_pid_is_not_signalled() {
        for (age, fatal) in [(0, Signal::KILL), (1, Signal::TERM)] {
            let mut child = Command::new("sleep").arg("600").process_group(0).spawn().unwrap();
            let pid = Pid::from_child(&child);
            let identity = ProcessIdentity::of(pid).unwrap();
            ProcessIdentity { started_tick: identity.started_tick - age, ..identity }.kill_group();
            kill_process(pid, Signal::TERM).unwrap();
            assert_eq!(child.wait().unwrap().signal(), Some(fatal.as_raw()));
        }
    }
}
