//! Volumes, the claims on them, and the kinds of `storage.k8s.io/v1`.

mod claim;
mod class;
mod csi;
#[cfg(test)]
mod tests;
mod volume;

use flyball_api::Scope::{Cluster, Namespaced};
use flyball_api::{Resource, well_known::annotations};

pub use self::claim::{Claim, default_claim_spec, validate_claim_spec};
pub use self::volume::Volume;
use crate::Definition;

pub fn definitions() -> Vec<Definition> {
    let resource = |kind, id, scope| Resource::new("storage.k8s.io/v1", kind, id, scope);
    vec![
        Definition::new(resource("CSIDriver", "csidrivers.storage.k8s.io", Cluster), csi::Driver),
        Definition::new(resource("CSINode", "csinodes.storage.k8s.io", Cluster), csi::Node),
        Definition::new(
            resource("CSIStorageCapacity", "csistoragecapacities.storage.k8s.io", Namespaced),
            csi::Capacity,
        ),
        Definition::new(
            resource("StorageClass", "storageclasses.storage.k8s.io", Cluster),
            class::StorageClass,
        )
        .short_name("sc")
        .marking_default(&[annotations::DEFAULT_STORAGE_CLASS, annotations::BETA_DEFAULT_STORAGE_CLASS]),
        Definition::new(
            resource("VolumeAttachment", "volumeattachments.storage.k8s.io", Cluster),
            csi::Attachment,
        )
        .with_status(),
        Definition::new(
            resource("VolumeAttributesClass", "volumeattributesclasses.storage.k8s.io", Cluster),
            class::AttributesClass,
        )
        .short_name("vac"),
    ]
}
