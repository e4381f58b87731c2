//! Every pod runs as a ServiceAccount, and finds that account's token in its containers. The account may
//! limit which Secrets its pods use.

use std::collections::BTreeSet;

use flyball_api::well_known::annotations::ENFORCE_MOUNTABLE_SECRETS;
use flyball_api::{
    ApiError, ErrorCause,
    references::{self, API_ACCESS_PREFIX, Site, SourceKind},
};
use flyball_kinds::Edit;
use serde_json::{Value, json};

use super::{AdmissionResult, Review};
use crate::json::{items, list_mut, text};
use crate::pod_spec;
use crate::registry::{PODS, SERVICE_ACCOUNTS};

/// The lifetime that a pod's automatic token asks for, by which it is told from other tokens.
pub const AUTOMATIC_TOKEN_SECONDS: i64 = 3607;
const DEFAULT: &str = "default";
const MOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn attach(review: &mut Review) -> AdmissionResult {
    if !review.creates(&PODS) {
        return Ok(());
    }
    if pod_spec::is_mirror(review.object) {
        return check_mirror_pod(review);
    }
    let spec = review.object.ensure("spec").or_replace_zero("serviceAccountName", DEFAULT);
    spec.set("serviceAccount", spec["serviceAccountName"].clone());
    let account = account_of_pod(review)?;

    let spec = review.object.ensure("spec");
    if items(&spec["imagePullSecrets"]).is_empty() {
        spec.copy_from(&account, "imagePullSecrets");
    }
    let settings = [&*spec, &account].map(|holder| holder["automountServiceAccountToken"].as_bool());
    if settings.into_iter().flatten().next().unwrap_or(true) {
        mount_token(spec, &review.random.suffix());
    }
    Ok(())
}

/// An account that enforces mountable Secrets lists all that its pods may use.
pub fn limit_secrets(review: &mut Review) -> AdmissionResult {
    let is_new = review.creates(&PODS);
    let adds_ephemeral = review.is(&PODS) && review.subresource == "ephemeralcontainers";
    if !(is_new || adds_ephemeral) {
        return Ok(());
    }
    let account = account_of_pod(review);
    if account.as_ref().is_ok_and(|account| !enforces_mountable_secrets(account)) {
        return Ok(());
    }
    let spec = pod_spec::decode(review.object)?.spec;
    let mut used = if is_new { references::all(&spec) } else { references::of_ephemeral_containers(&spec) };
    used.retain(names_secret);
    if used.is_empty() {
        return Ok(());
    }
    let account = account?;
    let (pulled_with, mounted): (Vec<_>, Vec<_>) =
        used.iter().partition(|it| it.site == Site::ImagePullSecrets);
    for (used, list) in [(mounted, "secrets"), (pulled_with, "imagePullSecrets")] {
        let listed: BTreeSet<_> = items(&account[list]).iter().map(|it| text(&it["name"])).collect();
        if let Some(secret) = used.iter().map(|it| it.source.name).find(|secret| !listed.contains(secret)) {
            return Err(review.forbid(format_args!(
                "the Secret {secret:?} is not allowed because service account {} does not reference it in its {list}",
                spec.service_account_name.as_deref().unwrap_or_default()
            )));
        }
    }
    Ok(())
}

/// A template may leave an entry without a name in `imagePullSecrets`, which refers to nothing.
fn names_secret(reference: &references::Reference) -> bool {
    reference.source.kind == SourceKind::Secret && !reference.source.name.is_empty()
}

fn enforces_mountable_secrets(account: &Value) -> bool {
    // Go's spellings of true.
    let flag = text(&account["metadata"]["annotations"][ENFORCE_MOUNTABLE_SECRETS]);
    matches!(flag, "true" | "True" | "TRUE" | "t" | "T" | "1")
}

fn account_of_pod(review: &Review) -> Result<Value, ApiError> {
    let name = text(&review.object["spec"]["serviceAccountName"]);
    let key = review.key.sibling(name);
    // A controller makes `default` in every namespace, and a pod need not wait for it.
    let account = review.lookup(&SERVICE_ACCOUNTS, &key).or((name == DEFAULT).then_some(Value::Null));
    account.ok_or_else(|| {
        let why = format_args!("error looking up service account {key}: serviceaccount {name:?} not found");
        review.forbid(why).with_cause(ErrorCause::ServiceAccountNotFound)
    })
}

/// A node may write a mirror pod, which must therefore not get it any credentials.
fn check_mirror_pod(review: &Review) -> AdmissionResult {
    let spec = &review.object["spec"];
    let has_account = !text(&spec["serviceAccountName"]).is_empty();
    let pod = pod_spec::decode(review.object)?;
    let has_secret = references::all(&pod.spec).iter().any(names_secret);
    if has_account || has_secret || pod_spec::token_audiences(spec).next().is_some() {
        return Err(review.forbid("a mirror pod may not refer to a ServiceAccount, its token or a Secret"));
    }
    Ok(())
}

fn mount_token(spec: &mut Value, suffix: &str) {
    let mut names = items(&spec["volumes"]).iter().map(|volume| text(&volume["name"]));
    let existing = names.find(|name| name.starts_with(API_ACCESS_PREFIX)).map(str::to_owned);
    let name = existing.clone().unwrap_or_else(|| format!("{API_ACCESS_PREFIX}{suffix}"));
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
            {"serviceAccountToken": {"expirationSeconds": AUTOMATIC_TOKEN_SECONDS, "path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": namespace}]}},
        ]}}));
    }
}
