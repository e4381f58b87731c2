//! Passes a request on to the server that an APIService names, as the user who sent it.

use std::sync::Arc;

use axum::body::Body;
use flyball_api::ApiError;
use futures::StreamExt;
use http::StatusCode;
use tokio_util::sync::CancellationToken;

use super::{headers, join, take_upgrade};
use crate::{
    User,
    aggregator::Aggregator,
    edge::{
        limits::Content,
        reply::Reply,
        request::{Operation, no_such_method},
        routes::Handle,
    },
    registry::no_such_resource,
};

pub struct Aggregated {
    pub aggregator: Arc<Aggregator>,
    pub stopping: CancellationToken,
}

#[tonic::async_trait]
impl Handle for Aggregated {
    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let Operation::Http { mut head, body, .. } = operation else { return Err(no_such_method()) };
        let extension = self.aggregator.at_path(head.parts.uri.path()).ok_or_else(no_such_resource)?;
        let client_upgrade = take_upgrade(&mut head);
        let mut request = http::Request::new(body);
        // The other server must read the query as it was authorized here.
        let query = head.query.encode()?;
        let url = [head.parts.uri.path(), if query.is_empty() { "" } else { "?" }, &query].concat();
        (*request.method_mut(), *request.uri_mut()) =
            (head.parts.method.clone(), url.parse().map_err(ApiError::bad_request)?);
        *request.headers_mut() = headers::of_request(&head, client_upgrade.is_some());
        let response = extension.available()?.client.send(&user, request).await;
        let mut response = response.map_err(|error| extension.unavailable(error))?;

        let status = response.status();
        headers::remove_hop_by_hop(response.headers_mut(), status == StatusCode::SWITCHING_PROTOCOLS);
        *response.version_mut() = head.parts.version;
        if status == StatusCode::SWITCHING_PROTOCOLS {
            let client =
                client_upgrade.ok_or_else(|| extension.unavailable("it has switched protocols unasked"))?;
            return Ok(join(client, response, (), self.stopping.clone()));
        }
        // Clients would follow it with their credentials.
        if status.is_redirection() && status != StatusCode::NOT_MODIFIED {
            return Err(extension.unavailable("it answered with a redirect"));
        }
        let mut response = response.map(|body| Content::relayed(Body::new(body)));
        let (stream, stopped) = (&mut response.body_mut().stream, self.stopping.clone().cancelled_owned());
        *stream = stream.take().map(|frames| frames.take_until(stopped).boxed());
        Ok(Reply::Http(response))
    }
}
