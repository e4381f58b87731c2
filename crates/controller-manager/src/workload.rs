//! What the controllers that run pods have in common.

pub mod availability;
pub mod backoff;
pub mod claim;
pub mod history;
pub mod revisioned;
pub mod slot_backoff;
pub mod surplus;
pub mod template;

use flyball_api::{
    ObjectKey, kind,
    kinds::{LimitRange, Namespace, PriorityClass, ResourceQuota, ServiceAccount},
};
use flyball_control_loop::{Controller, Note, Outcome, Watches};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

/// The most pods that one plan creates or deletes, so that a new spec is soon acted on.
pub const MAX_PODS_PER_PLAN: usize = 500;

kind! {
    RuntimeClass("node.k8s.io/v1", "RuntimeClass", "runtimeclasses.node.k8s.io", Cluster) {}
}

/// Retries a refused pod as soon as something that admission depends on changes.
pub fn retry_refused_pods<C: Controller<Key = ObjectKey>>(watches: &mut Watches<C>) {
    watches.retries_on::<ResourceQuota>();
    watches.retries_on::<LimitRange>();
    watches.retries_on::<ServiceAccount>();
    watches.retries_on::<PriorityClass>();
    watches.retries_on::<RuntimeClass>();
    // For its Pod Security labels.
    watches.retries_on::<Namespace>();
}

pub fn pod_creation_note(outcome: Outcome) -> Option<Note> {
    match outcome {
        Outcome::Done(pod) => Some(Note::normal("SuccessfulCreate", format_args!("Created pod: {pod}"))),
        Outcome::Refused(error) => {
            Some(Note::warning("FailedCreate", format_args!("Error creating: {error}")))
        }
        Outcome::Waiting => None,
    }
}

pub fn pod_deletion_note(outcome: Outcome) -> Option<Note> {
    match outcome {
        Outcome::Done(pod) => Some(Note::normal("SuccessfulDelete", format_args!("Deleted pod: {pod}"))),
        Outcome::Refused(error) => {
            Some(Note::warning("FailedDelete", format_args!("Error deleting: {error}")))
        }
        Outcome::Waiting => None,
    }
}

/// A number of objects, as a status holds it.
pub fn count(objects: impl IntoIterator) -> i32 {
    objects.into_iter().count().try_into().unwrap_or(i32::MAX)
}

#[derive(Clone, Copy)]
pub enum Rounding {
    Up,
    Down,
}

/// How many pods a field such as `maxSurge` stands for: its number, or its percentage of `total`.
pub fn share(amount: Option<&IntOrString>, total: i32, rounding: Rounding) -> i32 {
    match amount {
        None => 0,
        Some(IntOrString::Int(number)) => *number,
        Some(IntOrString::String(text)) => {
            let percent: i64 = text.trim_end_matches('%').parse().unwrap_or_default();
            let slack = if matches!(rounding, Rounding::Up) { 99 } else { 0 };
            (percent.saturating_mul(total.into()).saturating_add(slack) / 100).try_into().unwrap_or(i32::MAX)
        }
    }
}
