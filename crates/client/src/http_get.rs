//! What the API server offers over plain HTTP only: containers' logs, and aggregated APIs. The connection carries
//! both protocols.

use std::fmt;

use flyball_api::{ApiError, ErrorReason, ObjectKey};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tonic::body::Body;
use tower::ServiceExt;

use crate::Client;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const MAX_LOG_BYTES: usize = 1 << 20;
const MAX_ANSWER_BYTES: usize = 32 << 20;

/// A path on the API server, with its query. Every part is escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiPath(String);

impl ApiPath {
    pub fn new<'a>(segments: impl IntoIterator<Item = &'a str>) -> Self {
        Self(
            segments
                .into_iter()
                .map(|segment| format!("/{}", utf8_percent_encode(segment, ESCAPED)))
                .collect(),
        )
    }

    /// Adds a query parameter, unless its value is empty.
    pub fn with(self, name: &str, value: impl fmt::Display) -> Self {
        let (separator, value) = (if self.0.contains('?') { '&' } else { '?' }, value.to_string());
        let [name, escaped] = [name, &value].map(|text| utf8_percent_encode(text, ESCAPED));
        if value.is_empty() { self } else { Self(format!("{self}{separator}{name}={escaped}")) }
    }
}

impl fmt::Display for ApiPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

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
    pub async fn log(
        &self,
        LogTail { pod, container, previous, lines }: &LogTail,
    ) -> Result<String, ApiError> {
        let path = ApiPath::new(["api", "v1", "namespaces", &pod.namespace, "pods", &pod.name, "log"]);
        let path = path.with("container", container).with("previous", previous).with("tailLines", lines);
        self.get_path(&path.with("limitBytes", MAX_LOG_BYTES)).await
    }

    /// The text of the answer to a GET, without retries.
    pub async fn get_path(&self, path: &ApiPath) -> Result<String, ApiError> {
        let request = Request::get(&path.0).body(Body::empty()).map_err(ApiError::bad_request)?;
        let (head, body) = self.transport.clone().oneshot(request).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES)
            .collect()
            .await
            .map_err(tonic::Status::from_error)?
            .to_bytes();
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
