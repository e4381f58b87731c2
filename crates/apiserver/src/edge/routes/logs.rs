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
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    Handle,
    streams::{ClientStream, Upgrade},
};
use crate::{
    Cache, Detail, Target, User,
    clock::Clock,
    edge::{
        head::{Head, Query},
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
            Operation::Http(head, _) if head.is_read() => head,
            _ => return Err(no_such_method()),
        };
        let (Pod { target, uid, spec }, query) = (Pod::find(&self.cache, &head)?, &head.query);
        let request = LogRequest {
            pod_uid: uid,
            container: container(&spec, &target.key.name, query.text("container"))?.into(),
            follow: query.flag("follow"),
            previous: query.flag("previous"),
            timestamps: query.flag("timestamps"),
            tail_lines: count(query, "tailLines", 0)?.map(i64::unsigned_abs),
            limit_bytes: count(query, "limitBytes", 1)?.map(i64::unsigned_abs),
            since_unix_seconds: since(query, self.clock.now())?,
        };
        let Some(node) = spec["nodeName"].as_str().filter(|node| !node.is_empty()) else {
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

/// The pod that a path names.
pub struct Pod {
    pub target: Target,
    pub uid: String,
    pub spec: Value,
}

impl Pod {
    pub fn find(cache: &Cache, head: &Head) -> Result<Self, ApiError> {
        let target = head.target.clone().ok_or_else(no_such_resource)?;
        let pod = cache.get(&target.resource, &target.key);
        let pod = pod.ok_or_else(|| ApiError::not_found(&target.resource, &target.key.name))?;
        Ok(Self {
            target,
            uid: pod.uid().to_string(),
            spec: pod.to_value(Detail::WithoutManagedFields)["spec"].take(),
        })
    }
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

/// The container that was asked for, or else the only one.
pub fn container<'a>(spec: &'a Value, pod: &str, asked: &str) -> Result<&'a str, ApiError> {
    let names =
        |list: &str| spec[list].as_array().into_iter().flatten().filter_map(|item| item["name"].as_str());
    let all: Vec<&str> =
        ["initContainers", "containers", "ephemeralContainers"].into_iter().flat_map(names).collect();
    if !asked.is_empty() {
        let unknown = || ApiError::bad_request(format_args!("container {asked} is not valid for pod {pod}"));
        return all.into_iter().find(|&name| name == asked).ok_or_else(unknown);
    }
    match names("containers").collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ => Err(ApiError::bad_request(format_args!(
            "a container name must be specified for pod {pod}, choose one of: [{}]",
            all.join(" ")
        ))),
    }
}
