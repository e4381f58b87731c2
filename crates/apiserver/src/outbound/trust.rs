//! Whose certificates another server may show.

use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_daemon::tls::{NoCertificateCheck, provider};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use x509_parser::prelude::{FromDer, X509Certificate};

/// Trusts the certificates of `bundle`, which is PEM in base64, or the machine's if it is empty.
pub fn config(bundle: &str) -> anyhow::Result<ClientConfig> {
    let trusted = if bundle.is_empty() {
        rustls_native_certs::load_native_certs().certs
    } else {
        let pem = BASE64_STANDARD.decode(bundle)?;
        CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>().context("its caBundle is not PEM")?
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    ensure!(!roots.is_empty(), "its caBundle holds no certificate");
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build()?;
    config_with(Arc::new(Verifier { chains, trusted }))
}

/// Takes any certificate.
pub fn unverified() -> anyhow::Result<ClientConfig> {
    config_with(Arc::new(NoCertificateCheck))
}

fn config_with(verifier: Arc<dyn ServerCertVerifier>) -> anyhow::Result<ClientConfig> {
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth())
}

/// Also takes a trusted certificate itself. Many webhooks serve with the one self-signed certificate that
/// is their bundle, which Go accepts and WebPKI does not.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.trusted.iter().any(|trusted| trusted.as_ref() == shown.as_ref()) {
            return self.chains.verify_server_cert(shown, intermediates, name, ocsp, now);
        }
        verify_server_name(&ParsedCertificate::try_from(shown)?, name)?;
        let (_, parsed) = X509Certificate::from_der(shown).map_err(|_| CertificateError::BadEncoding)?;
        if parsed.validity().is_valid() {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::Expired.into())
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
