//! A pod's volumes, and the sources that only a pod can have.

use std::collections::{HashMap, HashSet};

use flyball_api::names::{self, FormatResult};
use serde_json::{Value, json};

use super::{env, volume_source};
use crate::{Edit, Field, formats, storage};

const POD_ONLY_SOURCES: [&str; 9] = [
    "emptyDir",
    "gitRepo",
    "secret",
    "persistentVolumeClaim",
    "downwardAPI",
    "configMap",
    "projected",
    "csi",
    "ephemeral",
];
const FILE_FIELDS: &[&str] =
    &["metadata.annotations", "metadata.labels", "metadata.name", "metadata.namespace", "metadata.uid"];
const TOKEN_SECONDS: std::ops::RangeInclusive<i64> = 600..=1 << 32;

/// A pod's volumes by name.
pub type Volumes<'a> = HashMap<&'a str, VolumeKind>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VolumeKind {
    Claim,
    Other,
}

pub fn set_defaults(volume: &mut Value) {
    if volume.as_object().is_some_and(|fields| fields.keys().all(|field| field == "name")) {
        volume.set("emptyDir", json!({}));
    }
    for name in ["secret", "configMap", "downwardAPI", "projected"] {
        if let Some(source) = volume.at_mut(name) {
            source.or_insert("defaultMode", 0o644);
        }
    }
    set_downward_defaults(volume);
    for source in volume.each_mut("projected.sources") {
        set_downward_defaults(source);
        if let Some(token) = source.at_mut("serviceAccountToken") {
            token.or_insert("expirationSeconds", 3600);
        }
    }
    volume.at_mut("ephemeral.volumeClaimTemplate.spec").into_iter().for_each(storage::default_claim_spec);
    volume_source::set_defaults(volume);
}

fn set_downward_defaults(holder: &mut Value) {
    for reference in holder.each_mut("downwardAPI.items").filter_map(|file| file.at_mut("fieldRef")) {
        reference.or_replace_zero("apiVersion", "v1");
    }
}

/// `claims` stand in for any volumes of their names.
pub fn validate_all<'a>(volumes: Field<'a>, claims: &[&'a str]) -> Volumes<'a> {
    let mut known: Volumes = claims.iter().map(|&name| (name, VolumeKind::Claim)).collect();
    let own: Vec<_> =
        volumes.items().filter(|volume| !known.contains_key(volume.get("name").str())).collect();
    Field::all_distinct(own.iter().map(|volume| volume.get("name")));
    let sources = [&POD_ONLY_SOURCES[..], &volume_source::NAMES].concat();
    for volume in own {
        let name = volume.get("name").required().format(names::dns_label);
        if let Some((kind, source)) = volume.exactly_one_of(&sources, "volume type") {
            validate_source(kind, source);
        }
        if volume.at("iscsi.initiatorName").is_set() {
            name.must(
                name.len() + volume.at("iscsi.targetPortal").len() < 64,
                "with the target portal, must be under 64 characters",
            );
        }
        let is_claim = volume.has("persistentVolumeClaim") || volume.has("ephemeral");
        known.insert(volume.get("name").str(), if is_claim { VolumeKind::Claim } else { VolumeKind::Other });
    }
    known
}

/// What a template leaves open: the names of generated claims, and whose token is projected.
pub fn validate_for_pod(pod: Field) {
    let volumes = pod.at("spec.volumes").items();
    let pod_name = Some(pod.at("metadata.name").str()).filter(|name| name.len() <= names::SUBDOMAIN_MAX);
    let mut generated = HashSet::new();
    for name in volumes.clone().filter(|volume| volume.has("ephemeral")).map(|volume| volume.get("name")) {
        let Some(pod_name) = pod_name else { break };
        let claim = format!("{pod_name}-{}", name.str());
        name.part_has_format(&claim, names::dns_subdomain);
        generated.insert(claim);
    }
    for volume in volumes {
        let claim = volume.at("persistentVolumeClaim.claimName");
        claim.must(!generated.contains(claim.str()), "must not be the claim of an ephemeral volume");
        for source in
            volume.at("projected.sources").items().filter(|_| !pod.at("spec.serviceAccountName").is_set())
        {
            source
                .get("serviceAccountToken")
                .forbidden("must not be specified when serviceAccountName is not set");
        }
    }
}

fn validate_source(kind: &str, source: Field) {
    if matches!(kind, "secret" | "configMap" | "downwardAPI" | "projected") {
        validate_mode(source.get("defaultMode"));
    }
    match kind {
        "emptyDir" => _ = source.get("sizeLimit").non_negative(),
        "persistentVolumeClaim" => _ = source.get("claimName").required(),
        "secret" => validate_keys(source, "secretName"),
        "configMap" => validate_keys(source, "name"),
        "downwardAPI" => validate_downward(source),
        "projected" => validate_projections(source.get("sources")),
        "ephemeral" => validate_claim_template(source.get("volumeClaimTemplate").required()),
        "gitRepo" => {
            source.get("repository").required();
            source.get("directory").format(formats::descending_path);
        }
        "csi" => {
            source.get("driver").required().format(formats::csi_driver_name);
            if let Some(secret) = source.get("nodePublishSecretRef").present() {
                secret.get("name").required().format(names::dns_subdomain);
            }
        }
        _ => volume_source::validate(kind, source),
    }
}

fn validate_projections(sources: Field) {
    let mut paths = HashSet::new();
    for source in sources.items() {
        let kinds = ["secret", "configMap", "downwardAPI", "serviceAccountToken"];
        let Some((kind, projection)) = source.at_most_one_of(&kinds, "volume type per source") else {
            continue;
        };
        match kind {
            "serviceAccountToken" => {
                projection.get("expirationSeconds").in_range(TOKEN_SECONDS);
                projection.get("path").required().format(file_path);
                continue;
            }
            "downwardAPI" => validate_downward(projection),
            _ => validate_keys(projection, "name"),
        }
        for path in projection.get("items").items().map(|file| file.get("path").unless_zero()) {
            path.must(paths.insert(path.str()), "conflicting duplicate paths");
        }
    }
}

fn validate_keys<'a>(source: Field<'a>, object_name: &'a str) {
    source.get(object_name).required();
    for file in source.get("items").items() {
        file.get("key").required();
        validate_file(file);
    }
}

fn validate_downward(source: Field) {
    for file in source.get("items").items() {
        validate_file(file);
        match file.exactly_one_of(&["fieldRef", "resourceFieldRef"], "reference") {
            Some(("fieldRef", field)) => env::validate_field_ref(field, FILE_FIELDS),
            Some((_, resource)) => {
                resource.get("containerName").required();
                env::validate_resource_ref(resource);
            }
            None => {}
        }
    }
}

fn validate_file(file: Field) {
    file.get("path").required().format(file_path);
    validate_mode(file.get("mode"));
}

/// Names that start with two dots are kept for swapping a volume's files in at once.
fn file_path(path: &str) -> FormatResult {
    formats::descending_path(path)?;
    formats::require(!path.starts_with(".."), "must not start with '..'")
}

fn validate_mode(mode: Field) {
    mode.must(
        (0..=0o777).contains(&mode.int()),
        "must be a number between 0 and 0777 (octal), both inclusive",
    );
}

fn validate_claim_template(template: Field) {
    for (name, field) in template.get("metadata").entries() {
        match name {
            "labels" => field.labels(),
            "annotations" => field.annotations(),
            _ => field.forbidden("cannot be set"),
        };
    }
    template.get("spec").present().into_iter().for_each(storage::validate_claim_spec);
}
