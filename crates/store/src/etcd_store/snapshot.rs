//! Reading all entries at one revision, in pages.
//!
//! etcd counts every key of a range whatever its limit, so short pages over the whole range would take
//! quadratic time. The keys therefore come first, in long pages, and bound the short ranges that bring values.

use std::{io, sync::Arc};

use bytes::Bytes;

use super::Connection;
use super::keyspace::get;
use super::members::{Failure, RetryPolicy};
use super::wire;
use crate::{Entry, Snapshot, StoreError};

const KEYS_PER_PAGE: i64 = 20_000;
/// At the largest size of a value, this stays under the 2 GiB that etcd can send.
const VALUES_PER_PAGE: usize = 400;

/// How far a snapshot or a feed has come.
pub struct Position {
    pub etcd_revision: i64,
    /// The head's version there.
    pub commits: i64,
}

pub async fn read(connection: &Connection) -> Result<(Snapshot, Position), StoreError> {
    let Connection { members, keys, epoch } = connection;
    let success = vec![get(keys.head()).into()];
    let read_head =
        wire::TxnRequest { compare: vec![keys.epoch_unchanged(epoch)], success, failure: Vec::new() };
    let mut response = members.txn(RetryPolicy::BULK, read_head).await?;
    let (head, now) = response.take_last().zip(response.header).ok_or_else(replaced)?;

    let (mut from, end) = keys.entries();
    let page = |key, range_end| wire::RangeRequest { range_end, revision: now.revision, ..get(key) };
    let mut entries = Vec::new();
    loop {
        let listing =
            wire::RangeRequest { keys_only: true, limit: KEYS_PER_PAGE, ..page(from.clone(), end.clone()) };
        let listing = members.range(RetryPolicy::BULK, listing).await?;
        for chunk in listing.kvs.chunks(VALUES_PER_PAGE) {
            let next = Bytes::from([&chunk[chunk.len() - 1].key[..], b"\0"].concat());
            let values = members.range(RetryPolicy::BULK, page(from, next.clone())).await?;
            entries.extend(values.kvs.iter().filter_map(|stored| {
                let (value, revision) =
                    (copy_out(&stored.value), epoch.to_store_revision(stored.mod_revision));
                Some(Entry { key: keys.parse_entry(&stored.key)?, value, revision })
            }));
            from = next;
        }
        if !listing.more {
            let snapshot = Snapshot { revision: epoch.to_store_revision(head.mod_revision), entries };
            return Ok((snapshot, Position { etcd_revision: now.revision, commits: head.version }));
        }
    }
}

pub fn replaced() -> StoreError {
    StoreError::Failed(Arc::new(io::Error::other("a restore has replaced its contents")))
}

/// A value that lives long must not keep alive the whole message that brought it.
pub fn copy_out(value: &[u8]) -> Bytes {
    Bytes::copy_from_slice(value)
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Compacted => Self::Compacted,
            _ => Self::Unreachable(failure.to_string()),
        }
    }
}
