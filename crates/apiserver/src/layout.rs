//! The keys under which the API server keeps its state. They are part of the data folder's format.
//!
//! | Key | Value |
//! |---|---|
//! | `objects/RESOURCE/NAMESPACE/NAME` | An object; the namespace of a cluster-wide one is empty |
//! | `terms/NAMESPACE/LEASE` | The granting server and the holder, as JSON. The term is the key's revision |
//! | `live/UID` | Nothing. The key goes when its object is deleted or marked for deletion |
//! | `claims/POOL/ITEM` | The name of the object that holds an address, a port or a name of a custom kind |
//! | `ledgers/NAMESPACE` | The quota lock: which run of which server charges the namespace's quotas. Emptied when one changes |
//! | `history/RESOURCE/NAMESPACE/NAME/ID` | The record of one change to an object. That of a Secret is encrypted |
//! | `history-age` | For how long API servers have run since each of some revisions, as JSON |
//! | `revoked/KIND/NAME` | The latest revocation of a user, a node or a join token, as JSON |
//! | `issued/KIND/NAME/SOURCE` | That one was given credentials, as JSON |
//! | `sponsors/NAME` | The credentials of those who made and approved a CertificateSigningRequest, as JSON |
//! | `encryption` | Nothing, encrypted as Secrets are. It shows that the cluster has a key, and which |
//!
//! Only objects are visible to clients. Keys with other prefixes are kept and otherwise ignored.

use std::{fmt, num::ParseIntError, str::FromStr};

use flyball_api::{ObjectKey, ResourceId, Uid};
use flyball_store::Key;
use serde::{Deserialize, Serialize};

pub const ALLOCATIONS: &str = "claims/";
pub const ENCRYPTION_CHECK: &str = "encryption";
pub const HISTORY: &str = "history/";
pub const HISTORY_AGE: &str = "history-age";
pub const ISSUED: &str = "issued/";
pub const REVOCATIONS: &str = "revoked/";
pub const SECRET_HISTORY: &str = "history/secrets/";
pub const SECRETS: &str = "objects/secrets/";
pub const TERMS: &str = "terms/";

/// The number of a recorded change. People type these, so they count changes and do not skip as revisions do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ChangeId(pub u64);

impl fmt::Display for ChangeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for ChangeId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl From<ChangeId> for String {
    fn from(id: ChangeId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for ChangeId {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

pub fn object(resource: &ResourceId, key: &ObjectKey) -> Key {
    ["objects/", resource.as_str(), "/", &key.namespace, "/", &key.name].concat().into()
}

pub fn parse_object(key: &str) -> Option<(ResourceId, ObjectKey)> {
    let (resource, rest) = key.strip_prefix("objects/")?.split_once('/')?;
    Some((resource.into(), parse_name(rest)?))
}

pub fn record(resource: &ResourceId, key: &ObjectKey, id: ChangeId) -> Key {
    format!("{}{id}", records_of(resource, key)).into()
}

pub fn records_of(resource: &ResourceId, key: &ObjectKey) -> String {
    format!("{HISTORY}{resource}/{}/{}/", key.namespace, key.name)
}

pub fn records_of_resource(resource: &ResourceId) -> String {
    format!("{HISTORY}{resource}/")
}

pub fn parse_record(key: &str) -> Option<(ResourceId, ObjectKey)> {
    let (resource, rest) = key.strip_prefix(HISTORY)?.split_once('/')?;
    Some((resource.into(), parse_name(rest.rsplit_once('/')?.0)?))
}

pub fn parse_record_id(key: &str) -> Option<ChangeId> {
    key.strip_prefix(HISTORY)?.rsplit_once('/')?.1.parse().ok()
}

pub fn term(lease: &ObjectKey) -> Key {
    format!("{TERMS}{}/{}", lease.namespace, lease.name).into()
}

pub fn parse_term(key: &str) -> Option<ObjectKey> {
    parse_name(key.strip_prefix(TERMS)?)
}

pub fn live(uid: &Uid) -> Key {
    format!("live/{uid}").into()
}

pub fn quota_lock(namespace: &str) -> Key {
    format!("ledgers/{namespace}").into()
}

pub fn allocation(pool: &str, item: impl fmt::Display) -> Key {
    format!("{ALLOCATIONS}{pool}/{item}").into()
}

/// `subject` is `KIND/NAME`, here and in [`issued`].
pub fn revocation(subject: &str) -> String {
    format!("{REVOCATIONS}{subject}")
}

pub fn issued(subject: &str, source: &str) -> String {
    format!("{ISSUED}{subject}/{source}")
}

pub fn sponsors(request: &str) -> Key {
    format!("sponsors/{request}").into()
}

fn parse_name(text: &str) -> Option<ObjectKey> {
    text.split_once('/').map(|(namespace, name)| ObjectKey::new(namespace, name))
}
