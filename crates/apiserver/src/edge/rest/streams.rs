//! `pods/exec`, `attach` and `portforward`, up to the upgrade of the connection.
//!
//! Each needs the verb `create` whatever its method. A WebSocket begins with a GET, and the right to
//! read must not give a shell.

use std::{io, num::NonZeroU16, pin::pin, time::Duration};

use axum::{
    extract::{FromRequestParts, WebSocketUpgrade},
    response::{IntoResponse, Response},
};
use flyball_api::{
    ApiError, ErrorReason,
    proto::{SessionRequest, call::Request},
};
use flyball_kinds::Edit;
use flyball_spdy as spdy;
use http::{
    HeaderValue, StatusCode,
    header::{CONNECTION, UPGRADE},
    request::Parts,
};
use hyper::upgrade::OnUpgrade;
use serde_json::json;
use tokio::{sync::oneshot, time::timeout};
use tracing::{debug, info};

use super::{Call, Route, Verb, logs::container, no_such_method};
use crate::edge::{
    StreamGuard,
    streams::{
        Link,
        forward::{self, Destination, MOST_PORTS},
        session,
    },
    tunnel::Line,
};
use crate::{Target, webhook};

const CHANNELS_V4: &str = "v4.channel.k8s.io";
const CHANNELS_V5: &str = "v5.channel.k8s.io";
const PORTS: &str = "portforward.k8s.io";
const PORTS_IN_WEBSOCKET: &str = "SPDY/3.1+portforward.k8s.io";
const MESSAGE_BYTES: usize = 8 << 20;
/// How long an interrupted session waits for room to tell its client why.
const LAST_STATUS_TIMEOUT: Duration = Duration::from_millis(250);

/// What happens on the upgraded connection.
enum Conversation {
    ChannelSession(Line),
    SpdySession(Line, SessionRequest),
    ChannelPorts(Destination, Vec<NonZeroU16>),
    SpdyPorts(Destination),
}

impl Call {
    /// A client whose WebSocket is refused tries SPDY, and shows that refusal. So the protocol is checked
    /// after the request, and both get the same answer.
    pub(super) async fn stream(&self, route: Route, head: Parts) -> Result<Response, ApiError> {
        let (verb, target) = (route.verb, &route.target);
        if !matches!(verb, Verb::Get | Verb::Create) {
            return Err(no_such_method());
        }
        let (pod_uid, spec) = self.pod_for("create", target)?;
        let (edge, name) = (&self.edge, &target.key.name);
        let _seat = edge.limits.seat(&target.resource)?;
        let node = spec["nodeName"].as_str().filter(|node| !node.is_empty());
        let node = node
            .ok_or_else(|| ApiError::bad_request(format_args!("pod {name} does not have a host assigned")))?;

        self.ask_webhooks(target).await?;

        let (upgrade, conversation) = if target.subresource == "portforward" {
            let pod = Destination { tunnel: edge.tunnel.clone(), node: node.into(), pod_uid };
            let upgrade = self.choose_protocol(head, [PORTS_IN_WEBSOCKET, CHANNELS_V4], PORTS).await?;
            match &upgrade {
                Upgrade::WebSocket(socket)
                    if socket.selected_protocol().is_some_and(|it| it == CHANNELS_V4) =>
                {
                    (upgrade, Conversation::ChannelPorts(pod, self.ports()?))
                }
                _ => (upgrade, Conversation::SpdyPorts(pod)),
            }
        } else {
            let container = container(&spec, name, self.query.text("container"))?;
            let request = self.session(pod_uid, container, target.subresource == "exec")?;
            let upgrade = self.choose_protocol(head, [CHANNELS_V5, CHANNELS_V4], CHANNELS_V4).await?;
            let line = edge.tunnel.open(node, Request::Session(request.clone())).await?;
            match upgrade {
                Upgrade::WebSocket(_) => (upgrade, Conversation::ChannelSession(line)),
                Upgrade::Spdy(..) => (upgrade, Conversation::SpdySession(line, request)),
            }
        };
        info!(user = ?self.user.name, pod = %target.key, stream = %target.subresource, "opened a stream");
        let stopping = edge.stopping.clone();
        let mut guard =
            StreamGuard::of(&edge.api, self.user.clone(), "create", target.clone()).reviewing_while_idle();
        Ok(upgrade.accept(move |mut link| async move {
            let interruption = async {
                let refusal = stopping.run_until_cancelled(guard.refusal()).await;
                refusal.unwrap_or_else(|| {
                    ApiError::new(ErrorReason::ServiceUnavailable, "the API server is stopping")
                })
            };
            if let Err(error) = conversation.hold_until(&mut link, interruption).await {
                debug!(%error, "a stream broke");
            }
            link.close().await;
        }))
    }

    async fn ask_webhooks(&self, target: &Target) -> Result<(), ApiError> {
        let mut options = match target.subresource.as_str() {
            "portforward" => json!({"kind": "PodPortForwardOptions", "ports": self.ports().ok()}),
            "exec" => {
                json!({"kind": "PodExecOptions", "command": self.query.all("command").collect::<Vec<_>>()})
            }
            _ => json!({"kind": "PodAttachOptions"}),
        };
        options.set("apiVersion", "v1").set("container", self.query.all("container").next());
        for flag in ["stdin", "stdout", "stderr", "tty"] {
            options.set(flag, self.query.flag(flag).then_some(true));
        }
        self.edge
            .api
            .admit_document(&self.user, webhook::Verb::Connect, target, &mut options, false)
            .await
            .map(drop)
    }

    fn session(&self, pod_uid: String, container: &str, is_exec: bool) -> Result<SessionRequest, ApiError> {
        let [stdin, stdout, stderr, tty] =
            ["stdin", "stdout", "stderr", "tty"].map(|name| self.query.flag(name));
        // A terminal has one output.
        let stderr = stderr && !tty;
        let command: Vec<_> = self.query.all("command").filter(|_| is_exec).map(String::from).collect();
        if is_exec && command.is_empty() {
            return Err(ApiError::bad_request("exec needs a command"));
        }
        if !(stdin || stdout || stderr) {
            return Err(ApiError::bad_request("at least one of stdin, stdout and stderr is needed"));
        }
        Ok(SessionRequest { pod_uid, container: container.into(), command, stdin, stdout, stderr, tty })
    }

    fn ports(&self) -> Result<Vec<NonZeroU16>, ApiError> {
        let ports: Result<Vec<_>, _> =
            self.query.all("ports").flat_map(|list| list.split(',')).map(str::parse).collect();
        ports.ok().filter(|ports| (1..=MOST_PORTS).contains(&ports.len())).ok_or_else(|| {
            ApiError::bad_request(format_args!("the parameter ports needs 1 to {MOST_PORTS} port numbers"))
        })
    }

    /// The first of `in_websocket` that the client offers, or else `in_spdy`.
    async fn choose_protocol(
        &self,
        mut head: Parts,
        in_websocket: [&'static str; 2],
        in_spdy: &'static str,
    ) -> Result<Upgrade, ApiError> {
        head.headers = self.headers.clone();
        let upgrade = if self.header(UPGRADE).eq_ignore_ascii_case(spdy::UPGRADE) {
            let lists =
                self.headers.get_all(spdy::PROTOCOL_HEADER).iter().filter_map(|list| list.to_str().ok());
            let is_offered = lists.flat_map(|list| list.split(',')).any(|offer| offer.trim() == in_spdy);
            head.extensions.remove().filter(|_| is_offered).map(|upgrade| Upgrade::Spdy(upgrade, in_spdy))
        } else {
            let socket = WebSocketUpgrade::from_request_parts(&mut head, &()).await.ok();
            let socket = socket.map(|socket| socket.protocols(in_websocket));
            socket
                .filter(|socket| socket.selected_protocol().is_some())
                .map(|socket| Upgrade::WebSocket(socket.into()))
        };
        upgrade.ok_or_else(|| {
            let [first, second] = in_websocket;
            ApiError::bad_request(format_args!(
                "Upgrade request required: over HTTP/1.1, to a WebSocket with {first} or {second}, or to SPDY/3.1 with {in_spdy}"
            ))
        })
    }
}

enum Upgrade {
    WebSocket(Box<WebSocketUpgrade>),
    /// With the protocol of its streams.
    Spdy(OnUpgrade, &'static str),
}

impl Upgrade {
    fn accept<F>(self, converse: impl FnOnce(Link) -> F + Send + 'static) -> Response
    where
        F: Future<Output = ()> + Send + 'static,
    {
        match self {
            Self::WebSocket(socket) => socket
                .max_message_size(MESSAGE_BYTES)
                .max_frame_size(MESSAGE_BYTES)
                .on_upgrade(|socket| converse(Link::websocket(socket))),
            Self::Spdy(upgrade, protocol) => {
                tokio::spawn(async {
                    if let Ok(connection) = upgrade.await {
                        converse(Link::bare_spdy(connection)).await;
                    }
                });
                let headers = [(CONNECTION, "Upgrade"), (UPGRADE, spdy::UPGRADE)];
                let protocol = [(spdy::PROTOCOL_HEADER, HeaderValue::from_static(protocol))];
                (StatusCode::SWITCHING_PROTOCOLS, headers, protocol).into_response()
            }
        }
    }
}

impl Conversation {
    /// A session's client is told of the interruption, since kubectl takes a silent end for success.
    async fn hold_until(
        mut self,
        link: &mut Link,
        interruption: impl Future<Output = ApiError>,
    ) -> io::Result<()> {
        let (tell, told) = oneshot::channel();
        match &mut self {
            Self::ChannelSession(line) | Self::SpdySession(line, _) => line.fail_with(told),
            Self::ChannelPorts(..) | Self::SpdyPorts(_) => drop(told),
        }
        let mut held = pin!(self.hold(link));
        let cause = tokio::select! {
            biased;
            cause = interruption => cause,
            outcome = &mut held => return outcome,
        };
        info!(%cause, "ended a stream");
        match tell.send(cause) {
            Ok(()) => timeout(LAST_STATUS_TIMEOUT, held).await?,
            Err(_) => Ok(()),
        }
    }

    async fn hold(self, link: &mut Link) -> io::Result<()> {
        match self {
            Self::ChannelSession(line) => session::over_channels(link, line).await,
            Self::SpdySession(line, request) => session::over_spdy(link, line, &request).await,
            Self::ChannelPorts(pod, ports) => forward::over_channels(link, pod, &ports).await,
            Self::SpdyPorts(pod) => forward::over_spdy(link, pod).await,
        }
    }
}
