//! PersistentVolumeClaims, and the claim spec that pods and StatefulSets embed.

use flyball_api::{names, well_known::annotations};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::cells::UNSET;
use crate::pod_spec::resources::round_to_millis;
use crate::{Column, Edit, Field, Part, Rules};

/// With their abbreviations, in the order in which tables list them.
const ACCESS_MODES: [(&str, &str); 4] = [
    ("ReadWriteOnce", "RWO"),
    ("ReadOnlyMany", "ROX"),
    ("ReadWriteMany", "RWX"),
    ("ReadWriteOncePod", "RWOP"),
];

pub struct Claim;

impl Rules for Claim {
    fn set_defaults(&self, claim: &mut Value) {
        default_claim_spec(claim.ensure("spec"));
        claim.ensure("status").or_replace_zero("phase", "Pending");
        ["status.capacity", "status.allocatedResources"]
            .into_iter()
            .for_each(|list| round_to_millis(claim, list));
    }

    fn initial_status(&self, _claim: Field) -> Value {
        json!({"phase": "Pending"})
    }

    fn prepare_create(&self, claim: &mut Value) {
        let spec = claim.ensure("spec");
        let source = &spec["dataSource"];
        let is_claim = source["kind"] == "PersistentVolumeClaim"
            && source["apiGroup"].as_str().is_none_or(str::is_empty);
        let is_snapshot =
            source["kind"] == "VolumeSnapshot" && source["apiGroup"] == "snapshot.storage.k8s.io";
        if spec["dataSourceRef"]["namespace"].as_str().is_some_and(|namespace| !namespace.is_empty()) {
            spec.unset("dataSourceRef");
        }
        if spec["dataSourceRef"].is_null() && !is_claim && !is_snapshot {
            spec.unset("dataSource");
        }
        let (source, reference) = (spec["dataSource"].clone(), spec["dataSourceRef"].clone());
        spec.or_insert("dataSource", reference).or_insert("dataSourceRef", source);
    }

    fn prepare_update(&self, new: &mut Value, _old: &Value, _part: Part) {
        self.prepare_create(new);
    }

    fn validate(&self, claim: Field) {
        validate_claim_spec(claim.get("spec"));
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        let is_bound = old.at("status.phase").str() == "Bound";
        let mut allowed = old.get("spec").value().clone();
        let wanted = new.get("spec").value();
        if old.at("spec.volumeName").is_empty() {
            allowed.copy_from(wanted, "volumeName");
        }
        let (annotated, was_annotated) = (class_annotation(new), class_annotation(old));
        let class = new.at("spec.storageClassName");
        if !old.get("spec").has("storageClassName")
            && class.is_set()
            && (!was_annotated.is_set() || was_annotated == class)
        {
            allowed.copy_from(wanted, "storageClassName");
        } else {
            annotated.immutable(was_annotated);
        }
        if is_bound {
            allowed.copy_from(wanted, "volumeAttributesClassName");
            allowed.ensure("resources.requests").copy_from(&wanted["resources"]["requests"], "storage");
        }
        if allowed != *wanted {
            new.get("spec").forbid(
                "spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims",
            );
        }
        let (size, path) = (new.at("spec.resources.requests.storage"), "spec.resources.requests.storage");
        if size.quantity() < old.at(path).quantity()
            && size.quantity() <= old.at("status.capacity.storage").quantity()
        {
            size.forbid("field can not be less than status.capacity");
        }
        let attributes = new.at("spec.volumeAttributesClassName");
        if attributes.is_empty()
            && !old.at("spec.volumeAttributesClassName").is_empty()
            && old.get("status").has("currentVolumeAttributesClassName")
        {
            attributes.forbid("may not be removed once it has been applied");
        }
    }

    fn validate_status(&self, new: Field, _old: Field) {
        let status = new.get("status");
        for list in ["capacity", "allocatedResources"] {
            status.get(list).entries().for_each(|(_, amount)| _ = amount.non_negative());
        }
        for map in ["allocatedResources", "allocatedResourceStatuses"] {
            status.get(map).keys(|name| {
                if name.contains('/') || name == "storage" {
                    names::qualified_name(name)
                } else {
                    Err("must be `storage` or have a domain")
                }
            });
        }
        for (_, state) in status.get("allocatedResourceStatuses").entries() {
            state.one_of(&[
                "ControllerResizeInProgress",
                "ControllerResizeInfeasible",
                "NodeResizePending",
                "NodeResizeInProgress",
                "NodeResizeInfeasible",
            ]);
        }
    }

    fn warn(&self, claim: Field) {
        warn_of_class_annotation(claim);
        for size in
            ["spec.resources.requests.storage", "spec.resources.limits.storage"].map(|path| claim.at(path))
        {
            if size.quantity().is_some_and(|bytes| !bytes.is_whole()) {
                size.warn(format_args!(
                    "fractional byte value {:?} is invalid, must be an integer",
                    size.str()
                ));
            }
        }
    }

    fn columns(&self) -> Vec<Column> {
        let once_bound = |name, cell: fn(Field) -> String| {
            Column::text(name, move |claim| {
                if claim.get("spec").has("volumeName") { cell(claim.get("status")) } else { String::new() }
            })
        };
        vec![
            phase_column(),
            Column::text_at("Volume", "spec.volumeName", ""),
            once_bound("Capacity", |status| status.at("capacity.storage").as_str().unwrap_or("0").into()),
            once_bound("Access Modes", access_modes),
            class_column(),
            Column::text_at("VolumeAttributesClass", "spec.volumeAttributesClassName", UNSET),
            Column::age(),
            Column::text_at("VolumeMode", "spec.volumeMode", UNSET).wide(),
        ]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}

pub fn default_claim_spec(spec: &mut Value) {
    spec.or_insert("volumeMode", "Filesystem");
    ["resources.requests", "resources.limits"].into_iter().for_each(|list| round_to_millis(spec, list));
}

pub fn validate_claim_spec(spec: Field) {
    validate_access(spec);
    spec.get("selector").label_selector();
    spec.at("resources.requests.storage").required().positive();
    spec.get("volumeAttributesClassName").unless_zero().format(names::dns_subdomain);
    let (source, reference) = (spec.get("dataSource"), spec.get("dataSourceRef"));
    for source in [source, reference].into_iter().filter_map(Field::present) {
        source.get("name").required();
        let kind = source.get("kind").required();
        let group = source.get("apiGroup").unless_zero();
        group.format(names::dns_subdomain);
        kind.must(
            group.is_set() || kind.str() == "PersistentVolumeClaim",
            "must be 'PersistentVolumeClaim' in the core group",
        );
    }
    if reference.get("namespace").unless_zero().format(names::dns_label).is_set() {
        source.must(false, "may not be specified when dataSourceRef.namespace is specified");
    } else if reference.is_set() {
        let agree = ["apiGroup", "kind", "name"].iter().all(|name| source.get(name) == reference.get(name));
        source.must(agree, "must match dataSourceRef");
    }
}

/// The fields that a claim's spec and a volume's have in common.
pub fn validate_access(spec: Field) {
    let modes = spec.get("accessModes").required();
    modes.items().for_each(|mode| _ = mode.one_of(&ACCESS_MODES.map(|(mode, _)| mode)));
    if modes.strs().any(|mode| mode == "ReadWriteOncePod") && !modes.strs().all_equal() {
        modes.forbid("may not use ReadWriteOncePod with other access modes");
    }
    spec.get("storageClassName").unless_zero().format(names::dns_subdomain);
    spec.get("volumeMode").one_of(&["Block", "Filesystem"]);
}

fn class_annotation(object: Field<'_>) -> Field<'_> {
    object.at("metadata.annotations").key(annotations::STORAGE_CLASS)
}

pub fn warn_of_class_annotation(object: Field) {
    if let Some(annotation) = class_annotation(object).present() {
        annotation.warn("deprecated since v1.8; use the storageClassName field instead");
    }
}

pub fn class_column() -> Column {
    Column::text("StorageClass", |object| {
        class_annotation(object).as_str().unwrap_or(object.at("spec.storageClassName").str()).into()
    })
}

pub fn phase_column() -> Column {
    Column::text("Status", |object| {
        if object.get("metadata").has("deletionTimestamp") {
            "Terminating"
        } else {
            object.at("status.phase").str()
        }
        .into()
    })
}

pub fn access_modes(holder: Field) -> String {
    let held = ACCESS_MODES.into_iter().filter(|(mode, _)| holder.get("accessModes").strs().contains(mode));
    held.map(|(_, short)| short).join(",")
}
