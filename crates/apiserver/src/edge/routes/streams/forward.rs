//! TCP connections to a pod's ports, many over one client stream.

use std::{collections::HashMap, io, num::NonZeroU16, sync::Arc};

use bytes::{Buf, Bytes};
use flyball_api::proto::{CallerFrame, ConnectRequest, call::Request};
use flyball_spdy::{self as spdy, Frame, Headers, StreamId};
use futures::{TryStreamExt, future::join_all};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{ClientStream, client::Outgoing, end_input, on_channel, send_input};
use crate::edge::tunnel::{NodeCall, Tunnel};

/// Each port takes two of the 255 channels.
pub const MAX_PORTS: usize = 127;
/// At one time, over one client stream.
const MAX_CONNECTIONS: usize = 1000;
const MAX_REQUEST_ID_BYTES: usize = 64;

#[derive(Clone)]
pub struct Destination {
    pub tunnel: Arc<Tunnel>,
    pub node: String,
    pub pod_uid: String,
}

/// One connection to each port, on channels 2N for its data and 2N+1 for its error.
pub async fn over_channels(
    upgraded: &mut ClientStream,
    pod: Destination,
    ports: &[NonZeroU16],
) -> io::Result<()> {
    let ClientStream { incoming, outgoing } = upgraded;
    let (outgoing, pod) = (&*outgoing, &pod);
    let (inputs, queues): (Vec<_>, Vec<_>) = ports.iter().map(|_| mpsc::channel(1)).unzip();
    let connections = ports.iter().zip(queues).enumerate().map(|(index, (&port, queue))| async move {
        let (data, error) = (2 * index as u8, 2 * index as u8 + 1);
        for channel in [data, error] {
            let _ = outgoing.send(on_channel(channel, &port.get().to_le_bytes())).await;
        }
        if let Err(why) = pod.connect(port, queue, outgoing, |bytes| on_channel(data, bytes)).await {
            let _ = outgoing.send(on_channel(error, why.as_bytes())).await;
        }
    });
    let connections = join_all(connections.collect::<Vec<_>>());
    let receive = async move {
        while let Some(mut message) = incoming.try_next().await? {
            let channel = message.try_get_u8().ok().filter(|channel| channel % 2 == 0);
            if let Some(input) = channel.and_then(|channel| inputs.get(usize::from(channel / 2))) {
                send_input(input, message).await;
            }
        }
        // The connections end once they have delivered what they were given.
        drop(inputs);
        std::future::pending().await
    };
    tokio::select! {
        failure = receive => failure,
        _ = connections => Ok(()),
        () = outgoing.closed() => Ok(()),
    }
}

/// The client opens two streams for each connection: one for its error, and then one for its data.
pub async fn over_spdy(upgraded: &mut ClientStream, pod: Destination) -> io::Result<()> {
    let outgoing = upgraded.outgoing.clone();
    let mut frames = upgraded.frames();
    let mut forwarder = Forwarder {
        pod,
        outgoing: outgoing.clone(),
        encoder: spdy::Encoder::default(),
        unpaired: HashMap::new(),
        connections: HashMap::new(),
        tasks: JoinSet::new(),
    };
    let receive = async {
        while let Some(frame) = frames.try_next().await? {
            forwarder.handle(frame).await;
        }
        Ok(())
    };
    tokio::select! {
        ended = receive => ended,
        () = outgoing.closed() => Ok(()),
    }
}

struct Forwarder {
    pod: Destination,
    outgoing: Outgoing,
    encoder: spdy::Encoder,
    /// The error streams whose data streams are yet to come, by request id.
    unpaired: HashMap<String, StreamId>,
    /// By data stream. Removing one ends it.
    connections: HashMap<StreamId, (mpsc::Sender<CallerFrame>, DropGuard)>,
    /// Each returns its data stream.
    tasks: JoinSet<StreamId>,
}

impl Forwarder {
    async fn handle(&mut self, frame: Frame) {
        while let Some(Ok(ended)) = self.tasks.try_join_next() {
            self.connections.remove(&ended);
        }
        match frame {
            Frame::Open { stream, headers } => self.open(stream, &headers).await,
            Frame::Data { stream, data } => {
                if let Some((input, _)) = self.connections.get(&stream) {
                    send_input(input, data).await;
                }
            }
            Frame::End { stream } => {
                if let Some((input, _)) = self.connections.get(&stream) {
                    end_input(input).await;
                }
            }
            Frame::Reset { stream } => {
                self.connections.remove(&stream);
                self.unpaired.retain(|_, error| *error != stream);
            }
            Frame::Ping { .. } => {}
        }
    }

    async fn open(&mut self, stream: StreamId, headers: &Headers) {
        let request = headers.get("requestid");
        let has_room = self.unpaired.len() + self.tasks.len() < MAX_CONNECTIONS;
        match (headers.get("streamtype"), headers.get("port").parse(), self.unpaired.remove(request)) {
            ("error", Ok(_), None) if has_room && request.len() <= MAX_REQUEST_ID_BYTES => {
                self.unpaired.insert(request.into(), stream);
                let _ = self.outgoing.send(self.encoder.accept(stream)).await;
            }
            ("data", Ok(port), Some(error)) => {
                let _ = self.outgoing.send(self.encoder.accept(stream)).await;
                self.connect(port, stream, error);
            }
            _ => drop(self.outgoing.send(spdy::refuse(stream)).await),
        }
    }

    fn connect(&mut self, port: NonZeroU16, data: StreamId, error: StreamId) {
        let ((input, queue), reset) = (mpsc::channel(4), CancellationToken::new());
        self.connections.insert(data, (input, reset.clone().drop_guard()));
        let (pod, outgoing) = (self.pod.clone(), self.outgoing.clone());
        self.tasks.spawn(async move {
            let connection = pod.connect(port, queue, &outgoing, |bytes| spdy::data(data, bytes));
            let failure = reset.run_until_cancelled(connection).await.and_then(Result::err);
            let failure = spdy::data(error, failure.unwrap_or_default().as_bytes());
            let _ = outgoing.send([failure, spdy::end(error), spdy::end(data)].concat().into()).await;
            data
        });
    }
}

impl Destination {
    /// Returns when the pod has closed the connection, or `queue` is closed and empty.
    async fn connect(
        &self,
        port: NonZeroU16,
        mut queue: mpsc::Receiver<CallerFrame>,
        outgoing: &Outgoing,
        wrap: impl Fn(&[u8]) -> Bytes,
    ) -> Result<(), String> {
        let failed = |why: &str| format!("error forwarding port {port} to pod {}: {why}", self.pod_uid);
        let request =
            Request::Connect(ConnectRequest { pod_uid: self.pod_uid.clone(), port: port.get().into() });
        let call = self.tunnel.open(&self.node, request).await;
        let NodeCall { input, mut output } = call.map_err(|error| failed(&error.message))?;
        let upload = async {
            while let Some(frame) = queue.recv().await {
                let _ = input.send(frame).await;
            }
        };
        let download = async {
            while let Some(frame) = output.try_next().await.map_err(|error| failed(&error.message))? {
                if !frame.refusal.is_empty() {
                    return Err(failed(&frame.refusal));
                }
                if !frame.data.is_empty() && outgoing.send(wrap(&frame.data)).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        tokio::select! {
            () = upload => Ok(()),
            ended = download => ended,
        }
    }
}
