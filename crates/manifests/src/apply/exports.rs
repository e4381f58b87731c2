//! Makes what `kubectl get -o yaml` printed elsewhere fit this cluster.
//!
//! A manifest with a uid is an export. If the cluster has the object with that uid, the manifest is an edit of it,
//! and its `resourceVersion` guards against overwriting a later change. Otherwise it is a copy, and loses what only
//! its source could give it. Each loss that changes how the object works gets a warning.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use flyball_api::{
    ObjectKey,
    volumes::{
        BETA_STORAGE_PROVISIONER, BIND_COMPLETED, BOUND_BY_CONTROLLER, SELECTED_NODE, STORAGE_PROVISIONER,
    },
    well_known::{annotations, labels, secret_types},
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde_json::Value;

use super::MAX_CONCURRENT_REQUESTS;
use crate::{Manifest, Session, catalog};

const SERVER_METADATA: &[&str] = &[
    "uid",
    "resourceVersion",
    "creationTimestamp",
    "generation",
    "selfLink",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];
/// Controllers keep their records in these.
const CONTROLLER_ANNOTATIONS: &[&str] = &[
    annotations::DEPLOYMENT_REVISION,
    annotations::DAEMON_SET_TEMPLATE_GENERATION,
    annotations::SERVICE_ACCOUNT_UID,
    BIND_COMPLETED,
    BOUND_BY_CONTROLLER,
    BETA_STORAGE_PROVISIONER,
    SELECTED_NODE,
    STORAGE_PROVISIONER,
];
/// The kinds that hold nothing but what their controller gives them.
const DERIVED_KINDS: &[&str] = &["ControllerRevision", "EndpointSlice", "Job", "Pod", "ReplicaSet"];
/// Owners may form a loop.
const MAX_OWNER_LEVELS: usize = 16;

/// How a copy differs from its original, in a sentence that names the manifest.
pub enum Notice {
    /// The object is not applied at all, and nothing is lost by that.
    LeftOut(String),
    Warning(String),
}

/// Returns the manifests to apply, each copy after its owner.
pub async fn adapt(session: &Session, manifests: Vec<Manifest>) -> Result<(Vec<Manifest>, Vec<Notice>)> {
    let import = Import::new(session, &manifests);
    let results =
        stream::iter(manifests).map(|manifest| import.adapt(manifest)).buffered(MAX_CONCURRENT_REQUESTS);
    let (adapted, notices): (Vec<_>, Vec<_>) = results.try_collect().await?;
    let adapted = adapted.into_iter().flatten().sorted_by_key(|manifest| import.owner_levels(manifest));
    Ok((adapted.collect(), notices.into_iter().flatten().collect()))
}

/// The manifest with references to its pending owners, which have been written by now.
pub(super) async fn with_owners(
    session: &Session,
    key: &ObjectKey,
    manifest: &Manifest,
    warnings: &mut Vec<String>,
) -> Result<Manifest> {
    let mut manifest = manifest.clone();
    for reference in std::mem::take(&mut manifest.pending_owners) {
        if !adopt(session, &key.namespace, &mut manifest, &reference).await? {
            warnings.push(absent_owner_warning(&manifest, &reference));
        }
    }
    Ok(manifest)
}

struct Import<'a> {
    session: &'a Session,
    /// The uid of each export, and that of its first owner.
    owners: HashMap<String, String>,
    volumes: HashSet<String>,
}

impl<'a> Import<'a> {
    fn new(session: &'a Session, manifests: &[Manifest]) -> Self {
        let owners = manifests.iter().filter_map(|manifest| {
            let metadata = &manifest.object["metadata"];
            Some((metadata["uid"].as_str()?.into(), text(&metadata["ownerReferences"][0]["uid"]).into()))
        });
        let volumes = manifests.iter().filter(|manifest| builtin_kind(manifest) == Some("PersistentVolume"));
        Self { session, owners: owners.collect(), volumes: volumes.map(|it| it.name().into()).collect() }
    }

    /// Returns no manifest for a copy that is better left out.
    async fn adapt(&self, mut manifest: Manifest) -> Result<(Option<Manifest>, Vec<Notice>)> {
        let uid = text(&manifest.object["metadata"]["uid"]);
        if uid.is_empty() {
            return Ok((Some(manifest), Vec::new()));
        }
        let mut namespace = text(&manifest.object["metadata"]["namespace"]).to_owned();
        // A kind that is unknown has no objects here. Its definition may come with it.
        if let Ok((resource, key)) = manifest.locate(self.session) {
            let live = self.session.find(&resource, &key).await.with_context(|| manifest.to_string())?;
            if live.is_some_and(|live| live["metadata"]["uid"] == uid) {
                return Ok((Some(manifest), Vec::new()));
            }
            namespace = key.namespace.to_string();
        }
        if let Some(why) = self.why_left_out(&manifest) {
            return Ok((None, vec![Notice::LeftOut(format!("{manifest} is left out: {why}"))]));
        }

        let has_volume = self.has_volume_of(&manifest).await?;
        let losses = strip(&mut manifest, has_volume).into_iter();
        let mut notices = losses.map(|loss| Notice::Warning(format!("{manifest}: {loss}"))).collect_vec();
        let references = remove(&mut manifest.object, "/metadata", "ownerReferences").unwrap_or_default();
        for reference in references.as_array().into_iter().flatten() {
            if adopt(self.session, &namespace, &mut manifest, reference).await? {
                continue;
            }
            if self.owners.contains_key(text(&reference["uid"])) {
                manifest.pending_owners.push(reference.clone());
            } else {
                notices.push(Notice::Warning(absent_owner_warning(&manifest, reference)));
            }
        }
        Ok((Some(manifest), notices))
    }

    fn why_left_out(&self, manifest: &Manifest) -> Option<String> {
        let (kind, metadata) = (builtin_kind(manifest)?, &manifest.object["metadata"]);
        let annotations = &metadata["annotations"];
        let is_the_clusters = match (kind, manifest.name()) {
            ("Service" | "Endpoints" | "EndpointSlice", "kubernetes") => metadata["namespace"] == "default",
            ("ConfigMap", "kube-root-ca.crt") => true,
            ("Endpoints", _) => metadata["labels"][labels::ENDPOINTS_MANAGED_BY].is_string(),
            ("Pod", _) => annotations[annotations::MIRROR_POD].is_string(),
            _ => false,
        };
        if is_the_clusters {
            return Some("each cluster makes its own".into());
        }
        let mut references = metadata["ownerReferences"].as_array()?.iter();
        let controller = references.find(|reference| reference["controller"] == true)?;
        (DERIVED_KINDS.contains(&kind) && self.owners.contains_key(text(&controller["uid"])))
            .then(|| format!("it comes from {}, which makes its own", describe(controller)))
    }

    /// Whether the volume that a claim names comes with it, or is here.
    async fn has_volume_of(&self, claim: &Manifest) -> Result<bool> {
        let name = text(&claim.object["spec"]["volumeName"]);
        if builtin_kind(claim) != Some("PersistentVolumeClaim")
            || name.is_empty()
            || self.volumes.contains(name)
        {
            return Ok(true);
        }
        let volumes = self.session.catalog.by_kind("v1", "PersistentVolume")?;
        Ok(self.session.find(&volumes, &ObjectKey::new("", name)).await?.is_some())
    }

    fn owner_levels(&self, manifest: &Manifest) -> usize {
        let first = manifest.pending_owners.first().map(|reference| text(&reference["uid"]));
        std::iter::successors(first, |uid| self.owners.get(*uid).map(String::as_str))
            .take(MAX_OWNER_LEVELS)
            .count()
    }
}

/// Refers to the object that has the owner's name here, if there is one. With the source's uid, the garbage
/// collector would delete the copy at once.
async fn adopt(
    session: &Session,
    namespace: &str,
    manifest: &mut Manifest,
    reference: &Value,
) -> Result<bool> {
    let Ok(resource) = session.catalog.by_kind(text(&reference["apiVersion"]), text(&reference["kind"]))
    else {
        return Ok(false);
    };
    let key = ObjectKey::new(if resource.is_namespaced() { namespace } else { "" }, text(&reference["name"]));
    let owner = session.find(&resource, &key).await.with_context(|| format!("the owner of {manifest}"))?;
    let Some(owner) = owner.filter(|owner| owner["metadata"]["deletionTimestamp"].is_null()) else {
        return Ok(false);
    };
    let mut reference = reference.clone();
    reference["uid"] = owner["metadata"]["uid"].clone();
    match &mut manifest.object["metadata"]["ownerReferences"] {
        Value::Array(references) => references.push(reference),
        absent => *absent = vec![reference].into(),
    }
    Ok(true)
}

fn absent_owner_warning(manifest: &Manifest, reference: &Value) -> String {
    format!("{manifest}: {} is not in this cluster, so it does not own the copy", describe(reference))
}

/// Removes what the source's server and controllers have set. Returns what the user should know of that.
fn strip(manifest: &mut Manifest, has_volume: bool) -> Vec<String> {
    let kind = builtin_kind(manifest).map(str::to_owned);
    let (object, mut losses) = (&mut manifest.object, Vec::new());
    if !object["metadata"]["deletionTimestamp"].is_null() {
        losses.push("the original was being deleted, but the copy stays".into());
    }
    remove_all(object, "/metadata", SERVER_METADATA);
    remove_all(object, "/metadata/annotations", CONTROLLER_ANNOTATIONS);
    // A custom kind may keep users' data in `status`. If it has the subresource, the server leaves that out.
    let Some(kind) = kind else { return losses };
    let status = remove(object, "", "status").unwrap_or_default();
    match kind.as_str() {
        "Service" if object["spec"]["clusterIP"] != "None" => {
            remove_all(object, "/spec", &["clusterIPs", "ipFamilies"]);
            let address = remove(object, "/spec", "clusterIP");
            losses.extend(
                address.map(|it| format!("it gets an address of this cluster in place of {}", text(&it))),
            );
        }
        "Job" => {
            if object["spec"]["manualSelector"] != true {
                remove(object, "/spec", "selector");
                for labels in ["/metadata/labels", "/spec/template/metadata/labels"] {
                    remove_all(object, labels, &["controller-uid", labels::JOB_CONTROLLER_UID]);
                }
            }
            losses.extend(status.get("startTime").map(|_| "a new copy runs from the start".into()));
        }
        "Pod" => {
            let node = remove(object, "/spec", "nodeName");
            losses
                .extend(node.map(|node| format!("it is scheduled afresh, and not tied to the node {node}")));
            let debuggers = remove(object, "/spec", "ephemeralContainers");
            losses.extend(debuggers.map(|_| "its ephemeral containers are left out".into()));
        }
        "PersistentVolumeClaim" if !has_volume => {
            let volume = remove(object, "/spec", "volumeName");
            losses.extend(
                volume.map(|it| format!("its data stays in the volume {it}, which is not in this cluster")),
            );
        }
        // A volume whose claim has another uid counts as released, and may be wiped.
        "PersistentVolume" => remove_all(object, "/spec/claimRef", &["uid", "resourceVersion"]),
        "Secret" if object["type"] == secret_types::SERVICE_ACCOUNT_TOKEN => {
            remove_all(object, "/data", &["token", "ca.crt", "namespace"]);
            losses.push("it gets a token of this cluster".into());
        }
        _ => {}
    }
    losses
}

fn builtin_kind(manifest: &Manifest) -> Option<&str> {
    catalog::is_builtin(text(&manifest.object["apiVersion"])).then(|| text(&manifest.object["kind"]))
}

fn remove(object: &mut Value, pointer: &str, name: &str) -> Option<Value> {
    object.pointer_mut(pointer)?.as_object_mut()?.remove(name)
}

fn remove_all(object: &mut Value, pointer: &str, names: &[&str]) {
    names.iter().for_each(|name| _ = remove(object, pointer, name));
}

fn describe(reference: &Value) -> String {
    format!("{} {}", text(&reference["kind"]), text(&reference["name"]))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
