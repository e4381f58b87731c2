//! Reading a pod's spec as JSON: the other objects that it refers to.

use flyball_api::well_known::annotations::MIRROR_POD;
use serde_json::Value;

use crate::json::{containers, items, text};

/// Whether the pod is a kubelet's copy of a static pod, which may refer to no other object.
pub fn is_mirror(pod: &Value) -> bool {
    !pod["metadata"]["annotations"][MIRROR_POD].is_null()
}

/// Those that hold a registry's credentials.
pub fn pull_secrets(spec: &Value) -> impl Iterator<Item = &str> {
    names(spec, &["imagePullSecrets.name"])
}

/// Those that the pod's volumes hold, or are mounted with.
pub fn volume_secrets(spec: &Value) -> impl Iterator<Item = &str> {
    const PATHS: &[&str] = &[
        "secret.secretName",
        "projected.sources.secret.name",
        "csi.nodePublishSecretRef.name",
        "azureFile.secretName",
        "cephfs.secretRef.name",
        "cinder.secretRef.name",
        "flexVolume.secretRef.name",
        "iscsi.secretRef.name",
        "rbd.secretRef.name",
        "scaleIO.secretRef.name",
        "storageos.secretRef.name",
    ];
    names(&spec["volumes"], PATHS)
}

pub fn env_secrets(container: &Value) -> impl Iterator<Item = &str> {
    names(container, &["env.valueFrom.secretKeyRef.name", "envFrom.secretRef.name"])
}

pub fn secrets(spec: &Value) -> impl Iterator<Item = &str> {
    pull_secrets(spec).chain(volume_secrets(spec)).chain(containers(spec).flat_map(env_secrets))
}

pub fn config_maps(spec: &Value) -> impl Iterator<Item = &str> {
    let in_env =
        |container| names(container, &["env.valueFrom.configMapKeyRef.name", "envFrom.configMapRef.name"]);
    names(&spec["volumes"], &["configMap.name", "projected.sources.configMap.name"])
        .chain(containers(spec).flat_map(in_env))
}

/// An ephemeral volume's claim is named after its pod and itself.
pub fn claims(pod: &Value) -> impl Iterator<Item = String> {
    items(&pod["spec"]["volumes"]).iter().filter_map(|volume| match volume["ephemeral"].is_object() {
        true => Some(format!("{}-{}", text(&pod["metadata"]["name"]), text(&volume["name"]))),
        false => volume["persistentVolumeClaim"]["claimName"].as_str().map(String::from),
    })
}

/// The audience of each ServiceAccount token that the pod mounts. Empty means the API server.
pub fn token_audiences(spec: &Value) -> impl Iterator<Item = &str> {
    find(&spec["volumes"], "projected.sources.serviceAccountToken")
        .into_iter()
        .map(|it| text(&it["audience"]))
}

/// Those of the pod's inline volumes.
pub fn csi_drivers(spec: &Value) -> impl Iterator<Item = &str> {
    names(&spec["volumes"], &["csi.driver"])
}

fn names<'a>(holder: &'a Value, paths: &'static [&'static str]) -> impl Iterator<Item = &'a str> {
    paths.iter().flat_map(|path| find(holder, path)).filter_map(Value::as_str)
}

/// The values at a dotted `path`, which passes through every item of each list on its way.
fn find<'a>(holder: &'a Value, path: &str) -> Vec<&'a Value> {
    match (holder, path.split_once('.')) {
        (Value::Null, _) => Vec::new(),
        (Value::Array(items), _) => items.iter().flat_map(|item| find(item, path)).collect(),
        (_, Some((field, rest))) => find(&holder[field], rest),
        (_, None) => holder.get(path).into_iter().collect(),
    }
}
