//! Learns a cluster's certificate authority from a server that cannot be trusted yet.
//!
//! An API server shows the authority's certificate along with its own. The handshake is broken off there, so
//! nothing is ever sent, and the certificate is of use only if it is the one that the token pins.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use flyball_credentials::join_token::JoinToken;
use http::Uri;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;

const TIMEOUT: Duration = Duration::from_secs(20);
const HTTPS_PORT: u16 = 443;

/// The pinned certificate, as PEM.
pub async fn authority(server: &Uri, token: &JoinToken) -> Result<String> {
    let chain = timeout(TIMEOUT, chain_of(server)).await.context("it does not answer").flatten();
    let chain = chain.with_context(|| format!("cannot reach {server}"))?;
    match chain.into_iter().find(|certificate| token.pins(certificate)) {
        Some(root) => Ok(pem::encode(&pem::Pem::new("CERTIFICATE", root.to_vec()))),
        None => bail!(
            "the certificate authority of {server} is not the one that the token pins, so the token was not sent; \
             the token is for another cluster, or somebody is in between"
        ),
    }
}

async fn chain_of(server: &Uri) -> Result<Vec<CertificateDer<'static>>> {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let provider = flyball_daemon::tls::provider();
    let recorder = Arc::new(ChainRecorder { provider: provider.clone(), chain: OnceLock::new() });
    let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = config.dangerous().with_custom_certificate_verifier(recorder.clone()).with_no_client_auth();
    let socket = TcpStream::connect((host, server.port_u16().unwrap_or(HTTPS_PORT))).await?;
    let handshake = TlsConnector::from(Arc::new(config)).connect(host.to_owned().try_into()?, socket).await;
    match recorder.chain.get() {
        Some(chain) => Ok(chain.clone()),
        None => Ok(handshake.map(|_| Vec::new())?),
    }
}

/// Records the certificates that a server presents, and rejects them all.
#[derive(Debug)]
struct ChainRecorder {
    provider: Arc<CryptoProvider>,
    chain: OnceLock<Vec<CertificateDer<'static>>>,
}

fn reject<T>() -> Result<T, Error> {
    Err(rustls::CertificateError::UnknownIssuer.into())
}

impl ServerCertVerifier for ChainRecorder {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        issuers: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.chain.get_or_init(|| issuers.iter().map(|issuer| issuer.clone().into_owned()).collect());
        reject()
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        reject()
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        reject()
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
