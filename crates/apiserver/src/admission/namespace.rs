//! Nothing is created in a namespace that is missing or being deleted, and the system's namespaces stay.

use flyball_api::{ApiError, ErrorCause, ObjectKey, StatusCause, well_known::namespaces};
use flyball_kinds::Edit;

use super::{AdmissionResult, Operation, Review};
use crate::commit::require_live;
use crate::registry::NAMESPACES;

const UNDELETABLE: [&str; 3] = [namespaces::DEFAULT, namespaces::PUBLIC, namespaces::SYSTEM];

pub fn check_lifecycle(review: &mut Review) -> AdmissionResult {
    match review.operation {
        Operation::Create if review.resource.is_namespaced() => require_active_namespace(review),
        Operation::Delete if review.is(&NAMESPACES) => terminate(review),
        _ => Ok(()),
    }
}

fn require_active_namespace(review: &mut Review) -> AdmissionResult {
    let (cache, name) = (review.cache, &review.key.namespace);
    let namespace = cache.get(&NAMESPACES, &ObjectKey::cluster_wide(name.clone()));
    let namespace = namespace.ok_or_else(|| ApiError::not_found(&NAMESPACES, name))?;
    if namespace.is_deleting() {
        let why = format!("unable to create new content in namespace {name} because it is being terminated");
        let cause = ErrorCause::NamespaceTerminating;
        return Err(review.forbid(why).with_cause(cause).with_status_cause(StatusCause {
            reason: cause.as_str(),
            message: format!("namespace {name} is being terminated"),
            field: "metadata.namespace".into(),
        }));
    }
    require_live(cache, &namespace, review.transaction);
    Ok(())
}

fn terminate(review: &mut Review) -> AdmissionResult {
    if UNDELETABLE.contains(&review.key.name.as_str()) {
        return Err(review.forbid("this namespace may not be deleted"));
    }
    review.object.ensure("metadata").unset("deletionGracePeriodSeconds");
    review.object.ensure("status").set("phase", "Terminating");
    Ok(())
}
