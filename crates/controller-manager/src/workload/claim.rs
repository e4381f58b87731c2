//! An owner controls exactly what its selector matches: it adopts matching orphans, and releases
//! what has stopped matching. It never takes from another controller.

use flyball_api::{Kind, Meta, ObjectKey, OwnerReference, Resource, Selector, SmolStr};
use flyball_control_loop::{Controller, Index, Plan, Reason, Snapshot, Watches, Write};

use crate::{
    label_index,
    owner_references::{owners_patch, set_owners},
};

/// A kind that finds its dependents by their labels.
pub trait Adopter: Kind {
    /// `None` if the spec's selector is missing or makes no sense, and then nothing is touched.
    fn selector(&self) -> Option<Selector>;

    /// The finalizer that a dependent gets in the write that adopts it.
    fn finalizer(&self) -> Option<&'static str> {
        None
    }
}

#[derive(Debug)]
enum Claim {
    Adopt,
    Release,
}

impl Reason for Claim {}

/// Queues an `Owner` when a `K` that it controls changes, or when one that it could adopt appears.
pub fn watch<C: Controller<Key = ObjectKey>, Owner: Adopter, K: Kind>(watches: &mut Watches<C>) {
    watches.owns::<Owner, K>();
    watch_orphans::<C, Owner, K>(watches);
}

/// Queues an `Owner` when a `K` that it could adopt appears.
pub fn watch_orphans<C: Controller<Key = ObjectKey>, Owner: Adopter, K: Kind>(watches: &mut Watches<C>) {
    watches.on::<K>(|_, change, trigger| {
        let has_changed = change.affects(|object| (&object.meta().labels, is_adoptable(object.meta())));
        let Some(orphan) = change.new.map(K::meta).filter(|meta| has_changed && is_adoptable(meta)) else {
            return;
        };
        let by_selector =
            const { &Index::<Owner>(|owner| label_index::terms(owner.meta(), owner.selector())) };
        let owners = label_index::candidates(trigger.cluster, by_selector, orphan).into_iter();
        let matching =
            owners.filter(|owner| owner.selector().is_some_and(|selector| selector.matches(&orphan.labels)));
        trigger.queue_all(matching.map(|owner| owner.meta().key()));
    });
}

/// The `K`s that are `owner`'s, or else the plan that must come first to make that so.
pub fn claim<'a, K: Kind>(owner: &impl Adopter, cluster: &'a Snapshot) -> Result<Vec<&'a K>, Box<Plan>> {
    claim_if(owner, cluster, |_| true)
}

/// Like [`claim`], with a further condition on a dependent whose labels match.
pub fn claim_if<'a, K: Kind>(
    owner: &impl Adopter,
    cluster: &'a Snapshot,
    accepts: impl Fn(&Meta) -> bool,
) -> Result<Vec<&'a K>, Box<Plan>> {
    let selector = owner.selector().ok_or_else(Box::default)?;
    let matches = |object: &&K| selector.matches(&object.meta().labels) && accepts(object.meta());
    let (kept, unmatched): (Vec<_>, Vec<_>) =
        cluster.controlled::<K>(owner.meta()).into_iter().partition(matches);
    if owner.meta().is_deleting() {
        return Ok(kept);
    }

    let mut plan = Plan::about(owner);
    for object in unmatched {
        let others = other_owners(object.meta(), owner.meta());
        plan.write(set_owners(K::resource(), object.meta(), &others), Claim::Release);
    }
    let orphans = cluster.orphans::<K>(&owner.meta().namespace, &selector).into_iter();
    for object in orphans.filter(|object| is_adoptable(object.meta())).filter(matches) {
        plan.write(adopt(K::resource(), object.meta(), owner), Claim::Adopt);
    }
    if plan.has_writes() { Err(plan.into()) } else { Ok(kept) }
}

fn adopt(resource: &Resource, orphan: &Meta, owner: &impl Adopter) -> Write {
    let reference = OwnerReference::controller(owner);
    let mut owners = other_owners(orphan, owner.meta());
    owners.push(&reference);
    let mut patch = owners_patch(&owners);
    if let Some(finalizer) = owner.finalizer().filter(|finalizer| !orphan.has_finalizer(finalizer)) {
        patch["metadata"]["finalizers"] =
            orphan.finalizers.iter().map(SmolStr::as_str).chain([finalizer]).collect();
    }
    Write::patch(resource, orphan, patch).while_alive(owner)
}

fn other_owners<'a>(object: &'a Meta, owner: &Meta) -> Vec<&'a OwnerReference> {
    object.owner_references.iter().filter(|other| other.uid != owner.uid).collect()
}

fn is_adoptable(meta: &Meta) -> bool {
    meta.controller().is_none() && !meta.is_deleting()
}
