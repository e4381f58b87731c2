//! A real etcd of one member on loopback, for one test.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use flyball_store::EtcdConfig;
use tempfile::TempDir;

/// What it takes for etcd to accept every transaction that the other stores do.
pub const LARGE_REQUESTS: &str = "--max-request-bytes 10485760";

pub struct Etcd {
    pub config: EtcdConfig,
    process: Child,
    folder: TempDir,
}

impl Etcd {
    /// Opening a store waits until it is up.
    pub fn start(flags: &str) -> std::io::Result<Self> {
        Self::start_from(None, flags)
    }

    /// Another etcd, with what this one holds now.
    pub fn restored_from_snapshot(&self) -> std::io::Result<Self> {
        let snapshot = self.folder.path().join("snapshot");
        self.control(&format!("snapshot save {}", snapshot.display()))?;
        Self::start_from(Some(&snapshot), "")
    }

    fn start_from(snapshot: Option<&Path>, flags: &str) -> std::io::Result<Self> {
        // On an address of its own, no other test can take the ports between now and etcd's start.
        let host = format!("127.255.{}.{}", fastrand::u8(1..255), fastrand::u8(1..255));
        let ports = [TcpListener::bind((&*host, 0))?, TcpListener::bind((&*host, 0))?];
        let [client, peer] = ports.map(|port| port.local_addr().map(|address| format!("http://{address}")));
        let (client, peer, folder) = (client?, peer?, tempfile::tempdir()?);
        let cluster = format!("default={peer}");
        let membership = ["--initial-advertise-peer-urls", &peer, "--initial-cluster", &cluster];
        if let Some(snapshot) = snapshot {
            let mut restore = Command::new("etcdutl");
            restore.args(["snapshot", "restore", "--data-dir", "default.etcd"]).arg(snapshot);
            restore.args(membership).current_dir(&folder);
            let restored = restore.output()?;
            assert!(restored.status.success(), "{restored:?}");
        }
        let process = Command::new("etcd")
            .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
            .args(["--listen-peer-urls", &peer, "--unsafe-no-fsync"])
            .args(membership)
            .args(flags.split_whitespace())
            .current_dir(&folder)
            .stderr(Stdio::null())
            .spawn()?;
        let (servers, prefix) = (vec![client], "/test".into());
        let config = EtcdConfig { servers, authority: None, identity: None, prefix, compaction: None };
        Ok(Self { config, process, folder })
    }

    /// Returns what `etcdctl` printed.
    pub fn control(&self, arguments: &str) -> std::io::Result<String> {
        let mut command = Command::new("etcdctl");
        let output =
            command.args(["--endpoints", &self.config.servers[0]]).args(arguments.split(' ')).output()?;
        Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
