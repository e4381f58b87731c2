//! Both ends of `attach`: a shim serves its container's streams on a socket in the run's folder, and the
//! agent connects to it.
//!
//! Each message has a length, then a byte that says what it is. An attached client that reads slowly slows
//! the container, and so misses nothing.

use std::{fs::File, io, os::fd::AsRawFd, path::Path, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use flyball_runtime::streams::{Channel, Streams, TerminalSize, with_background};
use futures::{SinkExt, StreamExt, TryStreamExt};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{Mutex, mpsc},
    task::JoinSet,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::{
    console::{StdinWriter, Terminal},
    run_folder::RunFolder,
};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const END_OF_STDIN: u8 = 3;
/// Followed by the columns and the rows.
const RESIZE: u8 = 4;
/// How long attached clients may delay the recording of a container's exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The agent's end. Returns when the container has exited, or the shim has let the client go.
pub async fn attach(folder: &RunFolder, Streams { input, output, sizes }: Streams) -> io::Result<()> {
    let socket = at_socket(&folder.0, std::os::unix::net::UnixStream::connect)?;
    socket.set_nonblocking(true)?;
    let (sink, mut messages) = framed(UnixStream::from_std(socket)?).split();
    let sink = Mutex::new(sink);
    let send = |kind, data: &[u8]| {
        let (sink, message) = (&sink, message(kind, data));
        async move { sink.lock().await.send(message).await }
    };
    let copy_input = async {
        let Some(mut input) = input else { return Ok(()) };
        // Tells the shim that this client's departure is an end of input.
        send(STDIN, &[]).await?;
        while let Some(data) = input.0.recv().await {
            send(STDIN, &data).await?;
        }
        send(END_OF_STDIN, &[]).await
    };
    let copy_sizes = async {
        let Some(mut sizes) = sizes else { return };
        while let Some(TerminalSize { columns, rows }) = sizes.next().await {
            let _ = send(RESIZE, [columns.to_be_bytes(), rows.to_be_bytes()].as_flattened()).await;
        }
    };
    let copy_output = async {
        // A shim that exits with input unread resets the socket.
        while let Some(Ok(mut message)) = messages.next().await {
            let channel = if message.try_get_u8()? == STDERR { Channel::Stderr } else { Channel::Stdout };
            output.send(channel, message.freeze()).await?;
        }
        Ok(())
    };
    with_background(copy_output, futures::future::join(copy_input, copy_sizes)).await
}

/// The shim's end.
pub struct AttachServer {
    listener: UnixListener,
    input: Arc<SharedInput>,
    clients: Vec<mpsc::Sender<Bytes>>,
    tasks: JoinSet<()>,
}

struct SharedInput {
    stdin_writer: Mutex<StdinWriter>,
    terminal: Terminal,
    /// Whether the first client's end of input is the container's.
    stdin_once: bool,
}

impl AttachServer {
    pub fn open(
        folder: &RunFolder,
        stdin_writer: StdinWriter,
        terminal: Terminal,
        stdin_once: bool,
    ) -> io::Result<Self> {
        let input = Arc::new(SharedInput { stdin_writer: stdin_writer.into(), terminal, stdin_once });
        Ok(Self {
            listener: at_socket(&folder.0, UnixListener::bind)?,
            input,
            clients: Vec::new(),
            tasks: JoinSet::new(),
        })
    }

    pub async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept().await?.0)
    }

    pub fn add_client(&mut self, socket: UnixStream) {
        self.clients.retain(|client| !client.is_closed());
        while self.tasks.try_join_next().is_some() {}
        let (client, output) = mpsc::channel(2);
        self.clients.push(client);
        self.tasks.spawn(self.input.clone().serve(socket, output));
    }

    /// Waits until the next [`Self::broadcast`] would not block.
    pub async fn wait_for_capacity(&self) {
        for client in &self.clients {
            drop(client.reserve().await);
        }
    }

    pub async fn broadcast(&self, channel: Channel, data: &[u8]) {
        let kind = if channel == Channel::Stderr { STDERR } else { STDOUT };
        for client in self.clients.iter().filter(|client| !client.is_closed()) {
            let _ = client.send(message(kind, data)).await;
        }
    }

    /// Delivers the container's last output.
    pub async fn finish(mut self, last: [(Channel, Vec<u8>); 2]) {
        let deliver = async {
            for (channel, data) in last {
                self.broadcast(channel, &data).await;
            }
            self.clients.clear();
            while self.tasks.join_next().await.is_some() {}
        };
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, deliver).await;
    }
}

impl SharedInput {
    async fn serve(self: Arc<Self>, socket: UnixStream, mut output: mpsc::Receiver<Bytes>) {
        let (mut sink, mut messages) = framed(socket).split();
        let mut has_sent_input = false;
        let listen = async {
            while let Some(mut message) = messages.try_next().await? {
                match message.try_get_u8()? {
                    STDIN => {
                        has_sent_input = true;
                        self.stdin_writer.lock().await.write(&message).await;
                    }
                    RESIZE => self.terminal.resize(TerminalSize {
                        columns: message.try_get_u16()?,
                        rows: message.try_get_u16()?,
                    }),
                    END_OF_STDIN if self.stdin_once => self.stdin_writer.lock().await.close().await,
                    _ => break,
                }
            }
            io::Result::Ok(())
        };
        let broadcast = async {
            while let Some(message) = output.recv().await
                && sink.send(message).await.is_ok()
            {}
        };
        tokio::select! {
            _ = listen => {}
            () = broadcast => {}
        }
        drop(output);
        if has_sent_input && self.stdin_once {
            self.stdin_writer.lock().await.close().await;
        }
    }
}

fn framed(socket: UnixStream) -> Framed<UnixStream, LengthDelimitedCodec> {
    Framed::new(socket, LengthDelimitedCodec::new())
}

fn message(kind: u8, data: &[u8]) -> Bytes {
    [&[kind], data].concat().into()
}

/// The folder's own path may be too long for a socket.
fn at_socket<T>(folder: &Path, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    open(format!("/proc/self/fd/{}/attach", folder.as_raw_fd()))
}
