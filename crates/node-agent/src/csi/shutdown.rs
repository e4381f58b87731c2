//! Unmounts a node's CSI volumes after its agent has stopped.

use std::{path::Path, time::Duration};

use anyhow::anyhow;
use flyball_api::{SmolStr, Uid};
use futures::future::{join_all, try_join_all};
use tokio::time::timeout;
use tracing::warn;

use super::{Csi, LEDGER_FOLDER, ledger::Ledger};
use crate::files;

/// Long enough to flush a busy disk, and shorter than a call may take while the agent runs, since somebody waits.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Has `stop` end the containers of each pod that has a CSI volume, and then unmounts those volumes. It comes
/// before the other pods are stopped, since the drivers are among them.
///
/// A volume that its driver does not unmount stays on record for the next agent.
pub async fn unmount_all(state: &Path, stop: impl AsyncFn(&Uid) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let ledger = Ledger::open(state.join(LEDGER_FOLDER))?;
    let pods = ledger.pods();
    let publications = pods.iter().flat_map(|pod| ledger.of_pod(pod));
    let Some(root) = publications.filter_map(|it| Some(it.root()?.to_owned())).next() else { return Ok(()) };
    let csi = Csi::new(SmolStr::default(), root, ledger);
    try_join_all(pods.iter().map(|pod| stop(pod))).await?;
    csi.register_present().await?;
    let unmount = async |pod: &Uid| {
        // First, because a subPath holds on to the volume that it is a part of.
        files::detach_below(&state.join("pods").join(pod.as_str()))?;
        timeout(TIMEOUT, csi.withdraw(pod))
            .await
            .unwrap_or_else(|_| Err(anyhow!("its driver does not answer")))
    };
    for (pod, outcome) in pods.iter().zip(join_all(pods.iter().map(unmount)).await) {
        if let Err(error) = outcome {
            warn!(%pod, error = ?format!("{error:#}"), "a CSI volume stays mounted");
        }
    }
    Ok(())
}
