//! Turning a finished draft into one transaction, with the conditions that must hold as it commits.
//!
//! A dry run and a write that changes nothing still put their conditions to the store, so they too are
//! fenced, and their answer is true at the revision that they report.

use std::sync::Arc;

use bytes::Bytes;
use flyball_api::{ApiError, ErrorCause, ErrorReason, Revision};
use flyball_store::{Condition, Expected, Transaction};
use serde_json::Value;

use super::{Draft, Write};
use crate::commit::{OptionalWrite, Outcome, require_live, unchanged};
use crate::{Answer, Detail, Effect, Object, Operation, Served, Stored, Target, User, Written, layout};

/// The most that an object may take in the store, its `managedFields` included.
const MAX_OBJECT_BYTES: usize = 3 << 20;

/// Sees each change just before it is committed, and may add a record of it to the transaction.
pub trait Recorder: Send + Sync {
    fn record(&self, change: &Change) -> Option<Box<dyn OptionalWrite>>;
}

/// A write that is no dry run, and that does change its object.
pub struct Change<'a> {
    pub user: &'a User,
    pub field_manager: &'a str,
    pub served: &'a Served,
    pub target: &'a Target,
    pub operation: Operation,
    /// Nothing, for a create.
    pub before: Option<&'a Stored>,
    /// The object's new bytes, or its last ones if the write removes it.
    pub after: &'a [u8],
}

/// What a commit does to the object.
enum Disposition {
    Keep(Object),
    Store(Bytes),
    Remove(Object),
}

impl Write {
    /// `live` is the object that the draft builds on, if any. Returns nothing after a lost race.
    pub(super) async fn commit(
        &self,
        draft: Draft,
        live: Option<(Object, Value)>,
    ) -> Result<Option<Written>, ApiError> {
        let Draft { operation, object, removes, warnings, transaction, reservations: _reservations } = draft;
        let (live, old) = live.unzip();
        let disposition = match (&live, old) {
            (Some(live), _) if removes && operation == Operation::Delete => Disposition::Remove(live.clone()),
            // Whoever removes the last finalizer expects to see it gone in the answer.
            (Some(live), _) if removes => {
                Disposition::Remove(self.decode(self.encode(object, Some(live)).await?, live.revision())?)
            }
            (Some(live), Some(old)) if self.changes_nothing(live, &old, &object) => {
                Disposition::Keep(live.clone())
            }
            _ => {
                let bytes = self.encode(object, live.as_ref()).await?;
                Disposition::Store(check_size(bytes, operation, live.as_ref())?)
            }
        };
        let transaction = self.complete_transaction(transaction, operation, live.as_ref(), &disposition)?;
        let record = self.record(operation, live.as_ref(), &disposition);
        let Outcome { revision, failed_condition } =
            self.writer.committer.commit_with(transaction, record).await?;
        match (failed_condition, &self.options.term) {
            (None, _) => {}
            (Some(0), Some(term)) => {
                let message = format_args!("term {} of the lease {} is over", term.revision, term.lease);
                return Err(ApiError::new(ErrorReason::Deposed, message));
            }
            (Some(_), _) => return Ok(None),
        }
        let shown = if self.options.dry_run {
            live.map(|live| live.revision()).unwrap_or_default()
        } else {
            revision
        };
        let (effect, answer) = self.answer(disposition, operation, shown).await?;
        Ok(Some(Written { revision, effect, answer, warnings }))
    }

    /// Adds the write's conditions, and the object itself, to what admission has asked for.
    fn complete_transaction(
        &self,
        admitted: Transaction,
        operation: Operation,
        live: Option<&Object>,
        disposition: &Disposition,
    ) -> Result<Transaction, ApiError> {
        let key = layout::object(self.served.storage(), &self.target.key);
        let mut transaction = admitted.require(key.clone(), unchanged(live.map(Object::revision)));
        self.require_owner(&mut transaction)?;
        if let Some(term) = &self.options.term {
            // The store reports the first condition that fails, and a deposed leader must learn of this one.
            let expected = Expected::Revision(term.revision.0);
            transaction.conditions.insert(0, Condition { key: layout::term(&term.lease), expected });
        }
        transaction = match disposition {
            Disposition::Keep(_) => Transaction { writes: Vec::new(), ..transaction },
            Disposition::Store(bytes) => transaction.put(key, bytes.clone()),
            Disposition::Remove(_) => transaction.delete(key),
        };
        transaction.writes.extend(self.extra_writes.iter().cloned());
        if let Some(live) = live.filter(|live| operation == Operation::Delete && !live.is_deleting()) {
            transaction = transaction.delete(layout::live(live.uid()));
        }
        if self.options.dry_run {
            transaction.writes.clear();
        }
        Ok(transaction)
    }

    fn require_owner(&self, transaction: &mut Transaction) -> Result<(), ApiError> {
        let Some(owner) = &self.options.live_owner else { return Ok(()) };
        let found = self.cache().get(&owner.resource, &owner.key);
        let Some(found) = found.filter(|found| *found.uid() == owner.uid && !found.is_deleting()) else {
            let why = format_args!("its owner, {} {}, is gone or being deleted", owner.resource, owner.key);
            return Err(self.conflict(why).with_cause(ErrorCause::OwnerGone));
        };
        require_live(self.cache(), &found, transaction);
        Ok(())
    }

    fn record(
        &self,
        operation: Operation,
        live: Option<&Object>,
        disposition: &Disposition,
    ) -> Option<Box<dyn OptionalWrite>> {
        let after: &[u8] = match disposition {
            _ if self.options.dry_run => return None,
            Disposition::Keep(_) => return None,
            Disposition::Store(bytes) => bytes,
            Disposition::Remove(last) => last.stored().bytes(),
        };
        self.recorder.as_ref().unwrap_or(&self.writer.recorder).record(&Change {
            user: &self.user,
            field_manager: &self.options.field_manager,
            served: &self.served,
            target: &self.target,
            operation,
            before: live.map(|it| &**it.stored()),
            after,
        })
    }

    /// Rewriting an object as it is still moves it to the version in which its kind is stored now.
    fn changes_nothing(&self, live: &Object, old: &Value, new: &Value) -> bool {
        live.stored().api_version == self.served.storage_version() && flyball_schema::is_unchanged(old, new)
    }

    async fn encode(&self, object: Value, live: Option<&Object>) -> Result<Bytes, ApiError> {
        let object = self.writer.converter.to_storage(object, &self.served).await?;
        let (version, now) = (self.served.storage_version(), self.writer.clock.now());
        Ok(match live.filter(|_| !self.intent.is_edit()) {
            Some(live) => live.stored().encode_successor(&object, version, now),
            None => Stored::encode(&object, version, now),
        })
    }

    async fn answer(
        &self,
        disposition: Disposition,
        operation: Operation,
        revision: Revision,
    ) -> Result<(Effect, Answer), ApiError> {
        let (effect, mut object) = match disposition {
            Disposition::Keep(object) => (Effect::Updated, object),
            Disposition::Remove(object) => (Effect::Removed, object.at(revision)),
            Disposition::Store(bytes) => {
                let effect = if operation == Operation::Create { Effect::Created } else { Effect::Updated };
                (effect, self.stored_as(bytes, revision)?)
            }
        };
        // The commit stands even if the conversion webhook has failed since, so this must not read as a refusal.
        let unconverted =
            |error| ApiError::new(ErrorReason::Timeout, format_args!("the write is done, but {error}"));
        self.writer.converter.to_served([&mut object]).await.map_err(unconverted)?;
        Ok(match self.served.projection(&self.target.subresource) {
            Some(projection) => (effect, Answer::Document(projection.read(&object.to_value(Detail::Full)))),
            None => (effect, Answer::Object(object)),
        })
    }

    /// The cache has decoded these bytes already, unless this is a dry run or another server has moved on.
    fn stored_as(&self, bytes: Bytes, revision: Revision) -> Result<Object, ApiError> {
        let (key, cache) = (&self.target.key, self.cache());
        let cached = cache.get_as(&self.served, key).filter(|cached| cached.revision() == revision);
        if let Some(cached) = cached.filter(|_| !self.options.dry_run) {
            return Ok(cached);
        }
        self.decode(bytes, revision)
    }

    fn decode(&self, bytes: Bytes, revision: Revision) -> Result<Object, ApiError> {
        let stored = Stored::decode(self.served.storage(), self.target.key.clone(), bytes, revision);
        Ok(Object::new(self.served.clone(), Arc::new(stored.map_err(ApiError::internal)?)))
    }
}

/// An object at the limit can still be marked for deletion, and then shrink.
fn check_size(bytes: Bytes, operation: Operation, live: Option<&Object>) -> Result<Bytes, ApiError> {
    let size = bytes.len();
    if size <= MAX_OBJECT_BYTES.max(live.map_or(0, Object::size)) || operation == Operation::Delete {
        return Ok(bytes);
    }
    let message = format_args!("the object would take {size} bytes, and the limit is {MAX_OBJECT_BYTES}");
    Err(ApiError::new(ErrorReason::RequestEntityTooLarge, message))
}
