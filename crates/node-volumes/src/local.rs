//! Makes and removes the folders of `local` volumes.
//!
//! A folder is made only while its PersistentVolume has the annotation [`MAKE_FOLDER`], which is removed
//! before any pod sees the folder. So a folder that is missing later has been lost, and no empty one takes
//! its place until somebody asks for that. Meanwhile the volume has the annotation [`FOLDER_MISSING`].
//!
//! A finalizer keeps a volume until its folder is removed, so the policy that counts is the one it has at the end,
//! however long the agent was down.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, bail};
use flyball_api::{
    ErrorReason, ObjectKey, Selector, SmolStr,
    kinds::PersistentVolume,
    volumes::{
        EMPTY_FOLDER, FIRST_FOLDER, FOLDER_MISSING, LOCAL_FOLDER, LOCAL_NODE, LOCAL_PROVISIONER, MAKE_FOLDER,
        PROVISIONED_BY,
    },
    well_known::finalizers,
};
use flyball_control_loop::{Informer, Interests};
use flyball_files::{self as files, blocking};
use itertools::Itertools;
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::{VolumeManager, refresh::ReadyVolume, use_record::UseRecord};

/// How often a node that has volumes looks for their folders, and repeats what has failed.
const CHECK_PERIOD: Duration = Duration::from_secs(5);

impl VolumeManager {
    /// Makes each folder as soon as it is asked for, reports its loss, and removes it when its volume is deleted.
    pub(crate) async fn manage_local_folders(&self, node: SmolStr) {
        let mut interests = Interests::default();
        interests
            .select::<PersistentVolume>(|all| all.labels(Selector::exactly([(LOCAL_NODE, node.clone())])));
        let mut informer = Informer::new(&self.client.api, interests);
        let mut checked = Instant::now();
        loop {
            let has_volumes = informer.snapshot().all::<PersistentVolume>().next().is_some();
            tokio::select! {
                _ = informer.next() => {}
                () = sleep_until(checked + CHECK_PERIOD), if has_volumes => {}
            }
            let is_check_due = checked.elapsed() >= CHECK_PERIOD;
            if is_check_due {
                checked = Instant::now();
            }
            for volume in informer.snapshot().all::<PersistentVolume>().collect_vec() {
                let key = volume.metadata.key();
                let (verb, outcome) = if is_reclaimable(volume) {
                    ("remove", self.remove_folder(&key).await)
                } else if awaits_folder(volume) {
                    ("make", self.make_folder(&key).await)
                } else if is_check_due || volume.metadata.annotation(FOLDER_MISSING).is_some() {
                    ("check", self.report_folder(&node, volume).await)
                } else {
                    continue;
                };
                if let Err(error) = outcome {
                    warn!(volume = %key, error = format!("{error:#}"), "cannot {verb} a volume's folder");
                }
            }
        }
    }

    /// The volume's folder on `node`, which is this one. It is looked for in the state folder, whatever the
    /// volume's `path` says, since that folder may have been moved.
    pub(crate) async fn find_local_folder(
        &self,
        node: &str,
        volume: &PersistentVolume,
    ) -> anyhow::Result<ReadyVolume> {
        let (key, home) = (volume.metadata.key(), volume.metadata.label(LOCAL_NODE).unwrap_or(node));
        if home == node && awaits_folder(volume) {
            self.make_folder(&key).await.context("cannot make its folder")?;
        }
        let path = self.folder(&key)?;
        let missing_message = match home == node {
            true => missing_folder_message(node, &key, &path),
            false => format!("its PersistentVolume is on the node {home}"),
        };
        Ok(ReadyVolume { missing_message: Some(missing_message), ..path.into() })
    }

    fn folder(&self, volume: &ObjectKey) -> anyhow::Result<PathBuf> {
        let root = self.machine.volume_root.as_ref().context("this node keeps no folders")?;
        Ok(root.join(files::relative_path(&volume.name)?))
    }

    /// Sets or removes the annotation [`FOLDER_MISSING`].
    async fn report_folder(&self, node: &str, volume: &PersistentVolume) -> anyhow::Result<()> {
        let (meta, key) = (&volume.metadata, volume.metadata.key());
        if meta.annotation(PROVISIONED_BY) != Some(LOCAL_PROVISIONER) || is_released_for_deletion(volume) {
            return Ok(());
        }
        let folder = self.folder(&key)?;
        let message = missing_folder_message(node, &key, &folder);
        let message = (!blocking(move || folder.try_exists()).await?).then_some(message);
        if meta.annotation(FOLDER_MISSING) == message.as_deref() {
            return Ok(());
        }
        match self
            .client
            .patch(volume, "", json!({"metadata": {"annotations": {FOLDER_MISSING: message}}}))
            .await
        {
            // After a conflict, the watch brings the newer volume.
            Err(error) if !error.is_stale_view() => bail!(error),
            _ => Ok(()),
        }
    }

    /// Makes the folder that [`MAKE_FOLDER`] asks for, and removes that annotation. Two calls may run at once.
    async fn make_folder(&self, key: &ObjectKey) -> anyhow::Result<()> {
        while let Some(volume) = self.client.api.find(key).await?.filter(awaits_folder) {
            let (folder, record) = (self.folder(key)?, UseRecord::of(&self.machine, &volume)?);
            let is_first = volume.metadata.annotation(MAKE_FOLDER) == Some(FIRST_FOLDER);
            blocking(move || {
                // A backup can bring back the provisioner's request after it was answered.
                if !(is_first && record.exists()?) {
                    files::make_world_writable(&folder)?;
                    File::open(folder.join(".."))?.sync_all()?;
                }
                record.write()
            })
            .await?;
            match self
                .client
                .patch(&volume, "", json!({"metadata": {"annotations": {MAKE_FOLDER: null}}}))
                .await
            {
                Err(error) if error.reason == ErrorReason::Conflict => {}
                Err(error) if error.reason != ErrorReason::NotFound => bail!(error),
                _ => break,
            }
        }
        Ok(())
    }

    async fn remove_folder(&self, key: &ObjectKey) -> anyhow::Result<()> {
        // The watch may be behind, and this cannot be undone.
        let Some(volume) = self.client.api.find(key).await?.filter(is_reclaimable) else { return Ok(()) };
        let folder = self.folder(key)?;
        blocking(move || discard(&folder)).await?;
        info!(volume = %key, "reclaimed");
        let kept = volume.metadata.finalizers.iter().filter(|held| *held != LOCAL_FOLDER).collect_vec();
        self.client.patch(&volume, "", json!({"metadata": {"finalizers": kept}})).await?;
        Ok(())
    }
}

/// The command comes before the path, since long messages are cut short.
fn missing_folder_message(node: &str, volume: &ObjectKey, path: &Path) -> String {
    format!(
        "its folder is gone from {node}. To go on with an empty one, run `kubectl annotate pv {volume} \
         {MAKE_FOLDER}={EMPTY_FOLDER} --overwrite`. Otherwise put its data back at {path:?}"
    )
}

fn awaits_folder(volume: &PersistentVolume) -> bool {
    matches!(volume.metadata.annotation(MAKE_FOLDER), Some(FIRST_FOLDER | EMPTY_FOLDER))
}

/// It is being deleted, and no claim is bound to it.
fn is_released_for_deletion(volume: &PersistentVolume) -> bool {
    volume.metadata.is_deleting() && !volume.metadata.has_finalizer(finalizers::PV_PROTECTION)
}

fn is_reclaimable(volume: &PersistentVolume) -> bool {
    is_released_for_deletion(volume) && volume.metadata.has_finalizer(LOCAL_FOLDER) && volume.is_disposable()
}

/// The folder loses its name first, so that a removal that is cut short leaves nothing that a restored
/// volume could take for its data. Volumes are removed one at a time, and no name of theirs has a leading dot.
fn discard(folder: &Path) -> io::Result<()> {
    let trash = folder.with_file_name(".trash");
    files::remove_tree(&trash)?;
    match files::ignore_error(ErrorKind::NotFound, fs::rename(folder, &trash)) {
        // A mount point cannot be renamed. What is mounted there keeps its contents.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => files::remove_tree(folder),
        renamed => renamed.and_then(|()| files::remove_tree(&trash)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removal_finishes_the_one_that_was_cut_short() {
        let root = tempfile::tempdir().unwrap();
        for folder in [".trash/half", "doomed/data", "kept/data"] {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        for _ in 0..2 {
            discard(&root.path().join("doomed")).unwrap();
            assert_eq!(files::entries(root.path()).unwrap(), [root.path().join("kept")]);
        }
    }
}
