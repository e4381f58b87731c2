//! Checking the document that a caller sent: its type, its identity, and its fields against the schema.

use flyball_api::{ApiError, ObjectKey};
use flyball_kinds::Edit;
use flyball_schema::Schema;
use serde_json::Value;

use crate::json::text;
use crate::{Body, FieldValidation};

/// The most unknown and repeated fields that an answer names.
const MAX_REPORTED_FIELDS: usize = 100;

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
        self.report_fields(&duplicates, unknown.iter().map(ToString::to_string), warnings)?;
        Ok(value)
    }

    /// Fills in `apiVersion` and `kind` where they are left out.
    pub fn check_type(&self, document: &mut Value) -> Result<(), ApiError> {
        if !document.is_object() {
            return Err(self.refusal("expected an object"));
        }
        for (field, expected) in [("apiVersion", self.api_version), ("kind", self.kind)] {
            if document.or_replace_zero(field, expected)[field] != expected {
                return Err(self.refusal(format_args!("its {field} is not {expected:?}")));
            }
        }
        Ok(())
    }

    /// Refuses, warns of or ignores repeated and unknown fields, as the request's `fieldValidation` asks.
    pub fn report_fields(
        &self,
        duplicates: &[String],
        unknown: impl IntoIterator<Item = String>,
        warnings: &mut Vec<String>,
    ) -> Result<(), ApiError> {
        let problems: Vec<_> =
            unknown.into_iter().chain(duplicates.iter().cloned()).take(MAX_REPORTED_FIELDS).collect();
        match self.validation {
            FieldValidation::Strict if !problems.is_empty() => {
                return Err(self.refusal(format_args!("strict decoding error: {}", problems.join(", "))));
            }
            FieldValidation::Warn => warnings.extend(problems),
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
