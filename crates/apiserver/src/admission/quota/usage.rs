//! This server's running count of what each namespace with a quota uses, and has reserved.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{
    ApiError, ResourceId, Resources, Revision,
    kinds::ResourceQuota,
    quota::{Charge, ObjectName, Usage},
};
use parking_lot::Mutex;
use smol_str::SmolStr;

use super::charge_of;
use crate::{
    Cache, Detail,
    admission::{AdmissionResult, Review},
    layout,
};

#[derive(Default)]
pub struct UsageTracker(Mutex<Namespaces>);

#[derive(Default)]
struct Namespaces {
    by_name: BTreeMap<SmolStr, Arc<Mutex<NamespaceUsage>>>,
    /// How many were left after the last pruning.
    pruned_to: usize,
}

#[derive(Default)]
struct NamespaceUsage {
    /// Each name that a quota can limit belongs to one resource, so each resource is counted apart.
    counted: BTreeMap<ResourceId, (Revision, Usage)>,
    /// Writes to one object take a lock, so an object has at most one.
    reserved: BTreeMap<ObjectName, Charge>,
}

/// Counts a charge until it is dropped, by when the cache shows whether its write was made.
pub struct Reservation {
    tracked: Arc<Mutex<NamespaceUsage>>,
    name: ObjectName,
}

impl UsageTracker {
    /// Reserves `charge` for the object under review if `check` allows it, given a way to learn what
    /// all the other objects use.
    pub fn reserve(
        &self,
        review: &Review,
        charge: Charge,
        check: impl FnOnce(&dyn Fn(&ResourceQuota) -> Resources) -> AdmissionResult,
    ) -> Result<Reservation, ApiError> {
        let (namespace, name) =
            (&review.key.namespace, (review.resource.id.clone(), review.key.name.clone()));
        let has_lock = |namespace: &str| review.cache.hidden(&layout::quota_lock(namespace)).is_some();
        let shared = self.0.lock().get_or_insert(namespace, has_lock);
        let mut tracked = shared.lock();
        let NamespaceUsage { counted, reserved } = &mut *tracked;
        let usage = catch_up(counted.entry(name.0.clone()).or_default(), review.cache, &name.0, namespace);
        usage.expire(review.clock.now());

        check(&|quota| {
            let share = |charge: Option<&Charge>| {
                charge
                    .filter(|charge| quota.covers(&charge.scopes))
                    .map(|charge| charge.amounts.clone())
                    .unwrap_or_default()
            };
            let mut used = usage.under(quota);
            used.subtract(&share(usage.get(&name)));
            // A write in flight may or may not be in the cache already, and may yet fail.
            for (other, reserved_charge) in reserved.iter().filter(|(other, _)| other.0 == name.0) {
                let (stored, mut either) = (share(usage.get(other)), share(Some(reserved_charge)));
                either.raise_to(&stored);
                used.add(&either);
                used.subtract(&stored);
            }
            used
        })?;
        reserved.insert(name.clone(), charge);
        Ok(Reservation { tracked: shared.clone(), name })
    }

    /// Forgets a namespace that has no quota, unless a write in flight still has a reservation in it.
    pub fn forget(&self, namespace: &str) {
        let namespaces = &mut self.0.lock().by_name;
        if namespaces.get(namespace).is_some_and(|tracked| Arc::strong_count(tracked) == 1) {
            namespaces.remove(namespace);
        }
    }
}

impl Namespaces {
    /// A deleted namespace gets no further write that would have it forgotten, but it loses its quota lock.
    /// Such namespaces are pruned each time that the number of namespaces has doubled.
    fn get_or_insert(
        &mut self,
        namespace: &SmolStr,
        has_lock: impl Fn(&str) -> bool,
    ) -> Arc<Mutex<NamespaceUsage>> {
        let tracked = self.by_name.entry(namespace.clone()).or_default().clone();
        if self.by_name.len() > 2 * self.pruned_to {
            self.by_name.retain(|namespace, tracked| Arc::strong_count(tracked) > 1 || has_lock(namespace));
            self.pruned_to = self.by_name.len();
        }
        tracked
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.tracked.lock().reserved.remove(&self.name);
    }
}

fn catch_up<'a>(
    (revision, usage): &'a mut (Revision, Usage),
    cache: &Cache,
    resource: &ResourceId,
    namespace: &SmolStr,
) -> &'a mut Usage {
    let delta = cache.delta(resource, namespace, *revision);
    if delta.is_whole {
        *usage = Usage::default();
    }
    for (name, object) in delta.objects {
        let measured =
            object.map(|object| charge_of(resource, || object.to_json(Detail::WithoutManagedFields)));
        usage.set(
            (resource.clone(), name),
            measured.map(|charge| charge.unwrap_or_else(|_| Charge::of_any(resource))),
        );
    }
    *revision = delta.revision;
    usage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deleted_namespaces_are_forgotten_and_those_in_use_stay() {
        let (mut namespaces, has_lock) = (Namespaces::default(), |namespace: &str| namespace == "lasting");
        namespaces.get_or_insert(&"lasting".into(), has_lock);
        let reserved = namespaces.get_or_insert(&"reserved".into(), has_lock);
        for number in 0..1000 {
            namespaces.get_or_insert(&number.to_string().into(), has_lock);
        }
        assert!(namespaces.by_name.len() <= 6 && namespaces.by_name.contains_key("lasting"));
        assert!(Arc::ptr_eq(&namespaces.by_name["reserved"], &reserved));
    }
}
