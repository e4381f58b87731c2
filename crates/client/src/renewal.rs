//! Keeps the certificate in a daemon's kubeconfig from expiring.
//!
//! The API server says when a renewal is due. The key stays as it is, and so does the rest of the file,
//! which is replaced in one step.

use std::{error::Error, path::PathBuf, time::Duration};

use flyball_api::{
    ApiError, ErrorReason,
    proto::{RenewRequest, cluster_client::ClusterClient},
};
use flyball_credentials::{files, kubeconfig};
use futures::future::BoxFuture;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use crate::{Backoff, Client, Kubeconfig, Transport, transport::CREDENTIALS_REFUSED};

/// Timers stop while a machine is suspended, but certificates keep ageing, so no wait is longer than this.
const MAX_CHECK_INTERVAL: Duration = Duration::from_hours(1);
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_mins(5) };

/// Limits how often refused credentials can cause a check.
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Runs for as long as `file` holds a certificate of the kind that the cluster renews.
pub fn keep_renewed(file: PathBuf) -> BoxFuture<'static, ()> {
    Box::pin(renew_whenever_due(file))
}

async fn renew_whenever_due(file: PathBuf) {
    let mut failures = 0_u32;
    loop {
        match renew_if_due(file.clone()).await {
            Ok(None) => return debug!(?file, "these credentials are not of a kind that is renewed"),
            Ok(Some(due_in)) => {
                failures = 0;
                let refused = async {
                    sleep(MIN_CHECK_INTERVAL).await;
                    CREDENTIALS_REFUSED.notified().await;
                };
                timeout(due_in.min(MAX_CHECK_INTERVAL), refused).await.ok();
            }
            Err(error) => {
                warn!(?file, error = &*error as &dyn Error, "cannot look after the certificate for now");
                failures = failures.saturating_add(1);
                sleep(RETRY.after(failures)).await;
            }
        }
    }
}

/// Returns how long it is until the next renewal, if there will be one.
async fn renew_if_due(file: PathBuf) -> Result<Option<Duration>, Box<dyn Error + Send + Sync>> {
    let config = Kubeconfig::load(&file)?;
    let Some((old, _)) = config.identity.clone() else { return Ok(None) };
    let answer = match Client::new(&config)?.cluster().renew(RenewRequest {}).await.map_err(ApiError::from) {
        Err(error) if error.reason == ErrorReason::Forbidden => return Ok(None),
        answer => answer?.into_inner(),
    };
    if !answer.certificate.is_empty() {
        let rewrite = move || -> Result<(), Box<dyn Error + Send + Sync>> {
            let text =
                kubeconfig::with_certificate(&files::read(&file)?, &old, answer.certificate.as_bytes());
            files::replace(
                &file,
                &text.ok_or("the certificate is due, and is not in the kubeconfig itself")?,
            )?;
            info!(?file, "certificate renewed");
            Ok(())
        };
        tokio::task::spawn_blocking(rewrite).await??;
    }
    Ok(Some(Duration::from_millis(answer.due_in_milliseconds)))
}

impl Client {
    /// Backups, certificates and joining.
    pub fn cluster(&self) -> ClusterClient<Transport> {
        ClusterClient::new(self.transport.clone())
    }
}
