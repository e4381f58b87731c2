//! The keys under which the API server keeps its state. They are part of the data folder's format.
//!
//! | Key | Value |
//! |---|---|
//! | `objects/RESOURCE/NAMESPACE/NAME` | An object; the namespace of a cluster-wide one is empty |
//! | `terms/NAMESPACE/LEASE` | The granting server and the holder, as JSON. The term is the key's revision |
//! | `live/UID` | Nothing. The key goes when its object is deleted or marked for deletion |
//! | `claims/POOL/ITEM` | The name of the object that holds an address, a port or a name of a custom kind |
//! | `ledgers/NAMESPACE` | Which run of which server charges the namespace's quotas. Emptied when one changes |
//! | `history/RESOURCE/NAMESPACE/NAME/ID` | The record of one change to an object. That of a Secret is encrypted |
//! | `history-age` | For how long API servers have run since each of some revisions, as JSON |
//! | `revoked/KIND/NAME` | The latest revocation of a user, a node or a join token, as JSON |
//! | `issued/KIND/NAME/SOURCE` | That one was given credentials, as JSON |
//! | `encryption` | Nothing, encrypted as Secrets are. It shows that the cluster has a key, and which |
//!
//! Only objects are visible to clients. Keys with other prefixes are kept and otherwise ignored.

use std::fmt::Display;

use flyball_api::{ObjectKey, ResourceId, Revision, Uid};
use flyball_store::Key;

use crate::revocation::Subject;

pub const CLAIMS: &str = "claims/";
pub const ENCRYPTION_PROOF: &str = "encryption";
pub const HISTORY: &str = "history/";
pub const HISTORY_AGE: &str = "history-age";
pub const ISSUED: &str = "issued/";
pub const REVOCATIONS: &str = "revoked/";
pub const SECRET_HISTORY: &str = "history/secrets/";
pub const SECRETS: &str = "objects/secrets/";
pub const TERMS: &str = "terms/";

pub fn object(resource: &ResourceId, key: &ObjectKey) -> Key {
    ["objects/", resource.as_str(), "/", &key.namespace, "/", &key.name].concat().into()
}

pub fn parse_object(key: &str) -> Option<(ResourceId, ObjectKey)> {
    let (resource, rest) = key.strip_prefix("objects/")?.split_once('/')?;
    Some((resource.into(), parse_name(rest)?))
}

pub fn record(resource: &ResourceId, key: &ObjectKey, id: Revision) -> Key {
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

pub fn parse_record_id(key: &str) -> Option<Revision> {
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

pub fn ledger(namespace: &str) -> Key {
    format!("ledgers/{namespace}").into()
}

pub fn claim(pool: &str, item: impl Display) -> Key {
    format!("{CLAIMS}{pool}/{item}").into()
}

pub fn revocation(subject: &Subject) -> String {
    format!("{REVOCATIONS}{}", subject.path())
}

pub fn issued(subject: &Subject, source: &str) -> String {
    format!("{ISSUED}{}/{source}", subject.path())
}

fn parse_name(text: &str) -> Option<ObjectKey> {
    text.split_once('/').map(|(namespace, name)| ObjectKey::new(namespace, name))
}
