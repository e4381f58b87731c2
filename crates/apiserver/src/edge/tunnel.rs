//! Calls from the API server to node agents, over the streams that the agents open.
//!
//! A call leaves nothing behind, whichever side gives up and whenever it does.

mod socket;

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use flyball_api::{
    ApiError, ErrorReason, SmolStr,
    proto::{AnswerFrame, Call, CallerFrame, HangUp, call::Request},
};
use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

/// How long an agent may take to accept or refuse a call.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// The most data in one frame to an agent.
pub const MAX_FRAME_BYTES: usize = 32 << 10;

pub type Frames = BoxStream<'static, Result<AnswerFrame, ApiError>>;

#[derive(Default)]
pub struct Tunnel {
    /// By node.
    agents: Mutex<HashMap<SmolStr, mpsc::Sender<Call>>>,
    pending: Mutex<HashMap<String, PendingCall>>,
}

struct PendingCall {
    node: SmolStr,
    answered: oneshot::Sender<Answer>,
}

struct Answer {
    first: AnswerFrame,
    rest: Frames,
    input: mpsc::Sender<CallerFrame>,
}

/// A call that the agent has accepted. Dropping it ends the call.
pub struct NodeCall {
    pub input: mpsc::Sender<CallerFrame>,
    pub output: Frames,
}

impl NodeCall {
    /// Ends the output with the error that `cause` brings, ahead of any frame that is waiting.
    pub fn fail_with(&mut self, cause: oneshot::Receiver<ApiError>) {
        let output = std::mem::replace(&mut self.output, stream::empty().boxed());
        let frames = stream::try_unfold((output, cause), |(mut output, mut cause)| async move {
            let frame = tokio::select! {
                biased;
                cause = &mut cause => return Err(cause.unwrap_or_else(ApiError::internal)),
                frame = output.try_next() => frame?,
            };
            Ok(frame.map(|frame| (frame, (output, cause))))
        });
        self.output = frames.boxed();
    }
}

impl Tunnel {
    /// Makes a call that takes no input, and returns the data of the agent's answer.
    pub async fn call(
        self: &Arc<Self>,
        node: &str,
        request: Request,
    ) -> Result<impl Stream<Item = Result<Bytes, ApiError>> + use<>, ApiError> {
        let NodeCall { input, output } = self.open(node, request).await?;
        Ok(output.map_ok(move |frame| {
            let _held = &input;
            frame.data
        }))
    }

    pub async fn open(&self, node: &str, request: Request) -> Result<NodeCall, ApiError> {
        let takes_input = matches!(request, Request::Session(_) | Request::Connect(_) | Request::Dial(_));
        let unavailable = |why| {
            ApiError::new(ErrorReason::ServiceUnavailable, format_args!("the agent of node {node:?} {why}"))
        };
        let agent = self.agents.lock().get(node).cloned().ok_or_else(|| unavailable("is not connected"))?;
        let id = uuid::Uuid::new_v4().to_string();
        let (answered, answer) = oneshot::channel();
        self.pending.lock().insert(id.clone(), PendingCall { node: node.into(), answered });
        let _forget_call = OnDrop(|| drop(self.pending.lock().remove(&id)));
        let send_call = async {
            agent.send(Call { id: id.clone(), node: node.into(), request: Some(request) }).await.ok()?;
            answer.await.ok()
        };
        let answer = tokio::select! {
            biased;
            answer = tokio::time::timeout(ANSWER_TIMEOUT, send_call) => answer.ok().flatten(),
            () = agent.closed() => None,
        };
        let Answer { first, rest, input } = answer.ok_or_else(|| unavailable("does not answer"))?;
        if !first.refusal.is_empty() {
            return Err(ApiError::bad_request(first.refusal));
        }
        let (id, node) = (id.clone(), node.to_owned());
        let hang_up = OnDrop(move || {
            if takes_input {
                let request = Some(Request::HangUp(HangUp {}));
                let _ = agent.try_send(Call { id: id.clone(), node: node.clone(), request });
            }
        });
        let output = stream::iter([Ok(first)]).chain(rest).inspect(move |_| {
            let _held = &hang_up;
        });
        Ok(NodeCall { input, output: output.boxed() })
    }

    /// The calls for `nodes`. An agent that connects later takes a node over.
    pub fn attend(self: &Arc<Self>, nodes: &[String]) -> impl Stream<Item = Call> + use<> {
        let (agent, mut calls) = mpsc::channel(64);
        let nodes: Vec<SmolStr> = nodes.iter().map(Into::into).collect();
        self.agents.lock().extend(nodes.iter().map(|node| (node.clone(), agent.clone())));
        let tunnel = self.clone();
        let unregister = OnDrop(move || {
            let mut agents = tunnel.agents.lock();
            for node in &nodes {
                if agents.get(node).is_some_and(|current| current.same_channel(&agent)) {
                    agents.remove(node);
                }
            }
        });
        stream::poll_fn(move |context| {
            let _held = &unregister;
            calls.poll_recv(context)
        })
    }

    /// The node that a pending call is for, and that alone may answer it.
    pub fn node_of(&self, call_id: &str) -> Result<SmolStr, ApiError> {
        Ok(self.pending.lock().get(call_id).ok_or_else(unknown_call)?.node.clone())
    }

    /// Hands the frames to the caller that the first one names. Returns that caller's input, which ends when it
    /// has gone.
    pub fn answer(&self, first: AnswerFrame, rest: Frames) -> Result<ReceiverStream<CallerFrame>, ApiError> {
        let call = self.pending.lock().remove(&first.call_id).ok_or_else(unknown_call)?;
        let (input, received) = mpsc::channel(2);
        drop(call.answered.send(Answer { first, rest, input }));
        Ok(ReceiverStream::new(received))
    }
}

fn unknown_call() -> ApiError {
    ApiError::new(ErrorReason::NotFound, "nobody is waiting for this answer")
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
