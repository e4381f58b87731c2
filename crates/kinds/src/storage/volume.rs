//! PersistentVolumes.

use flyball_api::names;
use serde_json::{Value, json};

use super::claim;
use crate::cells::UNSET;
use crate::pod_spec::resources::round_to_millis;
use crate::pod_spec::{validate_node_selector_term, volume_source};
use crate::{Column, Edit, Field, Part, Rules, formats};

const CHANGED_PHASE: &str = "lastPhaseTransitionTime";
/// Kubernetes checks all but `nodeStageSecretRef`.
const CSI_SECRETS: [&str; 4] = [
    "controllerPublishSecretRef",
    "controllerExpandSecretRef",
    "nodePublishSecretRef",
    "nodeExpandSecretRef",
];

pub struct Volume;

impl Rules for Volume {
    fn set_defaults(&self, volume: &mut Value) {
        volume.ensure("status").or_replace_zero("phase", "Pending");
        let spec = volume.ensure("spec");
        spec.or_replace_zero("persistentVolumeReclaimPolicy", "Retain").or_insert("volumeMode", "Filesystem");
        round_to_millis(spec, "capacity");
        volume_source::set_defaults(spec);
    }

    fn initial_status(&self, volume: Field) -> Value {
        json!({"phase": "Pending", CHANGED_PHASE: volume.at("metadata.creationTimestamp").value()})
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, _part: Part) {
        new.ensure("status").or_insert(CHANGED_PHASE, old["status"][CHANGED_PHASE].clone());
    }

    fn validate(&self, volume: Field) {
        let spec = volume.get("spec");
        claim::validate_access(spec);
        let capacity = spec.get("capacity").required();
        if capacity.is_set() && (capacity.len() > 1 || !capacity.has("storage")) {
            capacity.unsupported(&["storage"]);
        }
        capacity.get("storage").positive();
        let policy = spec.get("persistentVolumeReclaimPolicy").one_of(&["Delete", "Recycle", "Retain"]);
        let host_path = spec.at("hostPath.path");
        if policy.str() == "Recycle"
            && host_path.is_set()
            && host_path.str().split('/').all(|step| step.is_empty() || step == ".")
        {
            policy.forbid("may not be 'recycle' for a hostPath mount of '/'");
        }
        if let Some(affinity) = spec.get("nodeAffinity").present() {
            let terms = affinity
                .get("required")
                .required()
                .present()
                .map(|required| required.get("nodeSelectorTerms").required());
            terms.into_iter().flat_map(Field::items).for_each(validate_node_selector_term);
        }
        if spec.get("volumeAttributesClassName").format(names::dns_subdomain).is_set() {
            spec.get("csi").required();
        }
        validate_source(spec);
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        let (new, old) = (new.get("spec"), old.get("spec"));
        let mut csi = old.get("csi").value().clone();
        csi.or_insert("controllerExpandSecretRef", new.at("csi.controllerExpandSecretRef").value().clone());
        let mut others = volume_source::NAMES.iter().chain(&["local"]);
        if csi != *new.get("csi").value() || others.any(|name| new.get(name) != old.get(name)) {
            new.key("persistentvolumesource").forbid("the source of a volume is immutable after creation");
        }
        new.immutable_fields(old, &["volumeMode"]);
        if old.has("nodeAffinity") {
            new.immutable_fields(old, &["nodeAffinity"]);
        }
        if old.has("volumeAttributesClassName") && !new.has("volumeAttributesClassName") {
            new.get("volumeAttributesClassName").forbid("may not be removed once it is set");
        }
    }

    fn warn(&self, volume: Field) {
        claim::warn_of_class_annotation(volume);
        volume_source::warn(volume.get("spec"));
        let policy = volume.at("spec.persistentVolumeReclaimPolicy");
        if policy.str() == "Recycle" {
            policy
                .warn("Recycle is deprecated, and Flyball does not scrub volumes; use dynamic provisioning");
        }
    }

    fn columns(&self) -> Vec<Column> {
        let claimant = |volume: Field| {
            let claim = volume.at("spec.claimRef").present();
            claim
                .map(|claim| format!("{}/{}", claim.get("namespace").str(), claim.get("name").str()))
                .unwrap_or_default()
        };
        vec![
            Column::text_at("Capacity", "spec.capacity.storage", "0"),
            Column::text("Access Modes", |volume| claim::access_modes(volume.get("spec"))),
            Column::text_at("Reclaim Policy", "spec.persistentVolumeReclaimPolicy", ""),
            claim::phase_column(),
            Column::text("Claim", claimant),
            claim::class_column(),
            Column::text_at("VolumeAttributesClass", "spec.volumeAttributesClassName", UNSET),
            Column::text_at("Reason", "status.reason", ""),
            Column::age(),
            Column::text_at("VolumeMode", "spec.volumeMode", UNSET).wide(),
        ]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}

pub fn validate_source(spec: Field) {
    let kinds = [&volume_source::NAMES[..], &["local", "csi"]].concat();
    let Some((kind, source)) = spec.exactly_one_of(&kinds, "volume type") else { return };
    volume_source::validate(kind, source);
    let secret = source.key("secretRef");
    match kind {
        "local" => {
            source.get("path").required().format(formats::path_without_backsteps);
            spec.get("nodeAffinity").required();
        }
        "csi" => {
            source.get("driver").required().format(formats::csi_driver_name);
            source.get("volumeHandle").required();
            for secret in CSI_SECRETS.iter().filter_map(|name| source.get(name).present()) {
                secret.get("name").required().format(names::dns_subdomain);
                secret.get("namespace").required().format(names::dns_label);
            }
        }
        "cinder" | "storageos" if secret.is_set() => _ = secret.get("namespace").required(),
        "iscsi" if secret.is_set() => _ = secret.get("name").required(),
        "azureFile" if source.has("secretNamespace") => _ = source.get("secretNamespace").required(),
        "glusterfs" => _ = source.get("endpointsNamespace").format(names::dns_label),
        _ => {}
    }
}
