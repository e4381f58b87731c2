//! The objects of one resource, and the indexes over them that have been asked for.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ptr,
    sync::Arc,
};

use flyball_api::{Object, ObjectKey, SmolStr};
use parking_lot::Mutex;

use super::index::AnyIndex;

#[derive(Default)]
pub(super) struct Table {
    objects: BTreeMap<ObjectKey, Arc<dyn Object>>,
    indexes: Mutex<Vec<IndexEntries>>,
}

struct IndexEntries {
    index: &'static dyn AnyIndex,
    keys: HashMap<SmolStr, BTreeSet<ObjectKey>>,
}

impl Table {
    pub fn objects(&self) -> &BTreeMap<ObjectKey, Arc<dyn Object>> {
        &self.objects
    }

    pub fn get(&self, key: &ObjectKey) -> Option<&dyn Object> {
        self.objects.get(key).map(Arc::as_ref)
    }

    pub fn all(&self) -> impl Iterator<Item = &dyn Object> {
        self.objects.values().map(Arc::as_ref)
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = &dyn Object> {
        let from_first = self.objects.range(ObjectKey::new(namespace, "")..);
        from_first.take_while(move |(key, _)| key.namespace == namespace).map(|(_, object)| object.as_ref())
    }

    pub fn lookup(
        &self,
        index: &'static dyn AnyIndex,
        term: &str,
        namespace: Option<&str>,
    ) -> Vec<&dyn Object> {
        self.with_keys(index, term, |keys| {
            let from_first = keys.range(ObjectKey::new(namespace.unwrap_or_default(), "")..);
            let within =
                from_first.take_while(|key| namespace.is_none_or(|namespace| key.namespace == namespace));
            within.filter_map(|key| self.get(key)).collect()
        })
    }

    pub fn count(&self, index: &'static dyn AnyIndex, term: &str) -> usize {
        self.with_keys(index, term, BTreeSet::len)
    }

    /// Stores or removes an object, and returns the one that was there.
    pub fn set(&mut self, key: ObjectKey, new: Option<Arc<dyn Object>>) -> Option<Arc<dyn Object>> {
        let old = match &new {
            Some(new) => self.objects.insert(key.clone(), new.clone()),
            None => self.objects.remove(&key),
        };
        for entries in self.indexes.get_mut() {
            entries.update(&key, old.as_deref(), new.as_deref());
        }
        old
    }

    fn with_keys<T: Default>(
        &self,
        index: &'static dyn AnyIndex,
        term: &str,
        read: impl FnOnce(&BTreeSet<ObjectKey>) -> T,
    ) -> T {
        let mut indexes = self.indexes.lock();
        let position =
            indexes.iter().position(|entries| ptr::addr_eq(entries.index, index)).unwrap_or_else(|| {
                let mut entries = IndexEntries { index, keys: HashMap::new() };
                self.objects
                    .iter()
                    .for_each(|(key, object)| entries.update(key, None, Some(object.as_ref())));
                indexes.push(entries);
                indexes.len() - 1
            });
        indexes[position].keys.get(term).map(read).unwrap_or_default()
    }
}

impl IndexEntries {
    fn update(&mut self, key: &ObjectKey, old: Option<&dyn Object>, new: Option<&dyn Object>) {
        let [old, new] =
            [old, new].map(|object| object.map(|object| self.index.of(object)).unwrap_or_default());
        if old == new {
            return;
        }
        for term in old {
            if self.keys.get_mut(&term).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.keys.remove(&term);
            }
        }
        for term in new {
            self.keys.entry(term).or_default().insert(key.clone());
        }
    }
}
