//! One host: its own network, mounts and name, over the machine's files.

use std::{
    ffi::OsStr,
    fs::File,
    marker::PhantomData,
    net::Ipv4Addr,
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::Daemon;
use crate::Run;

/// Runs in the fresh namespaces, and holds them. `$0` is the host's name.
///
/// The settings that no namespace keeps apart are made read-only. The mounts are shared, as systemd
/// leaves them, but only after `unshare` has detached them from the machine's.
pub(super) const SETUP: &str = r#"
    hostname "$0"
    ip link set lo up
    for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
    mkdir /run/cgroup
    mount --rbind /sys/fs/cgroup /run/cgroup
    mount -t sysfs sysfs /sys
    mount --move /run/cgroup /sys/fs/cgroup
    for folder in /proc/sys/kernel /proc/sys/vm /sys/module; do mount --bind -o ro "$folder" "$folder"; done
    mount --make-rshared /
    echo "$0 is set up"
    exec sleep infinity
"#;

#[derive(Clone)]
pub struct Host {
    pub address: Ipv4Addr,
    /// The entry in `/proc` of a process that holds the namespaces.
    holder: PathBuf,
    dir: PathBuf,
}

impl Host {
    pub(super) fn new(address: Ipv4Addr, holder: PathBuf, dir: PathBuf) -> Self {
        Self { address, holder, dir }
    }

    /// A program that runs on this host, in the network's folder. It dies with the child that is spawned.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        for (flag, file) in [("net", "net"), ("mount", "mnt"), ("uts", "uts"), ("pid", "pid")] {
            command.arg(format!("--{flag}={}/ns/{file}", self.holder.display()));
        }
        command.arg(format!("--wdns={}", self.dir.display()));
        command.args(["setpriv", "--pdeathsig", "KILL"]).arg(program);
        for proxy in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
            command.env_remove(proxy);
        }
        command
    }

    /// A script that stops at its first failure.
    pub fn sh(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-ec", script]);
        command
    }

    /// Starts the program, arguments and environment of a plain `command` here, logging to `logs/NAME.log`.
    pub fn spawn(&self, name: &str, command: &Command) -> Daemon {
        Daemon::spawn(self.clone(), name, command)
    }

    /// Where the test finds what this host has at an absolute path.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.holder.join("root").join(path.as_ref().strip_prefix("/").expect("the path is absolute"))
    }

    /// Until the guard is dropped, this thread's new sockets, threads and plain children are on this host's network.
    pub fn enter(&self) -> NetworkGuard {
        let original = File::open("/proc/thread-self/ns/net").unwrap();
        join(&File::open(self.holder.join("ns/net")).unwrap()).unwrap();
        NetworkGuard { original, _same_thread: PhantomData }
    }

    /// Silently drops the packets between the two hosts' addresses, both ways.
    pub fn cut_off(&self, other: &Self) {
        for (host, peer) in [(self, other.address), (other, self.address)] {
            let chain =
                format!("chain in {{ type filter hook prerouting priority raw; ip saddr {peer} drop; }}");
            host.command("nft").arg(format!("table ip cut-{peer} {{ {chain}; }}")).succeeds();
        }
    }

    /// Undoes a cut, if there is one.
    pub fn rejoin(&self, other: &Self) {
        for (host, peer) in [(self, other.address), (other, self.address)] {
            host.command("nft")
                .arg(format!("add table ip cut-{peer}; delete table ip cut-{peer}"))
                .succeeds();
        }
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }
}

#[must_use = "the thread leaves the host when this is dropped"]
pub struct NetworkGuard {
    original: File,
    _same_thread: PhantomData<*const ()>,
}

impl Drop for NetworkGuard {
    fn drop(&mut self) {
        join(&self.original).expect("the namespace is held open");
    }
}

fn join(network: &File) -> rustix::io::Result<()> {
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
}
