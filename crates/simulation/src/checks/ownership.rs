//! An object with a living owner is not collected, and an owner that is being deleted gains no dependents.

use flyball_api::OwnerReference;
use flyball_controller_manager::LEASE;

use crate::{
    Change, Commit, Object, State, Verdict,
    state::{JOBS, NAMESPACES, PODS, REPLICA_SETS, VOLUMES},
};

pub fn deletions(commit: &Commit, state: &State) -> Verdict {
    if commit.lease() != Some(LEASE) {
        return Ok(());
    }
    let is_emptied =
        |it: &Object| state.get(NAMESPACES, "", &it.meta.namespace).is_some_and(|it| it.meta.is_deleting());
    for object in commit.changes.iter().filter_map(Change::deleted) {
        if is_emptied(object) || may_be_retired(object) {
            continue;
        }
        let owners = &object.meta.owner_references;
        require!(!owners.is_empty(), "{object} has no owner to lose");
        if let Some(owner) = owners.iter().find_map(|owner| living(owner, state)) {
            return Err(format!("{object} belongs to {owner}"));
        }
    }
    Ok(())
}

/// Whether a controller other than the garbage collector can have cause to delete it.
fn may_be_retired(object: &Object) -> bool {
    match object.resource.as_str() {
        REPLICA_SETS => object["spec"]["replicas"] == 0 && object.meta.controller().is_some(),
        JOBS => object.is("Complete") || object.is("Failed") || object.meta.controller().is_some(),
        VOLUMES => object["status"]["phase"] == "Released",
        PODS | "controllerrevisions.apps" | "endpoints" | "endpointslices.discovery.k8s.io" => true,
        _ => false,
    }
}

/// An owner that is being deleted has settled what becomes of its dependents. One that it gains later
/// would be collected, though the user may have asked to keep them all.
pub fn acquisitions(commit: &Commit, state: &State) -> Verdict {
    for change in commit.changes.iter().filter(|_| commit.lease().is_some()) {
        let is_gained = change.alters(|object| object.meta.controller().map(|owner| &owner.uid));
        let Some(object) = change.new.as_ref().filter(|_| is_gained) else { continue };
        // A StatefulSet hands a claim to a departing pod in order that it be collected.
        if let Some(owner) = object.meta.controller().filter(|owner| owner.kind != "Pod") {
            require!(living(owner, state).is_some(), "{object} was given to {} {}", owner.kind, owner.name);
        }
    }
    Ok(())
}

fn living<'a>(owner: &OwnerReference, state: &'a State) -> Option<&'a Object> {
    state.by_uid(&owner.uid).filter(|owner| !owner.meta.is_deleting())
}
