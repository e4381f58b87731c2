//! What a container's processes are started with. No shell is involved.

use std::{
    collections::BTreeMap,
    env, io,
    os::{
        fd::OwnedFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use flyball_runtime::{
    ContainerSpec, ExecResult, StdioConfig, TerminationMessagePolicy,
    streams::{Channel, Streams, TerminalSizes, with_background},
};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, unix::AsyncFd},
    net::unix::pipe,
};

use crate::{
    console::Console,
    procfs::{self, OWNER_VARIABLE},
    root_folder::RootFolder,
};

const OUTPUT_BYTES: u64 = 1024;

/// Stored as `program.json`, which the shim reads. It holds the values of Secrets.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub arguments: Vec<String>,
    environment: BTreeMap<String, String>,
    folder: PathBuf,
    no_new_privileges: bool,
    pub message_file: Option<PathBuf>,
    pub message_falls_back_to_log: bool,
    pub streams: StdioConfig,
}

impl Program {
    pub fn new(spec: ContainerSpec, root_folder: &RootFolder, no_new_privileges: bool) -> Self {
        let home = ("HOME".to_owned(), root_folder.root.to_string_lossy().into_owned());
        let path = env::var("PATH").map(|path| ("PATH".to_owned(), path));
        Self {
            arguments: [spec.command, spec.args].concat(),
            environment: path.into_iter().chain([home]).chain(spec.environment).collect(),
            folder: root_folder.working_folder(),
            no_new_privileges,
            message_file: root_folder.message_file(),
            message_falls_back_to_log: spec.termination_message_policy
                == TerminationMessagePolicy::FallbackToLogsOnError,
            streams: spec.stdio,
        }
    }

    pub fn command(&self, arguments: &[String], owner: &Path) -> io::Result<Command> {
        let (program, arguments) =
            arguments.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(&self.environment).current_dir(&self.folder);
        command.env(OWNER_VARIABLE, owner).stdin(Stdio::null());
        if self.no_new_privileges {
            forbid_new_privileges(&mut command);
        }
        Ok(command)
    }

    /// Runs another command as the container's. Its process group ends with it, or when this is dropped.
    pub async fn exec(&self, arguments: &[String], owner: &Path) -> io::Result<ExecResult> {
        let (reading, writing) = io::pipe()?;
        let mut output = pipe::Receiver::from_owned_fd(OwnedFd::from(reading))?;
        let spawned = tokio::process::Command::from(self.command(arguments, owner)?)
            .stdout(writing.try_clone()?)
            .stderr(writing)
            .process_group(0)
            .spawn();
        let mut child = spawned.map_err(|error| spawn_error(arguments, &error))?;
        let group = ProcessGroup::led_by(&child, false);
        let mut text = Vec::new();
        let read = async {
            (&mut output).take(OUTPUT_BYTES).read_to_end(&mut text).await?;
            tokio::io::copy(&mut output, &mut tokio::io::sink()).await
        };
        tokio::try_join!(read, group.wait_for_leader())?;
        Ok(ExecResult {
            succeeded: child.wait().await?.success(),
            output: String::from_utf8_lossy(&text).into(),
        })
    }

    /// As [`Self::exec`], with a caller on the command's streams. Returns the exit code.
    pub async fn run_interactive(
        &self,
        arguments: &[String],
        owner: &Path,
        streams: Streams,
    ) -> io::Result<i32> {
        let Streams { input, output, sizes } = streams;
        let mut command = self.command(arguments, owner)?;
        if sizes.is_some() && !self.environment.contains_key("TERM") {
            command.env("TERM", "xterm");
        }
        let Console { mut stdin_writer, terminal, stdout, stderr } =
            Console::connect(&mut command, input.is_some(), sizes.as_ref().map(TerminalSizes::now))?;
        let spawned = tokio::process::Command::from(command).spawn();
        let mut child = spawned.map_err(|error| spawn_error(arguments, &error))?;
        let group = ProcessGroup::led_by(&child, sizes.is_some());

        let copy_input = async {
            let Some(mut input) = input else { return };
            while let Some(data) = input.0.recv().await {
                stdin_writer.write(&data).await;
            }
            stdin_writer.close().await;
        };
        let resizes = async {
            let Some(mut sizes) = sizes else { return };
            while let Some(size) = sizes.next().await {
                terminal.resize(size);
            }
        };
        let (stdout, stderr) =
            (output.copy_from(Channel::Stdout, stdout), output.copy_from(Channel::Stderr, stderr));
        let finish = futures::future::try_join3(stdout, stderr, group.wait_for_leader());
        with_background(finish, futures::future::join(copy_input, resizes)).await?;
        let status = child.wait().await?;
        Ok(exit_code(status.code(), status.signal()))
    }
}

/// The exit code as a shell reports it: 128 plus the signal's number, if a signal ended the process.
pub fn exit_code(code: Option<i32>, signal: Option<i32>) -> i32 {
    code.unwrap_or_else(|| 128 + signal.unwrap_or(0))
}

/// Names the program in an error from starting it.
pub fn spawn_error(arguments: &[String], error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot run {:?}: {error}", arguments.first().map_or("", String::as_str)),
    )
}

/// A process group that is killed when this is dropped, which must be before its leader is reaped.
struct ProcessGroup {
    leader: Pid,
    /// A shell on a terminal gives each job a group of its own, in the same session.
    is_session: bool,
}

impl ProcessGroup {
    fn led_by(child: &tokio::process::Child, is_session: bool) -> Self {
        let leader = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Self { leader: leader.expect("a child that was not waited for has an id"), is_session }
    }

    #[expect(deprecated, reason = "it is unsound only for a descriptor that it does not own")]
    async fn wait_for_leader(self) -> io::Result<()> {
        AsyncFd::new(pidfd_open(self.leader, PidfdFlags::empty())?)?.readable().await.map(drop)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = kill_process_group(self.leader, Signal::KILL);
        if self.is_session {
            procfs::kill_session(self.leader);
        }
    }
}

#[allow(unsafe_code)]
fn forbid_new_privileges(command: &mut Command) {
    let (on, unused): (libc::c_ulong, libc::c_ulong) = (1, 0);
    // SAFETY: between fork and exec, the closure makes one system call, which takes no pointer, and it
    // neither allocates nor locks.
    unsafe {
        command.pre_exec(move || match libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        });
    }
}
