//! A commit, made ready to apply. Objects are decoded and definitions compiled here, outside the cache's
//! lock, so reads go on meanwhile.

use std::sync::Arc;

use bytes::Bytes;
use flyball_api::{ObjectKey, ResourceId, Revision};
use flyball_store::{Commit, Key, Write};

use crate::object::{DecodeError, Stored};
use crate::registry::DEFINITIONS;
use crate::{Registry, layout};

pub struct Update {
    pub revision: Revision,
    /// Each with its new state, unless it is removed.
    pub objects: Vec<(ResourceId, ObjectKey, Option<Arc<Stored>>)>,
    pub hidden: Vec<Write>,
    /// If the commit changes what is served.
    pub registry: Option<Arc<Registry>>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {key:?} from the store: {cause}")]
pub struct Unreadable {
    key: Key,
    cause: DecodeError,
}

impl Update {
    /// `registry` is the one before the commit, and becomes the one after it.
    pub fn prepare(commit: Commit, registry: &mut Arc<Registry>) -> Result<Self, Unreadable> {
        let revision = Revision(commit.revision);
        let mut update = Self { revision, objects: Vec::new(), hidden: Vec::new(), registry: None };
        for write in commit.writes {
            let Some((resource, name)) = layout::parse_object(write.key()) else {
                update.hidden.push(write);
                continue;
            };
            let object =
                write.value().map(|value| decode(write.key(), &resource, &name, value.clone(), revision));
            let object = object.transpose()?;
            if resource == DEFINITIONS {
                let mut next = Registry::clone(registry);
                if next.redefine(&name.name, object.as_ref()) {
                    *registry = Arc::new(next);
                    update.registry = Some(registry.clone());
                }
            }
            update.objects.push((resource, name, object));
        }
        Ok(update)
    }

    pub fn revokes(&self) -> bool {
        self.hidden.iter().any(|write| write.key().starts_with(layout::REVOCATIONS))
    }
}

pub fn decode(
    key: &Key,
    resource: &ResourceId,
    name: &ObjectKey,
    value: Bytes,
    revision: Revision,
) -> Result<Arc<Stored>, Unreadable> {
    let stored = Stored::decode(resource, name.clone(), value, revision);
    stored.map(Arc::new).map_err(|cause| Unreadable { key: key.clone(), cause })
}
