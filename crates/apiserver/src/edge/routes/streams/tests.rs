use std::{pin::pin, sync::Arc, time::Duration};

use flyball_api::proto::{AnswerFrame, Call, ConnectRequest, SessionRequest, TerminalSize, call::Request};
use flyball_spdy::{self as spdy, Frame};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use serde_json::Value;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use super::{forward::Destination, terminal::StatusForm, *};
use crate::edge::tunnel::Tunnel;

/// An agent's end of one call.
struct AgentCall {
    request: Request,
    frames: mpsc::Sender<AnswerFrame>,
    input: BoxStream<'static, CallerFrame>,
}

impl AgentCall {
    async fn accept(tunnel: &Tunnel, calls: &mut (impl Stream<Item = Call> + Unpin)) -> Self {
        let (call, (frames, sent)) = (calls.next().await.unwrap(), mpsc::channel(4));
        let first = AnswerFrame { call_id: call.id, ..AnswerFrame::default() };
        let input = tunnel.answer(first, ReceiverStream::new(sent).map(Ok).boxed()).unwrap();
        Self { request: call.request.unwrap(), frames, input: input.boxed() }
    }

    async fn send(&self, frame: AnswerFrame) {
        self.frames.send(frame).await.unwrap();
    }
}

struct Client {
    sent: mpsc::Sender<Bytes>,
    received: mpsc::Receiver<Bytes>,
}

impl Client {
    fn connect() -> (Self, ClientStream) {
        let ((sent, incoming), (outgoing, received)) = (mpsc::channel(1), mpsc::channel(16));
        (
            Self { sent, received },
            ClientStream { incoming: ReceiverStream::new(incoming).map(Ok).boxed(), outgoing },
        )
    }

    async fn send(&self, message: &[u8]) {
        self.sent.send(Bytes::copy_from_slice(message)).await.unwrap();
    }

    async fn next(&mut self) -> Bytes {
        self.received.recv().await.unwrap()
    }
}

async fn session() -> (Client, AgentCall, impl Stream<Item = Call>) {
    let tunnel = Arc::<Tunnel>::default();
    let mut calls = tunnel.attend(&["a".into()]).boxed();
    let open = tunnel.open("a", Request::Session(SessionRequest::default()));
    let (call, agent) = tokio::join!(open, AgentCall::accept(&tunnel, &mut calls));
    let (mut client, mut upgraded) = Client::connect();
    tokio::spawn(
        async move { terminal::over_channels(&mut upgraded, call.unwrap(), StatusForm::Json).await },
    );
    assert_eq!(client.next().await, "\x01");
    (client, agent, calls)
}

fn pod(tunnel: &Arc<Tunnel>) -> Destination {
    Destination { tunnel: tunnel.clone(), node: "a".into(), pod_uid: "u".into() }
}

#[tokio::test]
async fn channels_carry_a_session() {
    let (mut client, mut agent, _calls) = session().await;
    for message in
        [&b""[..], b"\x09odd", b"\x00keys", b"\x04{\"Width\":80,", b"\x04\"Height\":24}", b"\xff\x00"]
    {
        client.send(message).await;
    }
    assert_eq!(agent.input.next().await.unwrap().data, "keys");
    assert_eq!(agent.input.next().await.unwrap().resize, Some(TerminalSize { columns: 80, rows: 24 }));
    assert!(agent.input.next().await.unwrap().ends_input);

    agent.send(AnswerFrame { data: "oops".into(), is_stderr: true, ..AnswerFrame::default() }).await;
    agent.send(AnswerFrame { exit_code: Some(3), ..AnswerFrame::default() }).await;
    assert_eq!(client.next().await, "\x02oops");
    let status: Value = serde_json::from_slice(&client.next().await[1..]).unwrap();
    assert_eq!(status["details"]["causes"][0]["message"], "3");
}

#[tokio::test]
async fn a_lost_agent_is_no_success() {
    let (mut client, agent, _calls) = session().await;
    drop(agent);
    let status: Value = serde_json::from_slice(&client.next().await[1..]).unwrap();
    assert_eq!(status["status"], "Failure");
}

#[tokio::test(start_paused = true)]
async fn unread_input_holds_the_client_up_but_not_its_departure() {
    let (client, _agent, calls) = session().await;
    let flood = async {
        for _ in 0..32 {
            client.send(&[0; MAX_FRAME_BYTES]).await;
        }
    };
    timeout(Duration::from_secs(1), flood).await.unwrap_err();
    drop(client);
    assert!(matches!(pin!(calls).next().await.unwrap().request, Some(Request::HangUp(_))));
}

#[tokio::test]
async fn channels_carry_ports() {
    let tunnel = Arc::<Tunnel>::default();
    let mut calls = tunnel.attend(&["a".into()]).boxed();
    let ((mut client, mut upgraded), pod) = (Client::connect(), pod(&tunnel));
    tokio::spawn(async move { forward::over_channels(&mut upgraded, pod, &[258.try_into().unwrap()]).await });
    assert_eq!([client.next().await, client.next().await], ["\x00\x02\x01", "\x01\x02\x01"]);

    let mut agent = AgentCall::accept(&tunnel, &mut calls).await;
    assert_eq!(agent.request, Request::Connect(ConnectRequest { pod_uid: "u".into(), port: 258 }));
    client.send(b"\x00ping").await;
    assert_eq!(agent.input.next().await.unwrap().data, "ping");
    agent.send(AnswerFrame { data: "pong".into(), ..AnswerFrame::default() }).await;
    agent.send(AnswerFrame { refusal: "gone".into(), ..AnswerFrame::default() }).await;
    assert_eq!(client.next().await, "\x00pong");
    assert_eq!(client.next().await, "\x01error forwarding port 258 to pod u: gone");
}

#[tokio::test]
async fn spdy_streams_need_a_port_and_a_partner() {
    let ((client, mut upgraded), mut encoder) = (Client::connect(), spdy::Encoder::default());
    tokio::spawn(async move { forward::over_spdy(&mut upgraded, pod(&Arc::default())).await });
    for (stream, kind, port) in [(1, "error", "0"), (3, "data", "80"), (5, "error", "80"), (7, "data", "80")]
    {
        client.send(&encoder.open(stream, &[("streamtype", kind), ("port", port), ("requestid", "1")])).await;
    }
    let incoming = ReceiverStream::new(client.received).map(Ok).boxed();
    let frames: Vec<_> =
        ClientStream { incoming, outgoing: client.sent }.frames().take(5).try_collect().await.unwrap();
    let data = r#"error forwarding port 80 to pod u: the agent of node "a" is not connected"#.into();
    assert_eq!(
        frames,
        [
            Frame::Reset { stream: 1 },
            Frame::Reset { stream: 3 },
            Frame::Data { stream: 5, data },
            Frame::End { stream: 5 },
            Frame::End { stream: 7 }
        ]
    );
}
