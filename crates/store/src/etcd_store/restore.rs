//! Replacing all that a prefix holds. The epoch says `restoring` from the first transaction to the last.

use std::iter;

use super::keyspace::{Epoch, Keyspace, delete, get, put, written_at};
use super::members::{Failure, Members, RetryPolicy};
use super::{Connection, EtcdConfig, connect, wire};
use crate::{CommitError, Existing, Image, RestoreError, Revision};

/// Within etcd's default limits, of 128 operations and 1.5 MiB.
const MAX_TXN_ENTRIES: usize = 100;
const MAX_TXN_BYTES: usize = 1 << 20;

pub async fn restore(
    config: &EtcdConfig,
    image: Image,
    existing: Existing,
) -> Result<Revision, RestoreError> {
    let (Connection { members, keys, epoch }, _) = connect(config).await?;
    let mut guard = Vec::new();
    if epoch.is_complete && existing == Existing::Refuse {
        let (key, range_end) = keys.entries();
        let any = wire::RangeRequest { range_end, limit: 1, keys_only: true, ..get(key) };
        let (success, none) = (vec![any.into(), get(keys.head()).into()], wire::TxnRequest::default());
        let mut seen = members.txn(RetryPolicy::BULK, wire::TxnRequest { success, ..none }).await?;
        let head = seen.take_last().unwrap_or_default();
        if seen.take_last().is_some() {
            return Err(RestoreError::Occupied { place: keys.to_string() });
        }
        // An API server may be starting on it at this moment.
        guard.push(written_at(keys.head(), head.mod_revision));
    }

    let base = epoch.base.max(image.beyond + 1);
    let mut restore = Restore { members, keys, epoch };
    let begin = put(restore.keys.epoch(), Epoch::encode(base, false));
    restore.step(RetryPolicy::WRITE, guard, vec![begin, delete(restore.keys.entries())]).await?;

    let mut entries = image.entries.into_iter().peekable();
    while entries.peek().is_some() {
        let mut bytes = 0;
        let fitting = iter::from_fn(|| {
            entries.next_if(|(key, value)| {
                let is_first = bytes == 0;
                bytes += key.len() + value.len();
                is_first || bytes <= MAX_TXN_BYTES
            })
        });
        let puts = fitting.take(MAX_TXN_ENTRIES).map(|(key, value)| put(restore.keys.entry(&key), value));
        let puts = puts.collect();
        restore.step(RetryPolicy::BULK, Vec::new(), puts).await?;
    }

    let finish = vec![put(restore.keys.epoch(), Epoch::encode(base, true)), restore.keys.touch_head()];
    restore.step(RetryPolicy::WRITE, Vec::new(), finish).await?;
    Ok(restore.epoch.to_store_revision(restore.epoch.written))
}

struct Restore {
    members: Members,
    keys: Keyspace,
    /// As the last step left it.
    epoch: Epoch,
}

impl Restore {
    async fn step(
        &mut self,
        policy: RetryPolicy,
        mut compare: Vec<wire::Compare>,
        mut success: Vec<wire::Operation>,
    ) -> Result<(), RestoreError> {
        compare.push(self.keys.epoch_unchanged(&self.epoch));
        success.push(get(self.keys.epoch()).into());
        let mut response =
            self.members.txn(policy, wire::TxnRequest { compare, success, failure: Vec::new() }).await?;
        let conflict =
            || CommitError::Unavailable("another restore or an API server is writing there".into());
        self.epoch = response.take_last().as_ref().and_then(Epoch::decode).ok_or_else(conflict)?;
        Ok(())
    }
}

impl From<Failure> for RestoreError {
    fn from(failure: Failure) -> Self {
        Self::Write(match failure {
            Failure::OverLimit(_) => CommitError::Refused(failure.to_string()),
            _ => CommitError::Unavailable(failure.to_string()),
        })
    }
}
