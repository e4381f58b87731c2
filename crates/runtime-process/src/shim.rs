//! The small process that stands between the agent and one run of a container. It outlives the agent,
//! writes the run's log, serves those who attach, and records the exit.
//!
//! It signals only its own children, and only before it has reaped them, so their ids cannot have
//! passed to anyone else. Orphaned descendants become its children, and all are dead before it exits.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::Stdio,
};

use flyball_runtime::{
    Exit, log,
    streams::{Channel, TerminalSize},
};
use jiff::Timestamp;
use rustix::{
    io::Errno,
    process::{self, Pid, Signal, WaitOptions, WaitStatus},
};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    signal::unix::{SignalKind, signal},
};

use crate::{
    attach::AttachServer,
    console::Console,
    procfs::{self, ProcessIdentity},
    program::{Program, exit_code, spawn_error},
    run_folder::{Processes, RunFolder},
};

/// The subcommand that makes the agent's binary a shim.
pub const COMMAND: &str = "shim";
const READ_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum ShimCommand {
    Terminate = b'T',
    Kill = b'K',
    /// Terminate, because the node is going down.
    ShutDown = b'S',
}

/// Returns once the program has started, or its failure to start is recorded.
pub(super) async fn spawn(binary: &Path, folder: &RunFolder, control: File) -> io::Result<()> {
    let mut shim = tokio::process::Command::new(binary)
        .arg0("flyball-shim")
        .arg(COMMAND)
        .arg(&folder.0)
        .env_clear()
        .current_dir("/")
        .stdin(control)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut started = shim.stdout.take().expect("the shim's output is piped");
    tokio::spawn(async move { shim.wait().await });
    started.read(&mut [0]).await.map(drop)
}

/// The entry point of the shim.
pub fn run(folder: PathBuf) -> io::Result<()> {
    let folder = RunFolder(folder);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let exit = runtime.block_on(supervise(&folder)).unwrap_or_else(|error| Exit {
        reason: "StartError".into(),
        message: error.to_string(),
        ..Exit::new(128, Timestamp::now())
    });
    kill_descendants();
    folder.record_exit(&exit)
}

async fn supervise(folder: &RunFolder) -> io::Result<Exit> {
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    let (mut child_exited, mut terminate) = (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    let mut control = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut output = Output(log::Writer::create(folder.log())?);
    let program = folder.program()?;
    let (leader, mut streams, mut attached) = start(&program, folder)?;
    // The agent that waits for this may be gone.
    let _ = io::stdout().write_all(b"\n");

    let mut interrupted = false;
    let status = loop {
        let [stdout, stderr] = &mut streams;
        let command = tokio::select! {
            () = stdout.read(&attached) => { output.forward(stdout, &attached).await; continue }
            () = stderr.read(&attached) => { output.forward(stderr, &attached).await; continue }
            Ok(client) = attached.accept() => { attached.add_client(client); continue }
            _ = child_exited.recv() => match reap(leader) {
                Some(status) => break status,
                None => continue,
            },
            _ = terminate.recv() => ShimCommand::ShutDown as u8,
            command = control.read_u8() => command?,
        };
        interrupted |= command == ShimCommand::ShutDown as u8;
        let _ = process::kill_process(
            leader,
            if command == ShimCommand::Kill as u8 { Signal::KILL } else { Signal::TERM },
        );
    };
    kill_descendants();
    attached.finish(streams.map(|stream| output.drain(stream))).await;
    let code = exit_code(status.exit_status(), status.terminating_signal());
    let log = (code != 0 && program.message_falls_back_to_log).then(|| folder.log());
    Ok(Exit {
        message: log::termination_message(program.message_file.as_deref(), log.as_deref()),
        interrupted,
        ..Exit::new(code, Timestamp::now())
    })
}

fn start(program: &Program, folder: &RunFolder) -> io::Result<(Pid, [Stream; 2], AttachServer)> {
    let (mut command, stdio) = (program.command(&program.arguments, &folder.0)?, &program.streams);
    let Console { stdin_writer, terminal, stdout, stderr } =
        Console::connect(&mut command, stdio.stdin, stdio.tty.then(TerminalSize::default))?;
    let attached = AttachServer::open(folder, stdin_writer, terminal, stdio.stdin_once)?;
    let spawned = command.spawn();
    let leader = Pid::from_child(&spawned.map_err(|error| spawn_error(&program.arguments, &error))?);
    folder.record_processes(&Processes {
        shim: ProcessIdentity::of(process::getpid())?,
        leader: ProcessIdentity::of(leader)?,
    })?;
    Ok((leader, [Stream::new(Channel::Stdout, stdout), Stream::new(Channel::Stderr, stderr)], attached))
}

/// Reaps the children that have exited, until it meets the leader.
fn reap(leader: Pid) -> Option<WaitStatus> {
    std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok()?)
        .find_map(|(child, status)| (child == leader).then_some(status))
}

/// Kills children until none is left. As each dies, its own become ours.
fn kill_descendants() {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => {
                for child in procfs::children(process::getpid()) {
                    let _ = process::kill_process(child, Signal::KILL);
                }
                let _ = process::wait(WaitOptions::empty());
            }
            Err(_) => return,
        }
    }
}

struct Stream {
    channel: Channel,
    /// Unset after its end.
    pipe: Option<pipe::Receiver>,
    buffer: Vec<u8>,
}

impl Stream {
    fn new(channel: Channel, pipe: Option<pipe::Receiver>) -> Self {
        Self { channel, pipe, buffer: Vec::with_capacity(READ_BYTES) }
    }

    async fn read(&mut self, attached: &AttachServer) {
        attached.wait_for_capacity().await;
        let Some(pipe) = &mut self.pipe else { return std::future::pending().await };
        if !matches!(pipe.read_buf(&mut self.buffer).await, Ok(1..)) {
            self.pipe = None;
        }
    }
}

struct Output(log::Writer);

impl Output {
    async fn forward(&mut self, stream: &mut Stream, attached: &AttachServer) {
        self.record(stream);
        attached.broadcast(stream.channel, &stream.buffer).await;
        stream.buffer.clear();
    }

    /// Records and returns what is in the pipe, without waiting for more.
    fn drain(&mut self, mut stream: Stream) -> (Channel, Vec<u8>) {
        if let Some(pipe) = stream.pipe.take().and_then(|pipe| pipe.into_nonblocking_fd().ok()) {
            let _ = File::from(pipe).read_to_end(&mut stream.buffer);
            self.record(&stream);
        }
        (stream.channel, stream.buffer)
    }

    fn record(&mut self, stream: &Stream) {
        // A full disk costs output, and must not stop the program.
        let _ = self.0.write(stream.channel.name(), &stream.buffer, Timestamp::now());
    }
}
