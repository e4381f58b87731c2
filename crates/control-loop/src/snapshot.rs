//! The watched part of the cluster, at one revision, with the listers that controllers read it through.

mod declared;
mod index;
mod table;
#[cfg(test)]
mod tests;

use std::{
    any::Any,
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use flyball_api::{
    Kind, Meta, Object, ObjectKey, OwnerReference, Resource, ResourceId, Revision, Selector, Uid,
    kinds::PodView,
};
use parking_lot::Mutex;

pub(crate) use self::declared::{Declared, KindInfo};
pub use self::index::Index;
use self::{
    index::{AnyIndex, label_term},
    table::Table,
};

/// The watched part of the cluster at one revision, and the lister of every kind in it.
///
/// Objects come in the order of their keys.
///
/// # Panics
///
/// Each lister does, if the controller or informer that it serves has not declared what is read: a kind as
/// that very type, or for the listers of metadata in any way. A snapshot that is made by hand allows any read.
///
/// ```
/// # use flyball_control_loop::{kinds::ConfigMap, *};
/// let key = ObjectKey::new("shop", "prices");
/// let mut cluster = Snapshot::default();
/// cluster.insert(ConfigMap { metadata: Meta::named(&key), ..Default::default() });
/// assert!(cluster.get::<ConfigMap>(&key).is_some());
/// assert_eq!(cluster.in_namespace::<ConfigMap>("default").count(), 0);
/// ```
#[derive(Default)]
pub struct Snapshot {
    pub(crate) revision: Revision,
    pub(crate) served: Vec<Resource>,
    tables: BTreeMap<ResourceId, Table>,
    /// How many objects the listers have returned, which measures what a plan has cost.
    listed: AtomicUsize,
    /// What the current reader may read. The controllers that share a snapshot run one at a time.
    declared: Mutex<Option<Arc<Declared>>>,
}

/// An object before and after. At least one of the two is there, and if both, they have one uid.
#[derive(Debug)]
pub struct Change<'a, K: ?Sized> {
    /// `None` for an addition.
    pub old: Option<&'a K>,
    /// `None` for a deletion.
    pub new: Option<&'a K>,
}

/// A change to an object of any kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AnyChange {
    /// The resource that the object belongs to.
    pub resource: ResourceId,
    /// `None` for an addition.
    pub old: Option<Arc<dyn Object>>,
    /// `None` for a deletion.
    pub new: Option<Arc<dyn Object>>,
}

impl Snapshot {
    /// The snapshot shows every commit up to this one, and none after it.
    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// The object with this key.
    pub fn get<K: Kind>(&self, key: &ObjectKey) -> Option<&K> {
        downcast(self.table(KindInfo::of::<K>())?.get(key)?)
    }

    /// The metadata of the object with this key, which is all that [`on_metadata`](crate::Watches::on_metadata) keeps.
    pub fn metadata<K: Kind>(&self, key: &ObjectKey) -> Option<&Meta> {
        self.meta(&K::resource().id, key)
    }

    /// The metadata of the objects of every namespace.
    pub fn all_metadata<K: Kind>(&self) -> impl Iterator<Item = &Meta> {
        self.list(self.metadata_table(&K::resource().id)).map(Object::meta)
    }

    /// The objects of every namespace.
    pub fn all<K: Kind>(&self) -> impl Iterator<Item = &K> {
        self.list(self.table(KindInfo::of::<K>())).filter_map(downcast)
    }

    /// The objects of one namespace.
    pub fn in_namespace<K: Kind>(&self, namespace: &str) -> impl Iterator<Item = &K> {
        self.list_namespace(KindInfo::of::<K>(), namespace).filter_map(downcast)
    }

    /// The objects that `owner` controls.
    pub fn controlled<K: Kind>(&self, owner: &Meta) -> Vec<&K> {
        downcast_all(self.list_controlled(KindInfo::of::<K>(), owner))
    }

    /// The objects of a namespace that nothing controls, and whose labels match.
    pub fn orphans<K: Kind>(&self, namespace: &str, selector: &Selector) -> Vec<&K> {
        downcast_all(self.list_orphans(KindInfo::of::<K>(), namespace, selector))
    }

    /// The `K` that controls `dependent`.
    pub fn controller_of<K: Kind>(&self, dependent: &Meta) -> Option<&K> {
        downcast(self.find_controller(KindInfo::of::<K>(), dependent)?)
    }

    /// The objects of a namespace whose labels match.
    pub fn matching<K: Kind>(&self, namespace: &str, selector: &Selector) -> Vec<&K> {
        downcast_all(self.list_matching(KindInfo::of::<K>(), namespace, selector))
    }

    /// The pods that are bound to a node.
    pub fn pods_on(&self, node: &str) -> Vec<&PodView> {
        self.indexed(&index::NODES, node)
    }

    /// The objects for which `index` gives this term.
    pub fn indexed<K: Kind>(&self, index: &'static Index<K>, term: &str) -> Vec<&K> {
        downcast_all(self.lookup(KindInfo::of::<K>(), index, term, None))
    }

    /// Whether `index` gives this term for any object.
    pub fn has_indexed<K: Kind>(&self, index: &'static Index<K>, term: &str) -> bool {
        let Some(table) = self.table(KindInfo::of::<K>()) else { return false };
        table.count(index, term) > 0
    }
}

/// The bodies of the typed listers. They are not generic, so they are compiled once for all kinds.
impl Snapshot {
    /// A running count, which may wrap, of the objects that listers have returned.
    pub(crate) fn listed(&self) -> usize {
        self.listed.load(Relaxed)
    }

    /// Restricts reads to `declared` from here on, and returns the earlier restriction.
    pub(crate) fn declare(&self, declared: Option<Arc<Declared>>) -> Option<Arc<Declared>> {
        std::mem::replace(&mut self.declared.lock(), declared)
    }

    fn list<'a>(&'a self, table: Option<&'a Table>) -> impl Iterator<Item = &'a dyn Object> {
        table.into_iter().flat_map(Table::all).inspect(|_| self.count_listed())
    }

    fn list_namespace(&self, kind: KindInfo, namespace: &str) -> impl Iterator<Item = &dyn Object> {
        let objects = self.table(kind).into_iter().flat_map(move |table| table.in_namespace(namespace));
        objects.inspect(|_| self.count_listed())
    }

    fn list_controlled(&self, kind: KindInfo, owner: &Meta) -> Vec<&dyn Object> {
        let namespace = Some(owner.namespace.as_str()).filter(|namespace| !namespace.is_empty());
        let mut owned = self.lookup(kind, &index::OWNERS, owner.uid.as_str(), namespace);
        owned.retain(|object| object.meta().is_controlled_by(owner));
        owned
    }

    fn list_orphans(&self, kind: KindInfo, namespace: &str, selector: &Selector) -> Vec<&dyn Object> {
        let all = || self.lookup(kind, &index::OWNERS, index::NO_CONTROLLER, Some(namespace));
        self.select(kind, &index::LABELS_OF_ORPHANS, namespace, selector, all)
    }

    fn list_matching(&self, kind: KindInfo, namespace: &str, selector: &Selector) -> Vec<&dyn Object> {
        let all = || self.list_namespace(kind, namespace).collect();
        self.select(kind, &index::LABELS, namespace, selector, all)
    }

    fn find_controller(&self, kind: KindInfo, dependent: &Meta) -> Option<&dyn Object> {
        let table = self.table(kind)?;
        let reference = dependent.controller().filter(|reference| reference.is_a(kind.resource))?;
        table.get(&reference.key(kind.resource, dependent)).filter(|owner| owner.meta().uid == reference.uid)
    }

    /// Starts from the objects with the rarest label that the selector requires, or from `all` if it requires none.
    fn select<'a>(
        &'a self,
        kind: KindInfo,
        by_label: &'static dyn AnyIndex,
        namespace: &str,
        selector: &Selector,
        all: impl FnOnce() -> Vec<&'a dyn Object>,
    ) -> Vec<&'a dyn Object> {
        let terms = selector.required_labels().map(|(key, value)| label_term(key, value));
        let rarest = self.table(kind).and_then(|table| terms.min_by_key(|term| table.count(by_label, term)));
        let mut candidates =
            rarest.map_or_else(all, |term| self.lookup(kind, by_label, &term, Some(namespace)));
        candidates.retain(|object| selector.matches(&object.meta().labels));
        candidates
    }

    fn lookup(
        &self,
        kind: KindInfo,
        index: &'static dyn AnyIndex,
        term: &str,
        namespace: Option<&str>,
    ) -> Vec<&dyn Object> {
        let found = self.table(kind).map(|table| table.lookup(index, term, namespace)).unwrap_or_default();
        self.listed.fetch_add(found.len(), Relaxed);
        found
    }

    fn table(&self, kind: KindInfo) -> Option<&Table> {
        self.check(|declared| declared.require(kind));
        self.tables.get(&kind.resource.id)
    }

    fn metadata_table(&self, resource: &ResourceId) -> Option<&Table> {
        self.check(|declared| declared.require_metadata(resource));
        self.tables.get(resource)
    }

    fn check(&self, requirement: impl FnOnce(&Declared)) {
        if let Some(declared) = &*self.declared.lock() {
            requirement(declared);
        }
    }

    fn count_listed(&self) {
        self.listed.fetch_add(1, Relaxed);
    }
}

/// For controllers that watch every resource.
impl Snapshot {
    /// The resources whose objects are stored.
    pub fn served(&self) -> &[Resource] {
        self.check(Declared::require_every_resource);
        &self.served
    }

    /// The resource of this name, if it is served.
    pub fn resource(&self, id: &ResourceId) -> Option<&Resource> {
        self.served().iter().find(|resource| resource.id == *id)
    }

    /// The resource that an owner belongs to, unless no such kind is served.
    pub fn resource_of(&self, owner: &OwnerReference) -> Option<&Resource> {
        self.served().iter().find(|resource| owner.is_a(resource))
    }

    /// The metadata of an object, also of one that does not decode.
    pub fn meta(&self, resource: &ResourceId, key: &ObjectKey) -> Option<&Meta> {
        self.metadata_table(resource)?.get(key).map(Object::meta)
    }

    /// Whatever names this uid as an owner, in any namespace.
    pub fn dependents(&self, owner: &Uid) -> impl Iterator<Item = (&ResourceId, &Meta)> {
        self.every_table()
            .iter()
            .flat_map(|(id, table)| {
                table
                    .lookup(&index::OWNERS, owner.as_str(), None)
                    .into_iter()
                    .map(move |object| (id, object.meta()))
            })
            .inspect(|_| self.count_listed())
    }

    /// Whether anything names this uid as an owner.
    pub fn has_dependents(&self, owner: &Uid) -> bool {
        self.every_table().values().any(|table| table.count(&index::OWNERS, owner.as_str()) > 0)
    }

    /// Whatever is in a namespace.
    pub fn contents(&self, namespace: &str) -> impl Iterator<Item = (&ResourceId, &Meta)> {
        self.every_table()
            .iter()
            .flat_map(move |(id, table)| table.in_namespace(namespace).map(move |object| (id, object.meta())))
            .inspect(|_| self.count_listed())
    }

    fn every_table(&self) -> &BTreeMap<ResourceId, Table> {
        self.check(Declared::require_every_resource);
        &self.tables
    }
}

/// For the informer, and for tests that make a snapshot by hand.
impl Snapshot {
    /// Adds or replaces an object.
    pub fn insert<K: Kind>(&mut self, object: K) {
        self.set(K::resource().id.clone(), object.meta().key(), Some(Arc::new(object)));
    }

    /// Stores or removes an object, and says what that changed.
    pub(crate) fn set(
        &mut self,
        resource: ResourceId,
        key: ObjectKey,
        new: Option<Arc<dyn Object>>,
    ) -> Vec<AnyChange> {
        let old = self.tables.entry(resource.clone()).or_default().set(key, new.clone());
        AnyChange::between(&resource, old, new)
    }

    /// Every object, as an addition.
    pub(crate) fn additions(&self) -> Vec<AnyChange> {
        self.changes_since(&Self::default(), false)
    }

    /// The changes that turn `earlier` into this snapshot. With `resync`, each object that has not changed is
    /// included too, as an addition.
    pub(crate) fn changes_since(&self, earlier: &Self, resync: bool) -> Vec<AnyChange> {
        let counterpart = |snapshot: &Self, id, key| snapshot.tables.get(id)?.objects().get(key).cloned();
        let removed = earlier.entries().filter(|(id, key, _)| counterpart(self, id, key).is_none());
        let removed = removed.flat_map(|(id, _, old)| AnyChange::between(id, Some(old.clone()), None));
        let written = self.entries().flat_map(|(id, key, new)| match counterpart(earlier, id, key) {
            Some(old) if old.meta().revision == new.meta().revision => {
                AnyChange::between(id, None, resync.then(|| new.clone()))
            }
            old => AnyChange::between(id, old, Some(new.clone())),
        });
        removed.chain(written).collect()
    }

    fn entries(&self) -> impl Iterator<Item = (&ResourceId, &ObjectKey, &Arc<dyn Object>)> {
        self.tables
            .iter()
            .flat_map(|(id, table)| table.objects().iter().map(move |(key, object)| (id, key, object)))
    }
}

impl AnyChange {
    /// The change as one to a `K`, if it is that.
    pub fn of<K: Kind>(&self) -> Option<Change<'_, K>> {
        let change = Change {
            old: self.old.as_deref().and_then(downcast),
            new: self.new.as_deref().and_then(downcast),
        };
        (change.old.is_some() || change.new.is_some()).then_some(change)
    }

    /// The change, with only the metadata of each state.
    pub fn metadata(&self) -> Change<'_, Meta> {
        Change { old: self.old.as_deref().map(Object::meta), new: self.new.as_deref().map(Object::meta) }
    }

    /// An object that was replaced by another of the same name gives two changes: a deletion and an addition.
    fn between(
        resource: &ResourceId,
        old: Option<Arc<dyn Object>>,
        new: Option<Arc<dyn Object>>,
    ) -> Vec<Self> {
        let change = |old, new| Self { resource: resource.clone(), old, new };
        match (&old, &new) {
            (None, None) => Vec::new(),
            (Some(a), Some(b)) if a.meta().uid != b.meta().uid => vec![change(old, None), change(None, new)],
            _ => vec![change(old, new)],
        }
    }
}

impl<'a, K: ?Sized> Change<'a, K> {
    /// The new state, or the last one of an object that is gone.
    pub fn latest(&self) -> &'a K {
        self.new.or(self.old).expect("a change has an old state, a new one or both")
    }

    /// The old state and the new, as far as they exist.
    pub fn states(&self) -> impl Iterator<Item = &'a K> + use<'a, K> {
        self.old.into_iter().chain(self.new)
    }

    /// Whether the object came or went, or `aspect` of it differs.
    pub fn affects<T: PartialEq>(&self, aspect: impl Fn(&'a K) -> T) -> bool {
        self.old.map(&aspect) != self.new.map(&aspect)
    }
}

fn downcast<K: Kind>(object: &dyn Object) -> Option<&K> {
    (object as &dyn Any).downcast_ref()
}

/// Leaves out the objects that did not decode as a `K`.
fn downcast_all<K: Kind>(objects: Vec<&dyn Object>) -> Vec<&K> {
    // A loop, because `collect` expands to several times as much code for each kind.
    let mut typed = Vec::with_capacity(objects.len());
    for object in objects {
        if let Some(object) = downcast(object) {
            typed.push(object);
        }
    }
    typed
}
