//! This server's running count of what each namespace with a quota uses, and has been promised.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{
    ApiError, ResourceId, Resources, Revision,
    kinds::ResourceQuota,
    quota::{Charge, Holder, Usage},
};
use parking_lot::Mutex;
use smol_str::SmolStr;

use super::charge_of;
use crate::{
    Cache, Detail,
    admission::{Review, Verdict},
    layout,
};

#[derive(Default)]
pub struct Books(Mutex<OpenBooks>);

#[derive(Default)]
struct OpenBooks {
    by_namespace: BTreeMap<SmolStr, Arc<Mutex<Book>>>,
    /// How many the last sweep left.
    swept_to: usize,
}

#[derive(Default)]
struct Book {
    /// Each name that a quota can limit belongs to one resource, so each resource is counted apart.
    counted: BTreeMap<ResourceId, (Revision, Usage)>,
    /// Writes to one object take turns, so an object has at most one.
    reserved: BTreeMap<Holder, Charge>,
}

/// Counts a charge until it is dropped, by when the cache shows whether its write was made.
pub struct Reservation {
    book: Arc<Mutex<Book>>,
    holder: Holder,
}

impl Books {
    /// Reserves `charge` for the object under review if `judge` allows it, given a way to learn what
    /// all the other objects use.
    pub fn reserve(
        &self,
        review: &Review,
        charge: Charge,
        judge: impl FnOnce(&dyn Fn(&ResourceQuota) -> Resources) -> Verdict,
    ) -> Result<Reservation, ApiError> {
        let (namespace, holder) =
            (&review.key.namespace, (review.resource.id.clone(), review.key.name.clone()));
        let has_ledger = |namespace: &str| review.api.cache().hidden(&layout::ledger(namespace)).is_some();
        let shared = self.0.lock().open(namespace, has_ledger);
        let mut book = shared.lock();
        let Book { counted, reserved } = &mut *book;
        let usage =
            catch_up(counted.entry(holder.0.clone()).or_default(), review.api.cache(), &holder.0, namespace);
        usage.lapse(review.api.now());

        judge(&|quota| {
            let share = |charge: Option<&Charge>| {
                charge
                    .filter(|charge| quota.covers(&charge.scopes))
                    .map(|charge| charge.amounts.clone())
                    .unwrap_or_default()
            };
            let mut used = usage.under(quota);
            used.subtract(&share(usage.get(&holder)));
            // A write in flight may or may not be in the cache already, and may yet fail.
            for (other, promised) in reserved.iter().filter(|(other, _)| other.0 == holder.0) {
                let (stored, mut either) = (share(usage.get(other)), share(Some(promised)));
                either.raise_to(&stored);
                used.add(&either);
                used.subtract(&stored);
            }
            used
        })?;
        reserved.insert(holder.clone(), charge);
        Ok(Reservation { book: shared.clone(), holder })
    }

    /// Forgets a namespace that has no quota, unless a write in flight still has a reservation in it.
    pub fn close(&self, namespace: &str) {
        let books = &mut self.0.lock().by_namespace;
        if books.get(namespace).is_some_and(|book| Arc::strong_count(book) == 1) {
            books.remove(namespace);
        }
    }
}

impl OpenBooks {
    /// A deleted namespace gets no further write that would close its book, but it loses its ledger key. Such
    /// books are swept out each time that the number of books has doubled.
    fn open(&mut self, namespace: &SmolStr, has_ledger: impl Fn(&str) -> bool) -> Arc<Mutex<Book>> {
        let book = self.by_namespace.entry(namespace.clone()).or_default().clone();
        if self.by_namespace.len() > 2 * self.swept_to {
            self.by_namespace.retain(|namespace, book| Arc::strong_count(book) > 1 || has_ledger(namespace));
            self.swept_to = self.by_namespace.len();
        }
        book
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.book.lock().reserved.remove(&self.holder);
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
    fn the_books_of_deleted_namespaces_go_and_those_in_use_stay() {
        let (mut books, has_ledger) = (OpenBooks::default(), |namespace: &str| namespace == "lasting");
        books.open(&"lasting".into(), has_ledger);
        let reserved = books.open(&"reserved".into(), has_ledger);
        for number in 0..1000 {
            books.open(&number.to_string().into(), has_ledger);
        }
        assert!(books.by_namespace.len() <= 6 && books.by_namespace.contains_key("lasting"));
        assert!(Arc::ptr_eq(&books.by_namespace["reserved"], &reserved));
    }
}
