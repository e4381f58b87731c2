//! What a pod takes from its PriorityClass and its RuntimeClass, and the tolerations that every pod has.

use flyball_api::{ErrorCause, ObjectKey, ResourceId, kinds::Taint};
use flyball_kinds::Edit;
use serde_json::{Value, json};

use super::{AdmissionResult, Review};
use crate::json::{items, list_mut, text};
use crate::registry::{PODS, PRIORITY_CLASSES};
use crate::{Detail, Selection};

const RUNTIME_CLASSES: ResourceId = ResourceId::from_static("runtimeclasses.node.k8s.io");
const TOLERATION_SECONDS: u32 = 300;

pub fn resolve_priority(review: &mut Review) -> AdmissionResult {
    if !review.writes(&PODS) {
        return Ok(());
    }
    if let Some(old) = review.old {
        for field in ["priority", "preemptionPolicy"] {
            review.object.ensure("spec").or_insert(field, old["spec"][field].clone());
        }
        return Ok(());
    }
    let class = match text(&review.object["spec"]["priorityClassName"]) {
        "" => default_priority_class(review).unwrap_or_default(),
        name => review.lookup(&PRIORITY_CLASSES, &ObjectKey::cluster_wide(name)).ok_or_else(|| {
            review
                .forbid(format_args!("no PriorityClass with name {name} was found"))
                .with_cause(ErrorCause::PriorityClassNotFound)
        })?,
    };
    let priority = json!(class["value"].as_i64().unwrap_or_default());
    let policy = json!(class["preemptionPolicy"].as_str().unwrap_or("PreemptLowerPriority"));
    for (field, value) in [("priority", priority), ("preemptionPolicy", policy)] {
        if review.object.ensure("spec").or_insert(field, value.clone())[field] != value {
            return Err(
                review.forbid(format_args!("leave out spec.{field}: its PriorityClass makes it {value}"))
            );
        }
    }
    review.object.ensure("spec").set("priorityClassName", class["metadata"]["name"].clone());
    Ok(())
}

/// A race can leave several defaults, and then the lowest counts.
pub fn default_priority_class(review: &Review) -> Option<Value> {
    let classes = review.cache.select(&Selection::all(PRIORITY_CLASSES)).into_iter();
    let defaults = classes.filter(|class| class.stored().field("globalDefault") == Some(true.into()));
    defaults
        .map(|class| class.to_value(Detail::WithoutManagedFields))
        .min_by_key(|class| class["value"].as_i64())
}

/// Lets a pod stay for five minutes on a node that is not ready or unreachable, unless it has its own tolerations.
pub fn add_default_tolerations(review: &mut Review) -> AdmissionResult {
    if !review.writes(&PODS) {
        return Ok(());
    }
    let tolerations = list_mut(review.object.ensure("spec"), "tolerations");
    for taint in [Taint::NOT_READY, Taint::UNREACHABLE] {
        let covers = |it: &Value| {
            [taint, ""].contains(&text(&it["key"])) && matches!(text(&it["effect"]), "NoExecute" | "")
        };
        if !tolerations.iter().any(covers) {
            tolerations.push(json!({
                "key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": TOLERATION_SECONDS,
            }));
        }
    }
    Ok(())
}

pub fn apply_runtime_class(review: &mut Review) -> AdmissionResult {
    if !review.creates(&PODS) {
        return Ok(());
    }
    let class = match text(&review.object["spec"]["runtimeClassName"]) {
        "" => Value::Null,
        name => review.lookup(&RUNTIME_CLASSES, &ObjectKey::cluster_wide(name)).ok_or_else(|| {
            review
                .forbid(format_args!("pod rejected: RuntimeClass {name:?} not found"))
                .with_cause(ErrorCause::RuntimeClassNotFound)
        })?,
    };
    merge_runtime_class(review.object.ensure("spec"), &class)
        .map_err(|why| review.forbid(format_args!("pod rejected: {why}")))
}

fn merge_runtime_class(spec: &mut Value, class: &Value) -> Result<(), String> {
    let overhead = &class["overhead"]["podFixed"];
    if spec.or_insert("overhead", overhead.clone())["overhead"] != *overhead {
        return Err("spec.overhead is not that of its RuntimeClass".into());
    }
    for (label, value) in class["scheduling"]["nodeSelector"].as_object().into_iter().flatten() {
        if spec.ensure("nodeSelector").or_insert(label, value.clone())[label] != *value {
            return Err(format!("its RuntimeClass needs spec.nodeSelector[{label}] to be {value}"));
        }
    }
    for toleration in items(&class["scheduling"]["tolerations"]) {
        let tolerations = list_mut(spec, "tolerations");
        if !tolerations.contains(toleration) {
            tolerations.push(toleration.clone());
        }
    }
    Ok(())
}
