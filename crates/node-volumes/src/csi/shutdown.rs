//! Unmounts a node's CSI volumes after its agent has stopped.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::anyhow;
use flyball_api::{SmolStr, Uid};
use flyball_files as files;
use futures::future::join_all;
use tokio::time::timeout;
use tracing::warn;

use super::{Csi, RECORDS_FOLDER, publications::Publications};

/// Long enough to flush a busy disk, and shorter than a call may take while the agent runs, since somebody waits.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The CSI volumes that a stopped agent has left mounted.
pub struct LeftMounted {
    csi: Csi,
    pod_folders: PathBuf,
    pods: Vec<Uid>,
}

impl LeftMounted {
    /// `None` if there are none.
    pub fn find(state: &Path) -> anyhow::Result<Option<Self>> {
        let publications = Publications::open(state.join(RECORDS_FOLDER))?;
        let pods = publications.pods();
        let root =
            pods.iter().flat_map(|pod| publications.of_pod(pod)).find_map(|it| Some(it.root()?.to_owned()));
        let csi = root.map(|root| Csi::new(SmolStr::default(), root, publications));
        Ok(csi.map(|csi| Self { csi, pod_folders: state.join("pods"), pods }))
    }

    pub fn is_used_by(&self, pod: &Uid) -> bool {
        self.pods.contains(pod)
    }

    /// The pods that use the volumes must have been stopped, and the drivers must still run. A volume that its
    /// driver does not unmount stays on record for the next agent.
    pub async fn unmount(&self) -> io::Result<()> {
        self.csi.register_present().await?;
        let unmount = async |pod: &Uid| {
            // This comes first, because a mounted subPath keeps its volume busy.
            files::detach_below(&self.pod_folders.join(pod.as_str()))?;
            let unpublished = timeout(TIMEOUT, self.csi.unpublish_pod(pod)).await;
            unpublished.unwrap_or_else(|_| Err(anyhow!("its driver does not answer")))
        };
        for (pod, outcome) in self.pods.iter().zip(join_all(self.pods.iter().map(unmount)).await) {
            if let Err(error) = outcome {
                warn!(%pod, error = ?format!("{error:#}"), "a CSI volume stays mounted");
            }
        }
        Ok(())
    }
}
