//! Certificates on P-256 keys, with the key identifiers and usages that strict verifiers demand.
//!
//! The clock may be wrong when one is issued, so each is valid from a fixed day in the past, and the authority's
//! has no end.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SigningKey, date_time_ymd,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use x509_parser::prelude::{ASN1Time, FromDer, GeneralName, X509Certificate};
use yasna::{DERWriterSeq, models::ObjectIdentifier};

use crate::revocation::{Lineage, Subject};

/// What starts the alternative name that holds a client's lineage. Unlike an extension, a URI needs no
/// registered identifier.
const LINEAGE_URI: &str = "flyball:lineage:";

pub struct Credentials {
    pub certificate: CertificateDer<'static>,
    pub key: KeyPair,
}

impl Credentials {
    pub(super) fn from_pem(pem: &str) -> anyhow::Result<Self> {
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())?;
        Ok(Self { certificate: CertificateDer::from_pem_slice(pem.as_bytes())?, key: (&key).try_into()? })
    }

    pub(super) fn to_pem(&self) -> String {
        to_pem(&self.certificate) + &self.key.serialize_pem()
    }
}

/// What a client's certificate says.
pub struct CertificateIdentity {
    pub user: String,
    pub groups: Vec<String>,
    /// A SubjectPublicKeyInfo, as DER.
    pub public_key: Vec<u8>,
    pub not_before: Timestamp,
    pub expiry: Timestamp,
    pub lineage: Lineage,
}

impl CertificateIdentity {
    /// Does not ask who signed it.
    pub fn of(certificate: &CertificateDer) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
        let subject = certificate.subject();
        let user = subject.iter_common_name().next()?.as_str().ok().filter(|name| !name.is_empty())?;
        let names = certificate.subject_alternative_name().ok()?;
        let stated = names.iter().flat_map(|names| &names.value.general_names).find_map(|name| match name {
            GeneralName::URI(uri) => uri.strip_prefix(LINEAGE_URI),
            _ => None,
        });
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        Some(Self {
            user: user.into(),
            groups: subject
                .iter_organization()
                .filter_map(|group| Some(group.as_str().ok()?.into()))
                .collect(),
            public_key: certificate.public_key().raw.into(),
            not_before: time(certificate.validity().not_before),
            expiry: time(certificate.validity().not_after),
            lineage: match stated {
                Some(text) => serde_json::from_slice(&BASE64.decode(text).ok()?).ok()?,
                None => Lineage::assumed(Subject::User(user.into())),
            },
        })
    }
}

pub fn to_pem(certificate: &CertificateDer) -> String {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate.to_vec()), style)
}

pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub fn new_authority() -> anyhow::Result<Credentials> {
    authority("flyball-ca", new_key()?)
}

pub fn authority(name: &str, key: KeyPair) -> anyhow::Result<Credentials> {
    let mut params = params(name, Vec::new(), Duration::ZERO)?;
    params.not_after = date_time_ymd(9999, 1, 1);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.extend([KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign]);
    Ok(Credentials { certificate: params.self_signed(&key)?.into(), key })
}

pub fn new_server(
    issuer: &Issuer<KeyPair>,
    names: Vec<String>,
    lifetime: Duration,
) -> anyhow::Result<Credentials> {
    let (params, key) = (params("flyball-apiserver", names, lifetime)?, new_key()?);
    Ok(Credentials { certificate: new_leaf(issuer, params, &key, ExtendedKeyUsagePurpose::ServerAuth)?, key })
}

pub fn new_client(
    issuer: &Issuer<KeyPair>,
    user: &str,
    groups: &[String],
    key: &impl PublicKeyData,
    lifetime: Duration,
    lineage: &Lineage,
) -> anyhow::Result<CertificateDer<'static>> {
    let mut params = params(user, Vec::new(), lifetime)?;
    let uri = format!("{LINEAGE_URI}{}", BASE64.encode(serde_json::to_vec(lineage)?));
    params.subject_alt_names.push(SanType::URI(uri.try_into()?));
    let leaf = new_leaf(issuer, params, key, ExtendedKeyUsagePurpose::ClientAuth)?;
    with_subject(&leaf, subject(user, groups), issuer.key())
}

pub fn new_leaf(
    issuer: &Issuer<KeyPair>,
    mut params: CertificateParams,
    key: &impl PublicKeyData,
    purpose: ExtendedKeyUsagePurpose,
) -> anyhow::Result<CertificateDer<'static>> {
    params.is_ca = IsCa::ExplicitNoCa;
    params.extended_key_usages = vec![purpose];
    params.use_authority_key_identifier_extension = true;
    // rcgen would derive it from the key, which a renewal keeps.
    params.serial_number = Some(uuid::Uuid::new_v4().as_bytes().to_vec().into());
    Ok(params.signed_by(key, issuer)?.into())
}

pub fn params(
    common_name: &str,
    alternative_names: Vec<String>,
    lifetime: Duration,
) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(alternative_names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = date_time_ymd(1970, 1, 1);
    params.not_after = (SystemTime::now() + lifetime).into();
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

/// As in Kubernetes, the user is the common name and each group is an organization.
fn subject(user: &str, groups: &[String]) -> Vec<u8> {
    const ORGANIZATION: [u64; 4] = [2, 5, 4, 10];
    const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
    let attributes = groups.iter().map(|group| (ORGANIZATION, group.as_str())).chain([(COMMON_NAME, user)]);
    sequence(|subject| {
        for (oid, text) in attributes {
            subject.next().write_set(|set| {
                set.next().write_sequence(|attribute| {
                    attribute.next().write_oid(&ObjectIdentifier::from_slice(&oid));
                    attribute.next().write_utf8_string(text);
                });
            });
        }
    })
}

/// Signs `certificate` again under another subject, because rcgen cannot repeat an attribute.
fn with_subject(
    certificate: &[u8],
    subject: Vec<u8>,
    signer: &KeyPair,
) -> anyhow::Result<CertificateDer<'static>> {
    // The positions of RFC 5280, section 4.1.
    const SUBJECT: usize = 5;
    let split =
        |der: &[u8]| yasna::parse_der(der, |reader| reader.collect_sequence_of(|item| item.read_der()));
    let join = |items: &[Vec<u8>]| sequence(|list| items.iter().for_each(|item| list.next().write_der(item)));
    let [body, algorithm, _] = &split(certificate)?[..] else { anyhow::bail!("malformed certificate") };
    let mut fields = split(body)?;
    fields[SUBJECT] = subject;
    let body = join(&fields);
    let signature = signer.sign(&body)?;
    let signature = yasna::construct_der(|writer| writer.write_bitvec_bytes(&signature, signature.len() * 8));
    Ok(join(&[body, algorithm.clone(), signature]).into())
}

fn sequence(write_items: impl FnOnce(&mut DERWriterSeq)) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_sequence(write_items))
}
