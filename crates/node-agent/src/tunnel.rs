//! Answers the calls that the API servers pass down the streams that the agent keeps open.

mod logs;
mod streams;

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context as _, anyhow};
use bytes::Bytes;
use flyball_api::{
    SmolStr, Uid,
    proto::{AnswerFrame, AttendRequest, Call, call::Request},
};
use flyball_client::{Backoff, Client};
use flyball_node::pod::Pod;
use futures::future::join_all;
use prost::Message;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tracing::debug;

use crate::{context::Context, usage::UsageSampler};

/// How long a call may go on once its caller has gone, to deliver the input that is on its way.
const INPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// Keeps a stream open to every API server, since a caller may have asked any.
pub async fn serve(context: Arc<Context>, nodes: Vec<SmolStr>) {
    let request = AttendRequest { nodes: nodes.iter().map(SmolStr::to_string).collect() };
    let meter = Arc::new(UsageSampler::default());
    let tunnels = context.client.api.each_server().into_iter().map(|server| Tunnel {
        context: context.clone(),
        meter: meter.clone(),
        server,
    });
    join_all(tunnels.map(|tunnel| tunnel.run(&request))).await;
}

#[derive(Clone)]
struct Tunnel {
    context: Arc<Context>,
    meter: Arc<UsageSampler>,
    server: Client,
}

impl Tunnel {
    async fn run(self, request: &AttendRequest) {
        let (mut answers, mut hang_ups, mut failures) = (JoinSet::new(), HashMap::new(), 0_u32);
        loop {
            let attended = async {
                let mut calls = self.server.nodes().attend(request.clone()).await?.into_inner();
                failures = 0;
                while let Some(Call { id, request, .. }) = calls.message().await? {
                    while let Some(Ok(answered)) = answers.try_join_next() {
                        hang_ups.remove(&answered);
                    }
                    if let Some(Request::HangUp(_)) = request {
                        hang_ups.remove(&id);
                        continue;
                    }
                    let (tunnel, hung_up) = (self.clone(), CancellationToken::new());
                    hang_ups.insert(id.clone(), hung_up.clone().drop_guard());
                    answers.spawn(async move {
                        tunnel.answer(id.clone(), request, hung_up).await;
                        id
                    });
                }
                Ok::<_, Status>(())
            };
            let ended = attended.await;
            debug!(?ended, "the tunnel is down");
            failures = failures.saturating_add(1);
            sleep(Backoff::RECONNECT.after(failures)).await;
        }
    }

    /// Ends when the caller has everything, or has gone away.
    async fn answer(&self, call_id: String, request: Option<Request>, hung_up: CancellationToken) {
        let (frames, outgoing) = mpsc::channel(2);
        let (mut inbox, caller) = streams::inbox();
        let is_connection = matches!(request, Some(Request::Connect(_)));
        // Input that nothing reads stalls the connection that it comes on, which must not be the watch's.
        let takes_input = match &request {
            Some(Request::Session(session)) => session.stdin,
            other => matches!(other, Some(Request::Connect(_) | Request::Dial(_))),
        };
        let server = if takes_input { self.server.separate() } else { self.server.clone() };

        let mut serve = pin!(async {
            let (context, mut reply) = (&self.context, Reply { call_id, frames });
            let served = match &request {
                Some(Request::Logs(request)) => logs::send(context, request, &mut reply).await,
                Some(Request::Usage(_)) => self.send_usage(&mut reply).await,
                Some(Request::Session(request)) => {
                    streams::session(context, request, caller, &mut reply).await
                }
                Some(Request::Connect(request)) => {
                    streams::connect(context, request, caller, &mut reply).await
                }
                Some(Request::Dial(request)) => streams::dial(context, request, caller, &mut reply).await,
                Some(Request::HangUp(_)) | None => Err(anyhow!("this node agent does not know the call")),
            };
            if let Err(error) = served {
                let _ =
                    reply.send(AnswerFrame { refusal: format!("{error:#}"), ..AnswerFrame::default() }).await;
            }
        });
        let mut exchange = pin!(async {
            let listen = async {
                let mut caller = server.nodes().answer(ReceiverStream::new(outgoing)).await?.into_inner();
                while let Some(frame) = caller.message().await? {
                    inbox.put(frame).await;
                }
                Ok::<_, Status>(())
            };
            tokio::select! {
                biased;
                ended = listen => debug!(?ended, "answered a call"),
                () = async { hung_up.cancelled().await; sleep(INPUT_DRAIN_TIMEOUT).await } => {}
            }
            drop(inbox);
        });
        tokio::select! {
            biased;
            () = &mut serve => exchange.await,
            () = &mut exchange => if is_connection {
                let _ = timeout(INPUT_DRAIN_TIMEOUT, serve).await;
            }
        }
    }

    async fn send_usage(&self, reply: &mut Reply) -> anyhow::Result<()> {
        let usage = self.meter.measure(&self.context).await?;
        reply.send_data(usage.encode_to_vec()).await
    }
}

struct Reply {
    /// Empty once the first frame has gone.
    call_id: String,
    frames: mpsc::Sender<AnswerFrame>,
}

impl Reply {
    async fn accept(&mut self) -> anyhow::Result<()> {
        self.send(AnswerFrame::default()).await
    }

    async fn send_data(&mut self, data: impl Into<Bytes>) -> anyhow::Result<()> {
        self.send(AnswerFrame { data: data.into(), ..AnswerFrame::default() }).await
    }

    async fn send(&mut self, frame: AnswerFrame) -> anyhow::Result<()> {
        Ok(self.frames.send(AnswerFrame { call_id: std::mem::take(&mut self.call_id), ..frame }).await?)
    }
}

/// The watch may trail the status that the caller has just read, so this asks the API server too.
async fn latest_pod(context: &Context, uid: &str) -> anyhow::Result<Arc<Pod>> {
    let pod = known_pod(context, uid)?;
    let latest = context.client.api.find::<Pod>(&pod.metadata.key()).await.ok().flatten();
    Ok(latest.filter(|latest| latest.metadata.uid == pod.metadata.uid).map_or(pod, Arc::new))
}

fn known_pod(context: &Context, uid: &str) -> anyhow::Result<Arc<Pod>> {
    context.pod(&Uid::from(uid)).context("the node does not have this pod")
}
