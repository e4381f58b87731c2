//! `pods/log`, fetched from the pod's node through the tunnel.

use std::{future::ready, sync::Arc};

use bytes::Bytes;
use flyball_api::{
    ApiError, Problem,
    proto::{LogRequest, call::Request},
};
use futures::{FutureExt, StreamExt, TryStreamExt};
use http::{StatusCode, header::SEC_WEBSOCKET_PROTOCOL};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::{
    Handle,
    pod::Pod,
    streams::{ClientStream, Upgrade},
};
use crate::{
    Cache, User,
    clock::Clock,
    edge::{
        head::Query,
        limits::Content,
        reply::{Interruption, Outgoing, Reply, Session},
        request::{Operation, no_such_method},
        rest::respond,
        tunnel::Tunnel,
    },
    options::invalid,
    registry::no_such_resource,
    rope::Rope,
};

const OPTIONS: &str = "PodLogOptions";
/// The subprotocol of a WebSocket whose messages are the bytes of the log.
const BINARY: &str = "binary.k8s.io";

pub struct Logs {
    pub cache: Cache,
    pub clock: Clock,
    pub tunnel: Arc<Tunnel>,
    pub stopping: CancellationToken,
}

#[tonic::async_trait]
impl Handle for Logs {
    async fn handle(&self, _: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let mut head = match operation {
            Operation::Http { head, .. } if head.is_read() => head,
            _ => return Err(no_such_method()),
        };
        let target = head.target.as_ref().ok_or_else(no_such_resource)?;
        let (pod, query) = (Pod::find(&self.cache, &target.key)?, &head.query);
        let request = LogRequest {
            pod_uid: pod.uid.clone(),
            container: pod.container(query.text("container"))?.into(),
            follow: query.flag("follow"),
            previous: query.flag("previous"),
            timestamps: query.flag("timestamps"),
            tail_lines: count(query, "tailLines", 0)?.map(i64::unsigned_abs),
            limit_bytes: count(query, "limitBytes", 1)?.map(i64::unsigned_abs),
            since_unix_seconds: since(query, self.clock.now())?,
        };
        let Ok(node) = pod.node() else {
            let mut response = http::Response::default();
            *response.status_mut() = StatusCode::NO_CONTENT;
            return Ok(Reply::Http(response));
        };
        let upgrade = Upgrade::to_websocket(&mut head, &[BINARY]).await;
        let has_offers = head.parts.headers.contains_key(SEC_WEBSOCKET_PROTOCOL);
        if upgrade.as_ref().is_some_and(|upgrade| has_offers && upgrade.protocol().is_none()) {
            return Err(ApiError::bad_request(format_args!(
                "a log's only WebSocket subprotocol is {BINARY}"
            )));
        }
        let text = self.tunnel.call(node, Request::Logs(request)).await?;
        let text = text.take_until(self.stopping.clone().cancelled_owned()).boxed();
        Ok(match upgrade {
            Some(upgrade) => over_websocket(upgrade, text),
            None => Reply::Http(respond("text/plain", Content::streamed(text.map_ok(Rope::from)))),
        })
    }
}

fn over_websocket(upgrade: Upgrade, mut text: Outgoing<Bytes>) -> Reply {
    let (response, upgraded) = upgrade.accept();
    let run = |interruption: Interruption| {
        async move {
            let Some(mut client) = upgraded.await else { return };
            let ClientStream { incoming, outgoing } = &mut client;
            let send = async {
                while let Ok(Some(chunk)) = text.try_next().await
                    && outgoing.send(chunk).await.is_ok()
                {}
            };
            tokio::select! {
                biased;
                _ = interruption => {}
                _ = incoming.try_for_each(|_| ready(Ok(()))) => {}
                () = send => {}
            }
            drop(text);
            client.close().await;
        }
        .boxed()
    };
    Reply::Upgrade(response, Session::new(run))
}

fn count(query: &Query, name: &str, min: i64) -> Result<Option<i64>, ApiError> {
    match query.value(name)? {
        Some(count) if count < min => {
            Err(invalid(OPTIONS, name, Problem::Invalid, &format!("expected at least {min}")))
        }
        count => Ok(count),
    }
}

fn since(query: &Query, now: Timestamp) -> Result<Option<i64>, ApiError> {
    match (count(query, "sinceSeconds", 1)?, query.value::<Timestamp>("sinceTime")?) {
        (Some(_), Some(_)) => {
            Err(invalid(OPTIONS, "sinceTime", Problem::Forbidden, "sinceSeconds is also set"))
        }
        (Some(seconds), None) => Ok(Some(now.as_second().saturating_sub(seconds).max(0))),
        (None, time) => Ok(time.map(Timestamp::as_second)),
    }
}
