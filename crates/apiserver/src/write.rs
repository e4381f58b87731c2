//! The one path of every write, for every kind and subresource.
//!
//! An attempt reads the live object from the cache, proposes its next state, has admission change that,
//! validates it, has admission judge it, and commits on the condition that all it relied on still holds.
//! If not, it starts over. Writes to one object take turns, so they do not race each other.
//!
//! A write runs in a task of its own, so a caller that goes away cannot leave it half done. It returns
//! once the cache shows its outcome.

mod binding;
mod commit;
mod deletion;
mod eviction;
mod input;
mod proposal;
mod queues;
mod recording;
pub mod scale;
mod versions;

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, ObjectKey, names};
use flyball_store::Transaction;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use smol_str::{SmolStr, format_smolstr};

pub use self::commit::require_live;
pub use self::eviction::Eviction;
pub use self::input::Input;
pub use self::queues::KeyQueues;
use crate::json::text;
use crate::{
    Answer, Api, Attributes, AuditAnnotations, Body, Deletion, Detail, Object, Operation, Page, PatchType,
    Review, Selection, Served, Target, User, WriteOptions, Written, action, layout,
};

/// Writes to one object take turns, so only races over guards and claims count towards this.
const MAX_ATTEMPTS: usize = 64;
const SUFFIX_LENGTH: usize = 5;
const NAMES_TO_TRY: usize = 8;
/// How many deletions of a collection share a flush.
const DELETIONS_AT_ONCE: usize = 256;

impl Api {
    pub async fn create(
        &self,
        user: &User,
        mut target: Target,
        body: Body,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        if target.subresource.is_empty() {
            target.key.name = SmolStr::default();
        }
        self.authorize(user, &Attributes::of("create", &target))?;
        let action = self.0.config.actions.iter().find(|action| action.route().leads_to(&target)).cloned();
        if let Some(action) = action {
            let (api, user) = (self.clone(), user.clone());
            return detach(
                async move { action::perform(&*action, &api, &user, &target, body, &options).await },
            )
            .await;
        }
        if target.subresource == "binding" {
            return self.bind(user, target, body, options).await;
        }
        detach(Write::new(self, user, target, Intent::Create(body), options)?.run()).await
    }

    pub async fn replace(
        &self,
        user: &User,
        target: Target,
        body: Body,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.write(user, target, Intent::Replace(body), options).await
    }

    pub async fn patch(
        &self,
        user: &User,
        target: Target,
        how: PatchType,
        body: Body,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.write(user, target, Intent::patch(how, body), options).await
    }

    pub async fn delete(
        &self,
        user: &User,
        target: Target,
        deletion: Deletion,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.write(user, target, Intent::Delete(deletion), options).await
    }

    /// Deletes each selected object by itself, and returns them. It stops at the first refusal.
    pub async fn delete_collection(
        &self,
        user: &User,
        selection: &Selection,
        deletion: Deletion,
        options: WriteOptions,
    ) -> Result<Page, ApiError> {
        let served = self.check_selection(user, "deletecollection", selection)?;
        if served.resource().is_namespaced() && selection.namespace.is_empty() {
            return Err(ApiError::new(
                ErrorReason::MethodNotAllowed,
                "delete a collection in one namespace at a time",
            ));
        }
        let doomed = self.cache().select_as(served, selection)?;
        let objects = detach(delete_each(self.clone(), user.clone(), doomed, deletion, options)).await?;
        Ok(Page {
            revision: self.cache().revision(),
            objects,
            continue_token: String::new(),
            remaining: None,
        })
    }

    pub(crate) fn random_suffix(&self) -> String {
        // No vowels, and no digits that resemble them, so that no word is spelled by chance.
        const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
        let mut random = self.0.random.lock();
        (0..SUFFIX_LENGTH).map(|_| char::from(LETTERS[random.usize(..LETTERS.len())])).collect()
    }

    pub(crate) fn random_uid(&self) -> String {
        uuid::Builder::from_random_bytes(self.0.random.lock().u128(..).to_le_bytes()).into_uuid().to_string()
    }

    async fn write(
        &self,
        user: &User,
        target: Target,
        intent: Intent,
        options: WriteOptions,
    ) -> Result<Written, ApiError> {
        self.authorize(user, &Attributes::of(intent.verb(), &target))?;
        detach(Write::new(self, user, target, intent, options)?.run()).await
    }
}

/// Returns the objects that were still there to delete.
pub async fn delete_each(
    api: Api,
    user: User,
    doomed: Vec<Object>,
    deletion: Deletion,
    options: WriteOptions,
) -> Result<Vec<Object>, ApiError> {
    let delete = |object: Object| {
        let write = Write::of(&api, &user, &object, Intent::Delete(deletion.clone()), options.clone());
        async {
            match detach(write.run()).await {
                Ok(Written { answer: Answer::Object(object), .. }) => Ok(Some(object)),
                Err(error) if error.reason != ErrorReason::NotFound => Err(error),
                _ => Ok(None),
            }
        }
    };
    let deleted: Vec<_> = stream::iter(doomed).map(delete).buffered(DELETIONS_AT_ONCE).try_collect().await?;
    Ok(deleted.into_iter().flatten().collect())
}

pub async fn detach<T: Send + 'static>(
    work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    let interrupted =
        |_| ApiError::new(ErrorReason::Timeout, "the write was interrupted, and may have committed");
    crate::task::spawn(Box::pin(work)).await.map_err(interrupted)?
}

pub enum Intent {
    Create(Body),
    Replace(Body),
    Patch {
        patch: flyball_schema::Patch,
        duplicates: Vec<String>,
    },
    Apply {
        config: Body,
        force: bool,
    },
    /// A `Binding` that has been read and admitted.
    Bind(Value),
    Delete(Deletion),
    Evict(Deletion),
}

impl Intent {
    pub fn patch(how: PatchType, body: Body) -> Self {
        let patch = match how {
            PatchType::Apply { force } => return Self::Apply { config: body, force },
            PatchType::Json => flyball_schema::Patch::Json(body.value),
            PatchType::Merge => flyball_schema::Patch::Merge(body.value),
            PatchType::Strategic => flyball_schema::Patch::Strategic(body.value),
        };
        Self::Patch { patch, duplicates: body.duplicates }
    }

    /// Whether every field keeps its manager.
    fn keeps_owners(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Delete(_) | Self::Evict(_))
    }

    /// Whether webhooks have seen the document that asked for it, and so do not see the write.
    fn is_judged(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Evict(_))
    }

    fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) | Self::Bind(_) => "create",
            Self::Replace(_) => "update",
            Self::Patch { .. } | Self::Apply { .. } => "patch",
            Self::Delete(_) | Self::Evict(_) => "delete",
        }
    }
}

/// A write whose caller is authorized.
pub struct Write {
    api: Api,
    user: User,
    served: Arc<Served>,
    target: Target,
    intent: Intent,
    options: WriteOptions,
    /// Hidden keys that are written in the same commit, even if the object does not change.
    riders: Vec<flyball_store::Write>,
    /// The id of the recorded change that it reverts.
    undoes: Option<flyball_api::Revision>,
}

/// What an attempt has made of the object so far.
struct Draft {
    operation: Operation,
    object: Value,
    /// Whether the commit takes the object away.
    removes: bool,
    warnings: Vec<String>,
    transaction: Transaction,
    holds: Vec<Box<dyn Send + Sync>>,
}

impl Write {
    pub fn new(
        api: &Api,
        user: &User,
        target: Target,
        intent: Intent,
        options: WriteOptions,
    ) -> Result<Self, ApiError> {
        let served = api.resolve(intent.verb(), &target)?;
        input::check_request(&served, &target, &intent, &options)?;
        Ok(Self {
            api: api.clone(),
            user: user.clone(),
            served,
            target,
            intent,
            options,
            riders: Vec::new(),
            undoes: None,
        })
    }

    /// A write to an object from the cache, in the version in which it was read.
    pub fn of(api: &Api, user: &User, object: &Object, intent: Intent, options: WriteOptions) -> Self {
        let served = object.served().clone();
        let target = Target::new(served.resource().id.clone(), object.key().clone());
        Self {
            api: api.clone(),
            user: user.clone(),
            served,
            target,
            intent,
            options,
            riders: Vec::new(),
            undoes: None,
        }
    }

    pub fn with_riders(self, riders: Vec<flyball_store::Write>) -> Self {
        Self { riders, ..self }
    }

    pub async fn run(mut self) -> Result<Written, ApiError> {
        if let Intent::Create(body) = &self.intent {
            self.target.key.name = self.name_for(&body.value["metadata"]);
        }
        let _turn = self.api.0.queues.enter(layout::object(self.served.storage(), &self.target.key)).await;
        for _ in 0..MAX_ATTEMPTS {
            let mut audit = AuditAnnotations::default();
            if let Some(outcome) = self.attempt(&mut audit).await.transpose() {
                let (verb, dry_run) = (self.intent.verb(), self.options.dry_run);
                audit.log(&self.user, verb, &self.target, dry_run, outcome.as_ref().err());
                return outcome.map_err(|refusal| refusal.at(self.api.cache().revision()));
            }
        }
        Err(self.conflict("it keeps losing races with other writes").at(self.api.cache().revision()))
    }

    /// Returns nothing after a lost race, once the cache shows the winner.
    async fn attempt(&self, audit: &mut AuditAnnotations) -> Result<Option<Written>, ApiError> {
        let live = self.api.cache().get_as(&self.served, &self.target.key);
        let mut old = live.clone().filter(|_| !matches!(self.intent, Intent::Create(_)));
        self.api.show(&mut old).await?;
        let old = old.map(|object| object.to_value(self.detail()));
        let mut draft = self.propose(old.as_ref())?;
        self.apply_in_other_versions(old.as_ref(), &mut draft).await?;
        for step in &self.api.0.admission {
            step.screen(&self.review(&mut draft, old.as_ref(), audit))?;
        }
        for step in &self.api.0.admission {
            step.mutate(&mut self.review(&mut draft, old.as_ref(), audit)).await?;
        }
        self.complete(&mut draft, old.as_ref())?;
        for step in &self.api.0.admission {
            step.validate(&mut self.review(&mut draft, old.as_ref(), audit)).await?;
        }
        if draft.operation == Operation::Create && live.is_some() {
            return Err(ApiError::already_exists(&self.target.resource, &self.target.key.name));
        }
        self.commit(draft, live.zip(old)).await
    }

    /// Half of a pod is its `managedFields`, so they stay unparsed when nothing changes or reads them.
    fn detail(&self) -> Detail {
        let is_unread = || self.intent.is_judged() || !self.api.has_webhooks_for(&self.user, &self.served);
        if self.intent.keeps_owners() && is_unread() { Detail::WithoutManagedFields } else { Detail::Full }
    }

    fn review<'a>(
        &'a self,
        draft: &'a mut Draft,
        old: Option<&'a Value>,
        audit: &'a mut AuditAnnotations,
    ) -> Review<'a> {
        Review {
            api: &self.api,
            user: &self.user,
            operation: draft.operation,
            served: &self.served,
            resource: self.served.resource(),
            key: &self.target.key,
            subresource: &self.target.subresource,
            dry_run: self.options.dry_run,
            field_manager: &self.options.field_manager,
            deletion: if let Intent::Delete(deletion) = &self.intent { Some(deletion) } else { None },
            old,
            object: &mut draft.object,
            removes: draft.removes,
            is_judged: self.intent.is_judged(),
            patch: if let Intent::Patch { patch, .. } = &self.intent { Some(patch) } else { None },
            warnings: &mut draft.warnings,
            audit,
            transaction: &mut draft.transaction,
            holds: &mut draft.holds,
        }
    }

    /// The name that a new object asks for, or a free one that starts with its `generateName`.
    fn name_for(&self, metadata: &Value) -> SmolStr {
        let (name, prefix) = (text(&metadata["name"]), text(&metadata["generateName"]));
        if !name.is_empty() || prefix.is_empty() {
            return name.into();
        }
        let prefix = &prefix[..prefix.floor_char_boundary(names::LABEL_MAX - SUFFIX_LENGTH)];
        let draw = || self.target.key.sibling(format_smolstr!("{prefix}{}", self.api.random_suffix()));
        let is_free = |key: &ObjectKey| {
            self.api.cache().get_as(&self.served, key).is_none()
                && !self.api.0.queues.is_busy(&layout::object(self.served.storage(), key))
        };
        std::iter::repeat_with(draw).take(NAMES_TO_TRY).find(is_free).unwrap_or_else(draw).name
    }

    fn conflict(&self, why: impl std::fmt::Display) -> ApiError {
        ApiError::conflict(&self.target.resource, &self.target.key.name, why)
    }
}
