//! All that the cache holds under its lock, and how commits change it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use flyball_api::{ObjectKey, ResourceId, Revision};
use flyball_store::{Key, Snapshot};
use imbl::OrdMap;
use tokio::time::Instant;

use super::contents::{Contents, Topic};
use super::update::{ObjectWrite, Unreadable, Update};
use super::usage::Usage;
use super::watch_cache::{Retention, Transition, WatchCache};
use super::watchers::Watchers;
use crate::registry::DEFINITIONS;
use crate::{ChangeId, Registry, Stored, layout};

/// The value of a key that is not an object, and that clients therefore do not see.
#[derive(Clone)]
pub struct Hidden {
    pub value: Bytes,
    pub revision: Revision,
    /// When this server first had it.
    pub arrived: Instant,
}

/// The objects of one resource, and their recent changes.
pub struct Collection {
    pub contents: Contents,
    pub watch_cache: WatchCache,
}

pub struct State {
    pub revision: Revision,
    /// The watch cache starts here.
    pub loaded_at: Revision,
    /// The first commit after `loaded_at` has at least this revision.
    pub skipped_to: Revision,
    /// The highest id of any record of the history.
    pub last_record: ChangeId,
    pub collections: BTreeMap<ResourceId, Collection>,
    pub hidden: OrdMap<Key, Hidden>,
    pub usage: Usage,
    pub watchers: Watchers,
    pub retention: Retention,
    /// Counts the sweeps of the watch cache.
    pub sweeps: u64,
    pub is_closing: bool,
    /// Counts the times that every open watch was told to fail.
    pub interruptions: u64,
    /// When a kind that had objects was last served again. They appear with no change to announce them.
    pub objects_reappeared: Revision,
    /// Each with the revision from which it applies, as far back as the definitions' watch cache. Never empty.
    registries: VecDeque<(Revision, Arc<Registry>)>,
}

impl State {
    pub fn load(snapshot: Snapshot, registry: Registry, retention: Retention) -> Result<Self, Unreadable> {
        let revision = Revision(snapshot.revision);
        let mut state = Self {
            revision,
            loaded_at: revision,
            skipped_to: revision,
            last_record: ChangeId::default(),
            collections: BTreeMap::new(),
            hidden: OrdMap::new(),
            usage: Usage::default(),
            watchers: Watchers::default(),
            retention,
            sweeps: 0,
            is_closing: false,
            interruptions: 0,
            objects_reappeared: Revision::ZERO,
            registries: [(Revision::ZERO, Arc::new(registry))].into(),
        };
        for entry in snapshot.entries {
            let revision = Revision(entry.revision);
            match ObjectWrite::decode(&entry.key, Some(&entry.value), revision)? {
                Some(write) => drop(state.set_object(&write)),
                None => state.set_hidden(&entry.key, Some(&entry.value), revision),
            }
        }
        let mut registry = Registry::clone(state.registry());
        for definition in state.contents(&DEFINITIONS).scan(&Topic::All, &ObjectKey::default()) {
            registry.redefine(&definition.key.name, Some((definition.to_value(), definition.revision)));
        }
        state.registries = [(Revision::ZERO, Arc::new(registry))].into();
        Ok(state)
    }

    pub fn replace_with(&mut self, loaded: Self) {
        let (is_closing, interruptions) = (self.is_closing, self.interruptions);
        let usage = Usage { limit: self.usage.limit, ..loaded.usage };
        let watchers = std::mem::take(&mut self.watchers);
        *self = Self { watchers, usage, is_closing, interruptions, ..loaded };
        self.interrupt_watches();
    }

    pub fn interrupt_watches(&mut self) {
        self.interruptions += 1;
        self.watchers.wake_all();
    }

    pub fn apply(&mut self, updates: Vec<Update>) {
        // Trimming comes first, so that watchers get a chance to read even changes that exceed the limit.
        self.fit_watch_cache();
        updates.into_iter().for_each(|update| self.apply_update(update));
        self.measure_watch_cache();
        self.watchers.notify_progress();
    }

    fn apply_update(&mut self, Update { revision, objects, hidden, registry }: Update) {
        for write in hidden {
            self.set_hidden(write.key(), write.value(), revision);
        }
        for write in objects {
            let change = Arc::new(Transition::new(revision, self.set_object(&write), write.object));
            let Collection { contents, watch_cache } = self.collection(&write.resource);
            watch_cache.record(&change, contents);
            self.watchers.notify(&write.resource, &change);
        }
        if let Some(registry) = registry {
            let is_new = |id: &&ResourceId| self.registry().find(id, "").is_err();
            let resources = registry.stored().map(|served| served.storage());
            if resources.filter(is_new).any(|id| !self.contents(id).is_empty()) {
                self.objects_reappeared = revision;
            }
            self.registries.push_back((revision, registry));
            self.watchers.wake_all();
        }
        self.revision = revision;
    }

    /// Returns the object's previous state.
    fn set_object(&mut self, write: &ObjectWrite) -> Option<Arc<Stored>> {
        let ObjectWrite { store_key, resource, key, object } = write;
        let previous = self.collection(resource).contents.set(key, object.clone());
        self.usage.replace_object(store_key, previous.as_deref(), object.as_deref());
        previous
    }

    fn set_hidden(&mut self, key: &Key, value: Option<&Bytes>, revision: Revision) {
        let previous = match value.cloned() {
            Some(value) => {
                self.last_record = self.last_record.max(layout::parse_record_id(key).unwrap_or_default());
                self.hidden.insert(key.clone(), Hidden { value, revision, arrived: Instant::now() })
            }
            None => self.hidden.remove(key),
        };
        self.usage.replace_hidden(key, previous.as_ref().map(|it| &it.value), value);
    }

    /// Takes from the resource that holds the most, until all together are within their part of the size limit.
    fn fit_watch_cache(&mut self) {
        while self.usage.watch_cache > self.usage.watch_cache_limit() {
            let watch_caches = self.collections.values_mut().map(|it| &mut it.watch_cache);
            watch_caches.max_by_key(|it| it.bytes()).into_iter().for_each(WatchCache::shrink);
            self.measure_watch_cache();
        }
    }

    fn measure_watch_cache(&mut self) {
        self.usage.watch_cache = self.collections.values().map(|it| it.watch_cache.bytes()).sum();
        self.usage.report();
    }

    /// Drops old changes and prompts bookmarks. Returns whether the watch cache still holds anything.
    pub fn sweep(&mut self) -> bool {
        self.collections.values_mut().for_each(|it| it.watch_cache.drop_old());
        let floor = self.collections.get(&DEFINITIONS).map_or(self.loaded_at, |it| it.watch_cache.floor());
        while self.registries.get(1).is_some_and(|(since, _)| *since <= floor) {
            self.registries.pop_front();
        }
        self.sweeps += 1;
        self.watchers.wake_all();
        self.measure_watch_cache();
        self.usage.watch_cache > 0
    }

    pub fn registry(&self) -> &Arc<Registry> {
        self.registry_at(Revision(u64::MAX))
    }

    pub fn registry_at(&self, revision: Revision) -> &Arc<Registry> {
        let later = self.registries.partition_point(|(since, _)| *since <= revision);
        &self.registries[later.saturating_sub(1)].1
    }

    pub fn contents(&self, resource: &ResourceId) -> Contents {
        self.collections.get(resource).map(|it| it.contents.clone()).unwrap_or_default()
    }

    pub fn collection(&mut self, resource: &ResourceId) -> &mut Collection {
        self.collections.entry(resource.clone()).or_insert_with(|| Collection {
            contents: Contents::default(),
            watch_cache: WatchCache::new(self.loaded_at, self.retention),
        })
    }
}
