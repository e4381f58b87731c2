//! Resolves owner references in one snapshot.

use std::collections::BTreeSet;

use flyball_api::{Kind, Meta, ObjectKey, OwnerReference, ResourceId, kinds::Event, well_known::finalizers};
use flyball_control_loop::Snapshot;

/// Each is named as the resource that it defines.
pub const DEFINITIONS: ResourceId = ResourceId::from_static("customresourcedefinitions.apiextensions.k8s.io");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerState {
    Alive,
    /// Being deleted in the foreground.
    AwaitingDependents,
    /// Also an owner in another namespace, which does not count.
    Gone,
    UnknownKind,
    /// A namespaced owner of a cluster-wide object.
    OutOfReach,
}

impl OwnerState {
    /// What cannot be looked up is taken to be alive.
    pub fn keeps_dependents(self) -> bool {
        !matches!(self, Self::Gone | Self::AwaitingDependents)
    }
}

/// `deleted_from` is the owner's resource, if the owner was seen to leave the snapshot.
pub fn owner_state(
    owner: &OwnerReference,
    dependent: &Meta,
    deleted_from: Option<&ResourceId>,
    cluster: &Snapshot,
) -> OwnerState {
    // Objects also leave the snapshot, and live on, when their definition stops serving them.
    let is_undefined =
        |id: &ResourceId| cluster.meta(&DEFINITIONS, &ObjectKey::cluster_wide(id.as_str())).is_none();
    match cluster.resource_of(owner) {
        None if deleted_from.is_some_and(is_undefined) => OwnerState::Gone,
        None => OwnerState::UnknownKind,
        // Events are not watched.
        Some(resource)
            if resource.kind == Event::resource().kind
                && ["", "events.k8s.io"].contains(&resource.group()) =>
        {
            OwnerState::Alive
        }
        Some(resource) if resource.is_namespaced() && dependent.namespace.is_empty() => {
            OwnerState::OutOfReach
        }
        Some(_) => match find(owner, dependent, cluster) {
            None => OwnerState::Gone,
            Some((_, owner)) if is_awaiting_dependents(owner) => OwnerState::AwaitingDependents,
            Some(_) => OwnerState::Alive,
        },
    }
}

pub fn find<'a>(
    owner: &OwnerReference,
    dependent: &Meta,
    cluster: &'a Snapshot,
) -> Option<(&'a ResourceId, &'a Meta)> {
    let resource = cluster.resource_of(owner)?;
    let found = cluster.meta(&resource.id, &owner.key(resource, dependent))?;
    (found.uid == owner.uid).then_some((&resource.id, found))
}

/// The dependents that `owner` can own: those in its namespace, or all if it is cluster-wide.
pub fn dependents<'a>(
    owner: &'a Meta,
    cluster: &'a Snapshot,
) -> impl Iterator<Item = (&'a ResourceId, &'a Meta)> {
    let within_reach =
        |dependent: &Meta| owner.namespace.is_empty() || owner.namespace == dependent.namespace;
    cluster.dependents(&owner.uid).filter(move |(_, dependent)| within_reach(dependent))
}

/// Whether a dependent holds up `owner`'s foreground deletion. One that is itself waiting for
/// `owner` does not, or a cycle would wait for ever.
pub fn is_blocked(owner: &Meta, cluster: &Snapshot) -> bool {
    let (mut waiting_for_owner, mut unvisited) = (BTreeSet::from([&owner.uid]), vec![owner]);
    while let Some(object) = unvisited.pop() {
        let blocked = object.owner_references.iter().filter(|reference| reference.block_owner_deletion);
        let above = blocked.filter_map(|reference| find(reference, object, cluster)).map(|(_, above)| above);
        unvisited.extend(
            above.filter(|above| is_awaiting_dependents(above) && waiting_for_owner.insert(&above.uid)),
        );
    }
    dependents(owner, cluster).any(|(_, dependent)| {
        let blocks =
            |reference: &OwnerReference| reference.uid == owner.uid && reference.block_owner_deletion;
        dependent.owner_references.iter().any(blocks) && !waiting_for_owner.contains(&dependent.uid)
    })
}

/// Whether the object's deletion is waiting for the collector.
pub fn is_finalizing(object: &Meta) -> bool {
    object.is_deleting()
        && (object.has_finalizer(finalizers::ORPHAN) || object.has_finalizer(finalizers::FOREGROUND))
}

fn is_awaiting_dependents(object: &Meta) -> bool {
    object.is_deleting()
        && object.has_finalizer(finalizers::FOREGROUND)
        && !object.has_finalizer(finalizers::ORPHAN)
}
