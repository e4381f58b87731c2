//! What the server says about itself: its health, version and metrics, and gRPC's health check and reflection.

use std::{
    env::consts::{ARCH, OS},
    sync::Arc,
};

use axum::Router;
use flyball_api::{ApiError, proto};
use flyball_daemon::metrics;
use serde_json::{Value, json};
use tonic::service::Routes;
use tower::ServiceExt;

use super::Handle;
use crate::{
    Api, User,
    edge::{
        limits::{Content, SMALL_BODY_BYTES},
        reply::{Format, Reply},
        request::{Operation, no_such_method},
        rest::{respond, respond_with_value},
    },
};

pub const PUBLIC_PATHS: [&str; 8] = [
    "/healthz",
    "/readyz",
    "/livez",
    "/healthz/ping",
    "/readyz/ping",
    "/livez/ping",
    "/version",
    "/version/",
];
pub const METRICS_PATH: &str = "/metrics";
pub const SERVICE_PATHS: [&str; 4] = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];

pub struct Health {
    pub api: Api,
}

#[tonic::async_trait]
impl Handle for Health {
    async fn handle(&self, _: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let Operation::Http { head, .. } = operation else { return Err(no_such_method()) };
        if !head.is_read() {
            return Err(no_such_method());
        }
        let text = |media_type, text: String| respond(media_type, Content::whole(text.into_bytes()));
        Ok(Reply::Http(match head.parts.uri.path() {
            METRICS_PATH => text(metrics::MEDIA_TYPE, metrics::render()),
            "/version" | "/version/" => respond_with_value(Format::PrettyJson, &version())?,
            // The port opens only once the server is ready. After that, only its store can make it unready.
            path => {
                if matches!(path, "/healthz" | "/readyz") {
                    self.api.refresh().await?;
                }
                text("text/plain; charset=utf-8", "ok".into())
            }
        }))
    }
}

fn version() -> Value {
    json!({
        "major": "1",
        "minor": "34",
        "gitVersion": concat!("v1.34.3+flyball.", env!("CARGO_PKG_VERSION")),
        "gitCommit": "",
        "gitTreeState": "",
        "buildDate": "",
        "goVersion": "",
        "compiler": "rustc",
        "platform": format!("{OS}/{ARCH}"),
    })
}

/// gRPC's health check and reflection, as tonic implements them.
pub struct StandardServices(Router);

impl StandardServices {
    pub fn new() -> Self {
        const VALID: &str = "the descriptors were compiled with this program";
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let health = tonic_health::server::health_reporter().1;
        let routes = Routes::new(health.max_decoding_message_size(SMALL_BODY_BYTES))
            .add_service(reflection().build_v1().expect(VALID).max_decoding_message_size(SMALL_BODY_BYTES))
            .add_service(
                reflection().build_v1alpha().expect(VALID).max_decoding_message_size(SMALL_BODY_BYTES),
            );
        Self(routes.into_axum_router())
    }
}

#[tonic::async_trait]
impl Handle for StandardServices {
    async fn handle(&self, _: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let Operation::Http { head, body, .. } = operation else { return Err(no_such_method()) };
        let Ok(response) = self.0.clone().oneshot(http::Request::from_parts(head.parts, body)).await;
        Ok(Reply::Http(response.map(Content::relayed)))
    }
}
