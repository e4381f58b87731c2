//! A daemon's process, held by a pidfd so that no signal can reach another process that reuses its pid.

use std::{
    ffi::{OsStr, OsString},
    fmt, fs,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    daemon::Daemon,
    folder::{Folder, if_found},
};

/// How long a process has to exit after each signal.
const EXIT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Process {
    pub daemon: Daemon,
    pid: Pid,
    descriptor: AsyncFd<OwnedFd>,
}

impl Process {
    /// The process in the daemon's pid file, if it is running, has the daemon's name, and has `folder` as its
    /// working directory.
    pub async fn find(folder: &Folder, daemon: Daemon) -> Result<Option<Self>> {
        let file = folder.pid_file(daemon);
        let text = if_found(fs::read(&file)).with_context(|| format!("cannot read {}", file.display()))?;
        let pid = text.and_then(|text| String::from_utf8_lossy(&text).trim().parse().ok());
        let Some(process) = pid.map(|pid| Self::open(daemon, pid)).transpose()?.flatten() else {
            return Ok(None);
        };
        if process.is_killed() {
            // Until its last thread is gone, it holds its port and its locks.
            process.exits_in_time().await;
            return Ok(None);
        }
        let is_named = process.command_line().first().is_some_and(|name| *name == *daemon.process_name());
        Ok((is_named && is_same_file(&process.entry("cwd"), folder.path())).then_some(process))
    }

    pub fn open(daemon: Daemon, pid: u32) -> Result<Option<Self>> {
        let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return Ok(None) };
        let descriptor = match pidfd_open(pid, PidfdFlags::empty()) {
            // The number is free, or that of some process's thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            opened => opened.with_context(|| format!("cannot look at {daemon} (this needs Linux 5.3)"))?,
        };
        #[allow(unsafe_code)]
        // SAFETY: an `OwnedFd` is open, and the same descriptor, for as long as it lives.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Some(Self { daemon, pid, descriptor }))
    }

    /// Empty for a zombie.
    pub fn command_line(&self) -> Vec<OsString> {
        let bytes = fs::read(self.entry("cmdline")).unwrap_or_default();
        let words = bytes.strip_suffix(b"\0").into_iter().flat_map(|words| words.split(|&byte| byte == 0));
        words.map(|word| OsStr::from_bytes(word).into()).collect()
    }

    /// Asks the process to exit, even if it is frozen, and kills it if it does not.
    pub async fn stop(&self) -> Result<()> {
        for signals in [[Signal::TERM, Signal::CONT].as_slice(), &[Signal::KILL]] {
            match signals.iter().try_for_each(|&signal| pidfd_send_signal(&self.descriptor, signal)) {
                Err(Errno::SRCH) => return Ok(()),
                sent => sent.with_context(|| format!("cannot stop {} (pid {self})", self.daemon))?,
            }
            if self.exits_in_time().await {
                return Ok(());
            }
        }
        bail!("{} (pid {self}) was killed, but has not exited", self.daemon)
    }

    async fn exits_in_time(&self) -> bool {
        matches!(tokio::time::timeout(EXIT_TIMEOUT, self.descriptor.readable()).await, Ok(Ok(_)))
    }

    /// SIGKILL stays among the pending signals from when it is sent until the process is reaped.
    fn is_killed(&self) -> bool {
        let status = fs::read_to_string(self.entry("status")).unwrap_or_default();
        let pending = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
        pending.is_some_and(|mask| mask & (1 << (Signal::KILL.as_raw() - 1)) != 0)
    }

    fn entry(&self, name: &str) -> PathBuf {
        format!("/proc/{self}/{name}").into()
    }
}

/// The pid.
impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pid.as_raw_nonzero().fmt(f)
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}
