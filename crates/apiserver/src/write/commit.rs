//! Turning a finished draft into one transaction, with the guards that must hold as it commits.
//!
//! A dry run and a write that changes nothing still put their conditions to the store, so they too are
//! fenced, and their answer is true at the revision that they report.

use std::sync::{Arc, atomic::Ordering};
use std::time::Duration;

use bytes::Bytes;
use flyball_api::{ApiError, ErrorCause, ErrorReason, Revision};
use flyball_store::{CommitError, Condition, Expected, Transaction};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Draft, Intent, Write, scale};
use crate::object::Stored;
use crate::{Answer, Api, Cache, Detail, Effect, Object, Operation, Written, history, layout, telemetry};

/// The most that an object may take in the store, its `managedFields` included.
const MAX_OBJECT_BYTES: usize = 3 << 20;
/// How long a commit waits for the cache to show it, which takes that long only if the feed is cut off.
const FEED_PATIENCE: Duration = Duration::from_secs(30);

/// Makes a commit depend on `object` still existing, unmarked for deletion, as the cache shows it now.
///
/// The condition is on a key that only the object's deletion disturbs, so its other changes cause no
/// retries and the writes that share a guard do not wait for each other. Few objects ever guard anything,
/// so the first write that needs the key makes it.
pub fn require_live(cache: &Cache, object: &Object, transaction: &mut Transaction) {
    let (key, open) = (layout::live(object.uid()), std::mem::take(transaction));
    *transaction = if cache.hidden(&key).is_some() {
        open.require(key, Expected::Present)
    } else {
        let unchanged = Expected::Revision(object.revision().0);
        open.require(layout::object(object.served().storage(), object.key()), unchanged)
            .put(key, Bytes::new())
    };
}

impl Api {
    /// Returns once the cache shows the outcome: its revision, and the position of any condition that failed.
    pub(crate) async fn commit(
        &self,
        transaction: Transaction,
    ) -> Result<(Revision, Option<usize>), ApiError> {
        let in_doubt = |why: &dyn std::fmt::Display| {
            self.0.doubtful_commits.fetch_add(1, Ordering::SeqCst);
            ApiError::new(ErrorReason::Timeout, why)
        };
        let before = self.cache().revision();
        let (revision, failed) = match telemetry::time_commit(history::commit(self, transaction)).await {
            Ok(revision) => (Revision(revision), None),
            Err(CommitError::Conflict { condition, revision, .. }) => (Revision(revision), Some(condition)),
            Err(error @ (CommitError::TooLarge { .. } | CommitError::Refused(_))) => {
                return Err(ApiError::new(ErrorReason::RequestEntityTooLarge, error));
            }
            Err(error @ CommitError::OutcomeUnknown(_)) => return Err(in_doubt(&error)),
            Err(error) => return Err(ApiError::new(ErrorReason::ServiceUnavailable, error)),
        };
        self.cache().check_store_not_behind(revision, before)?;
        let shown = timeout(FEED_PATIENCE, self.cache().wait_for(revision)).await;
        shown.map_err(|_| in_doubt(&"the write may have committed, but the store has fallen silent"))??;
        Ok((revision, failed))
    }
}

/// What a commit does to the object.
pub(super) enum Fate {
    Kept(Object),
    Stored(Bytes),
    Removed(Object),
}

impl Write {
    /// `live` is the object that the draft builds on, if any. Returns nothing after a lost race.
    pub(super) async fn commit(
        &self,
        draft: Draft,
        live: Option<(Object, Value)>,
    ) -> Result<Option<Written>, ApiError> {
        let Draft { operation, object, removes, warnings, transaction: admitted, holds: _holds } = draft;
        let (live, old) = live.unzip();
        let fate = match (&live, old) {
            (Some(live), _) if removes && operation == Operation::Delete => Fate::Removed(live.clone()),
            // Whoever lifts the last finalizer expects to see it gone in the answer.
            (Some(live), _) if removes => {
                Fate::Removed(self.decode(self.encode(object, Some(live)).await?, live.revision())?)
            }
            (Some(live), Some(old)) if self.changes_nothing(live, &old, &object) => Fate::Kept(live.clone()),
            _ => {
                Fate::Stored(check_size(self.encode(object, live.as_ref()).await?, operation, live.as_ref())?)
            }
        };
        let mut transaction = self.transaction(admitted, live.as_ref(), &fate)?;
        if let Some(live) = live.as_ref().filter(|live| operation == Operation::Delete && !live.is_deleting())
        {
            transaction = transaction.delete(layout::live(live.uid()));
        }
        transaction.writes.extend(self.record(operation, live.as_ref(), &fate));
        if self.options.dry_run {
            transaction.writes.clear();
        }
        let Some(revision) = self.submit(transaction).await? else { return Ok(None) };
        let shown = if self.options.dry_run {
            live.map(|live| live.revision()).unwrap_or_default()
        } else {
            revision
        };
        let (effect, answer) = self.answer(fate, operation, shown).await?;
        Ok(Some(Written { revision, effect, answer, warnings }))
    }

    /// Adds the guards and the object's own write to what admission has asked for.
    fn transaction(
        &self,
        admitted: Transaction,
        live: Option<&Object>,
        fate: &Fate,
    ) -> Result<Transaction, ApiError> {
        let key = layout::object(self.served.storage(), &self.target.key);
        let unchanged = live.map_or(Expected::Absent, |live| Expected::Revision(live.revision().0));
        let mut transaction = admitted.require(key.clone(), unchanged);
        self.require_owner(&mut transaction)?;
        if let Some(term) = &self.options.term {
            // It comes first, so that its end is what a deposed leader hears of.
            let expected = Expected::Revision(term.revision.0);
            transaction.conditions.insert(0, Condition { key: layout::term(&term.lease), expected });
        }
        transaction = match fate {
            Fate::Kept(_) => Transaction { writes: Vec::new(), ..transaction },
            Fate::Stored(bytes) => transaction.put(key, bytes.clone()),
            Fate::Removed(_) => transaction.delete(key),
        };
        transaction.writes.extend(self.riders.iter().cloned());
        Ok(transaction)
    }

    async fn submit(&self, transaction: Transaction) -> Result<Option<Revision>, ApiError> {
        let (revision, failed) = self.api.commit(transaction).await?;
        match (failed, &self.options.term) {
            (None, _) => Ok(Some(revision)),
            (Some(0), Some(term)) => {
                let message = format_args!("term {} of the lease {} is over", term.revision, term.lease);
                Err(ApiError::new(ErrorReason::Deposed, message))
            }
            (Some(_), _) => Ok(None),
        }
    }

    fn require_owner(&self, transaction: &mut Transaction) -> Result<(), ApiError> {
        let Some(owner) = &self.options.live_owner else { return Ok(()) };
        let found =
            self.api.cache().get(&owner.resource, &owner.key).filter(|found| *found.uid() == owner.uid);
        let Some(found) = found.filter(|found| !found.is_deleting()) else {
            let why = format_args!("its owner, {} {}, is gone or being deleted", owner.resource, owner.key);
            return Err(self.conflict(why).with_cause(ErrorCause::OwnerGone));
        };
        require_live(self.api.cache(), &found, transaction);
        Ok(())
    }

    /// Rewriting an object as it is still moves it to the version in which its kind is stored now.
    fn changes_nothing(&self, live: &Object, old: &Value, new: &Value) -> bool {
        live.stored().api_version == self.served.storage_version() && flyball_schema::is_unchanged(old, new)
    }

    async fn encode(&self, object: Value, live: Option<&Object>) -> Result<Bytes, ApiError> {
        let object = self.api.to_storage(object, &self.served).await?;
        let (version, now) = (self.served.storage_version(), self.api.now());
        Ok(match live.filter(|_| self.intent.keeps_owners()) {
            Some(live) => live.stored().encode_successor(&object, version, now),
            None => Stored::encode(&object, version, now),
        })
    }

    async fn answer(
        &self,
        fate: Fate,
        operation: Operation,
        revision: Revision,
    ) -> Result<(Effect, Answer), ApiError> {
        if matches!(self.intent, Intent::Bind(_)) {
            let status = json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "code": 201});
            return Ok((Effect::Created, Answer::Document(status)));
        }
        let (effect, mut object) = match fate {
            Fate::Kept(object) => (Effect::Updated, object),
            Fate::Removed(object) => (Effect::Removed, object.at(revision)),
            Fate::Stored(bytes) => {
                let effect = if operation == Operation::Create { Effect::Created } else { Effect::Updated };
                (effect, self.stored_as(bytes, revision)?)
            }
        };
        // The commit stands even if the webhook has failed since, so this must not read as a refusal.
        let unshown =
            |error| ApiError::new(ErrorReason::Timeout, format_args!("the write is done, but {error}"));
        self.api.show([&mut object]).await.map_err(unshown)?;
        Ok(match (&self.served.definition.scale, self.target.subresource.as_str()) {
            (Some(paths), "scale") => {
                (effect, Answer::Document(scale::of(paths, &object.to_value(Detail::Full))))
            }
            _ => (effect, Answer::Object(object)),
        })
    }

    /// The cache has decoded these bytes already, unless this is a dry run or another server has moved on.
    fn stored_as(&self, bytes: Bytes, revision: Revision) -> Result<Object, ApiError> {
        let (key, cache) = (&self.target.key, self.api.cache());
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
