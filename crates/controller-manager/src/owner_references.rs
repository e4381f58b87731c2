//! Rewrites an object's owner references, for adoption, release, garbage collection and claim retention.

use flyball_api::{Meta, OwnerReference, Resource};
use flyball_control_loop::Write;
use serde_json::{Value, json};

/// Replaces the references of an object of any kind, if it is still at the revision that was seen.
pub fn set_owners(resource: &Resource, object: &Meta, owners: &[&OwnerReference]) -> Write {
    Write::patch(resource, object, owners_patch(owners))
}

/// The merge patch of [`set_owners`], for a write that changes more.
pub fn owners_patch(owners: &[&OwnerReference]) -> Value {
    json!({"metadata": {"ownerReferences": owners}})
}
