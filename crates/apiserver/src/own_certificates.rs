//! The certificates that an API server issues by itself: its own and the administrator's. It issues them
//! at each start and whenever they fall due, and the administrator's also when that is revoked.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use flyball_credentials::files;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::{
    Cache,
    pki::{Credentials, Pki},
    revocation::{Lineage, Revocations, Subject},
    tls::Tls,
    users::{ADMINISTRATOR, MASTERS},
};

/// No timer notices that the clock has been set, which may leave the certificates expired.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_mins(1);

pub struct OwnCertificates {
    pub pki: Arc<Pki>,
    /// The host names and addresses by which clients reach this server.
    pub names: Vec<String>,
    /// Where the administrator's kubeconfig goes, and the URLs in it.
    pub kubeconfig: Option<PathBuf>,
    pub servers: Vec<String>,
    /// That of the administrator's certificate, unless a new one is due.
    pub administrator: Mutex<Option<Lineage>>,
}

impl OwnCertificates {
    pub fn issue_server(&self) -> anyhow::Result<Credentials> {
        self.pki.issue_server(self.names.clone())
    }

    /// Brings the administrator's credentials, and the copy of the revocations, up to date.
    pub fn write_files(&self, cache: &Cache) -> anyhow::Result<()> {
        let mut administrator = self.administrator.lock();
        let revocations = Revocations::stored(cache)?;
        if administrator.as_ref().is_none_or(|lineage| revocations.ends(lineage)) {
            *administrator = Some(self.issue_administrator(&revocations)?);
        }
        self.pki.save_revocations(&revocations)
    }

    fn issue_administrator(&self, revocations: &Revocations) -> anyhow::Result<Lineage> {
        let lineage = revocations.lineage_for(Subject::administrator(), &Lineage::default());
        let credentials = self.pki.issue_client_of(ADMINISTRATOR, &[MASTERS.into()], &lineage)?;
        self.pki.export(&credentials)?;
        if let Some(file) = &self.kubeconfig {
            files::refresh(file, &self.pki.kubeconfig(&self.servers, ADMINISTRATOR, &credentials))?;
        }
        Ok(lineage)
    }

    /// Open connections are not disturbed.
    pub async fn keep_renewed(&self, tls: Tls, cache: &Cache) -> Infallible {
        let mut revocations_seen = None;
        loop {
            let revocations = cache.revocations().get();
            let update = self.renew_if_due(&tls).and_then(|()| {
                let is_current = revocations_seen == Some(revocations) && self.administrator.lock().is_some();
                if is_current { Ok(()) } else { self.write_files(cache) }
            });
            match update {
                Ok(()) => {
                    revocations_seen = Some(revocations);
                    let wait = CHECK_INTERVAL.min(self.pki.due_in(tls.expiry()));
                    timeout(wait, cache.revocations().moves_from(revocations)).await.ok();
                }
                Err(error) => {
                    warn!(error = format!("{error:#}"), "cannot renew the certificates for now");
                    sleep(RETRY_INTERVAL.min(self.pki.lifetime() / 10)).await;
                }
            }
        }
    }

    fn renew_if_due(&self, tls: &Tls) -> anyhow::Result<()> {
        // So that it learns of a clock that is behind for a while.
        self.pki.earliest_now();
        if self.pki.due_in(tls.expiry()).is_zero() {
            tls.replace_certificate(self.issue_server()?)?;
            *self.administrator.lock() = None;
            info!(expiry = %tls.expiry(), "renewing the server's and the administrator's certificates");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn every_file_is_private() {
        let folder = tempfile::tempdir().unwrap();
        let pki = Pki::open(folder.path()).unwrap();
        pki.token_key().unwrap();
        let kubeconfig = Some(folder.path().join("kubeconfig"));
        let own = OwnCertificates {
            pki: pki.into(),
            names: Vec::new(),
            kubeconfig,
            servers: Vec::new(),
            administrator: None.into(),
        };
        own.issue_administrator(&Default::default()).unwrap();
        let files = fs::read_dir(folder.path()).unwrap();
        let modes: Vec<_> =
            files.map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777).collect();
        assert_eq!(modes, [0o600; 5]);
    }
}
