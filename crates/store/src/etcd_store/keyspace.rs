//! What Flyball keeps under its prefix in etcd, and how etcd's revisions become the store's.
//!
//! | Key | Meaning |
//! |---|---|
//! | `PREFIX/data/KEY` | An entry |
//! | `PREFIX/head` | Empty, and written by every commit |
//! | `PREFIX/epoch` | `FORMAT BASE ready`, or `FORMAT BASE restoring` |
//! | `PREFIX/raft` | An index that etcd's Raft log had reached before this key was written |
//!
//! The head's revision is the store's. So the feed reaches every revision that the store reports, whatever
//! else writes to this etcd, and the head's version, which counts commits, shows that it has missed none.
//!
//! The store was at revision BASE when the epoch key was made, and counts along with etcd from there. Only
//! a restore or a renumbering rewrites that key, and every transaction requires it unchanged.

use std::fmt;

use bytes::Bytes;

use super::wire::{self, compare, operation::Request};
use crate::table::FIRST_REVISION;
use crate::{Key, Revision};

const FORMAT: &str = "1";

pub struct Keyspace {
    /// Ends in a slash.
    root: String,
    data: String,
}

/// The keys from the first up to, and without, the second.
pub type Span = (Bytes, Bytes);

impl Keyspace {
    pub fn new(prefix: &str) -> Self {
        let root = format!("{}/", prefix.trim_end_matches('/'));
        Self { data: format!("{root}data/"), root }
    }

    pub fn head(&self) -> Bytes {
        format!("{}head", self.root).into()
    }

    pub fn epoch(&self) -> Bytes {
        format!("{}epoch", self.root).into()
    }

    pub fn raft(&self) -> Bytes {
        format!("{}raft", self.root).into()
    }

    pub fn note_raft_index(&self, index: u64) -> wire::Operation {
        put(self.raft(), index.to_string().into())
    }

    pub fn entry(&self, key: &str) -> Bytes {
        format!("{}{key}", self.data).into()
    }

    pub fn parse_entry(&self, key: &[u8]) -> Option<Key> {
        Some(str::from_utf8(key).ok()?.strip_prefix(&self.data)?.into())
    }

    pub fn entries(&self) -> Span {
        under(&self.data)
    }

    pub fn everything(&self) -> Span {
        under(&self.root)
    }

    /// Starts a store unless there is one, and reads the epoch.
    pub fn create(&self, raft_index: u64) -> wire::TxnRequest {
        let epoch = put(self.epoch(), Epoch::encode(FIRST_REVISION, true));
        wire::TxnRequest {
            compare: vec![written_at(self.epoch(), 0)],
            success: vec![
                epoch,
                self.touch_head(),
                self.note_raft_index(raft_index),
                get(self.epoch()).into(),
            ],
            failure: vec![get(self.epoch()).into()],
        }
    }

    pub fn touch_head(&self) -> wire::Operation {
        put(self.head(), Bytes::new())
    }

    pub fn epoch_unchanged(&self, epoch: &Epoch) -> wire::Compare {
        written_at(self.epoch(), epoch.written)
    }
}

impl fmt::Display for Keyspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the prefix {:?} in etcd", self.root)
    }
}

/// `0` is the byte after `/`.
fn under(folder: &str) -> Span {
    (folder.to_owned().into(), format!("{}0", folder.trim_end_matches('/')).into())
}

#[derive(Clone, Copy)]
pub struct Epoch {
    pub base: Revision,
    pub is_complete: bool,
    /// The revisions of etcd that made the key and that last wrote it.
    made: i64,
    pub written: i64,
}

impl Epoch {
    pub fn encode(base: Revision, is_complete: bool) -> Bytes {
        format!("{FORMAT} {base} {}", if is_complete { "ready" } else { "restoring" }).into()
    }

    pub fn decode(stored: &wire::KeyValue) -> Option<Self> {
        let words: Vec<_> = str::from_utf8(&stored.value).ok()?.split(' ').collect();
        let [FORMAT, base, state] = words[..] else { return None };
        let (made, written) = (stored.create_revision, stored.mod_revision);
        Some(Self { base: base.parse().ok()?, is_complete: state == "ready", made, written })
    }

    pub fn to_store_revision(self, etcd_revision: i64) -> Revision {
        self.base.saturating_add_signed(etcd_revision - self.made)
    }

    /// A revision from before the store began becomes -1, at which nothing was written; 0 would mean absent.
    pub fn to_etcd_revision(self, revision: Revision) -> i64 {
        let since = revision.checked_sub(self.base).and_then(|since| i64::try_from(since).ok());
        since.and_then(|since| since.checked_add(self.made)).unwrap_or(-1)
    }
}

pub fn get(key: Bytes) -> wire::RangeRequest {
    wire::RangeRequest { key, ..Default::default() }
}

pub fn put(key: Bytes, value: Bytes) -> wire::Operation {
    wire::Operation { request: Some(Request::Put(wire::PutRequest { key, value })) }
}

/// With an empty end, the span is its first key alone.
pub fn delete((key, range_end): Span) -> wire::Operation {
    wire::Operation { request: Some(Request::Delete(wire::DeleteRangeRequest { key, range_end })) }
}

/// An absent key counts as written at 0.
pub fn written_at(key: Bytes, revision: i64) -> wire::Compare {
    let operand = Some(compare::Operand::ModRevision(revision));
    wire::Compare {
        relation: compare::Relation::Equal.into(),
        target: compare::Target::Mod.into(),
        key,
        operand,
    }
}

impl From<wire::RangeRequest> for wire::Operation {
    fn from(range: wire::RangeRequest) -> Self {
        Self { request: Some(Request::Range(range)) }
    }
}

impl wire::TxnResponse {
    /// Removes the last reply, and returns the key that it found, if any.
    pub fn take_last(&mut self) -> Option<wire::KeyValue> {
        self.replies.pop()?.range?.kvs.pop()
    }
}
