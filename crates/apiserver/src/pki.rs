//! The cluster's certificate authority and token key, in a folder that only its owner can read.
//!
//! `ca.pem` and `token.key` are written once, whole or not at all, and only a restore replaces them, so
//! processes that start together agree on them. Every other certificate is issued afresh from those.

mod certificate;
mod front_proxy;
mod join_token;
mod keys;
mod revocations;
#[cfg(test)]
mod tests;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Context;
use flyball_credentials::{files, kubeconfig};
use jiff::Timestamp;
use parking_lot::Mutex;
use rcgen::{Issuer, KeyPair, PublicKeyData};
use rustls::pki_types::CertificateDer;

pub use self::{
    certificate::{CertificateIdentity, Credentials, new_key, to_pem},
    front_proxy::FrontProxy,
    join_token::VerifiedToken,
    keys::{ENCRYPTION_KEYS, Keys},
};
use crate::revocation::{Lineage, Subject};

const AUTHORITY: &str = "ca.pem";
const TOKEN_KEY: &str = "token.key";
const YEAR: Duration = Duration::from_hours(365 * 24);

#[derive(Debug, clap::Args)]
pub struct PkiOptions {
    /// The folder that holds the cluster's keys, which are generated if it has none
    #[arg(long, env = "FLYBALL_PKI_DIR", value_name = "DIR")]
    pub(crate) pki_dir: PathBuf,

    /// How long a certificate lasts. It is renewed when a third of that is left
    #[arg(long, env = "FLYBALL_CERTIFICATE_SECONDS", default_value_t = YEAR.as_secs() as u32, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(10..))]
    certificate_seconds: u32,
}

impl PkiOptions {
    pub fn open(&self) -> anyhow::Result<Pki> {
        Ok(Pki {
            lifetime: Duration::from_secs(self.certificate_seconds.into()),
            ..Pki::open(&self.pki_dir)?
        })
    }
}

pub struct Pki {
    folder: PathBuf,
    issuer: Issuer<'static, KeyPair>,
    root: CertificateDer<'static>,
    lifetime: Duration,
    /// The last reading of [`Pki::earliest_now`].
    earliest: Mutex<(Instant, Timestamp)>,
}

impl Pki {
    /// Loads the authority from `folder`, after creating both if need be.
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        files::create_folder(folder)?;
        let file = folder.join(AUTHORITY);
        let pem = files::read_or_create(&file, || anyhow::Ok(certificate::new_authority()?.to_pem()))?;
        let load = || {
            let Credentials { certificate: root, key } = Credentials::from_pem(&pem)?;
            let issuer = Issuer::from_ca_cert_der(&root, key)?;
            let earliest = Mutex::new((Instant::now(), Timestamp::now()));
            anyhow::Ok(Self { folder: folder.into(), issuer, root, lifetime: YEAR, earliest })
        };
        load().with_context(|| format!("{file:?} should hold the cluster's certificate and key"))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// How long the certificates that it issues last, unless their holder asks for less.
    pub fn lifetime(&self) -> Duration {
        self.lifetime
    }

    /// The certificate that clients trust, and that their own must descend from.
    pub fn root(&self) -> &CertificateDer<'static> {
        &self.root
    }

    pub fn root_pem(&self) -> String {
        to_pem(&self.root)
    }

    /// The key that signs ServiceAccount tokens.
    pub fn token_key(&self) -> anyhow::Result<KeyPair> {
        let file = self.folder.join(TOKEN_KEY);
        let pem = files::read_or_create(&file, || anyhow::Ok(new_key()?.serialize_pem()))?;
        KeyPair::from_pkcs8_pem_and_sign_algo(&pem, &rcgen::PKCS_ECDSA_P256_SHA256)
            .with_context(|| format!("{file:?} should hold a P-256 key"))
    }

    /// Credentials for an API server that is reached by these host names and addresses.
    pub fn issue_server(&self, names: Vec<String>) -> anyhow::Result<Credentials> {
        certificate::new_server(&self.issuer, names, self.lifetime)
            .context("cannot issue the server's certificate")
    }

    /// For whoever holds the folder of keys, and so needs no server.
    pub fn issue_client(&self, user: &str, groups: &[String]) -> anyhow::Result<Credentials> {
        let lineage = self.revocations()?.lineage_for(Subject::User(user.into()), &Lineage::default());
        self.issue_client_of(user, groups, &lineage)
    }

    pub fn issue_client_of(
        &self,
        user: &str,
        groups: &[String],
        lineage: &Lineage,
    ) -> anyhow::Result<Credentials> {
        let key = new_key()?;
        Ok(Credentials { certificate: self.certify(user, groups, &key, None, lineage)?, key })
    }

    /// A client's certificate for a key that stays with its holder.
    pub fn certify(
        &self,
        user: &str,
        groups: &[String],
        key: &impl PublicKeyData,
        lifetime: Option<Duration>,
        lineage: &Lineage,
    ) -> anyhow::Result<CertificateDer<'static>> {
        certificate::new_client(&self.issuer, user, groups, key, lifetime.unwrap_or(self.lifetime), lineage)
            .with_context(|| format!("cannot issue a certificate for {user:?}"))
    }

    /// When a certificate that is issued now will expire.
    pub fn next_expiry(&self) -> Timestamp {
        Timestamp::now() + self.lifetime
    }

    /// How long it is until a certificate that lasts until `expiry` should be replaced.
    pub fn due_in(&self, expiry: Timestamp) -> Duration {
        let left = Duration::try_from(Timestamp::now().duration_until(expiry)).unwrap_or_default();
        left.saturating_sub(self.lifetime / 3)
    }

    /// What the time would be, had the clock not been set forward since this process began. A certificate that
    /// is valid by this has not really run out, or was issued by a clock that was behind.
    pub fn earliest_now(&self) -> Timestamp {
        let mut earliest = self.earliest.lock();
        let (instant, (read_at, reading)) = (Instant::now(), *earliest);
        *earliest = (instant, Timestamp::now().min(reading + (instant - read_at)));
        earliest.1
    }

    /// The text of a kubeconfig that needs no other file.
    pub fn kubeconfig(&self, servers: &[String], user: &str, credentials: &Credentials) -> String {
        let (certificate, key) = (&to_pem(&credentials.certificate), &credentials.key.serialize_pem());
        kubeconfig::render(
            servers,
            self.root_pem().as_bytes(),
            &kubeconfig::UserCredentials { user, certificate, key },
        )
    }

    /// Writes `ca.crt` and `admin.pem`, for the tools that cannot read a kubeconfig.
    pub fn export(&self, administrator: &Credentials) -> anyhow::Result<()> {
        files::refresh(&self.folder.join("ca.crt"), &self.root_pem())?;
        Ok(files::refresh(&self.folder.join("admin.pem"), &administrator.to_pem())?)
    }
}
