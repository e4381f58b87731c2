//! Which volume may serve which claim. The scheduler and the volume controller must agree on it.

use k8s_openapi::api::core::v1::ObjectReference;

use crate::{
    Kind, Quantity, Selector,
    kinds::{PersistentVolume, PersistentVolumeClaim, VolumePhase},
    placement::NodeRule,
};

/// On a claim that waits for its first consumer: the node that its volume must be made for.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// On a volume or claim: its reference to the other was set by the control plane, not by a user.
pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
/// On a claim: it has been bound, so a missing volume makes it `Lost` and not `Pending`.
pub const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
/// On a claim: the provisioner that is asked to make its volume.
pub const STORAGE_PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
pub const BETA_STORAGE_PROVISIONER: &str = "volume.beta.kubernetes.io/storage-provisioner";
/// On a volume that was made on demand: the provisioner that made it, and that must remove it.
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// The built-in provisioner, whose volumes are folders on a node.
pub const LOCAL_PROVISIONER: &str = "flyball/local";
/// On such a volume: the label that names its node.
pub const LOCAL_NODE: &str = "flyball/node";
/// On a node: the annotation that says where its agent keeps them.
pub const LOCAL_ROOT: &str = "flyball/volume-root";
/// The value of that annotation on a node that keeps no folders.
pub const SIMULATED_ROOT: &str = "/simulated";
/// On such a volume: the finalizer that the agent removes once it has deleted the folder.
pub const LOCAL_FOLDER: &str = "flyball/folder";
/// On such a volume: the annotation that has the agent make the folder. The agent removes it once it has.
pub const MAKE_FOLDER: &str = "flyball/make-folder";
/// The provisioner's value of that annotation, for a volume that has never had a folder.
pub const FIRST_FOLDER: &str = "first";
/// A user's value of that annotation, for an empty folder in place of a lost one.
pub const EMPTY_FOLDER: &str = "empty";
/// On such a volume: the annotation that the agent keeps there while the folder is lost. Its value is a message.
pub const FOLDER_MISSING: &str = "flyball/folder-missing";

/// Whether the volume is of the claim's class and mode, large enough, and accessible as asked.
/// That is all that is required where the claim names the volume.
pub fn satisfies(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    volume.class() == claim.class() && can_hold(volume, claim)
}

/// Whether the volume names the claim and can serve it. Its class is ignored, so that a claim
/// that was given the default class still gets the volume that was reserved for it.
pub fn is_prebound_to(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    is_reserved_for(volume, claim) && can_hold(volume, claim)
}

fn can_hold(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    fn mode(mode: &Option<String>) -> &str {
        mode.as_deref().unwrap_or("Filesystem")
    }
    let (offer, request) = (&volume.spec, &claim.spec);
    let offers = |access| offer.access_modes.iter().flatten().any(|offered| offered == access);
    !volume.metadata.is_deleting()
        && mode(&offer.volume_mode) == mode(&request.volume_mode)
        && offer.volume_attributes_class_name.as_deref().unwrap_or_default()
            == request.volume_attributes_class_name.as_deref().unwrap_or_default()
        && request.access_modes.iter().flatten().all(offers)
        && volume.capacity() >= claim.request()
}

/// Whether the volume's `claimRef` means this claim. One without a uid means any claim of that name.
pub fn is_reserved_for(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    let uid = volume.spec.claim_ref.as_ref().and_then(|reference| reference.uid.as_deref());
    volume.claim() == Some(claim.metadata.key())
        && uid.is_none_or(|uid| uid.is_empty() || uid == claim.metadata.uid.as_str())
}

/// Whether the volume is there for any claim to take.
pub fn is_free(volume: &PersistentVolume) -> bool {
    volume.spec.claim_ref.is_none()
        && volume.status.phase == VolumePhase::Available
        && !volume.metadata.is_deleting()
}

/// Whether the claim may take this volume although neither names the other.
pub fn is_candidate(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    let selects = |spec| Selector::try_from(spec).is_ok_and(|it| it.matches(&volume.metadata.labels));
    is_free(volume) && satisfies(volume, claim) && claim.spec.selector.as_ref().is_none_or(selects)
}

/// Of several candidates the least by this key is taken, which leaves the more capable ones for
/// the claims that need them.
pub fn best_fit_key(volume: &PersistentVolume) -> (usize, Quantity, &str) {
    (volume.spec.access_modes.as_ref().map_or(0, Vec::len), volume.capacity(), &volume.metadata.name)
}

/// Points a volume at a claim.
pub fn reserve(volume: &mut PersistentVolume, claim: &PersistentVolumeClaim) {
    if !is_reserved_for(volume, claim) {
        volume.metadata.annotations.insert(BOUND_BY_CONTROLLER.into(), "yes".into());
    }
    let (resource, meta) = (PersistentVolumeClaim::resource(), &claim.metadata);
    volume.spec.claim_ref = Some(ObjectReference {
        api_version: Some(resource.api_version.to_string()),
        kind: Some(resource.kind.to_string()),
        namespace: Some(meta.namespace.to_string()),
        name: Some(meta.name.to_string()),
        uid: Some(meta.uid.to_string()),
        resource_version: Some(meta.revision.to_string()),
        field_path: None,
    });
}

/// The nodes from which the volume can be used.
pub fn node_affinity(volume: &PersistentVolume) -> NodeRule {
    let required = volume.spec.node_affinity.as_ref().and_then(|affinity| affinity.required.as_ref());
    required.map(NodeRule::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn claim() -> PersistentVolumeClaim {
        let claim = json!({"metadata": {"namespace": "shop", "name": "data", "uid": "u1"}, "spec": {
            "storageClassName": "fast", "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}}, "selector": {"matchLabels": {"tier": "gold"}},
        }});
        PersistentVolumeClaim::decode(&claim.to_string()).unwrap()
    }

    fn volume_with(pointer: &str, value: Value) -> PersistentVolume {
        let mut volume = json!({
            "metadata": {"labels": {"tier": "gold"}, "deletionTimestamp": null},
            "spec": {
                "storageClassName": "fast", "accessModes": ["ReadWriteOnce", "ReadOnlyMany"],
                "capacity": {"storage": "2Gi"}, "volumeMode": "Filesystem", "claimRef": null,
            },
            "status": {"phase": "Available"},
        });
        *volume.pointer_mut(pointer).unwrap() = value;
        PersistentVolume::decode(&volume.to_string()).unwrap()
    }

    #[test]
    fn a_candidate_is_free_and_selected_besides_satisfying_the_claim() {
        for (pointer, value, satisfying, candidate) in [
            ("/spec/capacity/storage", json!("1024Mi"), true, true),
            ("/spec/capacity/storage", json!("1G"), false, false),
            ("/spec/storageClassName", json!(null), false, false),
            ("/spec/accessModes", json!(["ReadWriteMany"]), false, false),
            ("/spec/volumeMode", json!("Block"), false, false),
            ("/metadata/deletionTimestamp", json!("2020-01-01T00:00:00Z"), false, false),
            ("/metadata/labels/tier", json!("tin"), true, false),
            ("/spec/claimRef", json!({"namespace": "shop", "name": "other"}), true, false),
            ("/status/phase", json!("Released"), true, false),
        ] {
            let volume = volume_with(pointer, value);
            let found = (satisfies(&volume, &claim()), is_candidate(&volume, &claim()));
            assert_eq!(found, (satisfying, candidate), "{pointer}");
        }
    }

    #[test]
    fn a_reservation_never_passes_to_a_new_claim_of_the_same_name() {
        for (uid, reserved) in [(json!(null), true), (json!("u1"), true), (json!("u0"), false)] {
            let reference = json!({"namespace": "shop", "name": "data", "uid": uid});
            let mut volume = volume_with("/spec/claimRef", reference);
            assert_eq!(is_reserved_for(&volume, &claim()), reserved, "{uid}");
            reserve(&mut volume, &claim());
            assert!(is_reserved_for(&volume, &claim()));
            assert_eq!(volume.metadata.annotation(BOUND_BY_CONTROLLER).is_some(), !reserved);
        }
    }
}
