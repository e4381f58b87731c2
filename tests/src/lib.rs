//! The harness of the end-to-end tests: clusters of freshly built programs, in temporary folders.
//!
//! A failed step panics, and the cluster then prints the end of its logs as it is torn down.

#![allow(clippy::unwrap_used)]

pub mod namespaces;
pub mod raw;
pub mod rig;
mod run;
pub mod streams;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use flyball_api::{Kind, ObjectKey, proto::Selection};
use flyball_client::{Client, Kubeconfig};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub use self::run::Run;

const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LOG_LINES_SHOWN: usize = 40;

/// Cargo builds only a package's own programs for its tests, so the first use builds the rest.
pub fn program(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| xtask::build_programs().unwrap());
    FOLDER.join(name)
}

/// Commits these paths of the working tree to a new git repository, and returns its URL. The same files
/// make the same commit, which Cargo need not build again.
pub fn commit_to_git(repository: &Path, paths: &[&str]) -> String {
    drop(fs::remove_dir_all(repository));
    fs::create_dir_all(repository).unwrap();
    let tree = xtask::repository();
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.args(arguments).current_dir(&tree);
        git.env("GIT_DIR", repository).env("GIT_WORK_TREE", &tree).env("GIT_CONFIG_GLOBAL", "/dev/null");
        for role in ["AUTHOR", "COMMITTER"] {
            let details = [("NAME", "Test"), ("EMAIL", "test@example.com"), ("DATE", "2000-01-01T00:00:00Z")];
            git.envs(details.map(|(detail, value)| (format!("GIT_{role}_{detail}"), value)));
        }
        git.succeeds();
    };
    git(&["init"]);
    git(&[&["add"], paths].concat());
    git(&["commit", "--message=Flyball"]);
    format!("file://{}", repository.display())
}

/// Waits until `check` finds something, and returns it.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Waits until `holds` does.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// As [`until`], for code that is not asynchronous.
pub fn block_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(POLL_INTERVAL / 5);
    }
}

/// The letter that `ps` shows, such as `T` for stopped. `None` once the process has exited.
pub fn state(pid: i32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

/// A local cluster, which is stopped and removed when it is dropped.
pub struct Cluster {
    flyball: PathBuf,
    dir: PathBuf,
    scratch: TempDir,
}

impl Cluster {
    /// Starts a cluster on a free port, with these flags of `flyball up`.
    pub fn up(flags: &str) -> Self {
        let cluster = Self::unstarted();
        cluster.flyball(&format!("up --port 0 {flags}")).succeeds();
        cluster
    }

    /// Only the folder's name is chosen. It needs quoting, and is too long for a socket's path.
    pub fn unstarted() -> Self {
        Self::of(&program(""))
    }

    /// As [`Cluster::unstarted`], with the programs of this folder.
    pub fn of(programs: &Path) -> Self {
        let scratch = TempDir::new().unwrap();
        let dir = scratch.path().join(format!("a cluster's {} folder", "long".repeat(27)));
        Self { flyball: programs.join("flyball"), dir, scratch }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The folder in which commands run.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Writes a file into the folder in which commands run.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.scratch.path().join(name), text).unwrap();
    }

    /// A `flyball` command about this cluster. The arguments are split at spaces.
    pub fn flyball(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.flyball);
        command.args(arguments.split_whitespace()).arg("--dir").arg(&self.dir).current_dir(&self.scratch);
        command
    }

    /// The real kubectl, for ignored tests.
    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = Command::new("kubectl");
        command.args(arguments.split_whitespace()).current_dir(&self.scratch);
        command
            .env("KUBECONFIG", self.dir.join("kubeconfig"))
            .env("KUBECACHEDIR", self.scratch.path().join("cache"));
        command
    }

    /// Runs `flyball apply` on a manifest, and returns what it printed.
    pub fn apply(&self, manifest: &str) -> String {
        self.write("applied.yaml", manifest);
        self.flyball("apply -f applied.yaml").succeeds()
    }

    pub fn kubeconfig(&self) -> Kubeconfig {
        Kubeconfig::load(&self.dir.join("kubeconfig")).unwrap()
    }

    /// The administrator's client.
    pub fn client(&self) -> Client {
        Client::new(&self.kubeconfig()).unwrap()
    }

    /// An object of the default namespace, or a cluster-wide one.
    pub async fn find<K: Kind>(&self, name: &str) -> Option<K> {
        let namespace = if K::resource().is_namespaced() { "default" } else { "" };
        self.client().find(&ObjectKey::new(namespace, name)).await.unwrap()
    }

    /// The objects of every namespace.
    pub async fn list<K: Kind>(&self) -> Vec<K> {
        let objects = self.client().list_all(Selection::all(K::resource())).await.unwrap();
        objects.iter().map(|object| flyball_client::decode(object).unwrap()).collect()
    }

    pub fn pid_file(&self, daemon: &str) -> PathBuf {
        self.dir.join(format!("pids/{daemon}.pid"))
    }

    pub fn pid(&self, daemon: &str) -> i32 {
        fs::read_to_string(self.pid_file(daemon)).unwrap().trim().parse().unwrap()
    }

    /// Every daemon that has a pid file, in order of name, with its pid.
    pub fn daemons(&self) -> Vec<(String, i32)> {
        let names = files_in(&self.dir.join("pids"))
            .into_iter()
            .map(|file| file.file_stem().unwrap().display().to_string());
        names.map(|name| (name.clone(), self.pid(&name))).collect()
    }

    pub fn signal(&self, daemon: &str, signal: Signal) {
        kill_process(Pid::from_raw(self.pid(daemon)).unwrap(), signal).unwrap();
    }

    /// Suspends a daemon, until it is sent `Signal::CONT`.
    pub async fn freeze(&self, daemon: &str) {
        self.signal(daemon, Signal::STOP);
        until("the daemon is frozen", async || state(self.pid(daemon)) == Some('T')).await;
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            print_logs(&self.dir.join("logs"));
            // A second panic would abort every test, and leave their clusters running.
            drop(self.flyball("down").output());
        } else {
            self.flyball("down").succeeds();
        }
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.sort();
    files
}

fn print_logs(folder: &Path) {
    for file in files_in(folder) {
        let log = fs::read_to_string(&file).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        eprintln!("---- {}\n{end}", file.file_name().unwrap_or_default().display());
    }
}
