//! Where a cluster's state is kept, and the two things that can be done there: serve it, or replace it.

use std::{path::PathBuf, sync::Arc};

use tokio::task::spawn_blocking;

use crate::{
    EtcdConfig, EtcdStore, Existing, Image, MAX_REVISION, OpenError, Renumbering, RestoreError, Revision,
    SledStore, Store, etcd_store, sled_store,
};

#[derive(Clone)]
pub enum Location {
    /// A sled database in a folder of this machine.
    Folder(PathBuf),
    Etcd(EtcdConfig),
}

impl Location {
    pub async fn open(&self) -> Result<Arc<dyn Store>, OpenError> {
        self.open_with(None).await
    }

    /// If this renumbers the store, whoever else has it open fails, as after a restore.
    pub async fn open_with(&self, renumbering: Option<Renumbering>) -> Result<Arc<dyn Store>, OpenError> {
        Ok(match self.clone() {
            Self::Folder(folder) => Arc::new(run_blocking(move || SledStore::open(&folder)).await?),
            Self::Etcd(config) => Arc::new(EtcdStore::open_with(&config, renumbering).await?),
        })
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
            Self::Folder(folder) => run_blocking(move || sled_store::restore(&folder, image, existing)).await,
            Self::Etcd(config) => etcd_store::restore(&config, image, existing).await,
        }
    }
}

async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
