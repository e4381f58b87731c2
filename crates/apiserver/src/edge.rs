//! Everything between a connection and the [`Api`]. Start with [`pipeline`], which stacks the stages.
//!
//! | Modules | Job |
//! |---|---|
//! | `request`, `reply` | What passes through the stages, whichever protocol carries it |
//! | `rest`, `grpc` | From bytes to a request, and from a reply to bytes |
//! | `authentication`, `audit`, `authorization`, `limits`, `secrets`, `stream_guard` | The stages |
//! | `routes` | What is served, who may use it, and by which handler |

mod audit;
mod authentication;
mod authorization;
mod grpc;
mod head;
mod limits;
mod pipeline;
mod reply;
mod request;
mod rest;
mod routes;
mod secrets;
mod stream_guard;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod tunnel;

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
};

use axum::{Router, routing::any_service};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;
use tower::service_fn;

use self::pipeline::Pipeline;
pub use self::{
    audit::AuditLog,
    authentication::ClientCertificate,
    limits::{Connections, DiscardOnDrop, Limits, Peer},
};
use crate::{Api, access::Access, aggregator::Aggregator, cluster::ClusterService};

#[derive(Clone, Default)]
pub struct EdgeConfig {
    pub limits: Limits,
    pub audit_log: Option<AuditLog>,
}

/// Empty on a server that has no keys, as in a simulation.
pub type ClusterSlot = Arc<OnceLock<ClusterService>>;

/// `stopping` ends the streams that do not end with `api`.
pub fn router(
    api: &Api,
    access: &Arc<Access>,
    cluster: &ClusterSlot,
    aggregator: &Arc<Aggregator>,
    config: EdgeConfig,
    stopping: &CancellationToken,
) -> Router {
    let pipeline = Arc::new(Pipeline::new(api, access, cluster, aggregator, config, stopping));
    let service = service_fn(move |request| pipeline.clone().serve(request).map(Ok::<_, Infallible>).boxed());
    // `any_service` takes the body out of the answer to a HEAD request.
    Router::new().fallback_service(any_service(service))
}
