//! A node takes no pods before it is ready.

use flyball_api::kinds::Taint;
use flyball_kinds::Edit;
use serde_json::json;

use super::{AdmissionResult, Review};
use crate::json::{has_condition, list_mut};
use crate::registry::NODES;

/// A node that registers as ready needs no controller to remove a taint before its first pod.
pub fn taint_until_ready(review: &mut Review) -> AdmissionResult {
    if review.creates(&NODES) && !has_condition(review.object, "Ready") {
        let taints = list_mut(review.object.ensure("spec"), "taints");
        if !taints.iter().any(|taint| taint["key"] == Taint::NOT_READY && taint["effect"] == "NoSchedule") {
            taints.push(json!({"key": Taint::NOT_READY, "effect": "NoSchedule"}));
        }
    }
    Ok(())
}
