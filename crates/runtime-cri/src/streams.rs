//! Attachments and connections, through the SPDY server to which CRI's answers point.

use std::io;

use bytes::Bytes;
use flyball_runtime::streams::{Channel, Input, Output, Streams, TerminalSize, with_background};
use flyball_spdy::{self as spdy, Frame, StreamId};
use futures::TryStreamExt;
use http::{
    Request, StatusCode, Uri,
    header::{CONNECTION, HOST, UPGRADE},
};
use http_body_util::Empty;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncWriteExt, ReadHalf, WriteHalf},
    net::TcpStream,
    sync::Mutex,
};
use tokio_util::codec::FramedRead;

const ERROR: StreamId = 1;
const STDIN: StreamId = 3;
const STDOUT: StreamId = 5;
const STDERR: StreamId = 7;
const RESIZE: StreamId = 9;
/// A connection's one stream.
const DATA: StreamId = STDOUT;
const MAX_ERROR_BYTES: usize = 4096;

/// `url` must have been asked for with stdout, with stdin if there is input, and with either a terminal
/// or stderr.
pub async fn attach(url: &str, Streams { input, output, sizes }: Streams) -> io::Result<()> {
    let (server, frames) = Server::dial(url, "v4.channel.k8s.io").await?;
    let mut encoder = spdy::Encoder::default();
    for (stream, name, is_wanted) in [
        (ERROR, "error", true),
        (STDIN, "stdin", input.is_some()),
        (STDOUT, "stdout", true),
        (STDERR, "stderr", sizes.is_none()),
        (RESIZE, "resize", sizes.is_some()),
    ] {
        if is_wanted {
            server.send(encoder.open(stream, &[("streamtype", name)])).await?;
        }
    }
    let window = async {
        let Some(mut sizes) = sizes else { return };
        while let Some(TerminalSize { columns, rows }) = sizes.next().await {
            let size = json!({"Width": columns, "Height": rows}).to_string();
            let _ = server.send(spdy::data(RESIZE, size.as_bytes())).await;
        }
    };
    let send_input = futures::future::join(server.copy_input(STDIN, input), window);
    let status =
        with_background(copy_output(frames, &output, Frame::Reset { stream: ERROR }), send_input).await?;
    let status: Value = serde_json::from_str(&status).unwrap_or_default();
    match status["status"].as_str() {
        Some("Success") => Ok(()),
        _ => Err(io::Error::other(
            status["message"].as_str().unwrap_or("the container runtime ended the stream"),
        )),
    }
}

pub async fn connect(url: &str, port: u16, input: Input, output: Output) -> io::Result<()> {
    let (server, frames) = Server::dial(url, "portforward.k8s.io").await?;
    let (mut encoder, port) = (spdy::Encoder::default(), port.to_string());
    for (stream, name) in [(ERROR, "error"), (DATA, "data")] {
        server
            .send(encoder.open(stream, &[("streamtype", name), ("port", &port), ("requestid", "0")]))
            .await?;
    }
    // containerd ends the data stream before it says why.
    let error = with_background(
        copy_output(frames, &output, Frame::End { stream: ERROR }),
        server.copy_input(DATA, Some(input)),
    )
    .await?;
    // kubectl gives up all its ports at the first error, and a reset is only one connection's end.
    let is_an_end = ["connection reset by peer", "broken pipe"].iter().any(|end| error.contains(end));
    if error.is_empty() || is_an_end { Ok(()) } else { Err(io::Error::other(error)) }
}

type Frames = FramedRead<ReadHalf<TokioIo<Upgraded>>, spdy::Decoder>;

/// Passes output on until the frame `last`, and returns the text of the error stream.
async fn copy_output(mut frames: Frames, output: &Output, last: Frame) -> io::Result<String> {
    let mut error = Vec::new();
    while let Some(frame) = frames.try_next().await?.filter(|frame| *frame != last) {
        match frame {
            Frame::Data { stream: STDOUT, data } => output.send(Channel::Stdout, data).await?,
            Frame::Data { stream: STDERR, data } => output.send(Channel::Stderr, data).await?,
            Frame::Data { stream: ERROR, data } if error.len() < MAX_ERROR_BYTES => error.extend(data),
            _ => {}
        }
    }
    Ok(String::from_utf8_lossy(&error).into())
}

struct Server(Mutex<WriteHalf<TokioIo<Upgraded>>>);

impl Server {
    async fn dial(url: &str, protocol: &str) -> io::Result<(Self, Frames)> {
        let url: Uri = url.parse().map_err(io::Error::other)?;
        let authority = url.authority().filter(|_| url.scheme_str() == Some("http"));
        let authority =
            authority.ok_or_else(|| io::Error::other("the runtime's stream server must speak plain HTTP"))?;
        let socket = TcpStream::connect(authority.as_str()).await?;
        socket.set_nodelay(true)?;
        let request = Request::post(url.path())
            .header(HOST, authority.as_str())
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, spdy::UPGRADE)
            .header(spdy::PROTOCOL_HEADER, protocol)
            .body(Empty::<Bytes>::new())
            .map_err(io::Error::other)?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
        let upgrade = async {
            let response = sender.send_request(request).await.map_err(io::Error::other)?;
            match response.status() {
                StatusCode::SWITCHING_PROTOCOLS => {
                    hyper::upgrade::on(response).await.map_err(io::Error::other)
                }
                status => Err(io::Error::other(format!("the runtime's stream server answered {status}"))),
            }
        };
        let (reader, writer) =
            tokio::io::split(TokioIo::new(with_background(upgrade, connection.with_upgrades()).await?));
        Ok((Self(writer.into()), FramedRead::new(reader, spdy::Decoder::default())))
    }

    async fn send(&self, frame: Bytes) -> io::Result<()> {
        self.0.lock().await.write_all(&frame).await
    }

    async fn copy_input(&self, stream: StreamId, input: Option<Input>) -> io::Result<()> {
        let Some(Input(mut input)) = input else { return Ok(()) };
        while let Some(data) = input.recv().await {
            self.send(spdy::data(stream, &data)).await?;
        }
        self.send(spdy::end(stream)).await
    }
}
