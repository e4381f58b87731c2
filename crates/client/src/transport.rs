//! The connection to one API server.

use std::{error::Error, iter, sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason};
use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tonic::{
    Code, ConnectError, Status,
    body::Body,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};
use tower::{ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};

use crate::{Kubeconfig, KubeconfigError};

/// Anything that answers gRPC requests.
pub type Transport = BoxCloneSyncService<Request<Body>, Response<Body>, Status>;

/// Opens a connection to one server.
pub type Dial = Arc<dyn Fn() -> Transport + Send + Sync>;

/// How long a connection may be silent before it is probed, and how long a probe or a handshake may take.
const SINGLE_SERVER_TIMEOUT: Duration = Duration::from_secs(20);
/// Short enough that a leader reaches another server before its Lease runs out.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(4);
/// Limits the wait for a response's headers. A stream may then stay open for ever.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The HTTP/2 flow-control window: how much a server may send on one stream before it is read.
const STREAM_WINDOW_BYTES: u32 = 512 << 10;
/// How often a connection that is in use looks for renewed credentials.
const RENEWAL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Notified when a server refuses this process's credentials, since its clock may have been set past their
/// expiry.
pub static CREDENTIALS_REFUSED: Notify = Notify::const_new();

pub fn over_tls(config: &Kubeconfig, server: &str) -> Result<Dial, KubeconfigError> {
    let settings = Settings::new(config.clone(), server.into())?;
    Ok(Arc::new(move || {
        let connection =
            Connection { transport: settings.connect(), settings: settings.clone(), checked: Instant::now() };
        let connection = Arc::new(Mutex::new(connection));
        Transport::new(service_fn(move |request| connection.lock().current().oneshot(request)))
    }))
}

/// A connection that is replaced when the credentials change. Open streams stay on the old one.
struct Connection {
    settings: Settings,
    transport: Transport,
    checked: Instant,
}

impl Connection {
    fn current(&mut self) -> Transport {
        if self.checked.elapsed() >= RENEWAL_CHECK_INTERVAL {
            self.checked = Instant::now();
            if let Some(settings) = self.settings.renewed() {
                (self.transport, self.settings) = (settings.connect(), settings);
            }
        }
        self.transport.clone()
    }
}

/// A server's address, and the credentials to present to it.
#[derive(Clone)]
struct Settings {
    config: Kubeconfig,
    server: String,
    endpoint: Endpoint,
    bearer: Option<HeaderValue>,
}

impl Settings {
    fn new(config: Kubeconfig, server: String) -> Result<Self, KubeconfigError> {
        let timeout = match config.servers().len() {
            1 => SINGLE_SERVER_TIMEOUT,
            _ => FAILOVER_TIMEOUT,
        };
        let authority = Certificate::from_pem(&config.authority);
        let mut tls = ClientTlsConfig::new().ca_certificate(authority).timeout(timeout);
        if let Some((certificate, key)) = &config.identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        let endpoint = Endpoint::from_shared(server.clone())?
            .tls_config(tls)?
            .tcp_nodelay(true)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .connect_timeout(timeout)
            .timeout(CALL_TIMEOUT)
            .http2_keep_alive_interval(timeout)
            .keep_alive_timeout(timeout);
        let bearer = config.token.as_deref().map(bearer).transpose()?;
        Ok(Self { config, server, endpoint, bearer })
    }

    /// The settings from the kubeconfig file, if it has changed. A file that cannot be parsed is ignored. So is
    /// one that describes another cluster, whose credentials this server must not see.
    fn renewed(&self) -> Option<Self> {
        let config = self.config.reload().filter(|config| *config != self.config)?;
        let is_same_cluster = config.servers().contains(&self.server.as_str());
        is_same_cluster.then(|| Self::new(config, self.server.clone()).ok())?
    }

    fn connect(&self) -> Transport {
        let bearer = self.bearer.clone();
        let authorize = move |mut request: Request<Body>| {
            request.headers_mut().extend(bearer.clone().map(|bearer| (AUTHORIZATION, bearer)));
            request
        };
        ServiceBuilder::new()
            .layer(Transport::layer())
            .map_request(authorize)
            .map_response(notify_if_unauthenticated)
            .map_err(to_status)
            .service(self.endpoint.connect_lazy())
    }
}

fn notify_if_unauthenticated(response: Response<Body>) -> Response<Body> {
    let code = response.headers().get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()));
    if code == Some(Code::Unauthenticated) {
        CREDENTIALS_REFUSED.notify_waiters();
    }
    response
}

/// A request for which no connection could be made was not sent, so even a write may be repeated.
fn to_status(error: tonic::transport::Error) -> Status {
    let was_not_sent =
        iter::successors(error.source(), |&cause| cause.source()).any(|cause| cause.is::<ConnectError>());
    let status = Status::from_error(error.into());
    if was_not_sent {
        return ApiError { reason: ErrorReason::ServiceUnavailable, ..status.into() }.into();
    }
    status
}

fn bearer(token: &str) -> Result<HeaderValue, KubeconfigError> {
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| KubeconfigError::Token)?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn renewed_credentials_are_taken_up_but_not_those_of_another_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("config");
        let write = |current: &str, server: &str, token: &str| {
            let config = format!(
                "current-context: {current}
contexts: [{{name: a, context: {{cluster: c, user: a}}}}, {{name: b, context: {{cluster: c, user: b}}}}]
clusters: [{{name: c, cluster: {{server: '{server}', certificate-authority-data: ''}}}}]
users: [{{name: a, user: {{token: {token}}}}}, {{name: b, user: {{token: other}}}}]"
            );
            fs::write(&file, config).unwrap();
        };
        write("a", "https://here", "old");
        let settings = Settings::new(Kubeconfig::load(&file).unwrap(), "https://here".into()).unwrap();
        let renewed = || settings.renewed().and_then(|settings| settings.config.token);
        assert_eq!(renewed(), None);
        write("b", "https://here", "new");
        assert_eq!(renewed().as_deref(), Some("new"));
        write("a", "https://elsewhere", "new");
        assert_eq!(renewed(), None);
        fs::write(&file, "{").unwrap();
        assert_eq!(renewed(), None);
    }
}
