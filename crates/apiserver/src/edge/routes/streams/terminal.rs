//! A program's standard streams, for `exec` and `attach`.

use std::{collections::BTreeMap, io, time::Duration};

use bytes::{Buf, Bytes};
use flyball_api::{
    ApiError,
    ErrorReason::{Forbidden, ServiceUnavailable, Unauthorized},
    proto::{CallerFrame, SessionRequest, TerminalSize},
};
use flyball_spdy::{self as spdy, Frame, StreamId};
use futures::{Stream, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::timeout};

use super::{ClientStream, client::Outgoing, end_input, on_channel, send_input};
use crate::edge::tunnel::{Frames, NodeCall};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
/// Its message names the channel that the client closes.
const CLOSE: u8 = 255;
/// What SPDY's clients call the channels, in order.
const STREAM_TYPES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
/// How long a SPDY client has to open its streams.
const OPEN_STREAMS_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESIZE_BYTES: usize = 1024;

/// How a client is told of the program's end.
#[derive(Clone, Copy)]
pub enum StatusForm {
    Json,
    /// In version 1 of the protocol. Success is silent.
    FailureMessage,
}

/// The channel protocol. Its versions differ in the status, and in that 5 can close stdin.
pub async fn over_channels(
    upgraded: &mut ClientStream,
    NodeCall { input, output }: NodeCall,
    form: StatusForm,
) -> io::Result<()> {
    let ClientStream { incoming, outgoing } = upgraded;
    let receive = async {
        let mut client_input = ClientInput::new(&input);
        while let Some(mut message) = incoming.try_next().await? {
            match message.try_get_u8() {
                Ok(CLOSE) if message[..] == [STDIN] => end_input(&input).await,
                Ok(channel) => client_input.handle(channel, message).await?,
                Err(_) => {}
            }
        }
        Ok(())
    };
    // Clients take a first, empty message as the sign that the channels are open.
    let _ = outgoing.send(on_channel(STDOUT, &[])).await;
    tokio::select! {
        ended = receive => ended,
        () = send_output(output, outgoing, form, on_channel) => Ok(()),
        () = outgoing.closed() => Ok(()),
    }
}

/// One stream for each channel.
pub async fn over_spdy(
    upgraded: &mut ClientStream,
    NodeCall { input, output }: NodeCall,
    request: &SessionRequest,
) -> io::Result<()> {
    let outgoing = upgraded.outgoing.clone();
    let mut frames = upgraded.frames();
    let streams = timeout(OPEN_STREAMS_TIMEOUT, accept_streams(&mut frames, &outgoing, request)).await??;
    let receive = async {
        let mut client_input = ClientInput::new(&input);
        let channel = |stream| streams.iter().find_map(|(&channel, &id)| (id == stream).then_some(channel));
        while let Some(frame) = frames.try_next().await? {
            match frame {
                Frame::Data { stream, data } => {
                    client_input.handle(channel(stream).unwrap_or(CLOSE), data).await?
                }
                Frame::End { stream } if channel(stream) == Some(STDIN) => end_input(&input).await,
                Frame::Reset { stream } if channel(stream) == Some(STATUS) => break,
                _ => {}
            }
        }
        Ok(())
    };
    let send = async {
        let wrap =
            |channel, data: &[u8]| streams.get(&channel).map(|&id| spdy::data(id, data)).unwrap_or_default();
        send_output(output, &outgoing, StatusForm::Json, wrap).await;
        for &stream in streams.values() {
            let _ = outgoing.send(spdy::end(stream)).await;
        }
    };
    tokio::select! {
        ended = receive => ended,
        () = send => Ok(()),
        () = outgoing.closed() => Ok(()),
    }
}

/// Returns the stream of each channel.
async fn accept_streams(
    frames: &mut (impl Stream<Item = io::Result<Frame>> + Unpin),
    outgoing: &Outgoing,
    request: &SessionRequest,
) -> io::Result<BTreeMap<u8, StreamId>> {
    let expected = [request.stdin, request.stdout, request.stderr, true, request.tty];
    let (mut encoder, mut streams) = (spdy::Encoder::default(), BTreeMap::new());
    while (0..).zip(expected).any(|(channel, is_expected)| is_expected && !streams.contains_key(&channel)) {
        let frame = frames.try_next().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let Frame::Open { stream, headers } = frame else { continue };
        let channel = (0..).zip(STREAM_TYPES).find(|&(_, name)| name == headers.get("streamtype"));
        let (channel, _) = channel.ok_or_else(|| io::Error::other("a stream has an unknown type"))?;
        streams.insert(channel, stream);
        let _ = outgoing.send(encoder.accept(stream)).await;
    }
    Ok(streams)
}

/// Sends the program's output, and then how it ended.
async fn send_output(
    mut output: Frames,
    outgoing: &Outgoing,
    form: StatusForm,
    wrap: impl Fn(u8, &[u8]) -> Bytes,
) {
    let send = |channel, data: &[u8]| outgoing.send(wrap(channel, data));
    let status = loop {
        let frame = match output.try_next().await {
            Ok(Some(frame)) => frame,
            Err(error) if matches!(error.reason, Unauthorized | Forbidden | ServiceUnavailable) => {
                break error.to_status();
            }
            _ => break ApiError::internal("the connection to the pod's node was lost").to_status(),
        };
        if !frame.data.is_empty()
            && send(if frame.is_stderr { STDERR } else { STDOUT }, &frame.data).await.is_err()
        {
            return;
        }
        match frame.exit_code {
            Some(code) => break exit_status(code),
            None if frame.refusal.is_empty() => {}
            None => break ApiError::internal(frame.refusal).to_status(),
        }
    };
    let status = match form {
        StatusForm::Json => Some(status.to_string()),
        StatusForm::FailureMessage => status["message"].as_str().map(String::from),
    };
    if let Some(status) = status {
        let _ = send(STATUS, status.as_bytes()).await;
    }
}

fn exit_status(code: i32) -> Value {
    if code == 0 {
        return json!({"metadata": {}, "status": "Success"});
    }
    json!({
        "metadata": {},
        "status": "Failure",
        "message": format!("command terminated with non-zero exit code: {code}"),
        "reason": "NonZeroExitCode",
        "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
    })
}

/// Passes on what the client types, and the sizes of its terminal.
struct ClientInput<'a> {
    input: &'a mpsc::Sender<CallerFrame>,
    /// Sizes are JSON objects, which may arrive in pieces.
    unread: Vec<u8>,
}

#[derive(Deserialize)]
struct Size {
    #[serde(alias = "Width")]
    width: u16,
    #[serde(alias = "Height")]
    height: u16,
}

impl<'a> ClientInput<'a> {
    fn new(input: &'a mpsc::Sender<CallerFrame>) -> Self {
        Self { input, unread: Vec::new() }
    }

    async fn handle(&mut self, channel: u8, data: Bytes) -> io::Result<()> {
        if channel == STDIN {
            send_input(self.input, data).await;
        } else if channel == RESIZE
            && let Some(Size { width, height }) = self.latest_size(&data)?
        {
            let resize = Some(TerminalSize { columns: width.into(), rows: height.into() });
            let _ = self.input.send(CallerFrame { resize, ..CallerFrame::default() }).await;
        }
        Ok(())
    }

    fn latest_size(&mut self, data: &[u8]) -> io::Result<Option<Size>> {
        self.unread.extend(data);
        let mut sizes = serde_json::Deserializer::from_slice(&self.unread).into_iter();
        let latest = sizes.by_ref().map_while(Result::ok).last();
        let read = sizes.byte_offset();
        self.unread.drain(..read);
        if self.unread.len() > MAX_RESIZE_BYTES {
            return Err(io::Error::other("the client sends no terminal sizes that can be read"));
        }
        Ok(latest)
    }
}
