//! Secrets and their history, encrypted on their way into a store and decrypted on their way out. Nothing
//! above this knows.
//!
//! Beside the Secrets the store holds a check value: an empty value, encrypted as they are. It shows that the
//! cluster has keys, and which, so a server with none or the wrong ones is refused before it writes anything.
//!
//! A value under any key but the first is encrypted afresh when the store is loaded.

mod keyring;
#[cfg(test)]
mod tests;

use std::{path::Path, sync::Arc};

use anyhow::Context;
use bytes::Bytes;
use flyball_credentials::files;
use flyball_store::{
    CommitError, Condition, Entry, Expected, Feed, Key, Revision, Snapshot, Store, StoreError, Transaction,
    Write,
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use tracing::{info, warn};

pub use self::keyring::Keyring;
use crate::layout::{ENCRYPTION_CHECK, SECRET_HISTORY, SECRETS};

const MAX_CONCURRENT_REWRITES: usize = 64;

#[derive(Clone)]
pub struct Encrypted {
    store: Arc<dyn Store>,
    keyring: Arc<Keyring>,
}

impl Encrypted {
    /// Generates `key_file` only if nothing in the store has ever been encrypted.
    pub async fn open(store: Arc<dyn Store>, key_file: &Path) -> anyhow::Result<Self> {
        let is_unproven = || Transaction::new().require(ENCRYPTION_CHECK, Expected::Absent);
        let is_new = holds(store.commit(is_unproven()).await).context("cannot read the store")?;
        let text = if is_new {
            files::read_or_create(key_file, Keyring::generate)?
        } else {
            files::find(key_file)?.with_context(|| {
                format!(
                    "the cluster's Secrets are encrypted, and their key file {key_file:?} is missing; \
                     put it back, or restore a backup"
                )
            })?
        };
        let encrypted = Self { store, keyring: Arc::new(Keyring::parse(&text, key_file)?) };
        if is_new {
            // If another server gets there first, loading the store shows whether its key is ours.
            let proven = encrypted.commit(is_unproven().put(ENCRYPTION_CHECK, Bytes::new())).await;
            holds(proven).context("cannot write to the store")?;
        }
        Ok(encrypted)
    }

    async fn load(self) -> Result<(Snapshot, Feed), StoreError> {
        let (mut snapshot, feed) = self.store.subscribe().await?;
        let mut outdated = Vec::new();
        for entry in snapshot.entries.iter_mut().filter(|entry| is_secret(&entry.key)) {
            let is_current = self.keyring.is_current(&entry.value);
            decrypt(&self.keyring, &entry.key, &mut entry.value)?;
            outdated.extend((!is_current).then(|| entry.clone()));
        }
        self.rewrite(outdated).await;
        // A feed ends with its store, which it must therefore not hold.
        let keyring = self.keyring;
        let feed = feed.map(move |commit| {
            let mut commit = commit?;
            secrets_among(&mut commit.writes).try_for_each(|(key, value)| decrypt(&keyring, key, value))?;
            Ok(commit)
        });
        Ok((snapshot, feed.boxed()))
    }

    /// A failure is no reason not to serve, since the old value can still be read.
    async fn rewrite(&self, entries: Vec<Entry>) {
        let count = entries.len();
        let rewrite = |Entry { key, value, revision }| {
            self.commit(Transaction::new().require(key.clone(), Expected::Revision(revision)).put(key, value))
        };
        let outcomes: Vec<_> =
            stream::iter(entries).map(rewrite).buffered(MAX_CONCURRENT_REWRITES).collect().await;
        match outcomes.into_iter().find_map(|outcome| holds(outcome).err()) {
            Some(error) => {
                warn!(%error, "cannot encrypt every Secret with the first key; keep the other keys")
            }
            None if count > 0 => info!(count, "every Secret is now encrypted with the first key"),
            None => {}
        }
    }
}

impl Store for Encrypted {
    fn commit(&self, mut transaction: Transaction) -> BoxFuture<'static, Result<Revision, CommitError>> {
        let Transaction { conditions, writes, .. } = &mut transaction;
        let expected = conditions.iter_mut().filter_map(|Condition { key, expected }| match expected {
            Expected::Value(value) if is_secret(key) => Some((&*key, value)),
            _ => None,
        });
        for (key, value) in secrets_among(writes).chain(expected) {
            *value = self.keyring.encrypt(key, value);
        }
        self.store.commit(transaction)
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        self.clone().load().boxed()
    }

    fn is_shared(&self) -> bool {
        self.store.is_shared()
    }

    fn skip_to(&self, next: Revision) {
        self.store.skip_to(next);
    }
}

/// Whether the value under this key is stored encrypted.
pub fn is_secret(key: &str) -> bool {
    key.starts_with(SECRETS) || key.starts_with(SECRET_HISTORY) || key == ENCRYPTION_CHECK
}

fn decrypt(keyring: &Keyring, key: &str, value: &mut Bytes) -> Result<(), StoreError> {
    *value = keyring.decrypt(key, value).map_err(|error| StoreError::Failed(Arc::new(error)))?;
    Ok(())
}

fn secrets_among(writes: &mut [Write]) -> impl Iterator<Item = (&Key, &mut Bytes)> {
    writes.iter_mut().filter_map(|write| match write {
        Write::Put { key, value } if is_secret(key) => Some((&*key, value)),
        _ => None,
    })
}

/// Whether a transaction's conditions held.
fn holds(outcome: Result<Revision, CommitError>) -> Result<bool, CommitError> {
    match outcome {
        Err(CommitError::Conflict { .. }) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}
