//! The three kinds of patch that edit an object as it is. Server-side apply is in `ownership`.
//!
//! A patch's work and its growth in size and depth are bounded, so that a small request cannot cost much.

mod json;
mod strategic;
#[cfg(test)]
mod tests;

use flyball_api::{ApiError, ErrorReason};
use serde_json::Value;

use crate::schema::Schema;

#[derive(Clone, Debug)]
pub enum Patch {
    /// RFC 6902.
    Json(Value),
    /// RFC 7386.
    Merge(Value),
    /// Kubernetes' strategic merge, which merges some lists by key.
    Strategic(Value),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatchError {
    /// The patch is invalid for any object.
    #[error("malformed patch: {0}")]
    Malformed(String),
    /// The patch cannot be applied to this object.
    #[error("the patch does not apply: {0}")]
    Failed(String),
    #[error("the patch is too large: {0}")]
    TooLarge(String),
}

impl From<PatchError> for ApiError {
    fn from(error: PatchError) -> Self {
        let reason = match error {
            PatchError::Malformed(_) => ErrorReason::BadRequest,
            PatchError::Failed(_) => ErrorReason::Invalid,
            PatchError::TooLarge(_) => ErrorReason::RequestEntityTooLarge,
        };
        Self::new(reason, error)
    }
}

impl Patch {
    /// Patches `object`, which then needs conforming. After an error it may be half patched.
    pub fn apply(&self, schema: &Schema, object: &mut Value) -> Result<(), PatchError> {
        match self {
            Self::Json(operations) => json::apply(object, operations),
            Self::Merge(patch @ Value::Object(_)) => {
                json_patch::merge(object, patch);
                Ok(())
            }
            Self::Strategic(Value::Object(patch)) => strategic::apply(schema.node(), object, patch),
            Self::Merge(_) | Self::Strategic(_) => Err(PatchError::Malformed("expected an object".into())),
        }
    }
}

/// A limit on one cost of a patch.
struct Budget {
    limit: usize,
    spent: usize,
    unit: &'static str,
}

impl Budget {
    fn new(limit: usize, unit: &'static str) -> Self {
        Self { limit, spent: 0, unit }
    }

    fn spend(&mut self, amount: usize) -> Result<(), PatchError> {
        self.spent += amount;
        if self.spent > self.limit {
            return Err(PatchError::TooLarge(format!("more than {} {}", self.limit, self.unit)));
        }
        Ok(())
    }
}
