//! Containers' logs, which the API server offers over plain HTTP only. The connection carries both protocols.

use flyball_api::{ApiError, ErrorReason, ObjectKey};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tonic::body::Body;
use tower::ServiceExt;

use crate::Client;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
const MAX_BYTES: usize = 1 << 20;

/// The end of one container's log.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LogTail {
    pub pod: ObjectKey,
    pub container: String,
    /// Read the log of the run before the last restart.
    pub previous: bool,
    pub lines: usize,
}

impl Client {
    /// Reads at most 1 MiB of a log, without retries.
    pub async fn log(&self, tail: &LogTail) -> Result<String, ApiError> {
        let LogTail { pod, container, previous, lines } = tail;
        let [namespace, name, container] = [pod.namespace.as_str(), pod.name.as_str(), container.as_str()]
            .map(|text| utf8_percent_encode(text, ESCAPED));
        let query =
            format!("container={container}&previous={previous}&tailLines={lines}&limitBytes={MAX_BYTES}");
        let request = Request::get(format!("/api/v1/namespaces/{namespace}/pods/{name}/log?{query}"));
        let request = request.body(Body::empty()).map_err(ApiError::bad_request)?;
        let (head, body) = self.transport.clone().oneshot(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        let reason = match head.status {
            status if status.is_success() => return Ok(String::from_utf8_lossy(&body).into_owned()),
            StatusCode::FORBIDDEN => ErrorReason::Forbidden,
            StatusCode::NOT_FOUND => ErrorReason::NotFound,
            status if status.is_client_error() => ErrorReason::BadRequest,
            _ => ErrorReason::ServiceUnavailable,
        };
        let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
        Err(ApiError::new(reason, refusal["message"].as_str().unwrap_or(head.status.as_str())))
    }
}
