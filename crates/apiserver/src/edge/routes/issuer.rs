//! OIDC discovery, with which others check ServiceAccount tokens by themselves.

use std::sync::Arc;

use flyball_api::ApiError;
use http::{HeaderValue, header::CACHE_CONTROL};

use super::Handle;
use crate::{
    User,
    access::{Access, CONFIGURATION_PATH, KEYS_PATH},
    edge::{
        head::media::JSON,
        limits::Content,
        reply::Reply,
        request::{Operation, no_such_method},
        rest::respond,
    },
};

/// Some clients add a slash.
pub const PATHS: [&str; 4] =
    [CONFIGURATION_PATH, "/.well-known/openid-configuration/", KEYS_PATH, "/openid/v1/jwks/"];

pub struct IssuerDiscovery(pub Arc<Access>);

#[tonic::async_trait]
impl Handle for IssuerDiscovery {
    async fn handle(&self, _: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let head = match operation {
            Operation::Http { head, .. } if head.is_read() => head,
            _ => return Err(no_such_method()),
        };
        let tokens = self.0.tokens();
        let (media_type, document) = if head.parts.uri.path().starts_with(KEYS_PATH) {
            ("application/jwk-set+json", tokens.public_keys().await)
        } else {
            (JSON, tokens.issuer().configuration())
        };
        let mut response = respond(media_type, Content::whole(document.to_string().into_bytes()));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("public, max-age=3600"));
        Ok(Reply::Http(response))
    }
}
