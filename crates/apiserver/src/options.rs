//! Options as Kubernetes spells them, whether they come in a query, in a body or inside an Eviction.

use flyball_api::{ApiError, FieldError, Problem, Resource, Revision, Scope, Uid};
use serde::Deserialize;
use serde_json::Value;

use crate::{Deletion, Propagation};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeleteOptions {
    pub grace_period_seconds: Option<i64>,
    pub propagation_policy: Option<String>,
    pub orphan_dependents: Option<bool>,
    pub preconditions: Option<Preconditions>,
    pub dry_run: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Preconditions {
    pub uid: Option<Uid>,
    pub resource_version: Option<Revision>,
}

impl DeleteOptions {
    pub const KIND: &str = "DeleteOptions";

    /// Null stands for no options.
    pub fn read(options: &Value) -> Result<Self, ApiError> {
        Option::deserialize(options)
            .map(Option::unwrap_or_default)
            .map_err(|error| ApiError::bad_request(format_args!("cannot read the DeleteOptions: {error}")))
    }

    pub fn is_dry_run(&self) -> Result<bool, ApiError> {
        is_dry_run(Self::KIND, self.dry_run.iter().flatten().map(String::as_str))
    }

    pub fn into_deletion(self) -> Result<Deletion, ApiError> {
        let refuse = |problem, why| Err(invalid(Self::KIND, "propagationPolicy", problem, why));
        let propagation = match (self.propagation_policy.as_deref(), self.orphan_dependents) {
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
        let Preconditions { uid, resource_version } = self.preconditions.unwrap_or_default();
        Ok(Deletion {
            grace_period_seconds: self.grace_period_seconds,
            propagation,
            if_uid: uid,
            if_revision: resource_version,
        })
    }
}

pub fn is_dry_run<'a>(
    kind: &'static str,
    mut stages: impl Iterator<Item = &'a str>,
) -> Result<bool, ApiError> {
    stages.try_fold(false, |_, stage| match stage {
        "All" => Ok(true),
        _ => Err(invalid(kind, "dryRun", Problem::NotSupported, "expected All")),
    })
}

/// Refuses a field of the options of this `kind`.
pub fn invalid(kind: &'static str, field: &str, problem: Problem, detail: &str) -> ApiError {
    let options = Resource::new("meta.k8s.io/v1", kind, "options.meta.k8s.io", Scope::Cluster);
    ApiError::invalid(&options, "", FieldError::new(field, problem, detail))
}
