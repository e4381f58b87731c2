//! The cluster's certificate authority and token key, in a folder that only its owner can read.
//!
//! `ca.pem` and `token.key` are written once, whole or not at all, and never replaced, so processes
//! that start together agree on them. Every other certificate is issued afresh from those.

mod certificate;
mod files;
mod kubeconfig;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::Context;
use rcgen::{Issuer, KeyPair};
use rustls::pki_types::CertificateDer;

pub use self::certificate::{Credentials, new_key};

pub struct Pki {
    folder: PathBuf,
    issuer: Issuer<'static, KeyPair>,
    root: CertificateDer<'static>,
}

impl Pki {
    /// Loads the authority from `folder`, after creating both if need be.
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        files::create_folder(folder).with_context(|| format!("cannot create the folder {folder:?}"))?;
        let file = folder.join("ca.pem");
        let pem = files::read_or_create(&file, || Ok(certificate::new_authority()?.to_pem()))?;
        let load = || {
            let Credentials { certificate: root, key } = Credentials::from_pem(&pem)?;
            let issuer = Issuer::from_ca_cert_der(&root, key)?;
            anyhow::Ok(Self { folder: folder.into(), issuer, root })
        };
        load().with_context(|| format!("{file:?} should hold the cluster's certificate and key"))
    }

    /// The certificate that clients trust, and that their own must descend from.
    pub fn root(&self) -> &CertificateDer<'static> {
        &self.root
    }

    pub fn root_pem(&self) -> String {
        certificate::to_pem(&self.root)
    }

    /// The key that signs ServiceAccount tokens.
    pub fn token_key(&self) -> anyhow::Result<KeyPair> {
        let file = self.folder.join("token.key");
        let pem = files::read_or_create(&file, || Ok(new_key()?.serialize_pem()))?;
        KeyPair::from_pkcs8_pem_and_sign_algo(&pem, &rcgen::PKCS_ECDSA_P256_SHA256)
            .with_context(|| format!("{file:?} should hold a P-256 key"))
    }

    /// Credentials for an API server that is reached by these host names and addresses.
    pub fn issue_server(&self, names: Vec<String>) -> anyhow::Result<Credentials> {
        certificate::new_server(&self.issuer, names).context("cannot issue the server's certificate")
    }

    pub fn issue_client(&self, user: &str, groups: &[String]) -> anyhow::Result<Credentials> {
        certificate::new_client(&self.issuer, user, groups)
            .with_context(|| format!("cannot issue a certificate for {user:?}"))
    }

    /// Replaces `file`, in one step, with a kubeconfig that needs no other file.
    pub fn write_kubeconfig(
        &self,
        file: &Path,
        server: &str,
        user: &str,
        credentials: &Credentials,
    ) -> anyhow::Result<()> {
        files::replace(file, &kubeconfig::render(server, &self.root_pem(), user, credentials))
    }

    /// Writes `ca.crt` and `admin.pem`, for the tools that cannot read a kubeconfig.
    pub fn export(&self, administrator: &Credentials) -> anyhow::Result<()> {
        files::replace(&self.folder.join("ca.crt"), &self.root_pem())?;
        files::replace(&self.folder.join("admin.pem"), &administrator.to_pem())
    }
}
