//! A call that carries a TCP connection, as a socket.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use flyball_api::proto::CallerFrame;
use futures::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite, join};
use tokio_util::{io::StreamReader, sync::PollSender};

use super::{MAX_FRAME_BYTES, NodeCall};

impl NodeCall {
    pub fn into_socket(self) -> impl AsyncRead + AsyncWrite + Unpin + Send + use<> {
        let output = self.output.map(|frame| match frame {
            Ok(frame) if frame.refusal.is_empty() => Ok(frame.data),
            Ok(frame) => Err(io::Error::other(frame.refusal)),
            Err(error) => Err(io::Error::other(error)),
        });
        join(StreamReader::new(output), Input(PollSender::new(self.input)))
    }
}

struct Input(PollSender<CallerFrame>);

impl Input {
    /// Input that the other end no longer wants is dropped, since its answer may still be on the way.
    fn poll_send(
        &mut self,
        context: &mut Context,
        frame: impl FnOnce() -> CallerFrame,
    ) -> Poll<io::Result<()>> {
        if ready!(self.0.poll_reserve(context)).is_ok() {
            let _ = self.0.send_item(frame());
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Input {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(MAX_FRAME_BYTES)];
        let frame = || CallerFrame { data: Bytes::copy_from_slice(data), ..CallerFrame::default() };
        self.poll_send(context, frame).map_ok(|()| data.len())
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.poll_send(context, || CallerFrame { ends_input: true, ..CallerFrame::default() })
    }
}
