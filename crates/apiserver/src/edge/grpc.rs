//! The gRPC services of `proto/`, with reflection and health.

mod batch;
mod elections;
mod messages;
mod nodes;
mod objects;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
};
use flyball_api::{
    ApiError, ErrorReason,
    proto::{
        self, elections_server::ElectionsServer, nodes_server::NodesServer, objects_server::ObjectsServer,
    },
};
use futures::{Stream, StreamExt, stream, stream::BoxStream};
use tonic::{Status, service::Routes};

use super::{Edge, Protocol, limits::BODY_BYTES};
use crate::User;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Service(Arc<Edge>);

pub fn router(edge: &Arc<Edge>) -> Router {
    const VALID: &str = "the descriptors were compiled with this program";
    let service = Service(edge.clone());
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let objects = Routes::new(ObjectsServer::new(service.clone()))
        .into_axum_router()
        .layer(from_fn_with_state(edge.clone(), read_whole));
    Routes::from(objects)
        .add_service(ElectionsServer::new(service.clone()).max_decoding_message_size(BODY_BYTES))
        .add_service(NodesServer::new(service).max_decoding_message_size(BODY_BYTES))
        .add_service(tonic_health::server::health_reporter().1)
        .add_service(reflection().build_v1().expect(VALID))
        .add_service(reflection().build_v1alpha().expect(VALID))
        .into_axum_router()
}

/// Holds the calls that take one message to the limits on a body.
async fn read_whole(State(edge): State<Arc<Edge>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    match edge.limits.read(body).await {
        Ok(bytes) => next.run(Request::from_parts(head, bytes.into())).await,
        Err(error) => Protocol::Grpc.refuse(error),
    }
}

/// Who sent a request, and its message.
fn open<T>(request: tonic::Request<T>) -> (Arc<User>, T) {
    let (_, mut extensions, message) = request.into_parts();
    (extensions.remove().expect("the authentication layer has run"), message)
}

/// For a stream that only its client ends on purpose: any other end asks the client to come back.
fn endless<T: Send + 'static>(
    replies: impl Stream<Item = Result<T, ApiError>> + Send + 'static,
) -> Replies<T> {
    let ended = ApiError::new(ErrorReason::ServiceUnavailable, "the server has ended the stream");
    replies.chain(stream::iter([Err(ended)])).map(|reply| reply.map_err(Status::from)).boxed()
}
