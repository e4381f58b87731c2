//! `pods/proxy`, `services/proxy` and `nodes/proxy`: a request is passed on through the tunnel, on a connection of
//! its own. The API server names a pod or a node and never an address, so no object can point it elsewhere.

mod aggregated;
mod destination;
mod headers;
mod links;

use std::sync::Arc;

use axum::body::Body;
use flyball_api::{ApiError, ErrorReason, proto::call::Request};
use flyball_daemon::tls::connect_unverified;
use futures::FutureExt;
use http::{
    StatusCode,
    header::{LOCATION, UPGRADE},
};
use hyper::{
    body::Incoming,
    client::conn::http1::{SendRequest, handshake},
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::copy_bidirectional;
use tokio_util::{either::Either, sync::CancellationToken, task::AbortOnDropHandle};
use tracing::debug;

pub use self::aggregated::Aggregated;
use self::{destination::Destination, links::Links};
use super::Handle;
use crate::{
    Api, User,
    edge::{
        head::Head,
        limits::Content,
        reply::{Interruption, Reply, Session},
        request::{Operation, no_such_method},
        rest::split_proxied,
        tunnel::Tunnel,
    },
    registry::no_such_resource,
    task,
};

pub struct Proxy {
    pub api: Api,
    pub tunnel: Arc<Tunnel>,
    pub stopping: CancellationToken,
}

/// Drives a connection. Dropping it closes that connection.
type ConnectionTask = AbortOnDropHandle<()>;

#[tonic::async_trait]
impl Handle for Proxy {
    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let Operation::Http { mut head, body, flow } = operation else { return Err(no_such_method()) };
        let (uri, target) = (head.parts.uri.clone(), head.target.take().ok_or_else(no_such_resource)?);
        let (_, path) = split_proxied(uri.path()).ok_or_else(no_such_resource)?;
        let destination = Destination::find(self.api.cache(), &target)?;
        let mut options = json!({"apiVersion": "v1", "kind": destination.options_kind, "path": path});
        self.api.admit_connect(&user, &target, &mut options).await?;

        let links = Links::new(&target, head.host());
        let client_upgrade = take_upgrade(&mut head);
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        if path.is_empty() && head.is_read() && client_upgrade.is_none() {
            // Without the slash, a page's relative links would lead out of the proxy.
            let moved = http::Response::builder().status(StatusCode::MOVED_PERMANENTLY);
            let moved = moved.header(LOCATION, format!("{}/{query}", uri.path())).body(Content::default());
            return moved.map(Reply::Http).map_err(ApiError::bad_request);
        }

        let url = format!("/{}{query}", path.strip_prefix('/').unwrap_or_default());
        let request = http::Request::builder().method(&head.parts.method).uri(url).body(body);
        let mut request = request.map_err(ApiError::bad_request)?;
        *request.headers_mut() = headers::of_request(&head, client_upgrade.is_some());
        let (mut sender, connection) = self.connect(destination).await?;
        let mut response = sender.send_request(request).await.map_err(failure)?;

        let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        headers::remove_hop_by_hop(response.headers_mut(), is_switching);
        *response.version_mut() = head.parts.version;
        if is_switching {
            let unasked = || unavailable("it has switched protocols unasked");
            return Ok(join(
                client_upgrade.ok_or_else(unasked)?,
                response,
                connection,
                self.stopping.clone(),
            ));
        }
        let response = links.rewrite(response.map(Body::new), &flow).await?;
        Ok(Reply::Http(response.map(|content| content.holding(connection))))
    }
}

impl Proxy {
    async fn connect(&self, to: Destination) -> Result<(SendRequest<Body>, ConnectionTask), ApiError> {
        // The agent goes on dialling if the caller hangs up, so the request must go on counting too.
        let tunnel = self.tunnel.clone();
        let call = task::spawn(async move { tunnel.open(&to.node, Request::Dial(to.dial)).await }.boxed());
        let call = call.await.map_err(ApiError::internal)?;
        let socket = call.map_err(|error| unavailable(&error.message))?.into_socket();
        let socket = if to.is_tls {
            Either::Left(connect_unverified(socket).await.map_err(failure)?)
        } else {
            Either::Right(socket)
        };
        let (sender, connection) = handshake(TokioIo::new(socket)).await.map_err(failure)?;
        // Its errors also reach the request or the body that they end.
        Ok((sender, AbortOnDropHandle::new(task::spawn(connection.with_upgrades().map(drop).boxed()))))
    }
}

/// Copies bytes both ways, once both connections have switched protocols. `held` lasts for as long.
fn join(
    client: OnUpgrade,
    mut response: http::Response<Incoming>,
    held: impl Send + 'static,
    stopping: CancellationToken,
) -> Reply {
    let server = upgrade::on(&mut response);
    let copy = async move {
        let _held = held;
        let (client, server) = tokio::try_join!(client, server)?;
        anyhow::Ok(copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await?)
    };
    let run = move |interruption: Interruption| {
        let session = async move {
            tokio::select! {
                biased;
                cause = interruption => debug!(%cause, "ended a proxied connection"),
                () = stopping.cancelled() => {}
                outcome = copy => debug!(?outcome, "a proxied connection has ended"),
            }
        };
        task::spawn(session.boxed()).map(drop).boxed()
    };
    Reply::Upgrade(response.map(|_| Body::empty()), Session::new(run))
}

/// Set if the client asks for another protocol.
fn take_upgrade(head: &mut Head) -> Option<OnUpgrade> {
    head.parts.extensions.remove().filter(|_| head.parts.headers.contains_key(UPGRADE))
}

fn failure(error: impl Into<anyhow::Error>) -> ApiError {
    unavailable(&error.into().root_cause().to_string())
}

/// Clients match on the first words.
fn unavailable(why: &str) -> ApiError {
    ApiError::new(ErrorReason::ServiceUnavailable, format_args!("error trying to reach service: {why}"))
}
