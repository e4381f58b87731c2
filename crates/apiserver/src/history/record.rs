//! A record as the store holds it, which is part of the data folder's format.
//!
//! ```text
//! {"second":1798200000,"action":"Updated","user":"ann",...}     the header, on one line
//! 1 1798100000 apps/v1 ...      unless the change is a creation: the stored bytes that it replaced
//! NUL, and a delta              for an update: what it made of them
//! ```
//!
//! An update holds both states, since the daemons write between one record and the next.

use bytes::Bytes;
use flyball_api::{ObjectKey, ResourceId, Revision, Uid};
use flyball_store::Key;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::contents::{ContentCounts, owners_of};
use super::delta;
use crate::{Cache, ChangeId, Stored, Target, cache::Hidden, layout};

/// JSON text never holds this byte.
const DIVIDER: u8 = 0;
/// About what the store and the cache spend on an entry, besides its key and its value.
const ENTRY_OVERHEAD_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeType {
    Created,
    Updated,
    /// Removed, or marked for deletion.
    Deleted,
    Evicted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    /// Unix time.
    pub second: i64,
    pub action: ChangeType,
    pub user: SmolStr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub impersonator: Option<SmolStr>,
    /// Who asked for the ServiceAccount token that the caller used, unless a node did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_requester: Option<SmolStr>,
    pub manager: SmolStr,
    #[serde(default, skip_serializing_if = "SmolStr::is_empty")]
    pub subresource: SmolStr,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_daemon: bool,
    /// The id of the change that this one reverted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undoes: Option<ChangeId>,
    /// Tells the object's namespace from later ones of the same name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_uid: Option<Uid>,
    /// Of a deleted object, so that deletions can be told to follow from each other without their states.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<Uid>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owners: Vec<Uid>,
    /// Of a deleted namespace or definition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contents: Option<ContentCounts>,
}

/// A record whose value has yet to be read.
#[derive(Clone)]
pub struct Entry {
    pub id: ChangeId,
    pub key: Key,
    pub value: Bytes,
    /// That of the commit that wrote it.
    pub revision: Revision,
    pub arrived: Instant,
    /// The time to show in place of the header's.
    pub second: Option<i64>,
}

/// One change to one object.
#[derive(Clone)]
pub struct Record {
    pub id: ChangeId,
    pub target: Target,
    pub header: Header,
    states: Bytes,
}

pub fn encode(header: &Header, before: Option<&[u8]>, after: Option<&[u8]>) -> Bytes {
    let mut value = serde_json::to_vec(header).expect("a header is plain data");
    value.push(b'\n');
    if let Some(before) = before {
        value.extend_from_slice(before);
        if let Some(after) = after {
            value.push(DIVIDER);
            delta::write(before, after, &mut value);
        }
    }
    value.into_boxed_slice().into()
}

/// Nothing, if the record is no more than that already.
pub fn header_alone(value: &[u8]) -> Option<Bytes> {
    Some(header_line(value)).filter(|line| line.len() < value.len()).map(Bytes::copy_from_slice)
}

/// What a record counts towards the limit.
pub fn size(key: &str, value: &[u8]) -> usize {
    ENTRY_OVERHEAD_BYTES + key.len() + value.len()
}

fn header_line(value: &[u8]) -> &[u8] {
    value.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default()
}

impl Entry {
    /// The latest first.
    pub fn all(cache: &Cache) -> Vec<Self> {
        let found = cache.hidden_under(layout::HISTORY).into_iter();
        let mut entries: Vec<_> = found
            .filter_map(|(key, Hidden { value, revision, arrived })| {
                Some(Self { id: layout::parse_record_id(&key)?, key, value, revision, arrived, second: None })
            })
            .collect();
        entries.sort_unstable_by(|a, b| b.position().cmp(&a.position()));
        entries
    }

    /// Its place in the order of all records.
    pub fn position(&self) -> (ChangeId, &str) {
        (self.id, &*self.key)
    }

    /// The part of the key that all records of one object share.
    pub fn object(&self) -> &str {
        self.key.trim_end_matches(|c: char| c.is_ascii_digit())
    }

    pub fn header(&self) -> Option<Header> {
        let header: Header = serde_json::from_slice(header_line(&self.value)).ok()?;
        Some(Header { second: self.second.unwrap_or(header.second), ..header })
    }

    /// The time in its header, which begins with that.
    pub fn stated_second(&self) -> Option<i64> {
        let digits = self.value.strip_prefix(br#"{"second":"#)?.split(|&byte| byte == b',').next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    }

    /// Nothing, if it is damaged.
    pub fn read(&self) -> Option<Record> {
        let (resource, key): (ResourceId, ObjectKey) = layout::parse_record(&self.key)?;
        let states = self.value.slice(header_line(&self.value).len()..);
        Some(Record { id: self.id, target: Target::new(resource, key), header: self.header()?, states })
    }
}

impl Record {
    pub fn is_deletion(&self) -> bool {
        matches!(self.header.action, ChangeType::Deleted | ChangeType::Evicted)
    }

    /// The uid of a deleted object, and those of its owners.
    pub fn identity(&self) -> Option<(Uid, Vec<Uid>)> {
        let stated = self.header.uid.clone().map(|uid| (uid, self.header.owners.clone()));
        stated.or_else(|| self.before().map(|deleted| (deleted.uid.clone(), owners_of(&deleted))))
    }

    /// Whether the object was already marked for deletion, as when a finalizer is removed.
    pub fn is_part_of_a_deletion(&self) -> bool {
        self.before().is_some_and(|before| before.is_deleting)
    }

    /// The object as the change found it, unless there was none or it was too large to keep.
    pub fn before(&self) -> Option<Stored> {
        self.decode(self.states.slice(..self.divider().unwrap_or(self.states.len())))
    }

    /// The object as an update left it.
    pub fn after(&self) -> Option<Stored> {
        let divider = self.divider()?;
        self.decode(delta::apply(&self.states[..divider], &self.states[divider + 1..])?.into())
    }

    fn divider(&self) -> Option<usize> {
        self.states.iter().position(|&byte| byte == DIVIDER)
    }

    fn decode(&self, bytes: Bytes) -> Option<Stored> {
        Stored::decode(&self.target.resource, self.target.key.clone(), bytes, Revision::ZERO).ok()
    }
}
