//! What a container's processes are started with. No shell is involved.

use std::{
    collections::BTreeMap,
    env, io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, unix::AsyncFd},
    net::unix::pipe,
};

use super::{procfs::OWNER, workplace::Workplace};
use crate::{
    pod::{Container, MessagePolicy},
    runtime::{Executed, Launch},
};

const OUTPUT_BYTES: u64 = 1024;

/// Holds the values of Secrets.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub arguments: Vec<String>,
    environment: BTreeMap<String, String>,
    folder: PathBuf,
    no_new_privileges: bool,
    pub message_file: Option<PathBuf>,
    pub message_falls_back_to_log: bool,
}

impl Program {
    pub fn new(
        container: &Container,
        launch: Launch,
        workplace: &Workplace,
        no_new_privileges: bool,
    ) -> Self {
        let home = ("HOME".to_owned(), workplace.root.to_string_lossy().into_owned());
        let path = env::var("PATH").map(|path| ("PATH".to_owned(), path));
        Self {
            arguments: [launch.command, launch.args].concat(),
            environment: path.into_iter().chain([home]).chain(launch.environment).collect(),
            folder: workplace.working_folder(),
            no_new_privileges,
            message_file: workplace.message_file(),
            message_falls_back_to_log: container.termination_message_policy
                == MessagePolicy::FallbackToLogsOnError,
        }
    }

    /// Makes the leader of a new process group.
    pub fn command(&self, arguments: &[String], owner: &Path) -> io::Result<Command> {
        let (program, arguments) =
            arguments.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(&self.environment).current_dir(&self.folder);
        command.env(OWNER, owner).stdin(Stdio::null()).process_group(0);
        if self.no_new_privileges {
            forbid_new_privileges(&mut command);
        }
        Ok(command)
    }

    /// Runs another command as the container's. Its process group ends with it, or when this is dropped.
    pub async fn exec(&self, arguments: &[String], owner: &Path) -> io::Result<Executed> {
        let (reading, writing) = io::pipe()?;
        let mut output = pipe::Receiver::from_owned_fd(OwnedFd::from(reading))?;
        let spawned = tokio::process::Command::from(self.command(arguments, owner)?)
            .stdout(writing.try_clone()?)
            .stderr(writing)
            .spawn();
        let mut child = spawned.map_err(|error| explain(arguments, &error))?;
        let leader = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let group = Group(leader.expect("a child that was not waited for has an id"));
        let mut text = Vec::new();
        let read = async {
            (&mut output).take(OUTPUT_BYTES).read_to_end(&mut text).await?;
            tokio::io::copy(&mut output, &mut tokio::io::sink()).await
        };
        tokio::try_join!(read, group.outlast_leader())?;
        Ok(Executed {
            succeeded: child.wait().await?.success(),
            output: String::from_utf8_lossy(&text).into(),
        })
    }
}

/// Names the program in an error from starting it.
pub fn explain(arguments: &[String], error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot run {:?}: {error}", arguments.first().map_or("", String::as_str)),
    )
}

/// A process group that is killed when this is dropped, which must be before its leader is reaped.
struct Group(Pid);

impl Group {
    #[expect(deprecated, reason = "it is unsound only for a descriptor that it does not own")]
    async fn outlast_leader(self) -> io::Result<()> {
        AsyncFd::new(pidfd_open(self.0, PidfdFlags::empty())?)?.readable().await.map(drop)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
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
