//! Request bodies: objects in JSON, YAML or protobuf, patches, and the options of a delete.

use flyball_api::{ApiError, ErrorReason, Problem, Uid, document};
use flyball_schema::protobuf;
use http::header::CONTENT_TYPE;

use super::{
    Call,
    media::{JSON, YAML, essence},
};
use crate::options::{DeleteOptions, Preconditions, invalid, is_dry_run};
use crate::{Body, Deletion, PatchType, WriteOptions};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const JSON_PATCH: &str = "application/json-patch+json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";

impl Call {
    pub(super) fn decode_object(&self, bytes: &[u8]) -> Result<Body, ApiError> {
        match essence(self.header(CONTENT_TYPE)).as_str() {
            "" | JSON => Ok(document::read_json(bytes)?.into()),
            YAML => Ok(document::read_yaml(bytes)?.into()),
            PROTOBUF => Ok(protobuf::decode(bytes)?.into()),
            _ => Err(unsupported(&[JSON, YAML, PROTOBUF])),
        }
    }

    pub(super) fn decode_patch(&self, bytes: &[u8]) -> Result<(PatchType, Body), ApiError> {
        let force = self.query.choice("force");
        let patch_type = match essence(self.header(CONTENT_TYPE)).as_str() {
            JSON_PATCH => PatchType::Json,
            MERGE_PATCH => PatchType::Merge,
            STRATEGIC_PATCH => PatchType::Strategic,
            APPLY_PATCH => {
                return Ok((
                    PatchType::Apply { force: force == Some(true) },
                    document::read_yaml(bytes)?.into(),
                ));
            }
            _ => return Err(unsupported(&[JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH, APPLY_PATCH])),
        };
        match force {
            Some(_) => Err(invalid("PatchOptions", "force", Problem::Forbidden, "only an apply takes it")),
            None => Ok((patch_type, document::read_json(bytes)?.into())),
        }
    }

    /// From the body if there is one, or else from the query. A dry run counts from either.
    pub(super) fn decode_deletion(&self, bytes: &[u8]) -> Result<(Deletion, WriteOptions), ApiError> {
        let asked = match bytes {
            [] => self.delete_options_in_query()?,
            _ => DeleteOptions::read(&self.decode_object(bytes)?.value)?,
        };
        let dry_run = asked.is_dry_run()? | is_dry_run(DeleteOptions::KIND, self.query.all("dryRun"))?;
        Ok((asked.into_deletion()?, WriteOptions { dry_run, ..WriteOptions::default() }))
    }

    fn delete_options_in_query(&self) -> Result<DeleteOptions, ApiError> {
        let uid = self.query.value::<String>("uid")?.as_deref().map(Uid::from);
        Ok(DeleteOptions {
            grace_period_seconds: self.query.value("gracePeriodSeconds")?,
            propagation_policy: self.query.value("propagationPolicy")?,
            orphan_dependents: self.query.choice("orphanDependents"),
            preconditions: Some(Preconditions { uid, resource_version: None }),
            dry_run: None,
        })
    }
}

fn unsupported(known: &[&str]) -> ApiError {
    let message =
        format_args!("the body of the request was in an unknown format; expected {}", known.join(", "));
    ApiError::new(ErrorReason::UnsupportedMediaType, message)
}
