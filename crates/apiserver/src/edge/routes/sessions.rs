//! `pods/exec`, `attach` and `portforward`, up to the upgrade of the connection.

use std::{io, num::NonZeroU16, pin::pin, sync::Arc, time::Duration};

use flyball_api::{
    ApiError, ErrorReason,
    proto::{SessionRequest, call::Request},
};
use flyball_kinds::Edit;
use futures::FutureExt;
use serde_json::json;
use tokio::{sync::oneshot, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use super::{
    Handle,
    pod::Pod,
    streams::{
        ClientStream, Upgrade,
        forward::{self, Destination, MAX_PORTS},
        terminal::{self, StatusForm},
    },
};
use crate::{
    Api, Target, User,
    edge::{
        head::{Head, Query},
        reply::{Interruption, Reply, Session},
        request::{Operation, Verb, no_such_method},
        tunnel::{NodeCall, Tunnel},
    },
    registry::no_such_resource,
};

const CHANNELS_V1: &str = "channel.k8s.io";
const CHANNELS_V4: &str = "v4.channel.k8s.io";
const CHANNELS_V5: &str = "v5.channel.k8s.io";
const PORTS: &str = "portforward.k8s.io";
const PORTS_IN_WEBSOCKET: &str = "SPDY/3.1+portforward.k8s.io";
/// How long an interrupted session waits for room to tell its client why.
const LAST_STATUS_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Sessions {
    pub api: Api,
    pub tunnel: Arc<Tunnel>,
    pub stopping: CancellationToken,
}

/// What is relayed over the upgraded connection, and in which protocol.
enum Relay {
    ChannelTerminal(NodeCall, StatusForm),
    SpdyTerminal(NodeCall, SessionRequest),
    ChannelPorts(Destination, Vec<NonZeroU16>),
    SpdyPorts(Destination),
}

#[tonic::async_trait]
impl Handle for Sessions {
    fn check_path(&self, verb: &Verb, _: &Target) -> Result<(), ApiError> {
        if matches!(verb, Verb::Get | Verb::Create) { Ok(()) } else { Err(no_such_method()) }
    }

    /// A client whose WebSocket is refused tries SPDY, and shows that refusal. So the protocol is checked
    /// after the request, and both get the same answer.
    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let Operation::Http { mut head, .. } = operation else { return Err(no_such_method()) };
        let target = head.target.clone().ok_or_else(no_such_resource)?;
        let pod = Pod::find(self.api.cache(), &target.key)?;
        let (node, pod_uid) = (pod.node()?, pod.uid.clone());

        self.ask_webhooks(&user, &target, &head.query).await?;

        let (upgrade, relay) = if target.subresource == "portforward" {
            let pod = Destination { tunnel: self.tunnel.clone(), node: node.into(), pod_uid };
            let upgrade = choose_protocol(&mut head, &[PORTS_IN_WEBSOCKET, CHANNELS_V4], PORTS).await?;
            match upgrade.protocol() {
                Some(CHANNELS_V4) => (upgrade, Relay::ChannelPorts(pod, ports(&head.query)?)),
                _ => (upgrade, Relay::SpdyPorts(pod)),
            }
        } else {
            let container = pod.container(head.query.text("container"))?;
            let request = session_request(&head.query, pod_uid, container, target.subresource == "exec")?;
            let upgrade =
                choose_protocol(&mut head, &[CHANNELS_V5, CHANNELS_V4, CHANNELS_V1], CHANNELS_V4).await?;
            let call = self.tunnel.open(node, Request::Session(request.clone())).await?;
            match upgrade {
                Upgrade::WebSocket(_) if upgrade.protocol() == Some(CHANNELS_V1) => {
                    (upgrade, Relay::ChannelTerminal(call, StatusForm::FailureMessage))
                }
                Upgrade::WebSocket(_) => (upgrade, Relay::ChannelTerminal(call, StatusForm::Json)),
                Upgrade::Spdy(..) => (upgrade, Relay::SpdyTerminal(call, request)),
            }
        };
        info!(user = ?user.name, pod = %target.key, stream = %target.subresource, "opened a stream");
        let ((response, upgraded), stopping) = (upgrade.accept(), self.stopping.clone());
        let run = move |interruption: Interruption| {
            async move {
                let Some(mut upgraded) = upgraded.await else { return };
                let stopped = || ApiError::new(ErrorReason::ServiceUnavailable, "the API server is stopping");
                let interruption =
                    async { stopping.run_until_cancelled(interruption).await.unwrap_or_else(stopped) };
                if let Err(error) = relay.run_until(&mut upgraded, interruption).await {
                    debug!(%error, "a stream broke");
                }
                upgraded.close().await;
            }
            .boxed()
        };
        Ok(Reply::Upgrade(response, Session::new(run)))
    }
}

impl Sessions {
    async fn ask_webhooks(&self, user: &User, target: &Target, query: &Query) -> Result<(), ApiError> {
        let mut options = match target.subresource.as_str() {
            "portforward" => json!({"kind": "PodPortForwardOptions", "ports": ports(query).ok()}),
            "exec" => {
                json!({"kind": "PodExecOptions", "command": query.all("command").collect::<Vec<_>>()})
            }
            _ => json!({"kind": "PodAttachOptions"}),
        };
        options.set("apiVersion", "v1").set("container", query.all("container").next());
        for flag in ["stdin", "stdout", "stderr", "tty"] {
            options.set(flag, query.flag(flag).then_some(true));
        }
        self.api.admit_connect(user, target, &mut options).await
    }
}

fn session_request(
    query: &Query,
    pod_uid: String,
    container: &str,
    is_exec: bool,
) -> Result<SessionRequest, ApiError> {
    let [stdin, stdout, stderr, tty] = ["stdin", "stdout", "stderr", "tty"].map(|name| query.flag(name));
    // A terminal has one output.
    let stderr = stderr && !tty;
    let command: Vec<_> = query.all("command").filter(|_| is_exec).map(String::from).collect();
    if is_exec && command.is_empty() {
        return Err(ApiError::bad_request("exec needs a command"));
    }
    if !(stdin || stdout || stderr) {
        return Err(ApiError::bad_request("at least one of stdin, stdout and stderr is needed"));
    }
    Ok(SessionRequest { pod_uid, container: container.into(), command, stdin, stdout, stderr, tty })
}

fn ports(query: &Query) -> Result<Vec<NonZeroU16>, ApiError> {
    let ports: Result<Vec<_>, _> =
        query.all("ports").flat_map(|list| list.split(',')).map(str::parse).collect();
    ports.ok().filter(|ports| (1..=MAX_PORTS).contains(&ports.len())).ok_or_else(|| {
        ApiError::bad_request(format_args!("the parameter ports needs 1 to {MAX_PORTS} port numbers"))
    })
}

/// The first of `in_websocket` that the client offers, or else `in_spdy`.
async fn choose_protocol(
    head: &mut Head,
    in_websocket: &[&'static str],
    in_spdy: &'static str,
) -> Result<Upgrade, ApiError> {
    let upgrade = match Upgrade::to_spdy(head, in_spdy) {
        None => Upgrade::to_websocket(head, in_websocket).await.filter(|socket| socket.protocol().is_some()),
        spdy => spdy,
    };
    upgrade.ok_or_else(|| {
        let in_websocket = in_websocket.join(" or ");
        ApiError::bad_request(format_args!(
            "Upgrade request required: over HTTP/1.1, to a WebSocket with {in_websocket}, or to SPDY/3.1 with {in_spdy}"
        ))
    })
}

impl Relay {
    /// A session's client is told of the interruption, since kubectl takes a silent end for success.
    async fn run_until(
        mut self,
        upgraded: &mut ClientStream,
        interruption: impl Future<Output = ApiError>,
    ) -> io::Result<()> {
        let (report, reported) = oneshot::channel();
        match &mut self {
            Self::ChannelTerminal(call, _) | Self::SpdyTerminal(call, _) => call.fail_with(reported),
            Self::ChannelPorts(..) | Self::SpdyPorts(_) => drop(reported),
        }
        let mut running = pin!(self.run(upgraded));
        let cause = tokio::select! {
            biased;
            cause = interruption => cause,
            outcome = &mut running => return outcome,
        };
        info!(%cause, "ended a stream");
        match report.send(cause) {
            Ok(()) => timeout(LAST_STATUS_TIMEOUT, running).await?,
            Err(_) => Ok(()),
        }
    }

    async fn run(self, upgraded: &mut ClientStream) -> io::Result<()> {
        match self {
            Self::ChannelTerminal(call, form) => terminal::over_channels(upgraded, call, form).await,
            Self::SpdyTerminal(call, request) => terminal::over_spdy(upgraded, call, &request).await,
            Self::ChannelPorts(pod, ports) => forward::over_channels(upgraded, pod, &ports).await,
            Self::SpdyPorts(pod) => forward::over_spdy(upgraded, pod).await,
        }
    }
}
