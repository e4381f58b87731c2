//! Unmounts and removes the volumes of pods that have ended.

use flyball_api::Uid;
use flyball_files::{self as files, blocking};
use futures::future::join_all;
use tokio::time::sleep;
use tracing::warn;

use crate::{VolumeManager, refresh::RETRY};

impl VolumeManager {
    /// Tries until it succeeds, and passes each error's message to `on_error`.
    pub async fn release(&self, pod: &Uid, on_error: impl Fn(String)) {
        let Some(folder) = self.machine.volumes_of(pod) else { return };
        for failures in 1..u32::MAX {
            let (folder, csi_progress) = (folder.clone(), self.csi_progress());
            let attempt = async {
                // This comes first, because a mounted subPath keeps its volume busy.
                blocking(move || files::remove_tree(&folder)).await?;
                match &self.csi {
                    Some(csi) => csi.unpublish_pod(pod).await,
                    None => Ok(()),
                }
            };
            let Err(error) = attempt.await else { return };
            let error = format!("{error:#}");
            if failures.is_power_of_two() {
                warn!(%pod, ?error, "cannot release volumes");
            }
            on_error(error);
            tokio::select! {
                () = sleep(RETRY.after(failures)) => {}
                () = csi_progress => {}
            }
        }
    }

    /// Releases the CSI volumes of pods that neither the API nor the runtime has. `known` are all the others.
    pub async fn release_orphans(&self, known: Vec<Uid>) {
        let pods = self.csi.iter().flat_map(|csi| csi.pods());
        let orphans: Vec<_> = pods.filter(|pod| !known.contains(pod)).collect();
        join_all(orphans.iter().map(|pod| self.release(pod, drop))).await;
    }
}
