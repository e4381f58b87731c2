//! Runs the daemons' programs, which are found beside this one and then on PATH.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    iter,
    os::{
        fd::{BorrowedFd, RawFd},
        linux::net::SocketAddrExt,
        unix::net::{self, SocketAddr},
    },
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::{
    net::UnixDatagram,
    process::{Child, Command},
};

use super::{
    daemon::{Daemon, Role},
    folder::{self, Folder},
    process::Process,
};

const READY_TIMEOUT: Duration = Duration::from_secs(120);
const LOG_LINES_SHOWN: usize = 10;
const STANDARD_ERROR: RawFd = 2;

/// Makes a list of arguments out of texts and paths.
macro_rules! arguments {
    ($($word:expr),* $(,)?) => { vec![$(std::ffi::OsString::from($word)),*] };
}
pub(crate) use arguments;

/// A lock or a pipe that our caller left open would otherwise be held for as long as any daemon or pod lives.
pub fn close_inherited_descriptors_on_exec() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
        let Some(number) = number.filter(|&number| number > STANDARD_ERROR) else { continue };
        #[allow(unsafe_code)]
        // SAFETY: it was open when listed, and is used only to set a flag that all our own descriptors have.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        // This fails only if it has been closed since.
        let _ = fcntl_setfd(descriptor, FdFlags::CLOEXEC);
    }
    Ok(())
}

/// Runs one of a program's subcommands to its end.
pub async fn run(role: Role, arguments: Vec<OsString>) -> Result<()> {
    output(role, command(role)?.args(arguments)).await.map(drop)
}

/// Runs one of the API server's subcommands, with these further variables, and returns what it prints.
pub async fn apiserver<'a>(
    arguments: Vec<OsString>,
    variables: impl IntoIterator<Item = (&'a str, &'a OsStr)>,
) -> Result<String> {
    output(Role::ApiServer, command(Role::ApiServer)?.args(arguments).envs(variables)).await
}

async fn output(role: Role, command: &mut Command) -> Result<String> {
    let output = command.kill_on_drop(true).output().await.map_err(|error| cannot_run(role, error))?;
    let said = String::from_utf8_lossy(&output.stderr);
    if let Some(refusal) = said.strip_prefix("error: ") {
        bail!("{refusal}");
    }
    ensure!(output.status.success(), "{} ended with {}\n{said}", role.program(), output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// A daemon that has been started, and has yet to report that it is ready.
pub struct Launch {
    daemon: Daemon,
    child: Child,
    notifications: UnixDatagram,
    log: PathBuf,
    /// Where this run's part of the log begins.
    log_start: u64,
}

impl Launch {
    /// Starts the daemon in a session of its own, so that it outlives the terminal.
    pub fn begin(
        folder: &Folder,
        daemon: Daemon,
        arguments: Vec<OsString>,
        input: Stdio,
    ) -> Result<(Self, Option<Process>)> {
        let (log, pid_file) = (folder.log(daemon), folder.pid_file(daemon));
        let output = File::options().create(true).append(true).open(&log);
        let output = output.with_context(|| format!("cannot write {}", log.display()))?;
        let log_start = output.metadata()?.len();

        // An abstract name, since the folder's path may be too long for a socket.
        let address = format!("flyball-{:032x}", fastrand::u128(..));
        let socket = net::UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&address)?)?;
        socket.set_nonblocking(true)?;
        let notifications = UnixDatagram::from_std(socket)?;

        let mut command = command(daemon.role)?;
        command.arg0(daemon.process_name()).args(arguments).current_dir(folder.path()).stdin(input);
        command.env(flyball_daemon::ROTATE_LOGS, folder::LOGS);
        command.env("NOTIFY_SOCKET", format!("@{address}")).stdout(output.try_clone()?).stderr(output);
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?))
        };
        let mut child = command.spawn().map_err(|error| cannot_run(daemon.role, error))?;

        let pid = child.id().expect("a child has a pid until it is waited for");
        let recorded = fs::write(&pid_file, format!("{pid}\n"));
        let recorded = recorded.with_context(|| format!("cannot write {}", pid_file.display()));
        // A daemon without a pid file could never be stopped.
        let process =
            recorded.and_then(|()| Process::open(daemon, pid)).inspect_err(|_| drop(child.start_kill()))?;
        Ok((Self { daemon, child, notifications, log, log_start }, process))
    }

    pub async fn ready(mut self) -> Result<()> {
        let failure = tokio::select! {
            biased;
            status = self.child.wait() => format!("ended with {} while starting", status?),
            received = receive_ready(&self.notifications) => return Ok(received?),
            () = tokio::time::sleep(READY_TIMEOUT) => format!("is not ready after {READY_TIMEOUT:?}"),
        };
        let log_tail = self.log_tail().unwrap_or_else(|error| format!("(unreadable: {error})"));
        bail!("{} {failure}. The end of {}:\n{log_tail}", self.daemon, self.log.display())
    }

    fn log_tail(&self) -> io::Result<String> {
        let (mut log, mut bytes) = (File::open(&self.log)?, Vec::new());
        let was_rotated = log.metadata()?.len() < self.log_start;
        log.seek(SeekFrom::Start(if was_rotated { 0 } else { self.log_start }))?;
        log.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        Ok(lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n"))
    }
}

/// The receiving end of systemd's sd_notify protocol.
async fn receive_ready(socket: &UnixDatagram) -> io::Result<()> {
    let mut message = [0; 4096];
    loop {
        let length = socket.recv(&mut message).await?;
        if message[..length].split(|&byte| byte == b'\n').any(|line| line == b"READY=1") {
            return Ok(());
        }
    }
}

/// The program is looked up on the PATH that it is given, which pods inherit in their turn.
fn command(role: Role) -> Result<Command> {
    let beside = env::current_exe().context("cannot find this program's own folder")?.with_file_name("");
    let inherited = env::var_os("PATH");
    let folders = iter::once(beside).chain(inherited.iter().flat_map(env::split_paths));
    let path = env::join_paths(folders).context("cannot add this program's folder to PATH")?;
    let mut command = Command::new(role.program());
    command.env("PATH", path).stdin(Stdio::null());
    Ok(command)
}

fn cannot_run(role: Role, error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound => anyhow!("{} is neither beside this program nor on PATH", role.program()),
        _ => anyhow!("cannot run {}: {error}", role.program()),
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::{dup, fcntl_getfd};

    use super::*;

    #[test]
    fn daemons_do_not_get_the_descriptors_of_our_caller() {
        let inherited = dup(tempfile::tempfile().unwrap()).unwrap();
        assert_eq!(fcntl_getfd(&inherited).unwrap(), FdFlags::empty());
        close_inherited_descriptors_on_exec().unwrap();
        assert_eq!(fcntl_getfd(&inherited).unwrap(), FdFlags::CLOEXEC);
    }
}
