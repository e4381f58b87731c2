//! For the server's own running counts: what has become of a namespace's objects since a revision.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{ObjectKey, ResourceId, Revision};
use smol_str::SmolStr;

use super::{Cache, contents::Topic};
use crate::{Object, Stored};

pub struct Delta {
    pub revision: Revision,
    /// The watch cache does not reach back that far, so these are all the objects that there are.
    pub is_whole: bool,
    /// By name, in their latest state. Nothing stands for an object that is gone.
    pub objects: BTreeMap<SmolStr, Option<Object>>,
}

impl Cache {
    pub(crate) fn delta(&self, resource: &ResourceId, namespace: &SmolStr, since: Revision) -> Delta {
        let (state, topic) = (self.0.state.read(), Topic::Namespace(namespace.clone()));
        let revision = state.revision;
        let Ok(served) = state.registry().find(resource, "").cloned() else {
            return Delta { revision, is_whole: true, objects: BTreeMap::new() };
        };
        let collection = state.collections.get(served.storage());
        let changes: Option<Vec<_>> =
            collection.and_then(|it| Some(it.watch_cache.after(&topic, since).ok()?.cloned().collect()));
        let contents = state.contents(served.storage());
        drop(state);

        let object = |stored: &Arc<Stored>| Object::new(served.clone(), stored.clone());
        let mut objects = BTreeMap::new();
        match &changes {
            Some(changes) => {
                objects
                    .extend(changes.iter().map(|it| (it.key().name.clone(), it.after.as_ref().map(object))));
            }
            None => {
                let all = contents.scan(&topic, &ObjectKey::default());
                objects.extend(all.map(|stored| (stored.key.name.clone(), Some(object(stored)))));
            }
        }
        Delta { revision, is_whole: changes.is_none(), objects }
    }
}
