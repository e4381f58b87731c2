//! Reports which CSI drivers the node has, and which volumes must not be detached from it.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{
    ApiError, Kind, Meta, OwnerReference, Revision, SmolStr,
    kinds::{CsiNode, CsiNodeSpec, Node},
    proto::Target,
};
use flyball_node::client::{NodeClient, WRITE_RETRY};
use itertools::Itertools;
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{Csi, driver::Driver};

/// Where sidecars looked for a node's IDs before there were CSINodes.
const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";

type NodeUpdates = watch::Receiver<Option<Arc<Node>>>;

impl Csi {
    /// Keeps the Node's `volumesInUse` current. After each write, it waits for a newer Node before it takes any
    /// volume as safe to mount, because that write may have given the volume up.
    pub(super) async fn report_volumes_in_use(&self, client: &NodeClient, mut updates: NodeUpdates) {
        let mut outdated = Revision::ZERO;
        while let Some(node) = node_at_other_revision(outdated, &mut updates).await {
            let (in_use, has_more) = self.publications.sync_with_node(&node.status);
            if has_more {
                self.progress.send_replace(());
            }
            if in_use == node.status.volumes_in_use {
                tokio::select! {
                    _ = updates.changed() => {}
                    () = self.publications.changed.notified() => {}
                }
                continue;
            }
            let patch = json!({"status": {"volumesInUse": in_use}});
            for failures in 1..u32::MAX {
                match client.patch(&*node, "status", patch.clone()).await {
                    Err(error) if !error.is_stale_view() => back_off(&error, failures).await,
                    _ => break,
                }
            }
            outdated = node.metadata.revision;
        }
    }

    pub(super) async fn report_drivers(&self, client: &NodeClient, mut updates: NodeUpdates) {
        let (mut registered, mut failures) = (self.drivers.subscribe(), 0_u32);
        while let Some(node) = node_at_other_revision(Revision::ZERO, &mut updates).await {
            let drivers: Vec<_> =
                registered.borrow_and_update().values().unique_by(|it| it.name.clone()).cloned().collect();
            let report = async {
                label_node(client, &node, &drivers).await?;
                write_csi_node(client, &node, &drivers).await
            };
            if let Err(error) = report.await {
                failures = failures.saturating_add(1);
                back_off(&error, failures).await;
                continue;
            }
            failures = 0;
            let is_changed = |new: &Node| {
                Meta { revision: node.metadata.revision, ..new.metadata.clone() } != node.metadata
            };
            tokio::select! {
                _ = registered.changed() => {}
                _ = async { updates.wait_for(|new| new.as_deref().is_some_and(is_changed)).await.is_ok() } => {}
            }
        }
    }
}

/// The labels stay when their driver goes, since volumes are tied to them. One that is set already is kept.
async fn label_node(client: &NodeClient, node: &Node, drivers: &[Arc<Driver>]) -> Result<(), ApiError> {
    let topology = drivers.iter().flat_map(|driver| &driver.topology);
    let missing: BTreeMap<_, _> = topology.filter(|(key, _)| node.metadata.label(key).is_none()).collect();
    let ids: BTreeMap<&SmolStr, _> = drivers.iter().map(|driver| (&driver.name, &driver.node_id)).collect();
    let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
    if !missing.is_empty() || node.metadata.annotation(NODE_IDS) != ids.as_deref() {
        client
            .patch(node, "", json!({"metadata": {"labels": missing, "annotations": {NODE_IDS: ids}}}))
            .await?;
    }
    Ok(())
}

async fn write_csi_node(client: &NodeClient, node: &Node, drivers: &[Arc<Driver>]) -> Result<(), ApiError> {
    let (key, drivers) = (node.metadata.key(), drivers.iter().map(|driver| driver.entry()).collect_vec());
    let owner_references = vec![OwnerReference {
        controller: false,
        block_owner_deletion: false,
        ..OwnerReference::controller(node)
    }];
    let Some(mut listed) = client.api.find::<CsiNode>(&key).await? else {
        let new = CsiNode {
            metadata: Meta { owner_references, ..Meta::named(&key) },
            spec: CsiNodeSpec { drivers },
        };
        return client.create(Target::new(CsiNode::resource(), &key), &new.encode()).await.map(drop);
    };
    // An entry cannot be changed, only removed and then added.
    let unchanged = listed.spec.drivers.iter().filter(|entry| drivers.contains(entry)).cloned().collect();
    for drivers in [unchanged, drivers] {
        if (&listed.spec.drivers, &listed.metadata.owner_references) != (&drivers, &owner_references) {
            let patch =
                json!({"metadata": {"ownerReferences": owner_references}, "spec": {"drivers": drivers}});
            listed = client.patch(&listed, "", patch).await?;
        }
    }
    Ok(())
}

/// `None` once the agent is stopping.
async fn node_at_other_revision(revision: Revision, updates: &mut NodeUpdates) -> Option<Arc<Node>> {
    updates.has_changed().ok()?;
    updates
        .wait_for(|node| node.as_ref().is_some_and(|node| node.metadata.revision != revision))
        .await
        .ok()?
        .clone()
}

async fn back_off(error: &ApiError, failures: u32) {
    if !error.is_stale_view() && flyball_client::is_worth_warning(error, failures) {
        warn!(%error, "cannot report on CSI drivers and volumes");
    }
    sleep(WRITE_RETRY.after(failures)).await;
}
