//! A client's upgraded connection, as two queues of bytes.

use std::{future::ready, io, pin::pin, time::Duration};

use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use bytes::Bytes;
use flyball_spdy::{self as spdy, Frame};
use futures::{Sink, SinkExt, Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::{
    codec::{BytesCodec, Framed, FramedRead},
    io::StreamReader,
};

/// A quiet connection is written to this often. A client whose own pings are stuck behind its input
/// then knows that the server is alive, and a failed write shows that the client has gone.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// How long a client has to read the last output and close. Closing first could destroy that output.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);
/// Even, as a server's must be.
const OUR_PING: u32 = 2;

pub type Outgoing = mpsc::Sender<Bytes>;

pub struct ClientStream {
    /// Each item is one message, on a WebSocket.
    pub incoming: BoxStream<'static, io::Result<Bytes>>,
    /// Closed once the client has gone.
    pub outgoing: Outgoing,
}

impl ClientStream {
    pub fn websocket(socket: WebSocket) -> Self {
        let (sink, messages) = socket.split();
        let messages =
            messages.try_filter(|message| ready(matches!(message, Message::Binary(_) | Message::Text(_))));
        let close = Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: "".into() }));
        Self {
            incoming: messages.map_ok(Message::into_data).map_err(io::Error::other).boxed(),
            outgoing: spawn_writer(sink, Message::Pong(Bytes::new()), Some(close)),
        }
    }

    pub fn bare_spdy(connection: Upgraded) -> Self {
        let (sink, chunks) = Framed::new(TokioIo::new(connection), BytesCodec::new()).split::<Bytes>();
        Self {
            incoming: chunks.map_ok(Bytes::from).boxed(),
            outgoing: spawn_writer(sink, spdy::ping(OUR_PING), None),
        }
    }

    /// What arrives, read as SPDY. Pings are answered.
    pub fn frames(&mut self) -> impl Stream<Item = io::Result<Frame>> + Unpin + Send + '_ {
        let outgoing = self.outgoing.clone();
        FramedRead::new(StreamReader::new(&mut self.incoming), spdy::Decoder::default()).inspect_ok(
            move |frame| {
                if let Frame::Ping { id } = *frame
                    && id != OUR_PING
                {
                    let _ = outgoing.try_send(spdy::ping(id));
                }
            },
        )
    }

    pub async fn close(self) {
        drop(self.outgoing);
        let _ = timeout(CLOSE_TIMEOUT, self.incoming.try_for_each(|_| ready(Ok(())))).await;
    }
}

fn spawn_writer<T, S>(sink: S, heartbeat: T, last: Option<T>) -> Outgoing
where
    T: From<Bytes> + Clone + Send + Sync + 'static,
    S: Sink<T, Error: Send> + Send + 'static,
{
    let (outgoing, mut queue) = mpsc::channel::<Bytes>(4);
    tokio::spawn(async move {
        let mut sink = pin!(sink);
        while let Some(next) = timeout(HEARTBEAT_INTERVAL, queue.recv()).await.transpose() {
            sink.send(next.map_or_else(|_| heartbeat.clone(), T::from)).await?;
        }
        sink.send_all(&mut stream::iter(last.map(Ok))).await?;
        sink.close().await
    });
    outgoing
}
