//! A program that runs in the background on a host, until it is stopped or the network ends.

use std::{
    ffi::OsString,
    fs::{self, File},
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
};

use rustix::process::{Signal, pidfd_send_signal};

use super::Host;
use crate::{Run, block_until};

/// Prints its id, and becomes the daemon. `$0` is the log.
const DETACHED: &str = r#"echo $$; exec env "$@" </dev/null >>"$0" 2>&1"#;

pub struct Daemon {
    name: String,
    host: Host,
    /// The arguments of `env`.
    words: Vec<OsString>,
    pid: AtomicU32,
    /// How long the log was at the latest start.
    logged_before: AtomicUsize,
}

impl Daemon {
    pub(super) fn spawn(host: Host, name: &str, command: &Command) -> Self {
        let variables =
            command.get_envs().filter_map(|(name, value)| Some([name, value?].join("=".as_ref())));
        let arguments = [command.get_program()].into_iter().chain(command.get_args()).map(OsString::from);
        let words = variables.chain(arguments).collect();
        let daemon = Self { name: name.into(), host, words, pid: 0.into(), logged_before: 0.into() };
        daemon.start();
        daemon
    }

    /// Starts it again, after it has ended.
    pub fn start(&self) -> &Self {
        self.logged_before.store(self.log().len(), Relaxed);
        let mut detach = self.host.command("setsid");
        detach.args(["--fork", "sh", "-c", DETACHED]).arg(self.log_file()).args(&self.words);
        self.pid.store(detach.succeeds().trim().parse().unwrap(), Relaxed);
        self
    }

    /// Waits until one of Flyball's daemons has said that it is ready.
    pub fn ready(&self) {
        self.wait_for("INFO ready");
    }

    /// Waits until it has logged `text` since its latest start.
    pub fn wait_for(&self, text: &str) {
        block_until(&format!("{} logs {text:?}", self.name), || {
            let was_running = self.is_running();
            let log = self.log();
            let has_logged =
                log.get(self.logged_before.load(Relaxed)..).is_some_and(|new| new.contains(text));
            assert!(has_logged || was_running, "{} has exited", self.name);
            has_logged
        });
    }

    /// Does nothing if it has ended.
    pub fn signal(&self, signal: Signal) {
        if let Ok(process) = File::open(self.entry()) {
            let _ = pidfd_send_signal(process, signal);
        }
    }

    /// Sends SIGTERM, and waits for it to exit.
    pub fn stop(&self) {
        self.end_with(Signal::TERM);
    }

    pub fn kill(&self) {
        self.end_with(Signal::KILL);
    }

    /// Kills it and starts it again, without waiting for it to be ready.
    pub fn restart(&self) -> &Self {
        self.kill();
        self.start()
    }

    pub fn is_running(&self) -> bool {
        self.entry().exists()
    }

    /// All that it has printed, over all of its restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_file()).unwrap_or_default()).into()
    }

    /// Its id as the hosts know it, which is not the one that the test's own process would use.
    pub fn pid(&self) -> u32 {
        self.pid.load(Relaxed)
    }

    /// Its folder in `/proc`, as the test can reach it.
    pub fn entry(&self) -> PathBuf {
        self.host.path(format!("/proc/{}", self.pid()))
    }

    fn end_with(&self, signal: Signal) {
        self.signal(signal);
        block_until(&format!("{} has exited", self.name), || !self.is_running());
    }

    fn log_file(&self) -> PathBuf {
        self.host.dir().join(format!("logs/{}.log", self.name))
    }
}
