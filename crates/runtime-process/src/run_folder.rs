//! The files through which the agent and a shim share one run.
//!
//! The shim is the only reader of the named pipe `control`, from the moment it is spawned until it exits. Commands
//! therefore reach the right process or none, and the pipe's breaking announces the exit to any agent, whether or
//! not it is the shim's parent.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use flyball_files as files;
use flyball_runtime::{Exit, Run};
use jiff::Timestamp;
use rustix::{
    fs::{CWD, Mode, mkfifoat},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use tokio::{io::Interest, net::unix::pipe, time::sleep};
use tracing::warn;

use crate::{
    procfs::{self, ProcessIdentity},
    program::Program,
    record,
    shim::ShimCommand,
};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Enough for an exit whose termination message is 4 KiB of characters that JSON spells with six bytes each.
const EXIT_BYTES: usize = 25 << 10;
const PROCESSES_BYTES: usize = 512;

#[derive(Clone, Debug)]
pub struct RunFolder(pub PathBuf);

#[derive(Serialize, Deserialize)]
pub struct Processes {
    pub shim: ProcessIdentity,
    pub leader: ProcessIdentity,
}

impl RunFolder {
    pub fn new(container: &Path, attempt: u32) -> Self {
        Self(container.join("runs").join(attempt.to_string()))
    }

    pub fn of_pods(pods: &Path) -> io::Result<Vec<Self>> {
        let per_pod: io::Result<Vec<_>> = files::entries(pods)?.iter().map(|pod| Self::of_pod(pod)).collect();
        Ok(per_pod?.concat())
    }

    pub fn of_pod(pod: &Path) -> io::Result<Vec<Self>> {
        let mut runs = Vec::new();
        for container in files::entries(&pod.join("containers"))? {
            runs.extend(files::entries(&container.join("runs"))?.into_iter().map(Self));
        }
        Ok(runs)
    }

    /// Returns the reading end of `control`, for the shim. Of the earlier runs, only the last is kept.
    pub fn create(&self, run: &Run, program: &Program) -> io::Result<File> {
        let kept = run.id.attempt.checked_sub(1).map(|attempt| self.0.with_file_name(attempt.to_string()));
        for folder in files::entries(self.0.parent().unwrap_or(&self.0))? {
            if Some(&folder) != kept.as_ref() {
                files::remove_tree(&folder)?;
            }
        }
        fs::create_dir_all(&self.0)?;
        mkfifoat(CWD, self.control(), Mode::RUSR | Mode::WUSR)?;
        record::reserve(&self.0.join("exit.json"), EXIT_BYTES)?;
        record::reserve(&self.0.join("processes.json"), PROCESSES_BYTES)?;
        files::write_json(&self.0.join("program.json"), program)?;
        self.record_run(run)?;
        // With a writer of its own, the shim sees no end of input when an agent goes away.
        File::options().read(true).write(true).open(self.control())
    }

    /// False if an agent made the folder and was stopped before it spawned the shim. A shim makes the log
    /// before it starts the program, so once no shim is there, the files tell.
    pub fn has_started(&self) -> bool {
        let has_no_shim = matches!(self.connect(), Ok(None));
        !has_no_shim || self.log().exists() || self.processes().is_some() || self.exit().is_some()
    }

    pub fn run(&self) -> Option<Run> {
        Some(Run { exit: self.exit(), ..files::read_json(&self.0.join("run.json")).ok()? })
    }

    pub fn record_run(&self, run: &Run) -> io::Result<()> {
        files::write_json(&self.0.join("run.json"), run)
    }

    pub fn program(&self) -> io::Result<Program> {
        files::read_json(&self.0.join("program.json"))
    }

    pub fn processes(&self) -> Option<Processes> {
        files::read_json(&self.0.join("processes.json")).ok()
    }

    pub fn record_processes(&self, processes: &Processes) -> io::Result<()> {
        record::overwrite(&self.0.join("processes.json"), processes)
    }

    pub fn exit(&self) -> Option<Exit> {
        files::read_json(&self.0.join("exit.json")).ok()
    }

    pub fn record_exit(&self, exit: &Exit) -> io::Result<()> {
        record::overwrite(&self.0.join("exit.json"), exit)
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    /// Does nothing if the run is over.
    pub fn send(&self, command: ShimCommand) -> io::Result<()> {
        let Some(control) = self.connect()? else { return Ok(()) };
        let sent = rustix::io::write(&control, &[command as u8]).map(drop);
        files::ignore_error(ErrorKind::BrokenPipe, sent.map_err(io::Error::from))
    }

    pub async fn wait(&self) -> Exit {
        // An error, such as a lack of file descriptors, says nothing about the run.
        while let Err(error) = self.wait_for_shim().await {
            warn!(%error, folder = %self.0.display(), "cannot watch a container");
            sleep(RETRY_DELAY).await;
        }
        self.exit().unwrap_or_else(|| self.record_loss())
    }

    async fn wait_for_shim(&self) -> io::Result<()> {
        match self.connect()? {
            Some(control) => control.ready(Interest::ERROR).await.map(drop),
            None => Ok(()),
        }
    }

    /// The shim was killed, or the machine restarted. Whatever outlived the shim must not run on unseen.
    fn record_loss(&self) -> Exit {
        let leader = self.processes().map(|processes| processes.leader);
        leader.iter().for_each(ProcessIdentity::kill_group);
        procfs::kill_by_owner(&self.0);
        // What ends one shim may end the next, so only a restart of the machine spares the backoff.
        let interrupted = leader.is_some_and(|leader| leader.is_from_earlier_boot());
        let exit = Exit { interrupted, ..Exit::lost(Timestamp::now()) };
        if let Err(error) = self.record_exit(&exit) {
            warn!(%error, folder = %self.0.display(), "cannot record a container's loss");
        }
        exit
    }

    fn connect(&self) -> io::Result<Option<pipe::Sender>> {
        match pipe::OpenOptions::new().open_sender(self.control()) {
            Ok(control) => Ok(Some(control)),
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NXIO | Errno::NOENT)) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn control(&self) -> PathBuf {
        self.0.join("control")
    }
}
