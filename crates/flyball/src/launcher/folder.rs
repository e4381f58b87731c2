//! The state folder of a local cluster, and where everything lies in it.

use std::{
    fmt,
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::{daemon::Daemon, settings::Settings};
use crate::terminal;

const OWNER_ONLY: u32 = 0o700;
/// Also marks the folder as a cluster's.
const LOCK: &str = "launcher.lock";
const SETTINGS: &str = "settings.json";
const KUBECONFIG: &str = "kubeconfig";
pub const LOGS: &str = "logs";

pub struct Folder(PathBuf);

impl Folder {
    pub fn at(path: &Path) -> Result<Self> {
        std::path::absolute(path).map(Self).with_context(|| format!("cannot use the folder {path:?}"))
    }

    /// A folder that holds other things keeps its permissions, and only our parts of it are private.
    pub fn create(&self) -> Result<()> {
        let is_occupied = [SETTINGS, KUBECONFIG].iter().any(|name| self.0.join(name).exists());
        ensure!(
            !is_occupied || self.holds_a_cluster()?,
            "{self} has a {KUBECONFIG} or {SETTINGS} that `flyball up` did not write; choose another --dir"
        );
        let create = || {
            fs::create_dir_all(&self.0)?;
            if fs::read_dir(&self.0)?.next().is_none() {
                fs::set_permissions(&self.0, Permissions::from_mode(OWNER_ONLY))?;
            }
            let private = |name| DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(self.0.join(name));
            ["credentials", "data", LOGS, "nodes", "pids", "pki"].into_iter().try_for_each(private)
        };
        create().with_context(|| format!("cannot make the folder {self}"))
    }

    pub fn holds_a_cluster(&self) -> Result<bool> {
        self.0.join(LOCK).try_exists().with_context(|| format!("cannot look into {self}"))
    }

    /// Waits for any other launcher. The lock lasts as long as the file is held.
    pub fn lock(&self) -> Result<File> {
        let lock = || {
            let file = File::create(self.0.join(LOCK))?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    terminal::remark("Waiting for another `flyball up` or `flyball down` on this folder.");
                    file.lock()?;
                }
                outcome => outcome?,
            }
            io::Result::Ok(file)
        };
        lock().with_context(|| format!("cannot lock {self}"))
    }

    pub fn settings(&self) -> Result<Option<Settings>> {
        if !self.holds_a_cluster()? {
            return Ok(None);
        }
        let path = self.0.join(SETTINGS);
        let read =
            || anyhow::Ok(if_found(fs::read(&path))?.map(|json| serde_json::from_slice(&json)).transpose()?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// A crash leaves either the old settings or the new.
    pub fn save_settings(&self, settings: &Settings) -> Result<()> {
        let write = || {
            let mut draft = NamedTempFile::new_in(&self.0)?;
            draft.write_all(&serde_json::to_vec_pretty(settings)?)?;
            draft.as_file().sync_all()?;
            anyhow::Ok(draft.persist(self.0.join(SETTINGS)).map(drop)?)
        };
        write().with_context(|| format!("cannot save the settings in {self}"))
    }

    /// The daemons that have a pid file, whether or not they run.
    pub fn daemons(&self) -> Result<Vec<Daemon>> {
        Ok(self
            .names_in("pids")?
            .iter()
            .filter_map(|name| Daemon::parse(name.strip_suffix(".pid")?))
            .collect())
    }

    pub fn remove_pid_file(&self, daemon: Daemon) -> Result<()> {
        let path = self.pid_file(daemon);
        if_found(fs::remove_file(&path))
            .map(drop)
            .with_context(|| format!("cannot remove {}", path.display()))
    }

    /// The nodes that have a state folder, and so may have pods.
    pub fn nodes(&self) -> Result<Vec<u16>> {
        Ok(self
            .names_in("nodes")?
            .iter()
            .filter_map(|name| name.strip_prefix("node-")?.parse().ok())
            .collect())
    }

    fn names_in(&self, part: &str) -> Result<Vec<String>> {
        let path = self.0.join(part);
        let entries: io::Result<Vec<_>> = fs::read_dir(&path).and_then(Iterator::collect);
        let entries = if_found(entries).with_context(|| format!("cannot list {}", path.display()))?;
        Ok(entries.iter().flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join(KUBECONFIG)
    }

    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    pub fn pki(&self) -> PathBuf {
        self.0.join("pki")
    }

    pub fn node_state(&self, index: u16) -> PathBuf {
        self.0.join(format!("nodes/node-{index}"))
    }

    pub fn credentials(&self, daemon: Daemon) -> PathBuf {
        self.0.join(format!("credentials/{daemon}.kubeconfig"))
    }

    pub fn log(&self, daemon: Daemon) -> PathBuf {
        self.0.join(format!("{LOGS}/{daemon}.log"))
    }

    pub fn pid_file(&self, daemon: Daemon) -> PathBuf {
        self.0.join(format!("pids/{daemon}.pid"))
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

pub fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
