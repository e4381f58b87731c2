//! Why a request failed, and the one conversion each to a Kubernetes `Status` and a gRPC status.

use std::{error::Error, fmt, iter};

use serde::Serialize;
use serde_json::{Value, json};
use tonic::{Code, metadata::MetadataValue};

use crate::kinds::{Event, is_default};
use crate::{FieldErrors, Resource, ResourceId, Revision, proto};

const REASON_TRAILER: &str = "flyball-reason";
const CAUSE_TRAILER: &str = "flyball-cause";
const REVISION_TRAILER: &str = "flyball-revision";
/// A gRPC message travels percent-encoded in a trailer, and peers cap those at 8 or 16 KiB.
const MAX_GRPC_MESSAGE_BYTES: usize = 2400;

macro_rules! reasons {
    ($($(#[$doc:meta])* $name:ident = $http:literal $grpc:ident,)*) => {
        /// The caller's next move follows from the reason. All but the last two are Kubernetes' own.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ErrorReason { $($(#[$doc])* $name,)* }

        impl ErrorReason {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            pub fn http_code(self) -> u16 {
                match self { $(Self::$name => $http,)* }
            }

            fn grpc_code(self) -> Code {
                match self { $(Self::$name => Code::$grpc,)* }
            }

            fn parse(name: &str) -> Option<Self> {
                match name { $(stringify!($name) => Some(Self::$name),)* _ => None }
            }
        }
    };
}

reasons! {
    BadRequest = 400 InvalidArgument,
    Unauthorized = 401 Unauthenticated,
    Forbidden = 403 PermissionDenied,
    NotFound = 404 NotFound,
    MethodNotAllowed = 405 Unimplemented,
    NotAcceptable = 406 InvalidArgument,
    RequestTimeout = 408 DeadlineExceeded,
    AlreadyExists = 409 AlreadyExists,
    /// The object is not as the caller saw it: look again.
    Conflict = 409 Aborted,
    /// The watch cache does not reach back that far: list again.
    Expired = 410 OutOfRange,
    RequestEntityTooLarge = 413 ResourceExhausted,
    UnsupportedMediaType = 415 InvalidArgument,
    Invalid = 422 InvalidArgument,
    /// Nothing was done: back off and repeat.
    TooManyRequests = 429 ResourceExhausted,
    InternalError = 500 Internal,
    /// Nothing was done: back off and repeat.
    ServiceUnavailable = 503 Unavailable,
    /// A write may still commit.
    Timeout = 504 DeadlineExceeded,
    /// The write's term is over: stop leading.
    Deposed = 409 FailedPrecondition,
    /// No answer came from the API server, so a write may or may not have committed.
    Unreachable = 503 Unavailable,
}

macro_rules! causes {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The rule that refused a request, where its [`ErrorReason`] does not tell.
        ///
        /// It travels in a gRPC trailer, among the `causes` of an HTTP `Status`, and as an annotation of the
        /// event that a controller records about the refusal.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum ErrorCause { $($(#[$doc])* $name,)* }

        impl ErrorCause {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            fn parse(name: &str) -> Option<Self> {
                match name { $(stringify!($name) => Some(Self::$name),)* _ => None }
            }
        }
    };
}

causes! {
    /// The server does not serve the resource or subresource.
    ResourceNotServed,
    /// An apply would change fields that another manager owns.
    FieldManagerConflict,
    /// The owner that the write depends on is gone or being deleted.
    OwnerGone,
    NamespaceTerminating,
    ServiceAccountNotFound,
    PriorityClassNotFound,
    RuntimeClassNotFound,
    /// The object would take its namespace past a ResourceQuota.
    QuotaExceeded,
    /// A container leaves out a request or a limit that a ResourceQuota counts.
    QuotaUnspecified,
    /// A pod, a container or a claim is outside the bounds of a LimitRange.
    LimitRange,
    /// A pod does not meet the Pod Security level that its namespace enforces.
    PodSecurity,
    /// A ValidatingAdmissionPolicy denies the request.
    AdmissionPolicy,
    /// An eviction would violate a PodDisruptionBudget.
    DisruptionBudget,
}

impl ErrorCause {
    /// The key of the annotation that holds the cause in an event.
    pub const ANNOTATION: &str = "flyball/cause";

    /// The cause of the refusal that `event` reports, if it reports one.
    pub fn of_event(event: &Event) -> Option<Self> {
        Self::parse(event.metadata.annotation(Self::ANNOTATION)?)
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub reason: ErrorReason,
    pub cause: Option<ErrorCause>,
    pub message: String,
    /// Only HTTP clients receive these; the message stands without them.
    pub details: Option<Box<Details>>,
    /// The state of the cluster that the refusal rests on, or zero.
    pub revision: Revision,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Details {
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub group: String,
    #[serde(skip_serializing_if = "is_default")]
    pub kind: String,
    #[serde(skip_serializing_if = "is_default")]
    pub causes: Vec<StatusCause>,
    #[serde(skip_serializing_if = "is_default")]
    pub retry_after_seconds: u32,
    /// Replaces the reason's own HTTP code, for a refusal that a webhook has worded.
    #[serde(skip)]
    pub http_code: Option<u16>,
    /// For a page that has expired: goes on with the list, as it is by now.
    #[serde(skip)]
    pub continue_token: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct StatusCause {
    pub reason: &'static str,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(skip_serializing_if = "is_default")]
    pub field: String,
}

impl ApiError {
    pub fn new(reason: ErrorReason, message: impl fmt::Display) -> Self {
        Self { reason, cause: None, message: message.to_string(), details: None, revision: Revision::ZERO }
    }

    pub fn bad_request(message: impl fmt::Display) -> Self {
        Self::new(ErrorReason::BadRequest, message)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(ErrorReason::InternalError, message)
    }

    pub fn not_found(resource: &ResourceId, name: &str) -> Self {
        Self::new(ErrorReason::NotFound, format_args!("{resource} {name:?} not found")).about(resource, name)
    }

    pub fn already_exists(resource: &ResourceId, name: &str) -> Self {
        let message = format_args!("{resource} {name:?} already exists");
        Self::new(ErrorReason::AlreadyExists, message).about(resource, name)
    }

    pub fn conflict(resource: &ResourceId, name: &str, why: impl fmt::Display) -> Self {
        let message = format_args!("Operation cannot be fulfilled on {resource} {name:?}: {why}");
        Self::new(ErrorReason::Conflict, message).about(resource, name)
    }

    /// `name` is empty for a request about a collection.
    pub fn forbidden(resource: &ResourceId, name: &str, why: impl fmt::Display) -> Self {
        let subject = if name.is_empty() { resource.to_string() } else { format!("{resource} {name:?}") };
        Self::new(ErrorReason::Forbidden, format_args!("{subject} is forbidden: {why}")).about(resource, name)
    }

    pub fn invalid(resource: &Resource, name: &str, errors: impl Into<FieldErrors>) -> Self {
        let (errors, kind, group) = (errors.into(), &resource.kind, resource.group());
        let dot = if group.is_empty() { "" } else { "." };
        let message = format_args!("{kind}{dot}{group} {name:?} is invalid: {errors}");
        let mut invalid = Self::new(ErrorReason::Invalid, message).about(&resource.id, name);
        let details = invalid.details.get_or_insert_default();
        details.kind = kind.to_string();
        details.causes.extend(errors.into_iter().map(|error| StatusCause {
            reason: error.problem.reason(),
            message: error.message(),
            field: error.field,
        }));
        invalid
    }

    pub fn about(mut self, resource: &ResourceId, name: &str) -> Self {
        let details = self.details.get_or_insert_default();
        (details.name, details.group) = (name.into(), resource.group().into());
        details.kind = resource.plural().into();
        self
    }

    pub fn with_cause(self, cause: ErrorCause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    pub fn with_status_cause(mut self, cause: StatusCause) -> Self {
        self.details.get_or_insert_default().causes.push(cause);
        self
    }

    pub fn retry_after(mut self, seconds: u32) -> Self {
        self.details.get_or_insert_default().retry_after_seconds = seconds;
        self
    }

    pub fn with_http_code(mut self, code: u16) -> Self {
        if code != self.http_code() {
            self.details.get_or_insert_default().http_code = Some(code);
        }
        self
    }

    pub fn http_code(&self) -> u16 {
        self.details.as_ref().and_then(|details| details.http_code).unwrap_or(self.reason.http_code())
    }

    pub fn at(self, revision: Revision) -> Self {
        Self { revision, ..self }
    }

    /// Whether the caller acted on a view of the cluster that is out of date, or created an object in a
    /// namespace that is being deleted.
    pub fn is_stale_view(&self) -> bool {
        matches!(self.reason, ErrorReason::Conflict | ErrorReason::AlreadyExists | ErrorReason::NotFound)
            || self.cause == Some(ErrorCause::NamespaceTerminating)
    }

    /// Whether a write that failed like this may have committed all the same.
    pub fn is_outcome_unknown(&self) -> bool {
        matches!(self.reason, ErrorReason::Unreachable | ErrorReason::Timeout)
    }

    /// The body of an HTTP error, or of a watch's ERROR event.
    pub fn to_status(&self) -> Value {
        let mut status = json!({
            "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
            "reason": self.reason.as_str(), "code": self.http_code(), "message": self.message,
        });
        let mut details = self.details.clone();
        if let Some(reason) = self.cause.map(ErrorCause::as_str) {
            let causes = &mut details.get_or_insert_default().causes;
            if causes.iter().all(|listed| listed.reason != reason) {
                causes.push(StatusCause { reason, ..StatusCause::default() });
            }
        }
        if let Some(details) = details {
            if let Some(token) = &details.continue_token {
                status["metadata"]["continue"] = token.as_str().into();
            }
            status["details"] = json!(details);
        }
        status
    }
}

impl From<ApiError> for tonic::Status {
    fn from(error: ApiError) -> Self {
        let mut status = Self::new(error.reason.grpc_code(), abridge(error.message, MAX_GRPC_MESSAGE_BYTES));
        status.metadata_mut().insert(REASON_TRAILER, MetadataValue::from_static(error.reason.as_str()));
        if let Some(cause) = error.cause {
            status.metadata_mut().insert(CAUSE_TRAILER, MetadataValue::from_static(cause.as_str()));
        }
        if !error.revision.is_zero() {
            status.metadata_mut().insert(REVISION_TRAILER, error.revision.0.into());
        }
        status
    }
}

impl From<tonic::Status> for ApiError {
    fn from(status: tonic::Status) -> Self {
        let trailer = |name| status.metadata().get(name)?.to_str().ok();
        let revision = trailer(REVISION_TRAILER).and_then(|text| text.parse().ok()).unwrap_or_default();
        let cause = trailer(CAUSE_TRAILER).and_then(ErrorCause::parse);
        match (trailer(REASON_TRAILER).and_then(ErrorReason::parse), status.code()) {
            (Some(reason), _) => Self { cause, revision, ..Self::new(reason, status.message()) },
            // tonic's own answer to a message over the size limit.
            (None, Code::OutOfRange) => Self::new(ErrorReason::RequestEntityTooLarge, status.message()),
            (None, _) => {
                let root = iter::successors(status.source(), |&error| error.source()).last();
                let why = root.map_or_else(|| status.message().to_owned(), ToString::to_string);
                Self::new(ErrorReason::Unreachable, format_args!("no answer from the API server: {why}"))
            }
        }
    }
}

impl From<ApiError> for proto::Refusal {
    fn from(ApiError { reason, cause, message, revision, .. }: ApiError) -> Self {
        let cause = cause.map_or("", ErrorCause::as_str).into();
        Self { reason: reason.as_str().into(), cause, message, revision: revision.0 }
    }
}

impl From<proto::Refusal> for ApiError {
    fn from(proto::Refusal { reason, cause, message, revision }: proto::Refusal) -> Self {
        let reason = ErrorReason::parse(&reason).unwrap_or(ErrorReason::Unreachable);
        Self {
            reason,
            cause: ErrorCause::parse(&cause),
            message,
            details: None,
            revision: Revision(revision),
        }
    }
}

/// Cuts `text` to about `bytes`, and marks the cut.
pub(crate) fn abridge(mut text: String, bytes: usize) -> String {
    if text.len() > bytes {
        text.truncate(text.floor_char_boundary(bytes));
        text.push_str("...");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FieldError, Kind, Problem, kinds::Deployment};

    #[test]
    fn reason_and_revision_cross_grpc() {
        let sent = ApiError::not_found(&Deployment::resource().id, "web").at(Revision(7));
        let received = ApiError::from(tonic::Status::from(sent.clone()));
        assert_eq!(received, ApiError { details: None, ..sent });
    }

    #[test]
    fn the_cause_crosses_grpc_a_batch_and_http() {
        let sent = ApiError::new(ErrorReason::Forbidden, "no room").with_cause(ErrorCause::QuotaExceeded);
        assert_eq!(ApiError::from(tonic::Status::from(sent.clone())), sent);
        assert_eq!(ApiError::from(proto::Refusal::from(sent.clone())), sent);
        assert_eq!(sent.to_status()["details"]["causes"], json!([{"reason": "QuotaExceeded"}]));

        let listed = StatusCause { reason: "QuotaExceeded", message: "cpu".into(), field: String::new() };
        let causes = &sent.with_status_cause(listed).to_status()["details"]["causes"];
        assert_eq!(*causes, json!([{"reason": "QuotaExceeded", "message": "cpu"}]));
    }

    #[test]
    fn a_status_from_the_transport_leaves_the_outcome_unknown() {
        assert!(ApiError::from(tonic::Status::cancelled("reset")).is_outcome_unknown());
    }

    #[test]
    fn invalid_lists_its_causes() {
        let error = FieldError::new("spec.replicas", Problem::Invalid, "negative").showing(&json!(-1));
        let status = ApiError::invalid(Deployment::resource(), "web", error).to_status();
        assert_eq!(
            status["message"],
            r#"Deployment.apps "web" is invalid: spec.replicas: Invalid value: -1: negative"#
        );
        let cause = json!({"reason": "FieldValueInvalid", "field": "spec.replicas", "message": "Invalid value: -1: negative"});
        assert_eq!(
            status["details"],
            json!({"name": "web", "group": "apps", "kind": "Deployment", "causes": [cause]})
        );
    }
}
