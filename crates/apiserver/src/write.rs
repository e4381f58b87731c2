//! The one path of every write. It knows no particular kind or subresource.
//!
//! An attempt reads the live object from the cache, proposes its next state, has admission change that,
//! validates it, has admission judge it, and commits on the condition that all it relied on still holds.
//! If not, it starts over. Writes to one object take a lock, so they do not race each other.
//!
//! What differs is handed to it as values: a kind's `Rules`, a subresource's projection, an action's
//! [`Proposer`], the steps of admission, and a [`Recorder`].
//!
//! A write runs in a task of its own, so a caller that goes away cannot leave it half done. It returns
//! once the cache shows its outcome.

mod current;
mod input;
mod intent;
mod locks;
mod proposal;
mod transaction;
mod versions;

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, ObjectKey, names};
use flyball_store::Transaction;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use smol_str::{SmolStr, format_smolstr};

pub use self::current::Current;
pub use self::input::{Input, check_identity};
pub use self::intent::{Intent, Proposer};
use self::locks::KeyLocks;
pub use self::transaction::{Change, Recorder};
use crate::clock::Clock;
use crate::commit::Committer;
use crate::json::text;
use crate::random::Random;
use crate::webhook::Converter;
use crate::{
    Admission, Answer, AuditAnnotations, Authorizer, Cache, Deletion, Detail, Object, Operation, Review,
    Served, Target, User, WriteOptions, Written, layout, resolve, task,
};

/// Writes to one object take a lock, so only races over other keys count towards this.
const MAX_ATTEMPTS: usize = 64;
/// How many generated names are tried before one is used that may be taken.
const MAX_NAME_ATTEMPTS: usize = 8;
/// So many deletions of a collection share a flush.
const MAX_CONCURRENT_DELETIONS: usize = 256;

/// What all writes share.
pub struct Writer {
    committer: Arc<Committer>,
    /// Asked only when an update or an apply turns out to create its object.
    authorizer: Arc<dyn Authorizer>,
    admission: Vec<Arc<dyn Admission>>,
    converter: Converter,
    recorder: Arc<dyn Recorder>,
    clock: Clock,
    random: Random,
    locks: KeyLocks,
}

impl Writer {
    pub fn new(
        committer: Arc<Committer>,
        authorizer: Arc<dyn Authorizer>,
        admission: Vec<Arc<dyn Admission>>,
        converter: Converter,
        recorder: Arc<dyn Recorder>,
        clock: Clock,
        random: Random,
    ) -> Self {
        Self {
            committer,
            authorizer,
            admission,
            converter,
            recorder,
            clock,
            random,
            locks: KeyLocks::default(),
        }
    }

    pub fn cache(&self) -> &Cache {
        self.committer.cache()
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// `user` must be authorized already.
    pub async fn write(
        self: &Arc<Self>,
        user: &User,
        target: Target,
        intent: Intent,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        detach(Write::new(self, user, target, intent, options)?.run()).await
    }

    /// A write on the API server's own behalf.
    pub async fn write_as_server(
        self: &Arc<Self>,
        target: Target,
        intent: Intent,
    ) -> Result<Written, ApiError> {
        self.write(&User::system(), target, intent, WriteOptions::own()).await
    }

    /// Returns the objects that were still there to delete. It stops at the first refusal.
    pub async fn delete_each(
        self: Arc<Self>,
        user: User,
        objects: Vec<Object>,
        deletion: Deletion,
        options: WriteOptions,
    ) -> Result<Vec<Object>, ApiError> {
        let delete = |object: Object| {
            let write = Write::of(&self, &user, &object, Intent::Delete(deletion.clone()), options.clone());
            async {
                match detach(write.run()).await {
                    Ok(Written { answer: Answer::Object(object), .. }) => Ok(Some(object)),
                    Err(error) if error.reason != ErrorReason::NotFound => Err(error),
                    _ => Ok(None),
                }
            }
        };
        let deleted: Vec<_> =
            stream::iter(objects).map(delete).buffered(MAX_CONCURRENT_DELETIONS).try_collect().await?;
        Ok(deleted.into_iter().flatten().collect())
    }
}

/// Runs `work` to its end, even if the returned future is dropped.
pub async fn detach<T: Send + 'static>(
    work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    let interrupted =
        |_| ApiError::new(ErrorReason::Timeout, "the write was interrupted, and may have committed");
    task::spawn(Box::pin(work)).await.map_err(interrupted)?
}

/// One write, whose user is authorized.
pub struct Write {
    writer: Arc<Writer>,
    user: User,
    served: Arc<Served>,
    target: Target,
    intent: Intent,
    options: WriteOptions,
    extra_writes: Vec<flyball_store::Write>,
    /// Replaces the writer's.
    recorder: Option<Arc<dyn Recorder>>,
    tracks_fields: bool,
}

/// What an attempt has made of the object so far.
struct Draft {
    operation: Operation,
    object: Value,
    /// Whether the commit takes the object out of the store.
    removes: bool,
    warnings: Vec<String>,
    transaction: Transaction,
    reservations: Vec<Box<dyn Send + Sync>>,
}

impl Write {
    pub fn new(
        writer: &Arc<Writer>,
        user: &User,
        target: Target,
        intent: Intent,
        options: WriteOptions,
    ) -> Result<Self, ApiError> {
        let served = match intent {
            // The action's own route has been matched, so only its object is left to find.
            Intent::Action(_) => resolve::target(writer.cache(), "get", &target.clone().subresource(""))?,
            _ => resolve::target(writer.cache(), intent.verb(), &target)?,
        };
        intent.check(&served, &target, &options)?;
        Ok(Self::resolved(writer, user, served, target, intent, options))
    }

    /// A write to an object from the cache, in the version in which it was read.
    pub fn of(
        writer: &Arc<Writer>,
        user: &User,
        object: &Object,
        intent: Intent,
        options: WriteOptions,
    ) -> Self {
        let served = object.served().clone();
        let target = Target::new(served.resource().id.clone(), object.key().clone());
        Self::resolved(writer, user, served, target, intent, options)
    }

    fn resolved(
        writer: &Arc<Writer>,
        user: &User,
        served: Arc<Served>,
        target: Target,
        intent: Intent,
        options: WriteOptions,
    ) -> Self {
        Self {
            writer: writer.clone(),
            user: user.clone(),
            served,
            target,
            intent,
            options,
            extra_writes: Vec::new(),
            recorder: None,
            tracks_fields: true,
        }
    }

    /// Writes these hidden keys in the same commit, even if the object does not change.
    pub fn with_extra_writes(self, extra_writes: Vec<flyball_store::Write>) -> Self {
        Self { extra_writes, ..self }
    }

    pub fn with_recorder(self, recorder: Arc<dyn Recorder>) -> Self {
        Self { recorder: Some(recorder), ..self }
    }

    /// Takes `managedFields` from the body as it is, so the writer comes to own no field.
    pub fn without_field_tracking(self) -> Self {
        Self { tracks_fields: false, ..self }
    }

    pub async fn run(mut self) -> Result<Written, ApiError> {
        if let Intent::Create(body) = &self.intent {
            self.target.key.name = self.name_for(&body.value["metadata"]);
        }
        let locks = &self.writer.locks;
        let _shared_lock = match self.intent.shared_lock(&self.target.key) {
            Some(key) => Some(locks.lock(key).await),
            None => None,
        };
        let _lock = locks.lock(layout::object(self.served.storage(), &self.target.key)).await;
        for _ in 0..MAX_ATTEMPTS {
            let mut audit = AuditAnnotations::default();
            if let Some(outcome) = self.attempt(&mut audit).await.transpose() {
                let (verb, dry_run) = (self.intent.verb(), self.options.dry_run);
                audit.log(&self.user, verb, &self.target, dry_run, outcome.as_ref().err());
                return outcome.map_err(|refusal| refusal.at(self.cache().revision()));
            }
        }
        Err(self.conflict("it keeps losing races with other writes").at(self.cache().revision()))
    }

    /// Returns nothing after a lost race, once the cache shows the winner.
    async fn attempt(&self, audit: &mut AuditAnnotations) -> Result<Option<Written>, ApiError> {
        let admission = &self.writer.admission;
        let live = self.cache().get_as(&self.served, &self.target.key);
        let mut old = live.clone().filter(|_| !matches!(self.intent, Intent::Create(_)));
        self.writer.converter.to_served(&mut old).await?;
        let old = old.map(|object| object.to_value(self.detail()));
        let mut draft = self.propose(old.as_ref())?;
        self.apply_in_other_versions(old.as_ref(), &mut draft).await?;
        for step in admission {
            step.check_proposal(&self.review(&mut draft, old.as_ref(), audit))?;
        }
        for step in admission {
            step.mutate(&mut self.review(&mut draft, old.as_ref(), audit)).await?;
        }
        self.complete(&mut draft, old.as_ref())?;
        for step in admission {
            step.validate(&mut self.review(&mut draft, old.as_ref(), audit)).await?;
        }
        if draft.operation == Operation::Create && live.is_some() {
            return Err(ApiError::already_exists(&self.target.resource, &self.target.key.name));
        }
        self.commit(draft, live.zip(old)).await
    }

    /// Half of a pod is its `managedFields`, so they stay unparsed when nothing changes or reads them.
    fn detail(&self) -> Detail {
        let reads = |step: &Arc<dyn Admission>| step.reads_managed_fields(&self.user, &self.served);
        match self.intent {
            Intent::Action(_) => Detail::WithoutManagedFields,
            Intent::Delete(_) if !self.writer.admission.iter().any(reads) => Detail::WithoutManagedFields,
            _ => Detail::Full,
        }
    }

    fn review<'a>(
        &'a self,
        draft: &'a mut Draft,
        old: Option<&'a Value>,
        audit: &'a mut AuditAnnotations,
    ) -> Review<'a> {
        Review {
            cache: self.cache(),
            clock: &self.writer.clock,
            random: &self.writer.random,
            user: &self.user,
            operation: draft.operation,
            served: &self.served,
            resource: self.served.resource(),
            key: &self.target.key,
            subresource: &self.target.subresource,
            dry_run: self.options.dry_run,
            field_manager: &self.options.field_manager,
            deletion: if let Intent::Delete(deletion) = &self.intent { Some(deletion) } else { None },
            patch: if let Intent::Patch { patch, .. } = &self.intent { Some(patch) } else { None },
            is_action: matches!(self.intent, Intent::Action(_)),
            old,
            object: &mut draft.object,
            removes: draft.removes,
            warnings: &mut draft.warnings,
            audit,
            transaction: &mut draft.transaction,
            reservations: &mut draft.reservations,
        }
    }

    /// The name that a new object asks for, or a free one that starts with its `generateName`.
    fn name_for(&self, metadata: &Value) -> SmolStr {
        let (name, prefix) = (text(&metadata["name"]), text(&metadata["generateName"]));
        if !name.is_empty() || prefix.is_empty() {
            return name.into();
        }
        let prefix = &prefix[..prefix.floor_char_boundary(names::LABEL_MAX - Random::SUFFIX_LENGTH)];
        let generate = || self.target.key.sibling(format_smolstr!("{prefix}{}", self.writer.random.suffix()));
        let is_free = |key: &ObjectKey| {
            self.cache().get_as(&self.served, key).is_none()
                && !self.writer.locks.is_locked(&layout::object(self.served.storage(), key))
        };
        std::iter::repeat_with(generate).take(MAX_NAME_ATTEMPTS).find(is_free).unwrap_or_else(generate).name
    }

    fn cache(&self) -> &Cache {
        self.writer.cache()
    }

    fn conflict(&self, why: impl std::fmt::Display) -> ApiError {
        ApiError::conflict(&self.target.resource, &self.target.key.name, why)
    }
}
