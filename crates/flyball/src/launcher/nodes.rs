//! Clears up after node agents, whose pods outlive them.

use std::{fs, io, ops::Range, path::Path};

use anyhow::{Context, Result};
use flyball_api::{
    ApiError, ErrorReason, Kind, ObjectKey, Resource,
    kinds::{Node, Pod},
    proto::{DeleteRequest, Deletion, Selection, Target},
};
use flyball_client::Client;
use futures::{StreamExt, TryStreamExt, future::join_all, stream};

use super::{
    daemon::Role,
    folder::{Folder, if_found},
    programs::{self, arguments},
};
use crate::terminal;

const MAX_CONCURRENT_DELETES: usize = 32;

pub fn name(index: u16) -> String {
    format!("node-{index}")
}

/// Ends the pods of the nodes from `first` on, whose agents have stopped.
pub async fn stop_pods(folder: &Folder, first: u16) -> Result<()> {
    let stop = async |index| {
        let stopped =
            programs::run(Role::NodeAgent, arguments!["stop-pods", "--state-dir", folder.node_state(index)]);
        stopped.await.with_context(|| format!("cannot stop the pods of {}", name(index)))
    };
    join_all(folder.nodes()?.into_iter().filter(|&index| index >= first).map(stop))
        .await
        .into_iter()
        .collect()
}

/// Takes nodes whose agents have stopped out of the cluster. An attempt that failed can be repeated.
pub async fn remove(folder: &Folder, client: &Client, surplus: Range<u16>) -> Result<()> {
    stop_pods(folder, surplus.start).await?;
    let remove = async |index| {
        let name = name(index);
        // The Node goes first, so that the pods' replacements land elsewhere.
        delete(client, Node::resource(), ObjectKey::cluster_wide(&name)).await?;
        let pods =
            client.list_all(Selection::all(Pod::resource()).fields(format!("spec.nodeName={name}"))).await?;
        for pod in pods {
            delete(client, Pod::resource(), pod.key()).await?;
        }
        let state = folder.node_state(index);
        let kept = clear_unless_it_has_volumes(&state);
        if kept.with_context(|| format!("cannot remove {}", state.display()))? {
            terminal::remark(format_args!("The volumes of {name} stay in {}", state.display()));
        }
        anyhow::Ok(())
    };
    stream::iter(surplus).map(Ok).try_for_each_concurrent(MAX_CONCURRENT_DELETES, remove).await
}

/// Says whether the folder stays. Claims are still bound to its volumes, and the node may come back.
fn clear_unless_it_has_volumes(state: &Path) -> io::Result<bool> {
    let volumes = if_found(fs::read_dir(state.join("volumes")))?;
    for entry in volumes.into_iter().flatten() {
        // The agent's own entries begin with a dot.
        if !entry?.file_name().as_encoded_bytes().starts_with(b".") {
            return Ok(true);
        }
    }
    if_found(fs::remove_dir_all(state)).map(|_| false)
}

async fn delete(client: &Client, resource: &Resource, key: ObjectKey) -> Result<(), ApiError> {
    let deletion = Some(Deletion { grace_period_seconds: Some(0), ..Default::default() });
    match client
        .delete(DeleteRequest { target: Some(Target::new(resource, &key)), deletion, options: None })
        .await
    {
        Err(error) if error.reason == ErrorReason::NotFound => Ok(()),
        outcome => outcome.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_node_keeps_its_volumes() {
        let state = tempfile::tempdir().unwrap();
        let (state, volume) = (state.path(), state.path().join("volumes/pvc-1"));
        fs::create_dir_all(state.join("volumes/.disposable")).unwrap();
        fs::create_dir(&volume).unwrap();
        assert!(clear_unless_it_has_volumes(state).unwrap());

        fs::remove_dir(volume).unwrap();
        for _ in 0..2 {
            assert!(!clear_unless_it_has_volumes(state).unwrap());
            assert!(!state.exists());
        }
    }
}
