//! Tells the cluster which drivers the node has, and which volumes must not be detached from it.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{
    ApiError, Kind, Meta, OwnerReference, Revision, SmolStr,
    kinds::{CsiNode, CsiNodeSpec, Node},
    proto::Target,
};
use itertools::Itertools;
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{Csi, driver::Driver};
use crate::context::{Context, WRITE_RETRY};

/// Where sidecars looked for a node's IDs before there were CSINodes.
const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";

type NodeUpdates = watch::Receiver<Option<Arc<Node>>>;

impl Csi {
    /// A volume is cleared only on a Node that is newer than every write made here, one of which may have
    /// given it up.
    pub(super) async fn announce_use(&self, context: &Context, mut updates: NodeUpdates) {
        let mut outdated = Revision::ZERO;
        while let Some(node) = other_than(outdated, &mut updates).await {
            let (in_use, has_news) = self.ledger.compare(&node.status);
            if has_news {
                self.progress.send_replace(());
            }
            if in_use == node.status.volumes_in_use {
                tokio::select! {
                    _ = updates.changed() => {}
                    () = self.ledger.changed.notified() => {}
                }
                continue;
            }
            let patch = json!({"status": {"volumesInUse": in_use}});
            for failures in 1..u32::MAX {
                match context.patch(&*node, "status", patch.clone()).await {
                    Err(error) if !error.is_stale_view() => pause(&error, failures).await,
                    _ => break,
                }
            }
            outdated = node.metadata.revision;
        }
    }

    pub(super) async fn announce_drivers(&self, context: &Context, mut updates: NodeUpdates) {
        let (mut registered, mut failures) = (self.drivers.subscribe(), 0_u32);
        while let Some(node) = other_than(Revision::ZERO, &mut updates).await {
            let drivers: Vec<_> =
                registered.borrow_and_update().values().unique_by(|it| it.name.clone()).cloned().collect();
            let announce = async {
                label(context, &node, &drivers).await?;
                list(context, &node, &drivers).await
            };
            if let Err(error) = announce.await {
                failures = failures.saturating_add(1);
                pause(&error, failures).await;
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
async fn label(context: &Context, node: &Node, drivers: &[Arc<Driver>]) -> Result<(), ApiError> {
    let topology = drivers.iter().flat_map(|driver| &driver.topology);
    let missing: BTreeMap<_, _> = topology.filter(|(key, _)| node.metadata.label(key).is_none()).collect();
    let ids: BTreeMap<&SmolStr, _> = drivers.iter().map(|driver| (&driver.name, &driver.node_id)).collect();
    let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
    if !missing.is_empty() || node.metadata.annotation(NODE_IDS) != ids.as_deref() {
        context
            .patch(node, "", json!({"metadata": {"labels": missing, "annotations": {NODE_IDS: ids}}}))
            .await?;
    }
    Ok(())
}

async fn list(context: &Context, node: &Node, drivers: &[Arc<Driver>]) -> Result<(), ApiError> {
    let (key, drivers) = (node.metadata.key(), drivers.iter().map(|driver| driver.entry()).collect_vec());
    let owner_references = vec![OwnerReference {
        controller: false,
        block_owner_deletion: false,
        ..OwnerReference::controller(node)
    }];
    let Some(mut listed) = context.client.find::<CsiNode>(&key).await? else {
        let new = CsiNode {
            metadata: Meta { owner_references, ..Meta::named(&key) },
            spec: CsiNodeSpec { drivers },
        };
        return context.create(Target::new(CsiNode::resource(), &key), &new.encode()).await.map(drop);
    };
    // An entry cannot be changed, only removed and then added.
    let unchanged = listed.spec.drivers.iter().filter(|entry| drivers.contains(entry)).cloned().collect();
    for drivers in [unchanged, drivers] {
        if (&listed.spec.drivers, &listed.metadata.owner_references) != (&drivers, &owner_references) {
            let patch =
                json!({"metadata": {"ownerReferences": owner_references}, "spec": {"drivers": drivers}});
            listed = context.patch(&listed, "", patch).await?;
        }
    }
    Ok(())
}

/// `None` once the agent is stopping.
async fn other_than(revision: Revision, updates: &mut NodeUpdates) -> Option<Arc<Node>> {
    updates.has_changed().ok()?;
    updates
        .wait_for(|node| node.as_ref().is_some_and(|node| node.metadata.revision != revision))
        .await
        .ok()?
        .clone()
}

async fn pause(error: &ApiError, failures: u32) {
    if !error.is_stale_view() && flyball_client::is_worth_warning(error, failures) {
        warn!(%error, "cannot report on CSI drivers and volumes");
    }
    sleep(WRITE_RETRY.after(failures)).await;
}
