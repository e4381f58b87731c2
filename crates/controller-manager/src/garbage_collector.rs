//! Deletes an object once all its owners are gone, and carries out foreground and orphan deletion.
//!
//! The snapshot holds every kind at one revision, and an owner's uid exists before anything can
//! name it. An owner that the snapshot lacks is therefore gone, and no second look is needed.

mod owners;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use flyball_api::{
    Meta, ObjectKey, OwnerReference, Resource, ResourceId, Uid, proto::deletion::Propagation,
    well_known::finalizers,
};
use flyball_control_loop::{
    AnyChange, Context, Controller, Note, Outcome, Plan, Reason, Snapshot, Subject, Trigger, Watches, Write,
};
use serde_json::json;

use self::owners::{DEFINITIONS, OwnerState, is_finalizing};
use crate::owner_references::set_owners;

#[derive(Clone, Default)]
pub struct GarbageCollector {
    /// Objects with an owner whose kind is not served. They are planned again when a CustomResourceDefinition
    /// changes.
    unresolved: BTreeSet<Item>,
    /// The resource of each owner that was seen to be deleted, for as long as dependents name it. Without this,
    /// an owner that was deleted together with its definition would look like one of an unknown kind.
    deleted_owners: BTreeMap<Uid, ResourceId>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item {
    resource: ResourceId,
    key: ObjectKey,
}

impl Item {
    fn new((resource, meta): (&ResourceId, &Meta)) -> Self {
        Self { resource: resource.clone(), key: meta.key() }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.resource, self.key)
    }
}

#[derive(Debug)]
enum Why {
    OwnersGone,
    SomeOwnersGone,
    Orphaned,
    DependentsReleased,
    DependentsGone,
    DependentsRemain,
    OwnerOutOfReach(Box<Subject>),
}

impl Reason for Why {
    fn note(&self, _: Outcome) -> Option<Note> {
        let Self::OwnerOutOfReach(subject) = self else { return None };
        let message = "A cluster-wide object cannot have a namespaced owner, so it will never be collected";
        Some(Note::warning("OwnerRefInvalidNamespace", message).about(Subject::clone(subject)))
    }
}

impl Controller for GarbageCollector {
    const NAME: &'static str = "garbage-collector-controller";
    type Key = Item;

    fn watches(watches: &mut Watches<Self>) {
        watches.on_any(Self::on_change);
    }

    fn plan(&mut self, item: &Item, Context { cluster, .. }: &Context) -> Plan {
        self.unresolved.remove(item);
        let (Some(resource), Some(object)) =
            (cluster.resource(&item.resource), cluster.meta(&item.resource, &item.key))
        else {
            return Plan::idle();
        };
        if object.is_deleting() {
            return finalize(resource, object, cluster);
        }
        let states: Vec<_> =
            object.owner_references.iter().map(|owner| self.owner_state(owner, object, cluster)).collect();
        if states.contains(&OwnerState::UnknownKind) {
            self.unresolved.insert(item.clone());
        }
        collect(resource, object, &states, cluster)
    }
}

impl GarbageCollector {
    /// Most changes concern no collection, and queue nothing.
    fn on_change(&mut self, any: &AnyChange, trigger: &mut Trigger<Item>) {
        let (cluster, change) = (trigger.cluster, any.metadata());
        let object = change.latest();
        let has_new_owners = change.affects(|meta| &meta.owner_references);
        let is_going = change.new.is_none_or(is_finalizing);

        let is_unsettled = || {
            object
                .owner_references
                .iter()
                .any(|owner| self.owner_state(owner, object, cluster) != OwnerState::Alive)
        };
        let is_unresolved = || self.unresolved.contains(&Item::new((&any.resource, object)));
        if is_finalizing(object)
            || (has_new_owners && if change.new.is_some() { is_unsettled() } else { is_unresolved() })
        {
            trigger.queue(Item::new((&any.resource, object)));
        }
        if is_going {
            let dependents: Vec<_> = cluster.dependents(&object.uid).map(Item::new).collect();
            if change.new.is_none() && !dependents.is_empty() {
                self.deleted_owners.insert(object.uid.clone(), any.resource.clone());
            }
            trigger.queue_all(dependents);
        }
        if has_new_owners {
            for dependent in change.states() {
                let owners = dependent
                    .owner_references
                    .iter()
                    .filter_map(|owner| owners::find(owner, dependent, cluster));
                trigger.queue_all(owners.filter(|(_, owner)| is_finalizing(owner)).map(Item::new));
            }
            for former in change.old.iter().flat_map(|old| &old.owner_references) {
                if self.deleted_owners.contains_key(&former.uid) && !cluster.has_dependents(&former.uid) {
                    self.deleted_owners.remove(&former.uid);
                }
            }
        }
        if any.resource == DEFINITIONS {
            trigger.queue_all(self.unresolved.iter().cloned());
        }
    }

    fn owner_state(&self, owner: &OwnerReference, dependent: &Meta, cluster: &Snapshot) -> OwnerState {
        owners::owner_state(owner, dependent, self.deleted_owners.get(&owner.uid), cluster)
    }
}

/// `states` are those of the object's owners, in order.
fn collect(resource: &Resource, object: &Meta, states: &[OwnerState], cluster: &Snapshot) -> Plan {
    let owners = object.owner_references.iter().zip(states);
    let kept: Vec<_> =
        owners.filter(|(_, owner_state)| owner_state.keeps_dependents()).map(|(owner, _)| owner).collect();
    let mut plan = Plan::idle();
    if states.contains(&OwnerState::OutOfReach) {
        plan.wait(Why::OwnerOutOfReach(Subject::new(resource, object).into()));
    }
    if kept.len() == states.len() {
        return plan;
    }
    if !kept.is_empty() {
        return plan.with(set_owners(resource, object, &kept), Why::SomeOwnersGone);
    }
    let is_awaited = states.contains(&OwnerState::AwaitingDependents) && cluster.has_dependents(&object.uid);
    let propagation = if object.has_finalizer(finalizers::ORPHAN) {
        Propagation::Orphan
    } else if object.has_finalizer(finalizers::FOREGROUND) || is_awaited {
        Propagation::Foreground
    } else {
        Propagation::Background
    };
    plan.with(Write::delete_any(resource, object).propagating(propagation), Why::OwnersGone)
}

/// Does the work of the two finalizers that are the collector's, and then removes them.
fn finalize(resource: &Resource, owner: &Meta, cluster: &Snapshot) -> Plan {
    let without = |done: &str| {
        let finalizers: Vec<_> = owner.finalizers.iter().filter(|finalizer| *finalizer != done).collect();
        Write::patch(resource, owner, json!({"metadata": {"finalizers": finalizers}}))
    };
    let mut plan = Plan::idle();
    if owner.has_finalizer(finalizers::ORPHAN) {
        for (id, dependent) in owners::dependents(owner, cluster) {
            let others: Vec<_> =
                dependent.owner_references.iter().filter(|other| other.uid != owner.uid).collect();
            plan.write(
                cluster.resource(id).map(|resource| set_owners(resource, dependent, &others)),
                Why::Orphaned,
            );
        }
        plan.then();
        plan.write(without(finalizers::ORPHAN), Why::DependentsReleased);
    } else if owner.has_finalizer(finalizers::FOREGROUND) {
        if owners::is_blocked(owner, cluster) {
            plan.wait(Why::DependentsRemain);
        } else {
            plan.write(without(finalizers::FOREGROUND), Why::DependentsGone);
        }
    }
    plan
}
