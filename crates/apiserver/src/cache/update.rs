//! A commit, made ready to apply. Objects are decoded and definitions compiled here, outside the cache's
//! lock, so reads go on meanwhile.

use std::sync::Arc;

use bytes::Bytes;
use flyball_api::{ObjectKey, ResourceId, Revision};
use flyball_store::{Commit, Key, StoreError, Write};

use crate::registry::DEFINITIONS;
use crate::{DecodeError, Registry, Stored, layout};

pub struct Update {
    pub revision: Revision,
    pub objects: Vec<ObjectWrite>,
    pub hidden: Vec<Write>,
    /// If the commit changes what is served.
    pub registry: Option<Arc<Registry>>,
}

pub struct ObjectWrite {
    pub store_key: Key,
    pub resource: ResourceId,
    pub key: ObjectKey,
    /// Nothing, if the object is removed.
    pub object: Option<Arc<Stored>>,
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
            let Some(write) = ObjectWrite::decode(write.key(), write.value(), revision)? else {
                update.hidden.push(write);
                continue;
            };
            if write.resource == DEFINITIONS {
                let mut next = Registry::clone(registry);
                if next
                    .redefine(&write.key.name, write.object.as_ref().map(|it| (it.to_value(), it.revision)))
                {
                    *registry = Arc::new(next);
                    update.registry = Some(registry.clone());
                }
            }
            update.objects.push(write);
        }
        Ok(update)
    }

    pub fn revokes(&self) -> bool {
        self.hidden.iter().any(|write| write.key().starts_with(layout::REVOCATIONS))
    }
}

impl ObjectWrite {
    /// Nothing, for a hidden key.
    pub fn decode(
        store_key: &Key,
        value: Option<&Bytes>,
        revision: Revision,
    ) -> Result<Option<Self>, Unreadable> {
        let Some((resource, key)) = layout::parse_object(store_key) else { return Ok(None) };
        let object = value.map(|value| Stored::decode(&resource, key.clone(), value.clone(), revision));
        let object = object.transpose().map_err(|cause| Unreadable { key: store_key.clone(), cause })?;
        Ok(Some(Self { store_key: store_key.clone(), resource, key, object: object.map(Arc::new) }))
    }
}

impl From<Unreadable> for StoreError {
    fn from(error: Unreadable) -> Self {
        Self::Failed(Arc::new(error))
    }
}
