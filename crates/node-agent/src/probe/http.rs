//! An HTTP probe or hook.

use std::{fmt, sync::Arc};

use anyhow::bail;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode,
    header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT},
};
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::action::connect;
use crate::pod::{HttpGet, Scheme};

const MOST_REDIRECTS: usize = 10;

/// The program answered, with this status.
#[derive(Debug)]
pub struct Rejected(StatusCode);

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HTTP probe failed with statuscode: {}", self.0.as_u16())
    }
}

/// A redirect to another path is followed. One to anywhere else passes, as on Kubernetes.
pub async fn get(get: &HttpGet, authority: &str) -> anyhow::Result<()> {
    let mut path = format!("/{}", get.path.strip_prefix('/').unwrap_or(&get.path));
    for _ in 0..=MOST_REDIRECTS {
        let mut request = Request::get(&path).body(Empty::new())?;
        *request.headers_mut() = headers(get, authority)?;
        let stream = connect(authority).await?;
        let response = match get.scheme {
            Scheme::Http => exchange(stream, request).await?,
            Scheme::Https => {
                exchange(tls()?.connect(stream.peer_addr()?.ip().into(), stream).await?, request).await?
            }
        };
        let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
        match location.filter(|location| location.starts_with('/') && !location.starts_with("//")) {
            Some(next) if response.status().is_redirection() => path = next.into(),
            _ if response.status().as_u16() < 400 => return Ok(()),
            _ => bail!(Rejected(response.status())),
        }
    }
    bail!("more than {MOST_REDIRECTS} redirects")
}

fn headers(get: &HttpGet, authority: &str) -> anyhow::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    // Servers look for this user agent to keep probes out of their logs.
    let defaults =
        [(HOST, authority), (USER_AGENT, "kube-probe/1.34"), (ACCEPT, "*/*"), (CONNECTION, "close")];
    for header in &get.http_headers {
        headers.try_append(HeaderName::try_from(&header.name)?, HeaderValue::try_from(&header.value)?)?;
    }
    for (name, value) in defaults {
        headers.try_entry(name)?.or_try_insert(HeaderValue::try_from(value)?)?;
    }
    Ok(headers)
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
) -> hyper::Result<Response<()>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(sender.send_request(request).await?.map(drop))
}

fn tls() -> Result<TlsConnector, rustls::Error> {
    let config =
        ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(
        config.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer)).with_no_client_auth(),
    )
    .into())
}

#[expect(deprecated, reason = "a probe keeps no secret, so it needs no post-quantum key exchange")]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// A probe asks whether a program answers, not who it is, and no certificate names a pod's address.
#[derive(Debug)]
struct AnyServer;

type Checked = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
