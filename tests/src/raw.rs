//! A client for both protocols that does only what it is told. It never retries or reconnects, and it can stall
//! a request's body or leave an answer unread.

mod call;

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flyball_api::ApiError;
use flyball_client::Kubeconfig;
use futures::{StreamExt, stream};
use http::{HeaderMap, Request, Response, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    client::conn::http2::{Builder, SendRequest},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

pub use self::call::{Call, Protocol, selection, target};

/// Room for 2,000 unread answers, so that none of them stalls the connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
const STREAM_WINDOW_BYTES: u32 = 256 << 10;

type Body = UnsyncBoxBody<Bytes, Infallible>;

/// A user of an API server on this machine.
#[derive(Clone)]
pub struct Caller {
    pub address: SocketAddr,
    tls: TlsConnector,
}

/// One HTTP/2 connection, which is closed when its last clone is dropped.
#[derive(Clone)]
pub struct Connection {
    address: SocketAddr,
    sender: SendRequest<Body>,
    _driver: Arc<AbortOnDropHandle<hyper::Result<()>>>,
}

/// A response that has been read to its end.
#[derive(Debug)]
pub struct Answer {
    /// The HTTP status, also for a gRPC call.
    pub code: u16,
    /// That of a refusal.
    pub message: String,
    pub body: Bytes,
}

impl Caller {
    pub fn new(config: &Kubeconfig) -> Result<Self> {
        let address: SocketAddr = config.server.trim_start_matches("https://").parse()?;
        ensure!(address.ip().is_loopback(), "{address} is not on this machine");
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(&config.authority)?)?;
        let (certificate, key) = config.identity.as_ref().context("the kubeconfig has no certificate")?;
        let chain = vec![CertificateDer::from_pem_slice(certificate)?];
        #[expect(deprecated, reason = "ring is the only provider that is linked")]
        let tls = ClientConfig::builder().with_root_certificates(Arc::new(roots));
        let mut tls = tls.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
        tls.alpn_protocols = vec![b"h2".into()];
        Ok(Self { address, tls: Arc::new(tls).into() })
    }

    pub async fn connect(&self) -> Result<Connection> {
        self.handshake(TcpStream::connect(self.address).await?).await
    }

    pub async fn handshake(&self, socket: TcpStream) -> Result<Connection> {
        socket.set_nodelay(true)?;
        let stream = self.tls.connect(self.address.ip().into(), socket).await?;
        let (sender, driver) = Builder::new(TokioExecutor::new())
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        let driver = Arc::new(AbortOnDropHandle::new(tokio::spawn(driver)));
        Ok(Connection { address: self.address, sender, _driver: driver })
    }
}

impl Connection {
    pub async fn call(&self, call: &Call) -> Result<Answer> {
        Answer::read(self.send(call).await?).await
    }

    /// Returns the body, unless the call is refused.
    pub async fn succeed(&self, call: &Call) -> Result<Bytes> {
        let Answer { code, message, body } = self.call(call).await?;
        ensure!(code < 300, "{} {:.100} got {code}: {message}", call.method, call.path);
        Ok(body)
    }

    /// Returns once the head of the response has come.
    pub async fn send(&self, call: &Call) -> Result<Response<Incoming>> {
        self.request(call, Full::new(call.body.clone()).boxed_unsync()).await
    }

    /// As [`Self::send`], but the last byte of the body never follows.
    pub async fn send_stalled(&self, call: &Call) -> Result<Response<Incoming>> {
        let start = Frame::data(call.body.slice(..call.body.len() - 1));
        let body = StreamBody::new(stream::iter([Ok(start)]).chain(stream::pending()));
        self.request(call, body.boxed_unsync()).await
    }

    async fn request(&self, call: &Call, body: Body) -> Result<Response<Incoming>> {
        let request = Request::builder()
            .method(call.method.clone())
            .uri(format!("https://{}{}", self.address, call.path))
            .header(header::CONTENT_TYPE, call.content_type)
            .header(header::ACCEPT, call.accept)
            .header(header::TE, "trailers");
        Ok(self.sender.clone().send_request(request.body(body)?).await?)
    }
}

impl Answer {
    pub async fn read(response: Response<Incoming>) -> Result<Self> {
        let (head, body) = response.into_parts();
        let status_in = |headers: &HeaderMap| tonic::Status::from_header_map(headers);
        let (status, body) = match status_in(&head.headers) {
            Some(status) => (Some(status), Bytes::new()),
            None => {
                let body = body.collect().await?;
                (body.trailers().and_then(status_in), body.to_bytes())
            }
        };
        let (code, message) =
            match status.filter(|status| status.code() != tonic::Code::Ok).map(ApiError::from) {
                Some(error) => (error.http_code(), error.message),
                None if head.status.is_success() => (head.status.as_u16(), String::new()),
                None => {
                    let status: Value = serde_json::from_slice(&body)?;
                    (head.status.as_u16(), status["message"].as_str().unwrap_or_default().into())
                }
            };
        Ok(Self { code, message, body })
    }
}

/// Lets this process open as many connections as it may.
pub fn raise_descriptor_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
