//! The built-in provisioner. Its volume is a folder on one node, which that node's agent makes once
//! and removes just before the volume goes. The folder's size is not limited.

use flyball_api::{
    Meta, ObjectKey,
    kinds::{Node, PersistentVolume, PersistentVolumeClaim, StorageClass},
    volumes::{
        self, FIRST_FOLDER, LOCAL_NODE, LOCAL_PROVISIONER, LOCAL_ROOT, MAKE_FOLDER, PROVISIONED_BY,
        SELECTED_NODE,
    },
};
use flyball_control_loop::{Plan, Snapshot, Write};
use k8s_openapi::api::core::v1::{
    LocalVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolumeSpec,
    VolumeNodeAffinity,
};

use super::Why;
use crate::volume::local::hold_for_agent;

const DEFAULT_ROOT: &str = "/var/lib/flyball/volumes";

pub fn provision(claim: &PersistentVolumeClaim, class: &StorageClass, cluster: &Snapshot, plan: &mut Plan) {
    let refuse = |plan: &mut Plan, what: &str| {
        plan.wait(Why::Unsatisfied("ProvisioningFailed", format!("{LOCAL_PROVISIONER} {what}")))
    };
    let (spec, selected) = (&claim.spec, claim.metadata.annotation(SELECTED_NODE));
    match selected.map(|name| cluster.get::<Node>(&ObjectKey::cluster_wide(name))) {
        _ if spec.volume_mode.as_deref() == Some("Block") => refuse(plan, "makes folders, not block devices"),
        _ if spec.data_source.is_some() || spec.data_source_ref.is_some() => {
            refuse(plan, "cannot fill a volume from a data source")
        }
        _ if spec.selector.is_some() => refuse(plan, "cannot make a volume to match a selector"),
        None => refuse(plan, "needs a class whose volumeBindingMode is WaitForFirstConsumer"),
        // Without the annotation, the scheduler chooses again.
        Some(None) => plan.write(
            Write::update(claim, |claim| drop(claim.metadata.annotations.remove(SELECTED_NODE))),
            Why::SelectedNodeGone,
        ),
        Some(Some(node)) => {
            let mut volume = volume(claim, class, node);
            hold_for_agent(&mut volume, cluster);
            plan.write(Write::create(&volume).while_alive(claim), Why::Provision)
        }
    }
}

fn volume(claim: &PersistentVolumeClaim, class: &StorageClass, node: &Node) -> PersistentVolume {
    let name = format!("pvc-{}", claim.metadata.uid);
    let this_node = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "In".into(),
        values: Some(vec![node.metadata.name.to_string()]),
    };
    let terms = vec![NodeSelectorTerm { match_fields: Some(vec![this_node]), match_expressions: None }];
    let path = format!("{}/{name}", node.metadata.annotation(LOCAL_ROOT).unwrap_or(DEFAULT_ROOT));
    let annotations = [(PROVISIONED_BY, LOCAL_PROVISIONER), (MAKE_FOLDER, FIRST_FOLDER)];
    let mut volume = PersistentVolume {
        metadata: Meta {
            labels: [(LOCAL_NODE, node.metadata.name.clone())].into_iter().collect(),
            annotations: annotations.map(|(key, value)| (key.into(), value.into())).into(),
            ..Meta::named(&ObjectKey::cluster_wide(name))
        },
        spec: PersistentVolumeSpec {
            storage_class_name: Some(class.metadata.name.to_string()),
            persistent_volume_reclaim_policy: class.reclaim_policy.clone(),
            access_modes: claim.spec.access_modes.clone(),
            volume_attributes_class_name: claim.spec.volume_attributes_class_name.clone(),
            capacity: claim.spec.resources.as_ref().and_then(|resources| resources.requests.clone()),
            local: Some(LocalVolumeSource { path, fs_type: None }),
            node_affinity: Some(VolumeNodeAffinity {
                required: Some(NodeSelector { node_selector_terms: terms }),
            }),
            ..PersistentVolumeSpec::default()
        },
        ..PersistentVolume::default()
    };
    volumes::reserve(&mut volume, claim);
    volume
}
