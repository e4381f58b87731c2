//! The cryptography behind every TLS connection that a program sets up by itself.

use std::{io, net::Ipv4Addr, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::io::{AsyncRead, AsyncWrite, join, split};
use tokio_rustls::TlsConnector;
use tokio_stream::StreamExt;
use tokio_util::io::{ReaderStream, StreamReader};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is what all of Flyball links")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Takes any certificate. It is for probing or proxying to a pod, where nothing says who should have signed it.
pub async fn connect_unverified<S>(socket: S) -> io::Result<impl AsyncRead + AsyncWrite + Unpin>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = config.map_err(io::Error::other)?.dangerous();
    let config = config.with_custom_certificate_verifier(Arc::new(NoCertificateCheck)).with_no_client_auth();
    // With an address in place of a name, none is sent.
    let stream = TlsConnector::from(Arc::new(config)).connect(Ipv4Addr::UNSPECIFIED.into(), socket).await?;
    let (reader, writer) = split(stream);
    // Many servers end a body by closing the socket, without the alert that rustls insists on. hyper
    // still notices a body that is shorter than it was said to be.
    let data = ReaderStream::new(reader)
        .take_while(|read| !read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof));
    Ok(join(StreamReader::new(data), writer))
}

#[derive(Debug)]
pub struct NoCertificateCheck;

type SignatureResult = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for NoCertificateCheck {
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

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> SignatureResult {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> SignatureResult {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
