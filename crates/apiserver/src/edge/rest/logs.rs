//! `pods/log`, fetched from the pod's node through the tunnel.

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use flyball_api::{
    ApiError, Problem,
    proto::{LogRequest, call::Request},
};
use futures::StreamExt;
use http::StatusCode;
use jiff::Timestamp;
use serde_json::Value;

use super::{Call, media};
use crate::{Attributes, Detail, Target, edge::StreamGuard, options::invalid};

const OPTIONS: &str = "PodLogOptions";

impl Call {
    pub(super) async fn logs(&self, target: &Target) -> Result<Response, ApiError> {
        let edge = &self.edge;
        let (pod_uid, spec) = self.pod_for("get", target)?;
        let _seat = edge.limits.seat(&target.resource)?;
        let request = LogRequest {
            pod_uid,
            container: container(&spec, &target.key.name, self.query.text("container"))?.into(),
            follow: self.query.flag("follow"),
            previous: self.query.flag("previous"),
            timestamps: self.query.flag("timestamps"),
            tail_lines: self.count("tailLines", 0)?.map(i64::unsigned_abs),
            limit_bytes: self.count("limitBytes", 1)?.map(i64::unsigned_abs),
            since_unix_seconds: self.since()?,
        };
        let Some(node) = spec["nodeName"].as_str().filter(|node| !node.is_empty()) else {
            return Ok(StatusCode::NO_CONTENT.into_response());
        };
        let text = edge.tunnel.call(node, Request::Logs(request)).await?;
        let guard = StreamGuard::of(&edge.api, self.user.clone(), "get", target.clone());
        let text = guard.reviewing_while_idle().wrap(text);
        Ok(media::respond(
            "text/plain",
            Body::from_stream(text.take_until(edge.stopping.clone().cancelled_owned())),
        ))
    }

    /// The uid and spec of the pod, if the user may use `verb` on this subresource of it.
    pub(super) fn pod_for(&self, verb: &str, target: &Target) -> Result<(String, Value), ApiError> {
        self.edge.api.authorize(&self.user, &Attributes::of(verb, target))?;
        let pod = self.edge.api.cache().get(&target.resource, &target.key);
        let pod = pod.ok_or_else(|| ApiError::not_found(&target.resource, &target.key.name))?;
        Ok((pod.uid().to_string(), pod.to_value(Detail::WithoutManagedFields)["spec"].take()))
    }

    fn count(&self, name: &str, least: i64) -> Result<Option<i64>, ApiError> {
        match self.query.value(name)? {
            Some(count) if count < least => {
                Err(invalid(OPTIONS, name, Problem::Invalid, &format!("expected at least {least}")))
            }
            count => Ok(count),
        }
    }

    fn since(&self) -> Result<Option<i64>, ApiError> {
        match (self.count("sinceSeconds", 1)?, self.query.value::<Timestamp>("sinceTime")?) {
            (Some(_), Some(_)) => {
                Err(invalid(OPTIONS, "sinceTime", Problem::Forbidden, "sinceSeconds is also set"))
            }
            (Some(seconds), None) => Ok(Some(self.edge.api.now().as_second().saturating_sub(seconds).max(0))),
            (None, time) => Ok(time.map(Timestamp::as_second)),
        }
    }
}

/// The container that was asked for, or else the only one.
pub(super) fn container<'a>(spec: &'a Value, pod: &str, asked: &str) -> Result<&'a str, ApiError> {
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
