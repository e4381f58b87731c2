//! The TLS handshake. A client's certificate is judged after it, so that a bad one earns a 401 that
//! a person can read, and not a broken connection.

use std::{io, sync::Arc, time::Duration};

use anyhow::Context;
use flyball_daemon::tls::provider;
use jiff::Timestamp;
use parking_lot::RwLock;
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::{
        ClientHello, ResolvesServerCert, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::pki::{CertificateIdentity, Credentials};

#[derive(Clone)]
pub struct Tls {
    acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
    current: Arc<ServerCertificate>,
}

impl Tls {
    pub fn new(root: &CertificateDer<'static>, server: Credentials) -> anyhow::Result<Self> {
        let provider = provider();
        let mut roots = RootCertStore::empty();
        roots.add(root.clone())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let current =
            Arc::new(ServerCertificate { root: root.clone(), chain: RwLock::new(chain(root, server)?) });
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(PossessionOnly(verifier.clone())))
            .with_cert_resolver(current.clone());
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self { acceptor: Arc::new(config).into(), verifier, current })
    }

    /// Replaces the server's certificate, from the next handshake on.
    pub fn replace_certificate(&self, server: Credentials) -> anyhow::Result<()> {
        *self.current.chain.write() = chain(&self.current.root, server)?;
        Ok(())
    }

    /// That of the server's certificate.
    pub fn expiry(&self) -> Timestamp {
        self.current.chain.read().expiry
    }

    /// Also returns whom the cluster's authority says the client is.
    pub async fn accept(
        &self,
        socket: TcpStream,
    ) -> io::Result<(TlsStream<TcpStream>, Option<CertificateIdentity>)> {
        let stream = self.acceptor.accept(socket).await?;
        let holder = stream.get_ref().1.peer_certificates().and_then(|chain| self.verify(chain));
        Ok((stream, holder))
    }

    /// Leaves the certificate's own dates for each request to check, since the clock may be wrong just now.
    fn verify(&self, chain: &[CertificateDer]) -> Option<CertificateIdentity> {
        let (leaf, intermediates) = chain.split_first()?;
        let holder = CertificateIdentity::of(leaf)?;
        let second = Timestamp::now().min(holder.expiry).max(holder.not_before).as_second();
        let time = UnixTime::since_unix_epoch(Duration::from_secs(second.try_into().ok()?));
        self.verifier.verify_client_cert(leaf, intermediates, time).ok().map(|_| holder)
    }
}

#[derive(Debug)]
struct ServerCertificate {
    root: CertificateDer<'static>,
    chain: RwLock<Chain>,
}

#[derive(Debug)]
struct Chain {
    key: Arc<CertifiedKey>,
    expiry: Timestamp,
}

impl ResolvesServerCert for ServerCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.chain.read().key.clone())
    }
}

/// The root is sent too, for a machine that is joining and has only its fingerprint.
fn chain(root: &CertificateDer<'static>, server: Credentials) -> anyhow::Result<Chain> {
    let expiry =
        CertificateIdentity::of(&server.certificate).context("cannot read the server's certificate")?.expiry;
    let key = CertifiedKey::from_der(vec![server.certificate, root.clone()], server.key.into(), &provider())?;
    Ok(Chain { key: Arc::new(key), expiry })
}

/// Checks that a client holds the key of the certificate that it shows, and nothing about its issuer.
#[derive(Debug)]
struct PossessionOnly(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for PossessionOnly {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
