//! Reading the two fields that hold PEM in base64: `spec.request` and `status.certificate`.

use base64::prelude::{BASE64_STANDARD, Engine};
use pem::Pem;
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate, X509CertificationRequest};

/// What a PKCS #10 request asks for, its extensions aside. Its sender holds the key.
pub struct SigningRequest {
    /// `None` stands for a value that is not text, here and in `organizations`.
    pub common_names: Vec<Option<String>>,
    pub organizations: Vec<Option<String>>,
    /// A SubjectPublicKeyInfo, as DER.
    pub public_key: Vec<u8>,
}

impl SigningRequest {
    /// Reads the first block, and checks its signature.
    pub fn decode(field: &str) -> Result<Self, &'static str> {
        let blocks = blocks(field)?;
        let block = blocks.first().filter(|block| block.tag() == "CERTIFICATE REQUEST");
        let block = block.ok_or("PEM block type must be CERTIFICATE REQUEST")?;
        let Ok(([], request)) = X509CertificationRequest::from_der(block.contents()) else {
            return Err("its PEM block is not a PKCS #10 request");
        };
        request.verify_signature().map_err(|_| {
            "its signature is wrong, or its key is none of RSA with 2048 bits or more, P-256, P-384 and Ed25519"
        })?;
        let info = &request.certification_request_info;
        let text = |attribute: &AttributeTypeAndValue| attribute.as_str().ok().map(String::from);
        Ok(Self {
            common_names: info.subject.iter_common_name().map(text).collect(),
            organizations: info.subject.iter_organization().map(text).collect(),
            public_key: info.subject_pki.raw.into(),
        })
    }
}

/// Text may stand around the blocks.
pub fn check_certificates(field: &str) -> Result<(), &'static str> {
    let blocks = blocks(field)?;
    if blocks.is_empty() {
        return Err("must contain at least one CERTIFICATE PEM block");
    }
    blocks.iter().try_for_each(|block| {
        if block.tag() != "CERTIFICATE" || block.headers().iter().next().is_some() {
            return Err("only CERTIFICATE PEM blocks without headers are allowed");
        }
        X509Certificate::from_der(block.contents()).map(drop).map_err(|_| "a PEM block is not a certificate")
    })
}

fn blocks(field: &str) -> Result<Vec<Pem>, &'static str> {
    let text = BASE64_STANDARD.decode(field).map_err(|_| "expected PEM in base64")?;
    pem::parse_many(text).map_err(|_| "a PEM block is malformed")
}
