//! Volumes, the claims on them, their classes, and the CSI drivers behind them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1 as core, storage::v1 as storage},
    apimachinery::pkg::api::resource::Quantity as QuantityText,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{PodView, VolumeView, is_default, null_as_default};
use crate::{Conditions, Meta, ObjectKey, Quantity, Resources, kind, well_known::annotations};

kind! {
    PersistentVolume("v1", "PersistentVolume", "persistentvolumes", Cluster) {
        spec: core::PersistentVolumeSpec,
        status: VolumeStatus,
    }
    PersistentVolumeClaim("v1", "PersistentVolumeClaim", "persistentvolumeclaims", Namespaced) {
        spec: core::PersistentVolumeClaimSpec,
        status: ClaimStatus,
    }
    StorageClass("storage.k8s.io/v1", "StorageClass", "storageclasses.storage.k8s.io", Cluster) {
        provisioner: SmolStr,
        parameters: BTreeMap<String, String>,
        reclaim_policy: Option<String>,
        mount_options: Vec<String>,
        volume_binding_mode: BindingMode,
        allowed_topologies: Vec<core::TopologySelectorTerm>,
    }
    CsiDriver("storage.k8s.io/v1", "CSIDriver", "csidrivers.storage.k8s.io", Cluster) {
        spec: storage::CSIDriverSpec,
    }
    CsiNode("storage.k8s.io/v1", "CSINode", "csinodes.storage.k8s.io", Cluster) {
        spec: CsiNodeSpec,
    }
    VolumeAttachment("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments.storage.k8s.io", Cluster) {
        spec: storage::VolumeAttachmentSpec,
        status: storage::VolumeAttachmentStatus,
    }
}

impl PersistentVolume {
    /// Empty for a volume of no class.
    pub fn class(&self) -> &str {
        class(&self.metadata, self.spec.storage_class_name.as_deref())
    }

    pub fn capacity(&self) -> Quantity {
        storage(self.spec.capacity.as_ref())
    }

    /// The claim that the volume is bound to or reserved for.
    pub fn claim(&self) -> Option<ObjectKey> {
        let claim = self.spec.claim_ref.as_ref()?;
        Some(ObjectKey::new(claim.namespace.as_deref()?, claim.name.as_deref()?))
    }

    pub fn is_for_many_nodes(&self) -> bool {
        self.spec
            .access_modes
            .iter()
            .flatten()
            .any(|mode| matches!(&**mode, "ReadWriteMany" | "ReadOnlyMany"))
    }

    /// Whether its reclaim policy is `Delete`.
    pub fn is_disposable(&self) -> bool {
        self.spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete")
    }
}

impl PersistentVolumeClaim {
    /// Empty for a claim of no class.
    pub fn class(&self) -> &str {
        class(&self.metadata, self.spec.storage_class_name.as_deref())
    }

    pub fn request(&self) -> Quantity {
        storage(self.spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()))
    }

    /// The volume that the claim is bound to or asks for.
    pub fn volume(&self) -> Option<ObjectKey> {
        self.spec.volume_name.as_deref().filter(|name| !name.is_empty()).map(ObjectKey::cluster_wide)
    }

    pub fn is_for_one_pod(&self) -> bool {
        self.spec.access_modes.iter().flatten().any(|mode| mode == "ReadWriteOncePod")
    }
}

impl StorageClass {
    /// Whether volumes of this class are made on demand.
    pub fn provisions(&self) -> bool {
        !matches!(self.provisioner.as_str(), "" | "kubernetes.io/no-provisioner")
    }
}

impl CsiDriver {
    /// Whether a volume must be attached to a node before it is mounted there.
    pub fn attaches(&self) -> bool {
        self.spec.attach_required != Some(false)
    }
}

impl VolumeAttachment {
    pub fn is_attached(&self) -> bool {
        self.status.attached && !self.metadata.is_deleting()
    }
}

impl VolumeView {
    /// The claim behind this volume of `pod`. That of an ephemeral volume is named after the two.
    pub fn claim(&self, pod: &Meta) -> Option<ObjectKey> {
        match (&self.persistent_volume_claim, &self.ephemeral) {
            (Some(source), _) => Some(ObjectKey::new(pod.namespace.clone(), source.claim_name.as_str())),
            (None, Some(_)) => Some(crate::references::ephemeral_claim(pod, &self.name)),
            (None, None) => None,
        }
    }
}

impl PodView {
    pub fn claims(&self) -> impl Iterator<Item = ObjectKey> {
        self.spec.volumes.iter().filter_map(|volume| volume.claim(&self.metadata))
    }
}

fn class<'a>(meta: &'a Meta, field: Option<&'a str>) -> &'a str {
    meta.annotation(annotations::STORAGE_CLASS).or(field).unwrap_or_default()
}

fn storage(amounts: Option<&BTreeMap<String, QuantityText>>) -> Quantity {
    amounts.and_then(|amounts| amounts.get("storage")?.0.parse().ok()).unwrap_or_default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CsiNodeSpec {
    #[serde(deserialize_with = "null_as_default")]
    pub drivers: Vec<storage::CSINodeDriver>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeStatus {
    pub phase: VolumePhase,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: SmolStr,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(skip_serializing_if = "is_default")]
    pub last_phase_transition_time: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    pub phase: ClaimPhase,
    pub access_modes: Vec<String>,
    pub capacity: Resources,
    pub conditions: Conditions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumePhase {
    Available,
    Bound,
    Released,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimPhase {
    Bound,
    Lost,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BindingMode {
    #[default]
    Immediate,
    WaitForFirstConsumer,
}
