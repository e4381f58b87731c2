//! Turning a deleted object's last state into a request to create it, and saying what is lost on the way.

use flyball_api::ObjectKey;
use flyball_api::well_known::{annotations, finalizers, labels, secret_types};
use flyball_kinds::Edit;
use serde_json::Value;

use crate::json::{items, remove_entries, remove_finalizer, text};
use crate::{Cache, Object, Target};

/// Returns what will not be as it was, beyond the uid, the time of creation and the status.
pub fn for_creation(cache: &Cache, target: &Target, object: &mut Value) -> Vec<String> {
    for finalizer in [finalizers::ORPHAN, finalizers::FOREGROUND] {
        remove_finalizer(object, finalizer);
    }
    let mut caveats = update_owners(cache, &target.key, object);
    let lost = match target.resource.as_str() {
        "pods" => Some(pod(object)),
        "jobs.batch" => Some(job(object)),
        "persistentvolumeclaims" => super::claim::prepare(cache, &target.key, object),
        "secrets" => token(object),
        "persistentvolumes" => Some("whatever its driver has deleted stays deleted".into()),
        "serviceaccounts" => Some("the tokens that were issued to it stay invalid".into()),
        "deployments.apps" | "statefulsets.apps" | "daemonsets.apps" => Some(
            "the pods and rollout revisions that went with it are not restored; it makes new pods".into(),
        ),
        _ => None,
    };
    caveats.extend(lost);
    if object["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete" {
        caveats.push("the claims that went with it are not restored, nor is their data".into());
    }
    caveats
}

/// For a Service whose address or node port has gone to another.
pub fn give_up_addresses(service: &mut Value) -> String {
    let spec = service.ensure("spec");
    for field in ["clusterIP", "clusterIPs", "healthCheckNodePort"] {
        spec.unset(field);
    }
    for port in spec.each_mut("ports") {
        port.unset("nodePort");
    }
    "its address or a node port has been taken, so it has new ones".into()
}

/// Points each owner reference at the object that has the name now, and drops it if there is none. Otherwise
/// the garbage collector would delete the object again at once.
fn update_owners(cache: &Cache, key: &ObjectKey, object: &mut Value) -> Vec<String> {
    let (mut kept, mut caveats) = (Vec::new(), Vec::new());
    for reference in items(&object["metadata"]["ownerReferences"]) {
        let owner = format!("{} {}", text(&reference["kind"]), text(&reference["name"]));
        let Some(live) = find_owner(cache, key, reference) else {
            caveats.push(format!("its owner, {owner}, is gone and no longer owns it"));
            continue;
        };
        if reference["controller"] == true {
            caveats.push(format!("{owner} controls it, and may have replaced it already"));
        }
        let mut reference = reference.clone();
        reference.set("uid", live.uid().as_str());
        kept.push(reference);
    }
    object.ensure("metadata").set("ownerReferences", Some(kept).filter(|kept| !kept.is_empty()));
    caveats
}

fn find_owner(cache: &Cache, dependent: &ObjectKey, reference: &Value) -> Option<Object> {
    let (api_version, kind) = (text(&reference["apiVersion"]), text(&reference["kind"]));
    let registry = cache.registry();
    let served = registry.stored().find(|served| served.resource().is_named_by(api_version, kind))?;
    let namespace = if served.resource().is_namespaced() { dependent.namespace.as_str() } else { "" };
    let owner = cache.get_as(served, &ObjectKey::new(namespace, text(&reference["name"])));
    owner.filter(|owner| !owner.is_deleting())
}

/// A pod keeps its node only if its author chose it, in which case a manager owns the field.
fn pod(pod: &mut Value) -> String {
    let managers = items(&pod["metadata"]["managedFields"]);
    if managers.iter().all(|manager| manager["fieldsV1"]["f:spec"]["f:nodeName"].is_null()) {
        pod.unset("spec.nodeName");
    }
    pod.unset("spec.ephemeralContainers");
    "its containers start afresh, without their logs and files, and it gets a new address".into()
}

/// A generated selector names the old uid.
fn job(job: &mut Value) -> String {
    if job["spec"]["manualSelector"] != true {
        job.unset("spec.selector");
        for path in ["metadata.labels", "spec.template.metadata.labels"] {
            remove_entries(job, path, &["controller-uid", labels::JOB_CONTROLLER_UID]);
        }
    }
    "it runs again from the start".into()
}

/// A ServiceAccount's token names the uid of its Secret.
fn token(secret: &mut Value) -> Option<String> {
    (secret["type"] == secret_types::SERVICE_ACCOUNT_TOKEN).then(|| {
        secret.unset("data.token");
        remove_entries(secret, "metadata.annotations", &[annotations::SERVICE_ACCOUNT_UID]);
        "it gets a new token, and the old one stays invalid".into()
    })
}
