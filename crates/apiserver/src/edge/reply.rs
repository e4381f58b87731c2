//! What a handler returns, and how its client wants that shown.

use std::{future::pending, sync::Arc, time::Duration};

use axum::response::Response;
use flyball_api::{ApiError, ErrorReason, Resource, ResourceId};
use futures::{future::BoxFuture, stream::BoxStream};
use http::StatusCode;
use serde_json::Value;
use tokio::task::JoinSet;

use super::{
    limits::{Charge, Content},
    table::Include,
};
use crate::{Answer, Effect, Page, Registry, Served, Term, WatchBatch, Written};

pub enum Reply {
    Object(ResourceId, Answer),
    Page(Arc<Served>, Page),
    /// A list of what is not stored.
    Documents(&'static Resource, Vec<Value>),
    /// With what serves the first selection, unless that is `*`.
    Watch(Option<Arc<Served>>, Outgoing<WatchBatch>),
    Written(ResourceId, Written),
    DeletedCollection(Arc<Served>, Page),
    /// The calls of a batch, each with its position, and what they count against their caller.
    Batch(JoinSet<(u32, Outcome)>, Charge),
    Resources(Arc<Registry>),
    /// A campaign's term. It ends with the campaign's heartbeats.
    Terms(BoxStream<'static, Term>),
    /// Encoded as protobuf, for a call that only gRPC has.
    Message(Vec<u8>),
    Messages(Outgoing<Vec<u8>>),
    Http(http::Response<Content>),
    /// The response that switches protocols, and what happens on the connection afterwards.
    Upgrade(Response, Session),
}

pub type Outcome = Result<(Reply, Style), ApiError>;

pub type Outgoing<T> = BoxStream<'static, Result<T, ApiError>>;

pub struct Session {
    /// Resolves, with the reason, when the session must end.
    pub interruption: Interruption,
    pub run: Box<dyn FnOnce(Interruption) -> BoxFuture<'static, ()> + Send>,
}

impl Session {
    pub fn new(run: impl FnOnce(Interruption) -> BoxFuture<'static, ()> + Send + 'static) -> Self {
        Self { interruption: Box::pin(pending()), run: Box::new(run) }
    }
}

pub type Interruption = BoxFuture<'static, ApiError>;

impl Reply {
    pub fn status(&self, is_create: bool) -> StatusCode {
        match self {
            Self::Written(_, written) if is_create || written.effect == Effect::Created => {
                StatusCode::CREATED
            }
            Self::Http(response) => response.status(),
            Self::Upgrade(response, _) => response.status(),
            _ => StatusCode::OK,
        }
    }
}

/// Ends a stream that only its client ends on purpose, and so asks the client to come back.
pub fn stream_ended() -> ApiError {
    ApiError::new(ErrorReason::ServiceUnavailable, "the server has ended the stream")
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub view: View,
    /// Over HTTP.
    pub format: Format,
    /// Over HTTP: the client accepts nothing but a table.
    pub needs_table: bool,
    pub watch: WatchStyle,
    /// Over gRPC. HTTP always shows them.
    pub with_managed_fields: bool,
    /// Over gRPC: a write's answer leaves out the object.
    pub is_quiet: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    #[default]
    Whole,
    Metadata,
    Table(Include),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Json,
    PrettyJson,
    Yaml,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WatchStyle {
    pub bookmarks: bool,
    /// Whether a bookmark follows the last of the initial objects.
    pub marks_initial_end: bool,
    pub timeout: Option<Duration>,
}
