//! Keeps the data of Secrets from those who may see only their metadata.
//!
//! The controller manager has to patch and delete Secrets as it does every kind, to collect garbage.
//! Its role gives it no way to read one, and these checks close the ways that a write would open.

use flyball_api::{ApiError, ResourceId, well_known::annotations::LAST_APPLIED};
use flyball_kinds::Edit;
use serde_json::Value;

use crate::{
    Detail, Object, Target, User,
    json::{items, text},
    registry::SECRETS,
    users::CONTROLLER_MANAGER,
};

/// Whether the answers to this user's writes must hold metadata only.
pub fn applies(user: &User, resource: &ResourceId) -> bool {
    *resource == SECRETS && user.name == CONTROLLER_MANAGER
}

/// A JSON patch could copy data into view, or test guesses at it.
pub fn check_patch(target: &Target, patch: &Value) -> Result<(), ApiError> {
    const OPEN: [&str; 4] = ["finalizers", "ownerReferences", "resourceVersion", "uid"];
    let is_open = |operation: &Value| {
        let field =
            text(&operation["path"]).strip_prefix("/metadata/").and_then(|rest| rest.split('/').next());
        operation["from"].is_null() && field.is_some_and(|field| OPEN.contains(&field))
    };
    if items(patch).iter().all(is_open) {
        return Ok(());
    }
    Err(ApiError::forbidden(
        &target.resource,
        &target.key.name,
        "this user may patch only owners and finalizers",
    ))
}

/// As [`Object::to_json`], but a Secret's metadata holds no copy of its data.
pub fn to_json(object: &Object, detail: Detail) -> String {
    let is_metadata = matches!(detail, Detail::Metadata | Detail::MetadataWithoutManagedFields);
    if !is_metadata || object.served().resource().id != SECRETS {
        return object.to_json(detail);
    }
    let mut secret = object.to_value(detail);
    if let Some(annotations) = secret.at_mut("metadata.annotations").and_then(Value::as_object_mut) {
        annotations.remove(LAST_APPLIED);
    }
    secret.to_string()
}
