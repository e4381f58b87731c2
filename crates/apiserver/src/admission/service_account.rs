//! Every pod runs as a ServiceAccount, and finds that account's token in its containers.

use flyball_api::ResourceId;
use flyball_kinds::Edit;
use serde_json::{Value, json};

use super::{Review, Verdict};
use crate::json::{items, list_mut, text};
use crate::registry::PODS;

const SERVICE_ACCOUNTS: ResourceId = ResourceId::from_static("serviceaccounts");
const DEFAULT: &str = "default";
const VOLUME_PREFIX: &str = "kube-api-access-";
const MOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn attach(review: &mut Review) -> Verdict {
    if !review.creates(&PODS) {
        return Ok(());
    }
    let spec = review.object.ensure("spec").or_replace_zero("serviceAccountName", DEFAULT);
    let name = text(&spec["serviceAccountName"]).to_owned();
    spec.set("serviceAccount", name.as_str());
    let key = review.key.sibling(&name);
    // A controller makes `default` in every namespace, and a pod need not wait for it.
    let account = review.lookup(&SERVICE_ACCOUNTS, &key).or((name == DEFAULT).then_some(Value::Null));
    let missing = format_args!("error looking up service account {key}: serviceaccount {name:?} not found");
    let account = account.ok_or_else(|| review.forbid(missing))?;

    let spec = review.object.ensure("spec");
    if items(&spec["imagePullSecrets"]).is_empty() {
        spec.copy_from(&account, "imagePullSecrets");
    }
    let wishes = [&*spec, &account].map(|holder| holder["automountServiceAccountToken"].as_bool());
    if wishes.into_iter().flatten().next().unwrap_or(true) {
        mount_token(spec, &review.api.random_suffix());
    }
    Ok(())
}

fn mount_token(spec: &mut Value, suffix: &str) {
    let mut names = items(&spec["volumes"]).iter().map(|volume| text(&volume["name"]));
    let existing = names.find(|name| name.starts_with(VOLUME_PREFIX)).map(str::to_owned);
    let name = existing.clone().unwrap_or_else(|| format!("{VOLUME_PREFIX}{suffix}"));
    let mut is_used = false;
    for list in ["initContainers", "containers"] {
        for container in spec.each_mut(list).filter(|container| container.is_object()) {
            let mounts = list_mut(container, "volumeMounts");
            if !mounts.iter().any(|mount| mount["mountPath"] == MOUNT_PATH) {
                mounts.push(json!({"name": name, "readOnly": true, "mountPath": MOUNT_PATH}));
                is_used = true;
            }
        }
    }
    if is_used && existing.is_none() {
        let namespace = json!({"apiVersion": "v1", "fieldPath": "metadata.namespace"});
        list_mut(spec, "volumes").push(json!({"name": name, "projected": {"defaultMode": 0o644, "sources": [
            {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": namespace}]}},
        ]}}));
    }
}
