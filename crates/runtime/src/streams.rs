//! A caller's end of a command, an attachment or a connection. Its queues are short, so a runtime that
//! waits on them passes back-pressure on.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, watch},
};

const READ_BYTES: usize = 32 << 10;

pub struct Streams {
    /// Unset if the caller sends nothing.
    pub input: Option<Input>,
    pub output: Output,
    /// Set if the caller has a terminal.
    pub sizes: Option<TerminalSizes>,
}

/// What is sent after this is dropped is discarded.
pub struct Input(pub mpsc::Receiver<Bytes>);

impl Input {
    /// Returns at the end of the input, or when `writer` takes no more.
    pub async fn copy_to(mut self, writer: &mut (impl AsyncWrite + Unpin)) {
        while let Some(data) = self.0.recv().await
            && writer.write_all(&data).await.is_ok()
        {}
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Stdout,
    Stderr,
}

impl Channel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

pub struct Output(pub mpsc::Sender<(Channel, Bytes)>);

impl Output {
    pub async fn send(&self, channel: Channel, data: Bytes) -> io::Result<()> {
        self.0.send((channel, data)).await.map_err(|_| io::Error::other("the caller has gone"))
    }

    /// Returns when `reader` ends. An error is an end too: that is how a terminal or a reset connection ends.
    pub async fn copy_from(
        &self,
        channel: Channel,
        reader: Option<impl AsyncRead + Unpin>,
    ) -> io::Result<()> {
        let Some(mut reader) = reader else { return Ok(()) };
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(READ_BYTES);
            let Ok(1..) = reader.read_buf(&mut buffer).await else { return Ok(()) };
            self.send(channel, buffer.split().freeze()).await?;
        }
    }
}

/// Zero means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

pub struct TerminalSizes(pub watch::Receiver<TerminalSize>);

impl TerminalSizes {
    pub fn now(&self) -> TerminalSize {
        *self.0.borrow()
    }

    /// Waits for a size that it has not yet returned.
    pub async fn next(&mut self) -> Option<TerminalSize> {
        self.0.changed().await.ok().map(|()| *self.0.borrow_and_update())
    }
}

/// Relays a connection in both directions, until its other end has closed it.
pub async fn relay_socket(mut socket: TcpStream, input: Input, output: Output) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (reader, mut writer) = socket.split();
    let upload = async {
        input.copy_to(&mut writer).await;
        writer.shutdown().await
    };
    with_background(output.copy_from(Channel::Stdout, Some(reader)), upload).await
}

/// Runs `main` to its end. `side` runs concurrently, and is dropped when `main` ends.
pub async fn with_background<T>(main: impl Future<Output = T>, side: impl Future) -> T {
    let side = async {
        side.await;
        std::future::pending().await
    };
    tokio::select! {
        done = main => done,
        never = side => never,
    }
}
