//! The volume sources that both a pod and a PersistentVolume can have, as far as the two agree.

use std::sync::LazyLock;

use flyball_api::names::{self, FormatResult};
use regex::Regex;
use serde_json::Value;

use crate::{Edit, Field, formats};

pub const NAMES: [&str; 20] = [
    "hostPath",
    "gcePersistentDisk",
    "awsElasticBlockStore",
    "nfs",
    "iscsi",
    "glusterfs",
    "flocker",
    "rbd",
    "cinder",
    "cephfs",
    "quobyte",
    "fc",
    "flexVolume",
    "azureFile",
    "vsphereVolume",
    "photonPersistentDisk",
    "portworxVolume",
    "azureDisk",
    "storageos",
    "scaleIO",
];
const HOST_PATH_TYPES: &[&str] =
    &["", "BlockDevice", "CharDevice", "Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket"];

/// `holder` is a pod's volume or a PersistentVolume's spec.
pub fn set_defaults(holder: &mut Value) {
    if let Some(source) = holder.at_mut("hostPath") {
        source.or_insert("type", "");
    }
    if let Some(source) = holder.at_mut("iscsi") {
        source.or_replace_zero("iscsiInterface", "default");
    }
    if let Some(source) = holder.at_mut("rbd") {
        source
            .or_replace_zero("pool", "rbd")
            .or_replace_zero("user", "admin")
            .or_replace_zero("keyring", "/etc/ceph/keyring");
    }
    if let Some(source) = holder.at_mut("scaleIO") {
        source.or_replace_zero("storageMode", "ThinProvisioned").or_replace_zero("fsType", "xfs");
    }
    if let Some(source) = holder.at_mut("azureDisk") {
        source.or_insert("cachingMode", "ReadWrite").or_insert("kind", "Shared");
        source.or_insert("fsType", "ext4").or_insert("readOnly", false);
    }
}

/// `kind` is one of [`NAMES`].
pub fn validate(kind: &str, source: Field) {
    for name in required_fields(kind) {
        source.get(name).required();
    }
    match kind {
        "gcePersistentDisk" | "awsElasticBlockStore" => _ = source.get("partition").in_range(0..=255),
        "nfs" => {
            _ = source
                .get("path")
                .unless_zero()
                .format(|path| formats::require(path.starts_with('/'), "must be an absolute path"))
        }
        "hostPath" => {
            source.get("path").format(formats::path_without_backsteps);
            source.get("type").one_of(HOST_PATH_TYPES);
        }
        "flocker" => {
            source.exactly_one_of(&["datasetName", "datasetUUID"], "dataset");
            source
                .get("datasetName")
                .format(|name| formats::require(!name.contains('/'), "must not contain '/'"));
        }
        "quobyte" => {
            source.get("registry").unless_zero().format(host_port_pairs);
            source.get("tenant").max_bytes(64);
        }
        "flexVolume" => _ = source.get("options").keys(unreserved_option),
        "storageos" => {
            source.get("volumeName").format(names::dns_label);
            source.get("volumeNamespace").format(names::dns_label);
        }
        "iscsi" => validate_iscsi(source),
        "fc" => validate_fibre_channel(source),
        "azureDisk" => validate_azure_disk(source),
        _ => {}
    }
    if matches!(kind, "cinder" | "storageos") && source.has("secretRef") {
        source.at("secretRef.name").required();
    }
}

/// Warns of a source whose driver Kubernetes had built in. Flyball has only `hostPath` of these.
pub fn warn(holder: Field) {
    for source in
        NAMES.iter().filter(|&&name| name != "hostPath").filter_map(|name| holder.get(name).present())
    {
        source.warn("stored, but Flyball has no such volume plugin and cannot mount it; use a CSI driver");
    }
}

fn required_fields(kind: &str) -> &'static [&'static str] {
    match kind {
        "hostPath" => &["path"],
        "gcePersistentDisk" => &["pdName"],
        "awsElasticBlockStore" | "cinder" | "portworxVolume" => &["volumeID"],
        "nfs" => &["server", "path"],
        "iscsi" => &["targetPortal", "iqn"],
        "glusterfs" => &["endpoints", "path"],
        "rbd" => &["monitors", "image"],
        "cephfs" => &["monitors"],
        "quobyte" => &["registry", "volume"],
        "flexVolume" => &["driver"],
        "azureFile" => &["secretName", "shareName"],
        "vsphereVolume" => &["volumePath"],
        "photonPersistentDisk" => &["pdID"],
        "azureDisk" => &["diskName", "diskURI"],
        "storageos" => &["volumeName"],
        "scaleIO" => &["gateway", "system", "volumeName"],
        _ => &[],
    }
}

fn validate_iscsi(source: Field) {
    source.get("iqn").unless_zero().format(iscsi_name);
    source.get("initiatorName").format(iscsi_name);
    source.get("lun").in_range(0..=255);
    if source.get("chapAuthDiscovery").is_true() || source.get("chapAuthSession").is_true() {
        source.get("secretRef").required();
    }
}

fn validate_fibre_channel(source: Field) {
    if let Some(("targetWWNs", _)) = source.exactly_one_of(&["targetWWNs", "wwids"], "list of identifiers") {
        source.get("lun").required().in_range(0..=255);
    }
}

fn validate_azure_disk(source: Field) {
    source.get("cachingMode").one_of(&["None", "ReadOnly", "ReadWrite"]);
    let kind = source.get("kind").one_of(&["Dedicated", "Managed", "Shared"]);
    let start = if kind.str() == "Managed" { "/subscriptions/" } else { "https://" };
    let uri = source.get("diskURI").unless_zero();
    uri.must(uri.str().starts_with(start), format_args!("must start with {start} for this kind of disk"));
}

fn iscsi_name(name: &str) -> FormatResult {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let qualified = r"iqn\.[0-9]{4}-[0-9]{2}\.[[:alnum:].-]+:[^,;*&$|[:space:]]+";
        Regex::new(&format!("^(?:{qualified}|eui.[[:alnum:]]{{16}}|naa.[[:alnum:]]{{32}})$"))
            .expect("a valid pattern")
    });
    formats::require(NAME.is_match(name), "must be an iSCSI name in the iqn, eui or naa format")
}

fn host_port_pairs(list: &str) -> FormatResult {
    let is_host = |host: &str| !host.contains(':') || host.starts_with('[') && host.ends_with(']');
    let is_pair = |pair: &str| pair.rsplit_once(':').is_some_and(|(host, _)| is_host(host));
    formats::require(list.split(',').all(is_pair), "must be host:port pairs, separated by commas")
}

fn unreserved_option(key: &str) -> FormatResult {
    let domain = format!(".{}", key.split('/').next().unwrap_or_default().to_lowercase());
    formats::require(
        !domain.ends_with(".kubernetes.io") && !domain.ends_with(".k8s.io"),
        "kubernetes.io and k8s.io are reserved",
    )
}
