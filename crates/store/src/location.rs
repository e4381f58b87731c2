//! Where a cluster's state is kept, and the two things that can be done there: serve it, or replace it.

use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use tokio::task::spawn_blocking;

use crate::{
    CommitError, EtcdConfig, EtcdStore, Key, MAX_REVISION, OpenError, Revision, SledStore, Store, etcd_store,
    sled_store,
};

#[derive(Clone)]
pub enum Location {
    /// A sled database in a folder of this machine.
    Folder(PathBuf),
    Etcd(EtcdConfig),
}

/// The contents that a restore gives a store.
#[derive(Clone, Default)]
pub struct Image {
    /// No key appears twice.
    pub entries: Vec<(Key, Bytes)>,
    /// Every entry gets a new revision, above this one and above any that the store has used.
    pub beyond: Revision,
}

/// What a restore does about a store that holds data, or is damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Replace,
}

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("{place} already holds a cluster")]
    Occupied { place: String },
    #[error("the revision {0} is too large to go on from")]
    Revision(Revision),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Write(#[from] CommitError),
}

impl Location {
    pub async fn open(&self) -> Result<Arc<dyn Store>, OpenError> {
        Ok(match self.clone() {
            Self::Folder(folder) => Arc::new(off_the_runtime(move || SledStore::open(&folder)).await?),
            Self::Etcd(config) => Arc::new(EtcdStore::open(&config).await?),
        })
    }

    /// A shared store whose revision is below `served` has been put back to an earlier state. This raises
    /// all its revisions to `next` or above, so that none is used twice, and says whether it did.
    ///
    /// Whoever still has the store open fails, as after a restore.
    pub async fn renumber_if_behind(&self, served: Revision, next: Revision) -> Result<bool, OpenError> {
        match self {
            Self::Folder(_) => Ok(false),
            Self::Etcd(config) => etcd_store::renumber_if_behind(config, served, next).await,
        }
    }

    /// Makes `image` all that the store holds, and returns the store's revision.
    ///
    /// A store whose restore was interrupted cannot be opened, and counts as empty for the next restore.
    /// Whoever still has an etcd store open can commit nothing more, and its feed fails.
    pub async fn restore(&self, image: Image, existing: Existing) -> Result<Revision, RestoreError> {
        if image.beyond >= MAX_REVISION {
            return Err(RestoreError::Revision(image.beyond));
        }
        image
            .entries
            .iter()
            .try_for_each(|(key, value)| crate::transaction::check_entry(key, value.len()))?;
        match self.clone() {
            Self::Folder(folder) => {
                off_the_runtime(move || sled_store::restore(&folder, image, existing)).await
            }
            Self::Etcd(config) => etcd_store::restore(&config, image, existing).await,
        }
    }
}

async fn off_the_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
