//! The external provisioners of the copy, which give each new claim a volume at once.

use flyball_api::{
    Meta, ObjectKey, Revision,
    kinds::{PersistentVolume, PersistentVolumeClaim},
    volumes::{self, LOCAL_PROVISIONER, STORAGE_PROVISIONER},
};
use flyball_control_loop::{Context, Controller, Plan, Watches, Write};
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolumeSpec};

/// Every provisioner but the built-in one.
#[derive(Clone)]
pub struct Provisioners {
    /// A claim that was unbound at this revision already is one that the real provisioner has failed to serve.
    pub captured: Revision,
}

impl Controller for Provisioners {
    const NAME: &'static str = "provisioners";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<PersistentVolumeClaim>();
        watches.reads::<PersistentVolume>();
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let is_new_and_unbound = |claim: &&PersistentVolumeClaim| {
            claim.volume().is_none() && claim.metadata.revision > self.captured
        };
        let volume = cx.cluster.get(key).filter(is_new_and_unbound).and_then(volume_for);
        let volume = volume.filter(|it| cx.cluster.get::<PersistentVolume>(&it.metadata.key()).is_none());
        Plan::idle().with(volume.as_ref().map(Write::create), "provisioned")
    }
}

fn volume_for(claim: &PersistentVolumeClaim) -> Option<PersistentVolume> {
    claim.metadata.annotation(STORAGE_PROVISIONER).filter(|provisioner| *provisioner != LOCAL_PROVISIONER)?;
    let name = format!("pvc-{}", claim.metadata.uid);
    let source = CSIPersistentVolumeSource {
        driver: "simulated".into(),
        volume_handle: name.clone(),
        ..Default::default()
    };
    let spec = PersistentVolumeSpec {
        storage_class_name: Some(claim.class().into()),
        access_modes: claim.spec.access_modes.clone(),
        volume_mode: claim.spec.volume_mode.clone(),
        volume_attributes_class_name: claim.spec.volume_attributes_class_name.clone(),
        capacity: claim.spec.resources.as_ref()?.requests.clone(),
        csi: Some(source),
        ..PersistentVolumeSpec::default()
    };
    let metadata = Meta::named(&ObjectKey::cluster_wide(name));
    let mut volume = PersistentVolume { metadata, spec, ..PersistentVolume::default() };
    volumes::reserve(&mut volume, claim);
    Some(volume)
}
