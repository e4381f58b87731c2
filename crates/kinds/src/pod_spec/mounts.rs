//! How a container sees the pod's volumes: as folders or as block devices.

use std::collections::HashSet;

use super::volume::{VolumeKind, Volumes};
use crate::{Field, formats};

pub fn validate(container: Field, volumes: &Volumes) {
    let (mounts, devices) = (container.get("volumeMounts"), container.get("volumeDevices"));
    let mut paths = HashSet::new();
    let mut claim_path =
        |path: Field<'_>| _ = path.must(paths.insert(path.str().to_owned()), "must be unique");

    for mount in mounts.items() {
        volume_kind_of(mount, volumes);
        claim_path(mount.get("mountPath").required());
        validate_mount_options(mount, container);
    }
    let mounted: HashSet<_> = mounts.items().map(|mount| mount.get("name").str()).collect();
    for device in devices.unique("name").items() {
        let name = device.get("name");
        name.must(
            volume_kind_of(device, volumes) != Some(VolumeKind::Other),
            "only a claim can be a block device",
        );
        name.must(!mounted.contains(name.str()), "must not already exist in volumeMounts");
        claim_path(device.get("devicePath").required().format(formats::path_without_backsteps));
    }
}

fn volume_kind_of(usage: Field, volumes: &Volumes) -> Option<VolumeKind> {
    let name = usage.get("name").required().present()?;
    let backing = volumes.get(name.str()).copied();
    if backing.is_none() {
        name.not_found();
    }
    backing
}

fn validate_mount_options(mount: Field, container: Field) {
    mount.get("subPath").format(formats::descending_path);
    mount
        .get("subPathExpr")
        .must(!mount.has("subPath"), "subPathExpr and subPath are mutually exclusive")
        .format(formats::descending_path);

    let propagation = mount.get("mountPropagation").one_of(&["Bidirectional", "HostToContainer", "None"]);
    if propagation.str() == "Bidirectional" && !container.at("securityContext.privileged").is_true() {
        propagation.forbid("Bidirectional mount propagation is available only to privileged containers");
    }
    let recursive = mount.get("recursiveReadOnly").one_of(&["Disabled", "Enabled", "IfPossible"]);
    let is_sealed = mount.get("readOnly").is_true() && matches!(propagation.str(), "" | "None");
    if recursive.str() != "Disabled" && !is_sealed {
        recursive.forbidden("needs readOnly, and no mountPropagation");
    }
}
