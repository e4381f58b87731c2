//! Noticing that etcd was put back to an earlier state, and raising the store's revisions past the lost ones.
//!
//! Either of two things shows it. The store may be behind a revision that its API server has served. Or
//! `etcdutl snapshot restore` has begun a new Raft log: every revision takes at least one entry of that log, so
//! in one unbroken log the index gains at least as much as the revision does.

use tracing::warn;

use super::keyspace::{Epoch, get, put};
use super::members::{Failure, RetryPolicy};
use super::{Connection, wire};
use crate::Renumbering;

/// Of several API servers that try this at once, one succeeds, and the others take up what it has left.
pub async fn if_put_back(
    Connection { members, keys, epoch }: &mut Connection,
    status: &wire::StatusResponse,
    Renumbering { served, next }: Renumbering,
) -> Result<(), Failure> {
    let success = vec![get(keys.head()).into(), get(keys.raft()).into()];
    let mut found =
        members.txn(RetryPolicy::START, wire::TxnRequest { success, ..Default::default() }).await?;
    let (noted, head) = (found.take_last(), found.take_last().unwrap_or_default());
    let revision = epoch.to_store_revision(head.mod_revision);
    let note = keys.note_raft_index(status.raft_index);

    if revision < served || noted.as_ref().is_some_and(|noted| has_new_raft_log(status, noted)) {
        warn!("the store was put back to an earlier state; every client will list again");
        let renumbered = put(keys.epoch(), Epoch::encode(next(revision.max(served)), true));
        let renumber = wire::TxnRequest {
            compare: vec![keys.epoch_unchanged(epoch)],
            success: vec![renumbered, keys.touch_head(), note, get(keys.epoch()).into()],
            failure: vec![get(keys.epoch()).into()],
        };
        let stored = members.txn(RetryPolicy::START, renumber).await?.take_last();
        *epoch = stored.as_ref().and_then(Epoch::decode).unwrap_or(*epoch);
    } else if noted.is_none() {
        let note = wire::TxnRequest { success: vec![note], ..Default::default() };
        // An etcd that is full must still be opened, so that somebody can delete from it.
        if let Err(failure) = members.txn(RetryPolicy::WRITE, note).await {
            warn!(%failure, "cannot note etcd's Raft index");
        }
    }
    Ok(())
}

/// The member that gave `status` may be behind the write of `noted`, and then it shows nothing.
fn has_new_raft_log(status: &wire::StatusResponse, noted: &wire::KeyValue) -> bool {
    let index = str::from_utf8(&noted.value).ok().and_then(|text| text.parse::<u64>().ok());
    let revisions =
        status.header.as_ref().and_then(|now| u64::try_from(now.revision - noted.mod_revision).ok());
    index.zip(revisions).is_some_and(|(index, revisions)| status.raft_index < index + revisions)
}
