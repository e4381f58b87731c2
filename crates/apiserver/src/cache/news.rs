//! For the server's own running counts: what has become of a namespace's objects since a revision.

use std::{collections::BTreeMap, sync::Arc};

use flyball_api::{ObjectKey, ResourceId, Revision};
use smol_str::SmolStr;

use super::{Cache, contents::Topic};
use crate::{Object, object::Stored};

pub struct News {
    pub revision: Revision,
    /// History does not reach back that far, so these are all the objects that there are.
    pub is_whole: bool,
    /// By name, in their latest state. Nothing stands for an object that is gone.
    pub objects: BTreeMap<SmolStr, Option<Object>>,
}

impl Cache {
    pub(crate) fn news(&self, resource: &ResourceId, namespace: &SmolStr, since: Revision) -> News {
        let (state, topic) = (self.0.state.read(), Topic::Namespace(namespace.clone()));
        let mut news = News { revision: state.revision, is_whole: true, objects: BTreeMap::new() };
        let Ok(served) = state.registry().find(resource, "") else { return news };
        let shown = |stored: &Arc<Stored>| Object::new(served.clone(), stored.clone());
        let history = state.tables.get(served.storage()).map(|table| table.history.after(&topic, since));
        if let Some(Ok(changes)) = history {
            news.is_whole = false;
            news.objects
                .extend(changes.map(|change| (change.key().name.clone(), change.after.as_ref().map(shown))));
        } else {
            let contents = state.contents(served.storage());
            news.objects.extend(
                contents
                    .scan(&topic, &ObjectKey::default())
                    .map(|stored| (stored.key.name.clone(), Some(shown(stored)))),
            );
        }
        news
    }
}
