//! Our ends of a process's standard streams: three pipes, or a terminal.

use std::{
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Command, Stdio},
};

use flyball_runtime::streams::TerminalSize;
use rustix::{
    process::{ioctl_tiocsctty, setsid},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};
use tokio::{io::AsyncWriteExt, net::unix::pipe};

/// Control-D.
const END_OF_FILE: u8 = 4;

pub struct Console {
    pub stdin_writer: StdinWriter,
    pub terminal: Terminal,
    pub stdout: Option<pipe::Receiver>,
    pub stderr: Option<pipe::Receiver>,
}

impl Console {
    /// Makes `command` the leader of a process group, or of a session if it gets a terminal. The outputs
    /// cannot end while `command` exists.
    pub fn connect(command: &mut Command, takes_input: bool, size: Option<TerminalSize>) -> io::Result<Self> {
        match size {
            Some(size) => Self::terminal(command, takes_input, size),
            None => Self::pipes(command, takes_input),
        }
    }

    fn pipes(command: &mut Command, takes_input: bool) -> io::Result<Self> {
        let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
        let (stdin_end, stdin) = takes_input.then(io::pipe).transpose()?.unzip();
        command.stdin(stdin_end.map_or_else(Stdio::null, Stdio::from));
        command.stdout(stdout_end).stderr(stderr_end).process_group(0);
        let stdin_pipe = stdin.map(|stdin| pipe::Sender::from_owned_fd(stdin.into())).transpose()?;
        Ok(Self {
            stdin_writer: StdinWriter { stdin_pipe, is_terminal: false },
            terminal: Terminal(None),
            stdout: Some(pipe::Receiver::from_owned_fd(stdout.into())?),
            stderr: Some(pipe::Receiver::from_owned_fd(stderr.into())?),
        })
    }

    fn terminal(command: &mut Command, takes_input: bool, size: TerminalSize) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = openpt(flags)?;
        unlockpt(&ours)?;
        let theirs = ioctl_tiocgptpeer(&ours, flags)?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        take_terminal(command);

        // Tokio's pipes serve for any descriptor that does not block.
        rustix::io::ioctl_fionbio(&ours, true)?;
        let stdin_pipe =
            takes_input.then(|| pipe::Sender::from_owned_fd_unchecked(ours.try_clone()?)).transpose()?;
        let stdout = Some(pipe::Receiver::from_owned_fd_unchecked(ours.try_clone()?)?);
        let terminal = Terminal(Some(ours));
        terminal.resize(size);
        Ok(Self {
            stdin_writer: StdinWriter { stdin_pipe, is_terminal: true },
            terminal,
            stdout,
            stderr: None,
        })
    }
}

/// Input that the process does not take is discarded.
pub struct StdinWriter {
    stdin_pipe: Option<pipe::Sender>,
    is_terminal: bool,
}

impl StdinWriter {
    pub async fn write(&mut self, data: &[u8]) {
        if let Some(stdin_pipe) = &mut self.stdin_pipe {
            let _ = stdin_pipe.write_all(data).await;
        }
    }

    pub async fn close(&mut self) {
        if self.is_terminal {
            // The first may only finish a line.
            self.write(&[END_OF_FILE; 2]).await;
        }
        self.stdin_pipe = None;
    }
}

/// The terminal, if there is one.
pub struct Terminal(Option<OwnedFd>);

impl Terminal {
    pub fn resize(&self, TerminalSize { columns, rows }: TerminalSize) {
        if let Some(terminal) = &self.0 {
            let _ =
                tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 });
        }
    }
}

#[allow(unsafe_code)]
fn take_terminal(command: &mut Command) {
    // SAFETY: between fork and exec, the closure makes two system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| Ok(setsid().and_then(|_| ioctl_tiocsctty(rustix::stdio::stdin()))?));
    }
}
