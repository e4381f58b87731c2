//! Request bodies: objects in JSON, YAML or protobuf, patches, and the options of a delete.

use flyball_api::{ApiError, ErrorReason, Problem, Revision, Uid, document};
use flyball_schema::protobuf;
use http::header::CONTENT_TYPE;
use serde::Deserialize;

use super::{
    Call,
    media::{JSON, YAML, essence},
    query::{invalid, is_dry_run},
};
use crate::{Body, Deletion, PatchType, Propagation, WriteOptions};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const JSON_PATCH: &str = "application/json-patch+json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeleteOptions {
    grace_period_seconds: Option<i64>,
    propagation_policy: Option<String>,
    orphan_dependents: Option<bool>,
    preconditions: Option<Preconditions>,
    dry_run: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Preconditions {
    uid: Option<Uid>,
    resource_version: Option<Revision>,
}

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
        const KIND: &str = "DeleteOptions";
        let asked =
            if bytes.is_empty() { self.delete_options_in_query()? } else { self.delete_options_in(bytes)? };
        let refuse = |problem, why| Err(invalid(KIND, "propagationPolicy", problem, why));
        let propagation = match (asked.propagation_policy.as_deref(), asked.orphan_dependents) {
            (None, None) => None,
            (Some("Orphan"), None) | (None, Some(true)) => Some(Propagation::Orphan),
            (Some("Background"), None) | (None, Some(false)) => Some(Propagation::Background),
            (Some("Foreground"), None) => Some(Propagation::Foreground),
            (Some(_), None) => {
                return refuse(Problem::NotSupported, "expected Foreground, Background or Orphan");
            }
            (Some(_), Some(_)) => {
                return refuse(Problem::Invalid, "it cannot be combined with orphanDependents");
            }
        };
        let Preconditions { uid, resource_version } = asked.preconditions.unwrap_or_default();
        let stages = asked.dry_run.iter().flatten().map(String::as_str).chain(self.query.all("dryRun"));
        let deletion = Deletion {
            grace_period_seconds: asked.grace_period_seconds,
            propagation,
            if_uid: uid,
            if_revision: resource_version,
        };
        Ok((deletion, WriteOptions { dry_run: is_dry_run(KIND, stages)?, ..WriteOptions::default() }))
    }

    fn delete_options_in(&self, bytes: &[u8]) -> Result<DeleteOptions, ApiError> {
        let options: Option<DeleteOptions> = serde_json::from_value(self.decode_object(bytes)?.value)
            .map_err(|error| ApiError::bad_request(format_args!("cannot read the DeleteOptions: {error}")))?;
        Ok(options.unwrap_or_default())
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
