//! The object that an attempt starts from, and the preconditions that a request can put on it.

mod deletion;

use flyball_api::{ApiError, FieldError, ObjectKey, Problem, Resource, Revision, Uid};
use jiff::Timestamp;
use serde_json::Value;

pub use self::deletion::is_removable;
use crate::json::text;
use crate::{Cache, Served};

/// An object as one attempt at a write has found it.
pub struct Current<'a> {
    pub object: &'a Value,
    pub served: &'a Served,
    pub key: &'a ObjectKey,
    /// For the other objects that the change depends on.
    pub cache: &'a Cache,
    pub now: Timestamp,
}

impl Current<'_> {
    /// A uid or a resourceVersion in the `metadata` of a request says which object it was meant for.
    pub fn check_meant_for(&self, metadata: &Value) -> Result<(), ApiError> {
        let uid = metadata["uid"].as_str().filter(|uid| !uid.is_empty()).map(Uid::from);
        self.check_preconditions(uid.as_ref(), stated_revision(self.served.resource(), self.key, metadata)?)
    }

    pub fn conflict(&self, why: impl std::fmt::Display) -> ApiError {
        ApiError::conflict(&self.served.resource().id, &self.key.name, why)
    }

    /// Even an empty uid or a revision of zero must match, so that an unset variable in a script deletes nothing.
    fn check_preconditions(&self, uid: Option<&Uid>, revision: Option<Revision>) -> Result<(), ApiError> {
        let metadata = &self.object["metadata"];
        let live_uid = text(&metadata["uid"]);
        if let Some(uid) = uid.filter(|&uid| *uid != Uid::from(live_uid)) {
            let why = format_args!(
                "Precondition failed: UID in precondition: {uid}, UID in object meta: {live_uid}"
            );
            return Err(self.conflict(why));
        }
        if revision.is_some_and(|stated| Ok(stated) != text(&metadata["resourceVersion"]).parse()) {
            return Err(self.conflict(
                "the object has been modified; please apply your changes to the latest version and try again",
            ));
        }
        Ok(())
    }
}

/// The `resourceVersion` in the `metadata` of a request for the object `key`.
pub fn stated_revision(
    resource: &Resource,
    key: &ObjectKey,
    metadata: &Value,
) -> Result<Option<Revision>, ApiError> {
    match text(&metadata["resourceVersion"]) {
        "" | "0" => Ok(None),
        stated => stated.parse().map(Some).map_err(|_| {
            let error = FieldError::new("metadata.resourceVersion", Problem::Invalid, "expected a number");
            ApiError::invalid(resource, &key.name, error)
        }),
    }
}
