//! Joins a caller to a command, to a container's own program or to a port of a pod or of the node.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Context as _, bail, ensure};
use bytes::Bytes;
use flyball_api::proto::{self, AnswerFrame, CallerFrame, ConnectRequest, DialRequest, SessionRequest};
use flyball_node::pod::State;
use flyball_runtime::{
    RunId,
    streams::{Channel, Input, Output, Streams, TerminalSize, TerminalSizes, relay_socket},
};
use tokio::{
    net::TcpStream,
    sync::{mpsc, watch},
    time::timeout,
};

use super::{Reply, known_pod, latest_pod};
use crate::context::Context;

/// How long a command waits for the size of its terminal, which a client sends first if at all.
const TERMINAL_SIZE_TIMEOUT: Duration = Duration::from_millis(300);
/// Half of what the API server waits for an answer, so that its caller learns the cause.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a caller's frames go.
pub struct Inbox {
    /// Unset after the end of the input.
    data: Option<mpsc::Sender<Bytes>>,
    size: watch::Sender<TerminalSize>,
}

pub struct CallerInput {
    input: Input,
    sizes: TerminalSizes,
}

pub fn inbox() -> (Inbox, CallerInput) {
    let ((data, input), (size, sizes)) = (mpsc::channel(2), watch::channel(TerminalSize::default()));
    (Inbox { data: Some(data), size }, CallerInput { input: Input(input), sizes: TerminalSizes(sizes) })
}

impl Inbox {
    pub async fn put(&mut self, frame: CallerFrame) {
        if let Some(proto::TerminalSize { columns, rows }) = frame.resize {
            let [columns, rows] = [columns, rows].map(|count| count.try_into().unwrap_or(u16::MAX));
            self.size.send_replace(TerminalSize { columns, rows });
        }
        if let Some(data) = self.data.as_ref().filter(|_| !frame.data.is_empty()) {
            let _ = data.send(frame.data).await;
        }
        if frame.ends_input {
            self.data = None;
        }
    }
}

pub async fn session(
    context: &Context,
    request: &SessionRequest,
    caller: CallerInput,
    reply: &mut Reply,
) -> anyhow::Result<()> {
    let runtime = &context.runtime;
    let (pod, name) = (latest_pod(context, &request.pod_uid).await?, &request.container);
    let status = pod.status.container(name).filter(|status| matches!(status.state, State::Running { .. }));
    let found = status.zip(pod.containers().find(|container| container.name == name));
    let Some((status, container)) = found else {
        bail!("container {name:?} in pod {:?} is not running", pod.metadata.name)
    };
    let run = RunId {
        pod: pod.metadata.uid.clone(),
        container: status.name.clone(),
        attempt: status.restart_count,
    };
    reply.accept().await?;

    let is_attach = request.command.is_empty();
    let input = Some(caller.input).filter(|_| request.stdin && (container.stdin || !is_attach));
    let sizes = Some(caller.sizes).filter(|_| if is_attach { container.tty } else { request.tty });
    let (output, outputs) = mpsc::channel(1);
    let streams = Streams { input, output: Output(output), sizes };
    let session = async {
        if is_attach {
            return runtime.attach(&run, streams).await.map(|()| 0);
        }
        if let Some(mut sizes) = streams.sizes.as_ref().map(|sizes| sizes.0.clone()) {
            let _ = timeout(TERMINAL_SIZE_TIMEOUT, sizes.changed()).await;
        }
        runtime.run_command(&run, &request.command, streams).await
    };
    let is_wanted = |channel| if channel == Channel::Stderr { request.stderr } else { request.stdout };
    let code = relay(session, outputs, is_wanted, reply).await?;
    reply.send(AnswerFrame { exit_code: Some(code), ..AnswerFrame::default() }).await
}

pub async fn connect(
    context: &Context,
    request: &ConnectRequest,
    caller: CallerInput,
    reply: &mut Reply,
) -> anyhow::Result<()> {
    let port = port(request.port)?;
    let pod = known_pod(context, &request.pod_uid)?;
    reply.accept().await?;
    let (output, outputs) = mpsc::channel(1);
    let connection = context.runtime.connect(&pod.metadata.uid, port, caller.input, Output(output));
    relay(connection, outputs, |_| true, reply).await
}

pub async fn dial(
    context: &Context,
    request: &DialRequest,
    caller: CallerInput,
    reply: &mut Reply,
) -> anyhow::Result<()> {
    let machine = context.runtime.machine();
    ensure!(machine.runs_programs(), "the node is simulated, so nothing listens on it");
    let host = match request.pod_uid.as_str() {
        "" => machine.address,
        uid => context.pod_address(&uid.into()).await.context("the pod is not running")?,
    };
    let address = SocketAddr::new(host, port(request.port)?);
    let socket = timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await;
    let socket = socket.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    let socket = socket.with_context(|| format!("cannot connect to {address}"))?;
    reply.accept().await?;
    let (output, outputs) = mpsc::channel(1);
    relay(relay_socket(socket, caller.input, Output(output)), outputs, |_| true, reply).await
}

fn port(number: u32) -> anyhow::Result<u16> {
    number.try_into().ok().filter(|&port| port > 0).context("that is no port")
}

/// Returns what `session` does, once all its output has been sent.
async fn relay<T>(
    session: impl Future<Output = io::Result<T>>,
    mut outputs: mpsc::Receiver<(Channel, Bytes)>,
    is_wanted: impl Fn(Channel) -> bool,
    reply: &mut Reply,
) -> anyhow::Result<T> {
    let send = async {
        while let Some((channel, data)) = outputs.recv().await {
            if is_wanted(channel) {
                let is_stderr = channel == Channel::Stderr;
                reply.send(AnswerFrame { data, is_stderr, ..AnswerFrame::default() }).await?;
            }
        }
        anyhow::Ok(())
    };
    let (outcome, ()) = tokio::try_join!(async { Ok(session.await) }, send)?;
    Ok(outcome?)
}
