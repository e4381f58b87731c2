//! Makes and removes the folders of `local` volumes.
//!
//! A folder is made only while its PersistentVolume has the annotation [`MAKE_FOLDER`], which is removed
//! before any pod sees the folder. So a folder that is missing later has been lost, and no empty one takes
//! its place until somebody asks for that.
//!
//! A finalizer keeps a volume until its folder is removed, so the policy that counts is the one it has at
//! the end, however long the agent was away.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, bail};
use flyball_api::{
    ErrorReason, ObjectKey, Selector, SmolStr,
    kinds::PersistentVolume,
    volumes::{EMPTY_FOLDER, FIRST_FOLDER, LOCAL_FOLDER, LOCAL_NODE, MAKE_FOLDER, VOLUME_PROTECTION},
};
use flyball_control_loop::{Informer, Interests};
use itertools::Itertools;
use serde_json::json;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{used::UseRecord, volumes::Place};
use crate::{
    context::Context,
    files::{self, blocking},
};

const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// Makes each folder as soon as it is asked for, and removes it when its volume is deleted.
pub async fn manage_folders(context: Arc<Context>, node: SmolStr) {
    let mut interests = Interests::default();
    interests.select::<PersistentVolume>(|all| all.labels(Selector::exactly([(LOCAL_NODE, node)])));
    let mut informer = Informer::new(&context.client, interests);
    let mut has_failed = false;
    loop {
        tokio::select! {
            _ = informer.next() => {}
            () = sleep(RETRY_PAUSE), if has_failed => {}
        }
        has_failed = false;
        let due = informer.snapshot().all().filter(|volume| is_reclaimable(volume) || awaits_folder(volume));
        for (volume, is_reclaimed) in due.map(|it| (it.metadata.key(), is_reclaimable(it))).collect_vec() {
            let (verb, outcome) = match is_reclaimed {
                true => ("remove", remove(&context, &volume).await),
                false => ("make", make(&context, &volume).await),
            };
            if let Err(error) = outcome {
                warn!(%volume, error = format!("{error:#}"), "cannot {verb} a volume's folder");
                has_failed = true;
            }
        }
    }
}

/// The volume's folder on `node`, which is this one. It is looked for in the state folder, whatever the
/// volume's `path` says, since that folder may have been moved.
pub async fn find(context: &Context, node: &str, volume: &PersistentVolume) -> anyhow::Result<Place> {
    let (key, home) = (volume.metadata.key(), volume.metadata.label(LOCAL_NODE).unwrap_or(node));
    if home == node && awaits_folder(volume) {
        make(context, &key).await.context("cannot make its folder")?;
    }
    let path = folder(context, &key)?;
    // The command comes before the path, since long messages are cut short.
    let if_gone = match home == node {
        true => format!(
            "its folder is gone from {node}. To go on with an empty one, run `kubectl annotate pv {key} \
             {MAKE_FOLDER}={EMPTY_FOLDER} --overwrite`. Otherwise put its data back at {path:?}"
        ),
        false => format!("its PersistentVolume is on the node {home}"),
    };
    Ok(Place { if_gone: Some(if_gone), ..path.into() })
}

fn folder(context: &Context, volume: &ObjectKey) -> anyhow::Result<PathBuf> {
    let root = context.runtime.machine().volume_root.as_ref().context("this node keeps no folders")?;
    Ok(root.join(files::confined(&volume.name)?))
}

fn awaits_folder(volume: &PersistentVolume) -> bool {
    matches!(volume.metadata.annotation(MAKE_FOLDER), Some(FIRST_FOLDER | EMPTY_FOLDER))
}

fn is_reclaimable(volume: &PersistentVolume) -> bool {
    let meta = &volume.metadata;
    let is_unbound = meta.is_deleting() && !meta.has_finalizer(VOLUME_PROTECTION);
    is_unbound && meta.has_finalizer(LOCAL_FOLDER) && volume.is_disposable()
}

/// Answers the volume's annotation, and removes it. Two calls may run at once.
async fn make(context: &Context, key: &ObjectKey) -> anyhow::Result<()> {
    while let Some(volume) = context.client.find(key).await?.filter(awaits_folder) {
        let (folder, record) = (folder(context, key)?, UseRecord::of(context, &volume)?);
        let is_first = volume.metadata.annotation(MAKE_FOLDER) == Some(FIRST_FOLDER);
        blocking(move || {
            // A backup can bring back the provisioner's request after it was answered.
            if !(is_first && record.exists()?) {
                files::make_open(&folder)?;
                File::open(folder.join(".."))?.sync_all()?;
            }
            record.write()
        })
        .await?;
        match context.patch(&volume, "", json!({"metadata": {"annotations": {MAKE_FOLDER: null}}})).await {
            Err(error) if error.reason == ErrorReason::Conflict => {}
            Err(error) if error.reason != ErrorReason::NotFound => bail!(error),
            _ => break,
        }
    }
    Ok(())
}

async fn remove(context: &Context, key: &ObjectKey) -> anyhow::Result<()> {
    // The watch may be behind, and this cannot be undone.
    let Some(volume) = context.client.find(key).await?.filter(is_reclaimable) else { return Ok(()) };
    let folder = folder(context, key)?;
    blocking(move || discard(&folder)).await?;
    info!(volume = %key, "reclaimed");
    let kept = volume.metadata.finalizers.iter().filter(|held| *held != LOCAL_FOLDER).collect_vec();
    context.patch(&volume, "", json!({"metadata": {"finalizers": kept}})).await?;
    Ok(())
}

/// The folder loses its name first, so that a removal that is cut short leaves nothing that a restored
/// volume could take for its data. Volumes are removed one at a time, and no name of theirs has a leading dot.
fn discard(folder: &Path) -> io::Result<()> {
    let trash = folder.with_file_name(".trash");
    files::remove_tree(&trash)?;
    match files::unless(ErrorKind::NotFound, fs::rename(folder, &trash)) {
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
