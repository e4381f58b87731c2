//! The connection under a client.

use std::time::Duration;

use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use tonic::{
    Status,
    body::Body,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};
use tower::{ServiceBuilder, util::BoxCloneSyncService};

use crate::{Kubeconfig, KubeconfigError};

/// Anything that answers gRPC requests.
pub type Transport = BoxCloneSyncService<Request<Body>, Response<Body>, Status>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Until the response's headers; a stream may then run for ever.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A silent connection is probed this often, so that a watch notices a server that has vanished.
const PING_INTERVAL: Duration = Duration::from_secs(30);

pub fn over_tls(config: &Kubeconfig) -> Result<impl Fn() -> Transport + use<>, KubeconfigError> {
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&config.authority));
    if let Some((certificate, key)) = &config.identity {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    let endpoint = Endpoint::from_shared(config.server.clone())?
        .tls_config(tls)?
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(CALL_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL);
    let bearer = config.token.as_deref().map(bearer).transpose()?;
    let authorize = move |mut request: Request<Body>| {
        request.headers_mut().extend(bearer.clone().map(|bearer| (AUTHORIZATION, bearer)));
        request
    };
    Ok(move || {
        ServiceBuilder::new()
            .layer(Transport::layer())
            .map_request(authorize.clone())
            .map_err(|error: tonic::transport::Error| Status::from_error(error.into()))
            .service(endpoint.connect_lazy())
    })
}

fn bearer(token: &str) -> Result<HeaderValue, KubeconfigError> {
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| KubeconfigError::Token)?;
    header.set_sensitive(true);
    Ok(header)
}
