//! All that the cache holds under its lock, and how a commit changes it.

use std::collections::{BTreeMap, VecDeque};
use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use flyball_api::{ObjectKey, ResourceId, Revision};
use flyball_store::{Key, Snapshot, Write};
use tokio::time::Instant;

use super::audience::Audience;
use super::contents::{Contents, Topic};
use super::history::{History, Transition};
use super::update::{Unreadable, Update, decode};
use crate::registry::DEFINITIONS;
use crate::{Registry, layout};

/// How far back each resource's history reaches.
#[derive(Clone, Copy)]
pub struct Retention {
    pub age: Duration,
    pub bytes: usize,
}

impl Retention {
    /// The more there is to list again, the further a watcher may fall behind before it has to.
    fn bytes_beside(self, contents: &Contents) -> usize {
        const MOST_EXTRA: usize = 32 << 20;
        self.bytes + (contents.bytes() / 8).min(MOST_EXTRA)
    }

    /// Each sweep also prompts bookmarks, so several must pass before a change is forgotten.
    pub fn sweep_period(self) -> Duration {
        (self.age / 4).clamp(Duration::from_secs(1), Duration::from_secs(30))
    }
}

/// The value of a key that is not an object.
#[derive(Clone)]
pub struct Hidden {
    pub value: Bytes,
    pub revision: Revision,
    /// When this server first had it.
    pub arrived: Instant,
}

pub struct Table {
    pub contents: Contents,
    pub history: History,
}

pub struct State {
    pub revision: Revision,
    /// History starts here.
    pub loaded_at: Revision,
    /// The first commit after `loaded_at` has at least this revision.
    pub skipped_to: Revision,
    /// The highest number of any record of the history.
    pub last_record: Revision,
    pub tables: BTreeMap<ResourceId, Table>,
    pub hidden: BTreeMap<Key, Hidden>,
    pub audience: Audience,
    pub retention: Retention,
    /// Counts the sweeps of history.
    pub sweeps: u64,
    pub is_closing: bool,
    /// Counts the times that every open watch was told to fail.
    pub interruptions: u64,
    /// When a kind that had objects was last served again. They appear with no change to announce them.
    pub objects_resurfaced: Revision,
    /// Each with the revision from which it applies, as far back as the definitions' history. Never empty.
    registries: VecDeque<(Revision, Arc<Registry>)>,
}

impl State {
    pub fn load(snapshot: Snapshot, registry: Registry, retention: Retention) -> Result<Self, Unreadable> {
        let revision = Revision(snapshot.revision);
        let mut state = Self {
            revision,
            loaded_at: revision,
            skipped_to: revision,
            last_record: Revision::ZERO,
            tables: BTreeMap::new(),
            hidden: BTreeMap::new(),
            audience: Audience::default(),
            retention,
            sweeps: 0,
            is_closing: false,
            interruptions: 0,
            objects_resurfaced: Revision::ZERO,
            registries: [(Revision::ZERO, Arc::new(registry))].into(),
        };
        for entry in snapshot.entries {
            let revision = Revision(entry.revision);
            if let Some((resource, name)) = layout::parse_object(&entry.key) {
                let object = decode(&entry.key, &resource, &name, entry.value, revision)?;
                state.table(&resource).contents.set(&name, Some(object));
            } else {
                state.hide(entry.key, Hidden { value: entry.value, revision, arrived: Instant::now() });
            }
        }
        let mut registry = Registry::clone(state.registry());
        for definition in state.contents(&DEFINITIONS).scan(&Topic::All, &ObjectKey::default()) {
            registry.redefine(&definition.key.name, Some(definition));
        }
        state.registries = [(Revision::ZERO, Arc::new(registry))].into();
        Ok(state)
    }

    pub fn replace_with(&mut self, loaded: Self) {
        let (is_closing, interruptions) = (self.is_closing, self.interruptions);
        *self = Self { audience: std::mem::take(&mut self.audience), is_closing, interruptions, ..loaded };
        self.interrupt_watches();
    }

    pub fn interrupt_watches(&mut self) {
        self.interruptions += 1;
        self.audience.wake_all();
    }

    pub fn apply(&mut self, update: Update) {
        let Update { revision, objects, hidden, registry } = update;
        for write in hidden {
            match write {
                Write::Put { key, value } => {
                    self.hide(key, Hidden { value, revision, arrived: Instant::now() })
                }
                Write::Delete { key } => _ = self.hidden.remove(&key),
            }
        }
        for (resource, key, after) in objects {
            let retention = self.retention;
            let table = self.table(&resource);
            let before = table.contents.set(&key, after.clone());
            let change = Arc::new(Transition { revision, at: Instant::now(), before, after });
            table.history.record(&change, retention.bytes_beside(&table.contents));
            self.audience.announce(&resource, &change);
        }
        if let Some(registry) = registry {
            let is_new = |id: &&ResourceId| self.registry().find(id, "").is_err();
            let resources = registry.stored().map(|served| served.storage());
            if resources.filter(is_new).any(|id| !self.contents(id).is_empty()) {
                self.objects_resurfaced = revision;
            }
            self.registries.push_back((revision, registry));
            self.audience.wake_all();
        }
        self.revision = revision;
    }

    fn hide(&mut self, key: Key, hidden: Hidden) {
        self.last_record = self.last_record.max(layout::parse_record_id(&key).unwrap_or_default());
        self.hidden.insert(key, hidden);
    }

    /// Forgets old history and prompts bookmarks. Returns whether any history is left.
    pub fn sweep(&mut self) -> bool {
        let (now, age) = (Instant::now(), self.retention.age);
        for table in self.tables.values_mut() {
            table.history.forget_while(|at| now - at >= age);
        }
        let floor = self.tables.get(&DEFINITIONS).map_or(self.loaded_at, |table| table.history.floor());
        while self.registries.get(1).is_some_and(|(since, _)| *since <= floor) {
            self.registries.pop_front();
        }
        self.sweeps += 1;
        self.audience.wake_all();
        self.tables.values().any(|table| !table.history.is_empty())
    }

    pub fn registry(&self) -> &Arc<Registry> {
        self.registry_at(Revision(u64::MAX))
    }

    pub fn registry_at(&self, revision: Revision) -> &Arc<Registry> {
        let later = self.registries.partition_point(|(since, _)| *since <= revision);
        &self.registries[later.saturating_sub(1)].1
    }

    pub fn contents(&self, resource: &ResourceId) -> Contents {
        self.tables.get(resource).map(|table| table.contents.clone()).unwrap_or_default()
    }

    pub fn table(&mut self, resource: &ResourceId) -> &mut Table {
        let empty =
            || Table { contents: Contents::default(), history: History::starting_after(self.loaded_at) };
        self.tables.entry(resource.clone()).or_insert_with(empty)
    }
}
