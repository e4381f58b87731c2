//! Default classes for claims and Ingresses, and the other rules for storage and priorities.

use flyball_api::well_known::{annotations, finalizers};
use flyball_api::{ObjectKey, Quantity, ResourceId};
use flyball_kinds::Edit;
use serde_json::Value;

use super::{AdmissionResult, Review, pod};
use crate::Selection;
use crate::json::{add_finalizer, text, time};
use crate::registry::{PRIORITY_CLASSES, VOLUME_CLAIMS, VOLUMES};

const STORAGE_CLASSES: ResourceId = ResourceId::from_static("storageclasses.storage.k8s.io");

/// A kind whose objects get the default class if they name none.
struct ClassField {
    resource: ResourceId,
    field: &'static str,
    /// The older way to name a class.
    annotation: &'static str,
    classes: ResourceId,
    default_annotations: &'static [&'static str],
}

static CLASS_FIELDS: [ClassField; 2] = [
    ClassField {
        resource: VOLUME_CLAIMS,
        field: "storageClassName",
        annotation: annotations::STORAGE_CLASS,
        classes: STORAGE_CLASSES,
        default_annotations: &[annotations::DEFAULT_STORAGE_CLASS, annotations::BETA_DEFAULT_STORAGE_CLASS],
    },
    ClassField {
        resource: ResourceId::from_static("ingresses.networking.k8s.io"),
        field: "ingressClassName",
        annotation: annotations::INGRESS_CLASS,
        classes: ResourceId::from_static("ingressclasses.networking.k8s.io"),
        default_annotations: &[annotations::DEFAULT_INGRESS_CLASS],
    },
];

/// Of several defaults, the newest wins, and then the first by name.
pub fn choose_default(review: &mut Review) -> AdmissionResult {
    let Some(kind) = CLASS_FIELDS.iter().find(|kind| review.creates(&kind.resource)) else { return Ok(()) };
    if !review.object["metadata"]["annotations"][kind.annotation].is_null() {
        return Ok(());
    }
    let classes = review.all(&Selection::all(kind.classes.clone()));
    let is_default =
        |meta: &&Value| kind.default_annotations.iter().any(|key| meta["annotations"][key] == "true");
    let defaults = classes.iter().rev().map(|class| &class["metadata"]).filter(is_default);
    if let Some(newest) = defaults.max_by_key(|meta| text(&meta["creationTimestamp"])) {
        review.object.ensure("spec").or_insert(kind.field, newest["name"].clone());
    }
    Ok(())
}

/// A controller removes these finalizers once nothing uses the storage.
pub fn protect_storage(review: &mut Review) -> AdmissionResult {
    if review.creates(&VOLUME_CLAIMS) {
        add_finalizer(review.object, finalizers::PVC_PROTECTION);
    } else if review.creates(&VOLUMES) {
        add_finalizer(review.object, finalizers::PV_PROTECTION);
    }
    Ok(())
}

/// A volume's new phase begins now, unless its writer says when.
pub fn set_phase_transition_time(review: &mut Review) -> AdmissionResult {
    const SINCE: &str = "lastPhaseTransitionTime";
    let Some(old) = review.old.filter(|_| review.is(&VOLUMES) && review.subresource == "status") else {
        return Ok(());
    };
    let (status, old) = (review.object.ensure("status"), &old["status"]);
    if status["phase"] != old["phase"] && (status[SINCE].is_null() || status[SINCE] == old[SINCE]) {
        status.set(SINCE, time(review.clock.now()));
    }
    Ok(())
}

pub fn check_expansion(review: &mut Review) -> AdmissionResult {
    let Some(old) = review.old.filter(|_| review.writes(&VOLUME_CLAIMS)) else { return Ok(()) };
    let size =
        |claim: &Value| text(&claim["spec"]["resources"]["requests"]["storage"]).parse::<Quantity>().ok();
    if size(review.object) <= size(old) {
        return Ok(());
    }
    let class =
        review.lookup(&STORAGE_CLASSES, &ObjectKey::cluster_wide(text(&old["spec"]["storageClassName"])));
    if class.is_some_and(|class| class["allowVolumeExpansion"] == true) {
        return Ok(());
    }
    Err(review.forbid("a claim can grow only if its StorageClass allows volume expansion"))
}

pub fn keep_one_default_priority(review: &mut Review) -> AdmissionResult {
    if !review.writes(&PRIORITY_CLASSES) || review.object["globalDefault"] != true {
        return Ok(());
    }
    let current = pod::default_priority_class(review).unwrap_or_default();
    match current["metadata"]["name"].as_str().filter(|name| *name != review.key.name) {
        Some(other) => Err(review.forbid(format_args!("PriorityClass {other} is already marked as default"))),
        None => Ok(()),
    }
}
