//! What a write asks for.

use flyball_api::{ApiError, ErrorReason, ObjectKey, Problem};
use flyball_schema::Patch;
use flyball_store::{Key, Transaction};
use serde_json::Value;

use super::current::Current;
use crate::registry::no_such_resource;
use crate::{Body, Deletion, Operation, PatchType, Served, Target, WriteOptions, options};

const MAX_MANAGER_BYTES: usize = 128;

pub enum Intent {
    Create(Body),
    Replace(Body),
    Patch {
        patch: Patch,
        duplicates: Vec<String>,
    },
    Apply {
        config: Body,
        force: bool,
    },
    Delete(Deletion),
    /// The change that an [action](crate::Action) has decided on. Webhooks have seen the action's document, and
    /// so do not see the write.
    Action(Box<dyn Proposer>),
}

/// An action's way from the current state of an object to its next one.
///
/// The result is the server's own work, so it is neither defaulted nor validated, and every field keeps its manager.
pub trait Proposer: Send + Sync {
    /// What admission and the history take the change for.
    fn operation(&self) -> Operation;

    /// Called once for each attempt. Whatever must be atomic with the change goes into `transaction`.
    fn propose(&self, current: &Current, transaction: &mut Transaction) -> Result<Value, ApiError>;

    /// A lock to take before the object's own, if changes to different objects would race for some other key.
    fn shared_lock(&self, _key: &ObjectKey) -> Option<Key> {
        None
    }
}

impl Intent {
    pub fn patch(patch_type: PatchType, body: Body) -> Self {
        let patch = match patch_type {
            PatchType::Apply { force } => return Self::Apply { config: body, force },
            PatchType::Json => Patch::Json(body.value),
            PatchType::Merge => Patch::Merge(body.value),
            PatchType::Strategic => Patch::Strategic(body.value),
        };
        Self::Patch { patch, duplicates: body.duplicates }
    }

    pub fn merge(patch: Value) -> Self {
        Self::patch(PatchType::Merge, patch.into())
    }

    pub fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) | Self::Action(_) => "create",
            Self::Replace(_) => "update",
            Self::Patch { .. } | Self::Apply { .. } => "patch",
            Self::Delete(_) => "delete",
        }
    }

    /// Whether the caller says what the object's fields become. Otherwise the server changes them.
    pub(super) fn is_edit(&self) -> bool {
        !matches!(self, Self::Delete(_) | Self::Action(_))
    }

    pub(super) fn shared_lock(&self, key: &ObjectKey) -> Option<Key> {
        if let Self::Action(proposer) = self { proposer.shared_lock(key) } else { None }
    }

    /// Refuses what no state of the cluster could make right.
    pub(super) fn check(
        &self,
        served: &Served,
        target: &Target,
        options: &WriteOptions,
    ) -> Result<(), ApiError> {
        match self {
            // What can be created but not read is an action, and nobody has registered this one.
            Self::Create(_) if !served.allows("get") => Err(no_such_resource()),
            // A projection's document is of a built-in kind.
            Self::Patch { patch: Patch::Strategic(_), .. }
                if served.is_custom() && served.projection(&target.subresource).is_none() =>
            {
                let message =
                    "a custom resource takes JSON, merge and apply patches, but no strategic merge patch";
                Err(ApiError::new(ErrorReason::UnsupportedMediaType, message))
            }
            _ => self.check_manager(&options.field_manager),
        }
    }

    fn check_manager(&self, manager: &str) -> Result<(), ApiError> {
        let (problem, why) = if manager.is_empty() && matches!(self, Self::Apply { .. }) {
            (Problem::Required, "is required for apply patch")
        } else if manager.len() > MAX_MANAGER_BYTES {
            (Problem::TooLong, "may not be more than 128 bytes")
        } else if manager.contains(char::is_control) {
            (Problem::Invalid, "may hold only printable characters")
        } else {
            return Ok(());
        };
        let kind = match self {
            Self::Patch { .. } | Self::Apply { .. } => "PatchOptions",
            Self::Replace(_) => "UpdateOptions",
            _ => "CreateOptions",
        };
        Err(options::invalid(kind, "fieldManager", problem, why))
    }
}
