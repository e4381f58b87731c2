//! A transaction in etcd's terms, and etcd's answer in the store's.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;

use super::Connection;
use super::keyspace::{delete, get, put, written_at};
use super::members::{Failure, RetryPolicy};
use super::wire::{self, compare, operation::Request};
use crate::{CommitError, Condition, Expected, Revision, StoreError, Transaction, Write};

pub struct Committer {
    connection: Arc<Connection>,
    /// etcd's word that it is full leaves a write's outcome open. After one, its alarm is asked first.
    was_full: AtomicBool,
}

impl Committer {
    pub fn new(connection: Arc<Connection>) -> Self {
        Self { connection, was_full: AtomicBool::new(false) }
    }

    pub async fn commit(&self, transaction: Transaction) -> Result<Revision, CommitError> {
        let Transaction { conditions, writes, .. } = transaction.normalized()?;
        if writes.iter().any(|write| write.value().is_some()) {
            self.check_quota().await?;
        }
        let is_read = writes.is_empty();
        let policy = if is_read { RetryPolicy::READ } else { RetryPolicy::WRITE };
        match self.connection.members.txn(policy, self.request(&conditions, writes)).await {
            Ok(response) => self.outcome(&conditions, response),
            Err(failure @ Failure::OverLimit(_)) => Err(CommitError::Refused(failure.to_string())),
            Err(failure) if is_read || matches!(failure, Failure::Rejected(_)) => Err(unavailable(failure)),
            Err(failure) => {
                self.was_full.fetch_or(matches!(failure, Failure::Full), Relaxed);
                Err(CommitError::OutcomeUnknown(StoreError::Failed(Arc::new(failure))))
            }
        }
    }

    async fn check_quota(&self) -> Result<(), CommitError> {
        if self.was_full.load(Relaxed) {
            if self.connection.members.is_full().await.map_err(unavailable)? {
                return Err(CommitError::OverQuota(Failure::Full.to_string()));
            }
            self.was_full.store(false, Relaxed);
        }
        Ok(())
    }

    /// Either branch ends by reading the head. A refusal also reads what it takes to tell which condition failed.
    fn request(&self, conditions: &[Condition], writes: Vec<Write>) -> wire::TxnRequest {
        let Connection { keys, epoch, .. } = &*self.connection;
        let look_up = |Condition { key, expected }: &Condition| wire::RangeRequest {
            keys_only: !matches!(expected, Expected::Value(_)),
            ..get(keys.entry(key))
        };
        let reads = conditions.iter().map(look_up).chain([get(keys.epoch()), get(keys.head())]);
        wire::TxnRequest {
            compare: conditions
                .iter()
                .map(|it| self.comparison(it))
                .chain([keys.epoch_unchanged(epoch)])
                .collect(),
            success: self.operations(writes).into_iter().chain([get(keys.head()).into()]).collect(),
            failure: reads.map(Into::into).collect(),
        }
    }

    fn comparison(&self, condition: &Condition) -> wire::Compare {
        let key = self.connection.keys.entry(&condition.key);
        match &condition.expected {
            Expected::Absent => written_at(key, 0),
            Expected::Present => {
                wire::Compare { relation: compare::Relation::Greater.into(), ..written_at(key, 0) }
            }
            Expected::Revision(revision) => {
                written_at(key, self.connection.epoch.to_etcd_revision(*revision))
            }
            Expected::Value(value) => wire::Compare {
                target: compare::Target::Value.into(),
                operand: Some(compare::Operand::Value(value.clone())),
                ..written_at(key, 0)
            },
        }
    }

    fn operations(&self, writes: Vec<Write>) -> Vec<wire::Operation> {
        let keys = &self.connection.keys;
        let operation = |write: &Write| match write {
            Write::Put { key, value } => put(keys.entry(key), value.clone()),
            Write::Delete { key } => delete((keys.entry(key), Bytes::new())),
        };
        let all = writes.iter().map(operation).chain([keys.touch_head()]).collect();
        if writes.is_empty() {
            Vec::new()
        } else if writes.iter().any(|write| write.value().is_some()) {
            all
        } else {
            // Deleting only what is absent takes no revision.
            let compare = writes.iter().map(|write| written_at(keys.entry(write.key()), 0)).collect();
            let unless_absent = wire::TxnRequest { compare, success: Vec::new(), failure: all };
            vec![wire::Operation { request: Some(Request::Txn(unless_absent)) }]
        }
    }

    fn outcome(
        &self,
        conditions: &[Condition],
        mut response: wire::TxnResponse,
    ) -> Result<Revision, CommitError> {
        let epoch = &self.connection.epoch;
        let revision = epoch.to_store_revision(response.take_last().ok_or(CommitError::Closed)?.mod_revision);
        if response.succeeded {
            return Ok(revision);
        }
        if response.take_last().is_none_or(|stored| stored.mod_revision != epoch.written) {
            return Err(CommitError::Closed);
        }
        let fails = |(condition, reply): (&Condition, wire::Reply)| {
            let stored = reply.range.and_then(|mut range| range.kvs.pop());
            !condition
                .expected
                .is_met_by(stored.as_ref().map(|it| (&it.value, epoch.to_store_revision(it.mod_revision))))
        };
        let condition = conditions.iter().zip(response.replies).position(fails).ok_or(CommitError::Closed)?;
        Err(CommitError::Conflict { condition, key: conditions[condition].key.clone(), revision })
    }
}

fn unavailable(failure: Failure) -> CommitError {
    CommitError::Unavailable(failure.to_string())
}
