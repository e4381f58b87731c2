//! The two protocols, as thin edges over one [`Api`]. They decode, bound and encode; the pipeline decides.

mod authentication;
mod catalog;
mod grpc;
mod limits;
mod metrics;
mod rest;
mod stream_guard;
mod streams;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod tunnel;

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    middleware::{from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
};
use flyball_api::{ApiError, document::Document};
use futures::{Stream, stream};
use http::{HeaderMap, header::CONTENT_TYPE};
use tokio_util::sync::CancellationToken;

pub use self::{authentication::ClientCertificate, stream_guard::StreamGuard};
use self::{catalog::Catalogs, limits::Limits, metrics::Samples, tunnel::Tunnel};
use crate::{Api, Attributes, Batch, Progress, Selection, User, WatchStart, access::Access, telemetry};

pub struct Edge {
    api: Api,
    access: Arc<Access>,
    limits: Limits,
    catalogs: Catalogs,
    tunnel: Arc<Tunnel>,
    samples: Samples,
    stopping: CancellationToken,
}

pub fn router(edge: Edge) -> Router {
    let (public, edge) = (rest::public_router(edge.api.clone()), Arc::new(edge));
    grpc::router(&edge)
        .fallback_service(axum::routing::any(rest::handle).with_state(edge.clone()))
        .layer(from_fn_with_state(edge, authentication::authenticate))
        .layer(from_fn(telemetry::time_request))
        .merge(public)
}

impl Edge {
    pub fn new(
        api: Api,
        access: Arc<Access>,
        requests_in_flight: usize,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            api,
            access,
            limits: Limits::new(requests_in_flight),
            catalogs: Catalogs::default(),
            tunnel: Arc::default(),
            samples: Samples::default(),
            stopping,
        }
    }

    /// A watch that ends with Forbidden once `user` may no longer see what it would deliver.
    async fn watch(
        &self,
        user: Arc<User>,
        selections: Vec<Selection>,
        start: WatchStart,
        progress: Progress,
    ) -> Result<impl Stream<Item = Result<Batch, ApiError>> + use<>, ApiError> {
        let watch = self.api.watch(&user, selections.clone(), start, progress).await?;
        let batches = stream::try_unfold((self.api.clone(), watch), async |(api, mut watch)| {
            let Some(mut batch) = watch.next().await.transpose()? else { return Ok(None) };
            api.show(batch.whole_objects()).await?;
            Ok(Some((batch, (api, watch))))
        });
        let guard = StreamGuard::new(&self.api, user, move |api, user| {
            selections.iter().try_for_each(|it| api.authorize(user, &Attributes::selecting("watch", it)))
        });
        Ok(guard.wrap(batches))
    }
}

#[derive(Clone, Copy)]
enum Protocol {
    Grpc,
    Rest,
}

impl Protocol {
    fn of(headers: &HeaderMap) -> Self {
        let is_grpc =
            headers.get(CONTENT_TYPE).is_some_and(|media| media.as_bytes().starts_with(b"application/grpc"));
        if is_grpc { Self::Grpc } else { Self::Rest }
    }

    fn refuse(self, error: ApiError) -> Response {
        match self {
            Self::Grpc => tonic::Status::from(error).into_http::<Body>(),
            Self::Rest => rest::Refusal(error).into_response(),
        }
    }
}

impl From<Document> for crate::Body {
    fn from(Document { value, repeated, .. }: Document) -> Self {
        Self { value, duplicates: repeated.into_iter().map(|key| key.path).collect() }
    }
}
