//! Hosts on a private network, made of Linux namespaces. Needs root.
//!
//! No route, firewall rule or mount of the real machine changes, and any number of networks can exist
//! side by side. All of a network's processes share one PID namespace, whose first process reads a pipe
//! from this one. So they end with the test even if it is killed, and their folder and cgroups follow.

mod daemon;
mod host;

use std::{
    fs,
    io::{BufRead, BufReader},
    net::Ipv4Addr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU8, Ordering},
    thread,
};

use tempfile::Builder;

pub use self::{
    daemon::Daemon,
    host::{Host, NetworkGuard},
};
use crate::{Run, print_logs};

/// Every host's default route leads here, and no further.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const FIRST_HOST: u8 = 10;

/// Makes the namespaces, and cleans up once they end. `$0` is [`INIT`]. `$1` is the folder, and `$2` the cgroup.
const SUPERVISOR: &str = r#"
    unshare --net --mount --pid --fork --kill-child sh -ec "$0"
    for group in /sys/fs/cgroup"$2" /sys/fs/cgroup/*"$2"; do
        [ ! -d "$group" ] || find "$group" -depth -type d -exec rmdir {} +
    done
    rm -rf --one-file-system "$1"
"#;

/// The first process, which prints its outer id. A shell that waits for a command also reaps orphans.
const INIT: &str = r#"
    read -r pid rest </proc/self/stat
    mount -t proc proc /proc
    ip link add switch type bridge
    ip address add 198.51.100.1/24 dev switch
    ip link set switch up
    echo "$pid"
    cat >/dev/null
    exit
"#;

pub struct Network {
    /// The namespace of the bridge that joins the hosts.
    gateway: Host,
    supervisor: Child,
    cgroup: String,
    next_host: AtomicU8,
}

impl Network {
    #[expect(clippy::new_without_default, reason = "it starts processes")]
    pub fn new() -> Self {
        let dir = Builder::new().prefix("flyball-test-").tempdir().unwrap().keep();
        fs::create_dir(dir.join("logs")).unwrap();
        let cgroup = format!("/{}", dir.file_name().unwrap().display());
        let mut supervisor = Command::new("sh");
        supervisor.args(["-c", SUPERVISOR, INIT]).arg(&dir).arg(&cgroup);
        // In a group of its own, it survives a Ctrl-C.
        let mut supervisor =
            supervisor.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pid = BufReader::new(supervisor.stdout.take().unwrap()).lines().next();
        let pid = pid.expect("cannot make namespaces: this needs root, util-linux and iproute2").unwrap();
        let gateway = Host::new(GATEWAY, PathBuf::from("/proc").join(pid), dir);
        Self { gateway, supervisor, cgroup, next_host: FIRST_HOST.into() }
    }

    /// Adds a host, with the next free address on its `eth0`.
    pub fn host(&self, name: &str) -> Host {
        let number = self.next_host.fetch_add(1, Ordering::Relaxed);
        let [a, b, c, _] = GATEWAY.octets();
        let address = Ipv4Addr::new(a, b, c, number);

        let mut holder = Command::new("unshare");
        holder.args(["--net", "--mount", "--uts", "sh", "-ec", host::SETUP, name]);
        let holder = self.gateway.spawn(&format!("host-{name}"), &holder);
        holder.wait_for("is set up");
        let connect = format!(
            "ip link add port{number} type veth peer name eth0 netns {}
            ip link set port{number} master switch up",
            holder.pid()
        );
        self.gateway.sh(&connect).succeeds();

        let host = Host::new(address, holder.entry(), self.dir().into());
        let configure = format!(
            "ip address add {address}/24 dev eth0; ip link set eth0 up; ip route add default via {GATEWAY}"
        );
        host.sh(&configure).succeeds();
        host
    }

    /// A folder that every host sees, and in which commands run. Its path is short enough for sockets.
    pub fn dir(&self) -> &Path {
        self.gateway.dir()
    }

    /// A cgroup's path. Whatever is made below it, in any hierarchy, goes with the network.
    pub fn cgroup(&self) -> &str {
        &self.cgroup
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if thread::panicking() {
            print_logs(&self.dir().join("logs"));
        }
        // Waiting closes the pipe first.
        drop(self.supervisor.wait());
    }
}
