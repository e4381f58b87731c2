//! What a caller asks of the API and what it gets back, whichever protocol carries them.

use flyball_api::{FieldSelector, ObjectKey, ResourceId, Revision, Selector, Uid};
use serde_json::Value;
use smol_str::SmolStr;

use crate::{Answer, Object};

/// One object or, with an empty name, the collection that a new one joins.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub resource: ResourceId,
    /// Empty for the preferred version.
    pub version: SmolStr,
    pub key: ObjectKey,
    /// Empty for the object itself.
    pub subresource: SmolStr,
}

impl Target {
    pub fn new(resource: impl Into<ResourceId>, key: ObjectKey) -> Self {
        Self { resource: resource.into(), version: SmolStr::default(), key, subresource: SmolStr::default() }
    }

    pub fn subresource(self, subresource: &str) -> Self {
        Self { subresource: subresource.into(), ..self }
    }
}

/// Some objects of one resource.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    /// A watch also takes [`flyball_api::proto::EVERY_OTHER_RESOURCE`].
    pub resource: ResourceId,
    /// Empty for the preferred version.
    pub version: SmolStr,
    /// Empty for all namespaces.
    pub namespace: SmolStr,
    pub labels: Selector,
    pub fields: FieldSelector,
    pub metadata_only: bool,
}

impl Selection {
    pub fn all(resource: impl Into<ResourceId>) -> Self {
        Self {
            resource: resource.into(),
            version: SmolStr::default(),
            namespace: SmolStr::default(),
            labels: Selector::default(),
            fields: FieldSelector::default(),
            metadata_only: false,
        }
    }
}

/// Which state of the cluster a read shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RevisionMatch {
    #[default]
    Latest,
    NotOlderThan(Revision),
    Exactly(Revision),
}

#[derive(Clone, Debug, Default)]
pub struct ListOptions {
    pub revision_match: RevisionMatch,
    /// The most objects in a page, or zero for no limit.
    pub limit: usize,
    /// A page ends once it holds this many bytes. Zero for no limit.
    pub limit_bytes: usize,
    /// From the previous page, whose revision then replaces `revision_match`.
    pub continue_token: String,
}

#[derive(Clone, Debug)]
pub struct Page {
    pub revision: Revision,
    pub objects: Vec<Object>,
    /// Empty on the last page.
    pub continue_token: String,
    /// How many objects follow, when that is known without matching them.
    pub remaining: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchStart {
    /// With every selected object, then the changes.
    Snapshot { not_older_than: Revision },
    /// With the changes after this revision.
    After(Revision),
    /// With the changes from now on.
    Now,
}

/// When a watch reports that the revision has moved on with nothing selected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Never,
    /// Often enough to keep the watch resumable: Kubernetes' bookmarks.
    Bookmarks,
    Always,
}

/// A decoded request body.
#[derive(Clone, Debug, Default)]
pub struct Body {
    pub value: Value,
    /// A message for each field that the text gave more than once.
    pub duplicates: Vec<String>,
}

impl From<Value> for Body {
    fn from(value: Value) -> Self {
        Self { value, duplicates: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchType {
    Json,
    Merge,
    Strategic,
    Apply { force: bool },
}

/// What becomes of unknown and repeated fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FieldValidation {
    Ignore,
    #[default]
    Warn,
    Strict,
}

#[derive(Clone, Debug, Default)]
pub struct WriteOptions {
    /// Commit only while this term lasts.
    pub term: Option<Term>,
    /// Commit only while this object exists and is not being deleted.
    pub live_owner: Option<Owner>,
    /// For a merge patch from a [view](flyball_api::views): the lists that it replaces, as JSON. Or empty.
    pub seen_json: String,
    /// An apply is refused without one.
    pub field_manager: SmolStr,
    pub field_validation: FieldValidation,
    pub dry_run: bool,
}

impl WriteOptions {
    /// For the API server's own writes.
    pub(crate) fn own() -> Self {
        Self { field_manager: "flyball-apiserver".into(), ..Self::default() }
    }
}

/// A leader's right to write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    pub lease: ObjectKey,
    /// The revision at which the lease was acquired.
    pub revision: Revision,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub resource: ResourceId,
    pub key: ObjectKey,
    pub uid: Uid,
}

/// What becomes of a deleted object's dependents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Propagation {
    Background,
    Foreground,
    Orphan,
}

#[derive(Clone, Debug, Default)]
pub struct Deletion {
    pub grace_period_seconds: Option<i64>,
    /// Without one, the object's finalizers decide, and then its kind.
    pub propagation: Option<Propagation>,
    pub if_uid: Option<Uid>,
    pub if_revision: Option<Revision>,
}

#[derive(Clone, Debug)]
pub struct Written {
    /// A cache that has reached this revision shows the outcome, also when nothing had to change.
    pub revision: Revision,
    pub effect: Effect,
    pub answer: Answer,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Created,
    /// The object is still there: changed, marked for deletion, or as it was.
    Updated,
    /// The object is gone, and the answer is its last state.
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidacy {
    pub lease: ObjectKey,
    pub identity: String,
    pub duration_seconds: u32,
}
