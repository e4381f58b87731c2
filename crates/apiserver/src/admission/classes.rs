//! Default classes for claims and Ingresses, and what else guards storage and priorities.

use flyball_api::{ObjectKey, Quantity, ResourceId};
use flyball_kinds::Edit;
use serde_json::Value;

use super::{Review, Verdict, pod};
use crate::Selection;
use crate::json::{add_finalizer, text, time};
use crate::registry::{PRIORITY_CLASSES, VOLUME_CLAIMS};

const VOLUMES: ResourceId = ResourceId::from_static("persistentvolumes");
const STORAGE_CLASSES: ResourceId = ResourceId::from_static("storageclasses.storage.k8s.io");

/// A kind whose objects get the default class if they name none.
struct Classified {
    resource: ResourceId,
    field: &'static str,
    /// The older way to name a class.
    annotation: &'static str,
    classes: ResourceId,
    default_marks: &'static [&'static str],
}

static CLASSIFIED: [Classified; 2] = [
    Classified {
        resource: VOLUME_CLAIMS,
        field: "storageClassName",
        annotation: "volume.beta.kubernetes.io/storage-class",
        classes: STORAGE_CLASSES,
        default_marks: &[
            "storageclass.kubernetes.io/is-default-class",
            "storageclass.beta.kubernetes.io/is-default-class",
        ],
    },
    Classified {
        resource: ResourceId::from_static("ingresses.networking.k8s.io"),
        field: "ingressClassName",
        annotation: "kubernetes.io/ingress.class",
        classes: ResourceId::from_static("ingressclasses.networking.k8s.io"),
        default_marks: &["ingressclass.kubernetes.io/is-default-class"],
    },
];

/// Of several defaults, the newest wins, and then the first by name.
pub fn choose_default(review: &mut Review) -> Verdict {
    let Some(kind) = CLASSIFIED.iter().find(|kind| review.creates(&kind.resource)) else { return Ok(()) };
    if !review.object["metadata"]["annotations"][kind.annotation].is_null() {
        return Ok(());
    }
    let classes = review.all(&Selection::all(kind.classes.clone()));
    let is_default =
        |meta: &&Value| kind.default_marks.iter().any(|mark| meta["annotations"][mark] == "true");
    let defaults = classes.iter().rev().map(|class| &class["metadata"]).filter(is_default);
    if let Some(newest) = defaults.max_by_key(|meta| text(&meta["creationTimestamp"])) {
        review.object.ensure("spec").or_insert(kind.field, newest["name"].clone());
    }
    Ok(())
}

/// A controller lifts these finalizers once nothing uses the storage.
pub fn protect_storage(review: &mut Review) -> Verdict {
    if review.creates(&VOLUME_CLAIMS) {
        add_finalizer(review.object, "kubernetes.io/pvc-protection");
    } else if review.creates(&VOLUMES) {
        add_finalizer(review.object, "kubernetes.io/pv-protection");
    }
    Ok(())
}

/// A volume's new phase begins now, unless its writer says when.
pub fn date_volume_phase(review: &mut Review) -> Verdict {
    const SINCE: &str = "lastPhaseTransitionTime";
    let Some(old) = review.old.filter(|_| review.is(&VOLUMES) && review.subresource == "status") else {
        return Ok(());
    };
    let (status, old) = (review.object.ensure("status"), &old["status"]);
    if status["phase"] != old["phase"] && (status[SINCE].is_null() || status[SINCE] == old[SINCE]) {
        status.set(SINCE, time(review.api.now()));
    }
    Ok(())
}

pub fn check_expansion(review: &mut Review) -> Verdict {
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

pub fn keep_one_default_priority(review: &mut Review) -> Verdict {
    if !review.writes(&PRIORITY_CLASSES) || review.object["globalDefault"] != true {
        return Ok(());
    }
    let current = pod::default_priority_class(review).unwrap_or_default();
    match current["metadata"]["name"].as_str().filter(|name| *name != review.key.name) {
        Some(other) => Err(review.forbid(format_args!("PriorityClass {other} is already marked as default"))),
        None => Ok(()),
    }
}
