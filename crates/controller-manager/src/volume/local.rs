//! The finalizer that keeps a `local` volume until its node's agent has removed its folder.

use flyball_api::{
    ObjectKey,
    kinds::{Node, PersistentVolume},
    volumes::{LOCAL_FOLDER, LOCAL_NODE, LOCAL_PROVISIONER, LOCAL_ROOT, PROVISIONED_BY, SIMULATED_ROOT},
};
use flyball_control_loop::Snapshot;

/// Gives the volume its finalizer exactly while there is a folder to remove and an agent to do it. So an
/// agent that was away never has to guess what the last policy was.
pub fn hold_for_agent(volume: &mut PersistentVolume, cluster: &Snapshot) {
    let node = volume
        .metadata
        .label(LOCAL_NODE)
        .and_then(|node| cluster.get::<Node>(&ObjectKey::cluster_wide(node)));
    let is_held = volume.is_disposable()
        && volume.metadata.annotation(PROVISIONED_BY) == Some(LOCAL_PROVISIONER)
        && node
            .and_then(|node| node.metadata.annotation(LOCAL_ROOT))
            .is_some_and(|root| root != SIMULATED_ROOT);
    let meta = &mut volume.metadata;
    if !is_held {
        meta.finalizers.retain(|held| held != LOCAL_FOLDER);
    } else if !meta.has_finalizer(LOCAL_FOLDER) && !meta.is_deleting() {
        meta.finalizers.push(LOCAL_FOLDER.into());
    }
}
