//! Checking what a caller sent: its options, its type, and its fields against the schema.

use flyball_api::{ApiError, ErrorReason, ObjectKey, Problem};
use flyball_kinds::Edit;
use flyball_schema::{Patch, Schema};
use serde_json::Value;

use super::Intent;
use crate::json::text;
use crate::{Body, FieldValidation, Served, Target, WriteOptions, options};

const MAX_MANAGER_BYTES: usize = 128;
/// The most unknown and repeated fields that an answer names.
const MAX_COMPLAINTS: usize = 100;

/// The kind of document that a request carries.
pub struct Input<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub schema: &'a Schema,
    pub validation: FieldValidation,
}

impl Input<'_> {
    /// Returns the document, conformed to its schema.
    pub fn read(&self, body: Body, warnings: &mut Vec<String>) -> Result<Value, ApiError> {
        let Body { mut value, duplicates } = body;
        self.check_type(&mut value)?;
        let unknown = self.schema.conform(&mut value).map_err(|error| self.refusal(error))?;
        self.complain(&duplicates, unknown.iter().map(ToString::to_string), warnings)?;
        Ok(value)
    }

    /// Fills in `apiVersion` and `kind` where they are left out.
    pub fn check_type(&self, document: &mut Value) -> Result<(), ApiError> {
        if !document.is_object() {
            return Err(self.refusal("expected an object"));
        }
        // It has the same fields, and Kubernetes takes it from older clients.
        if self.kind == "Eviction" && document["apiVersion"] == "policy/v1beta1" {
            document.unset("apiVersion");
        }
        for (field, expected) in [("apiVersion", self.api_version), ("kind", self.kind)] {
            if document.or_replace_zero(field, expected)[field] != expected {
                return Err(self.refusal(format_args!("its {field} is not {expected:?}")));
            }
        }
        Ok(())
    }

    pub fn complain(
        &self,
        duplicates: &[String],
        unknown: impl IntoIterator<Item = String>,
        warnings: &mut Vec<String>,
    ) -> Result<(), ApiError> {
        let repeated = duplicates.iter().map(|path| format!("duplicate field {path:?}"));
        let complaints: Vec<_> = repeated.chain(unknown).take(MAX_COMPLAINTS).collect();
        match self.validation {
            FieldValidation::Strict if !complaints.is_empty() => {
                return Err(self.refusal(format_args!("strict decoding error: {}", complaints.join(", "))));
            }
            FieldValidation::Warn => warnings.extend(complaints),
            FieldValidation::Strict | FieldValidation::Ignore => {}
        }
        Ok(())
    }

    fn refusal(&self, why: impl std::fmt::Display) -> ApiError {
        let (kind, version) = (self.kind, self.api_version.rsplit('/').next().unwrap_or_default());
        ApiError::bad_request(format_args!(
            "{kind} in version {version:?} cannot be handled as a {kind}: {why}"
        ))
    }
}

/// Refuses a document that is about another object than `key`, and gives it the namespace.
pub fn check_identity(document: &mut Value, key: &ObjectKey) -> Result<(), ApiError> {
    let metadata = document.ensure("metadata");
    let name = text(&metadata["name"]);
    if name != key.name {
        let message =
            format_args!("the name of the object ({name}) does not match the name on the URL ({})", key.name);
        return Err(ApiError::bad_request(message));
    }
    if key.namespace.is_empty() {
        metadata.unset("namespace");
    } else if metadata.or_replace_zero("namespace", key.namespace.as_str())["namespace"]
        != key.namespace.as_str()
    {
        let message = "the namespace of the provided object does not match the namespace sent on the request";
        return Err(ApiError::bad_request(message));
    }
    Ok(())
}

/// Refuses what no state of the cluster could make right.
pub fn check_request(
    served: &Served,
    target: &Target,
    intent: &Intent,
    options: &WriteOptions,
) -> Result<(), ApiError> {
    match intent {
        // What can be created but not read is an action, and nobody has registered this one.
        Intent::Create(_) if !served.allows("get") => Err(crate::registry::no_such_resource()),
        Intent::Patch { patch: Patch::Strategic(_), .. }
            if served.is_custom() && target.subresource != "scale" =>
        {
            let message =
                "a custom resource takes JSON, merge and apply patches, but no strategic merge patch";
            Err(ApiError::new(ErrorReason::UnsupportedMediaType, message))
        }
        _ => check_manager(intent, &options.field_manager),
    }
}

fn check_manager(intent: &Intent, manager: &str) -> Result<(), ApiError> {
    let (problem, why) = if manager.is_empty() && matches!(intent, Intent::Apply { .. }) {
        (Problem::Required, "is required for apply patch")
    } else if manager.len() > MAX_MANAGER_BYTES {
        (Problem::TooLong, "may not be more than 128 bytes")
    } else if manager.contains(char::is_control) {
        (Problem::Invalid, "may hold only printable characters")
    } else {
        return Ok(());
    };
    let kind = match intent {
        Intent::Patch { .. } | Intent::Apply { .. } => "PatchOptions",
        Intent::Replace(_) => "UpdateOptions",
        _ => "CreateOptions",
    };
    Err(options::invalid(kind, "fieldManager", problem, why))
}
