//! Request bodies: objects in JSON, YAML or protobuf, patches, and the options of a delete.

use flyball_api::{ApiError, ErrorReason, Problem, Uid, document};
use flyball_schema::protobuf;
use http::header::{CONTENT_TYPE, USER_AGENT};

use crate::{
    Body, Deletion, PatchType, WriteOptions,
    edge::head::{
        Head, Query,
        media::{JSON, YAML, essence},
    },
    options::{DeleteOptions, Preconditions, invalid, is_dry_run},
};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const JSON_PATCH: &str = "application/json-patch+json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";
const MAX_MANAGER_CHARACTERS: usize = 128;

pub fn object(head: &Head, bytes: &[u8]) -> Result<Body, ApiError> {
    match essence(head.header(CONTENT_TYPE)).as_str() {
        "" | JSON => Ok(document::read_json(bytes)?.into()),
        YAML => Ok(document::read_yaml(bytes)?.into()),
        PROTOBUF => Ok(protobuf::decode(bytes)?.into()),
        _ => Err(unsupported(&[JSON, YAML, PROTOBUF])),
    }
}

pub fn patch(head: &Head, bytes: &[u8]) -> Result<(PatchType, Body, WriteOptions), ApiError> {
    const OPTIONS: &str = "PatchOptions";
    let force = head.query.choice("force");
    let how = match essence(head.header(CONTENT_TYPE)).as_str() {
        JSON_PATCH => PatchType::Json,
        MERGE_PATCH => PatchType::Merge,
        STRATEGIC_PATCH => PatchType::Strategic,
        APPLY_PATCH => {
            let how = PatchType::Apply { force: force == Some(true) };
            return Ok((how, document::read_yaml(bytes)?.into(), head.query.write_options(OPTIONS)?));
        }
        _ => return Err(unsupported(&[JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH, APPLY_PATCH])),
    };
    match force {
        Some(_) => Err(invalid(OPTIONS, "force", Problem::Forbidden, "only an apply takes it")),
        None => Ok((how, document::read_json(bytes)?.into(), write_options(head, OPTIONS)?)),
    }
}

/// With the client's program as the field manager, unless the query names one.
pub fn write_options(head: &Head, kind: &'static str) -> Result<WriteOptions, ApiError> {
    let mut options = head.query.write_options(kind)?;
    if options.field_manager.is_empty() {
        let program = head.header(USER_AGENT).split('/').next().unwrap_or_default();
        options.field_manager =
            program.chars().filter(|c| !c.is_control()).take(MAX_MANAGER_CHARACTERS).collect();
    }
    Ok(options)
}

/// From the body if there is one, or else from the query. A dry run counts from either.
pub fn deletion(head: &Head, bytes: &[u8]) -> Result<(Deletion, WriteOptions), ApiError> {
    let asked = match bytes {
        [] => delete_options_in(&head.query)?,
        _ => DeleteOptions::read(&object(head, bytes)?.value)?,
    };
    let dry_run = asked.is_dry_run()? | is_dry_run(DeleteOptions::KIND, head.query.all("dryRun"))?;
    Ok((asked.into_deletion()?, WriteOptions { dry_run, ..WriteOptions::default() }))
}

fn delete_options_in(query: &Query) -> Result<DeleteOptions, ApiError> {
    let uid = query.value::<String>("uid")?.as_deref().map(Uid::from);
    Ok(DeleteOptions {
        grace_period_seconds: query.value("gracePeriodSeconds")?,
        propagation_policy: query.value("propagationPolicy")?,
        orphan_dependents: query.choice("orphanDependents"),
        preconditions: Some(Preconditions { uid, resource_version: None }),
        dry_run: None,
    })
}

fn unsupported(known: &[&str]) -> ApiError {
    let message =
        format_args!("the body of the request was in an unknown format; expected {}", known.join(", "));
    ApiError::new(ErrorReason::UnsupportedMediaType, message)
}
