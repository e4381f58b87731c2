//! What applying manifests, upgrading a Helm release or draining nodes would do.
//!
//! The real cluster gets only reads and the dry runs with which an apply begins. Those give the changed fields and
//! most refusals. The effects on pods come from a [`forecast`].

mod helm;
mod upgrade;

use std::{collections::HashSet, sync::Arc};

use anyhow::{Error, Result, anyhow};
use flyball_api::{
    ApiError, ErrorReason, ObjectKey, Resource, SmolStr,
    kinds::is_default,
    proto::{PatchRequest, patch_request},
};
use flyball_manifests::{
    Manifest, Session,
    apply::{self, Batch, DryRun},
    diff,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

pub use self::upgrade::Hook;
use self::upgrade::Upgrade;
use crate::{Action, CoverageGap, Operation, OperationResult, Proposal, Workload, forecast};

const MAX_CONCURRENT_READS: usize = 16;
const ASSUMPTIONS: &[&str] = &[
    "new pods become ready",
    "nothing else fails or recovers",
    "no CronJob, autoscaler, operator or pod webhook acts",
];

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub healthy: bool,
    /// A dry run has failed, after which `apply` writes nothing.
    pub stops_before_writing: bool,
    /// The session's namespace, which the text leaves out of names.
    #[serde(skip)]
    pub default_namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub helm_release: Option<HelmRelease>,
    /// Of a Helm chart that is not installed yet: how many of its tests and hooks an install does not run.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped_hooks: usize,
    pub objects: Vec<Object>,
    pub drained: Vec<String>,
    pub workloads: Vec<Workload>,
    pub unread: Vec<CoverageGap>,
    pub assumptions: &'static [&'static str],
}

/// The release that would be upgraded, at its current revision.
#[derive(Serialize)]
pub struct HelmRelease {
    pub name: SmolStr,
    pub namespace: SmolStr,
    /// Unset if Helm's record cannot be read.
    pub revision: Option<u64>,
}

/// A manifest, and how it is written.
struct Step<'a> {
    manifest: &'a Manifest,
    method: Method,
    hook: Option<Hook>,
}

enum Method {
    Apply,
    Patch(patch_request::Type, Value),
    /// The object that exists is deleted first.
    Recreate,
    Delete,
    /// The client gives up, for this reason.
    Refuse(String),
}

/// What becomes of one manifest.
#[derive(Serialize)]
pub struct Object {
    /// Such as `deployment.apps/web`.
    pub name: String,
    pub namespace: SmolStr,
    /// The file and line.
    pub source: String,
    #[serde(flatten)]
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook: Option<Hook>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Serialize)]
#[serde(tag = "outcome", rename_all = "camelCase")]
pub enum Outcome {
    Created,
    Configured { changes: Vec<diff::Change> },
    Unchanged,
    Deleted,
    Refused { reason: String },
}

/// Plans applying the manifests, and then draining the nodes. Manifests that are a new rendering of an installed
/// Helm release are planned as `helm upgrade`.
pub async fn plan(
    mut session: Session,
    mut manifests: Vec<Manifest>,
    mut options: apply::Options,
    drained: &[String],
    now: Timestamp,
) -> Result<Report> {
    let (mut upgrade, mut skipped_hooks) = (None, 0);
    if upgrade::is_chart(&manifests, &options) {
        upgrade = Upgrade::recognize(&mut session, &mut manifests, &mut options).await?;
        if upgrade.is_none() {
            skipped_hooks = manifests.extract_if(.., |it| !upgrade::is_part_of_install(it)).count();
        }
    }
    let batch = Batch::new(session, manifests, options);
    let steps = match &upgrade {
        Some(upgrade) => upgrade.steps(&batch).await?,
        None => batch
            .manifests
            .iter()
            .map(|manifest| Step { manifest, method: Method::Apply, hook: None })
            .collect(),
    };
    let mut report = plan_steps(&batch, &steps, drained, now).await?;
    report.skipped_hooks = skipped_hooks;
    report.default_namespace.clone_from(&batch.session.namespace);
    if let Some(Upgrade { release, revision, .. }) = &upgrade {
        let ObjectKey { namespace, name } = release.clone();
        report.helm_release = Some(HelmRelease { name, namespace, revision: *revision });
        // Helm makes no dry run, so it writes until it meets the refusal.
        report.stops_before_writing = false;
    }
    Ok(report)
}

async fn plan_steps(batch: &Batch, steps: &[Step<'_>], drained: &[String], now: Timestamp) -> Result<Report> {
    let checked = steps.iter().enumerate().map(|(index, step)| CheckedStep::new(batch, step, index > 0));
    let mut checked: Vec<_> = stream::iter(checked).buffered(MAX_CONCURRENT_READS).try_collect().await?;
    let stops_before_writing = checked.iter().any(|it| matches!(it.outcome, Some(Outcome::Refused { .. })));
    if stops_before_writing {
        let objects = checked.into_iter().filter_map(|it| Some(it.describe(it.outcome.clone()?))).collect();
        return Ok(Report { stops_before_writing, objects, ..Report::default() });
    }

    let proposal = Arc::new(Proposal {
        operations: checked.iter().map(CheckedStep::operation).collect::<Result<_>>()?,
        drained: drained.iter().unique().cloned().collect(),
        namespace: batch.session.namespace.as_str().into(),
    });
    // The dry run of an object that comes a second time knew nothing of the first.
    let mut seen = HashSet::new();
    for (checked, Operation { resource, key, .. }) in checked.iter_mut().zip(&proposal.operations) {
        checked.outcome.take_if(|_| !seen.insert((&resource.id, key)));
    }
    let forecast = forecast(&batch.session.client, proposal.clone(), now).await?;
    let results = forecast.results.into_iter().zip(&proposal.operations);
    let objects =
        checked.iter().zip(results).filter_map(|(it, (result, operation))| it.conclude(result, operation));
    let mut report = Report {
        objects: objects.collect(),
        drained: proposal.drained.clone(),
        workloads: forecast.workloads,
        unread: forecast.gaps,
        assumptions: ASSUMPTIONS,
        ..Report::default()
    };
    report.healthy = report.problems() == 0;
    Ok(report)
}

impl Report {
    pub fn problems(&self) -> usize {
        let refused = self.objects.iter().filter(|object| matches!(object.outcome, Outcome::Refused { .. }));
        refused.count() + self.workloads.iter().map(|workload| workload.problems.len()).sum::<usize>()
    }
}

/// A manifest, and what the real cluster has said of it.
struct CheckedStep<'a> {
    batch: &'a Batch,
    step: &'a Step<'a>,
    outcome: Option<Outcome>,
    refusal: Option<ApiError>,
    warnings: Vec<String>,
}

impl<'a> CheckedStep<'a> {
    async fn new(batch: &'a Batch, step: &'a Step<'a>, follows_others: bool) -> Result<Self> {
        let mut checked = Self { batch, step, outcome: None, refusal: None, warnings: Vec::new() };
        let manifest = step.manifest;
        let dry_run = match &step.method {
            Method::Apply => batch.check(manifest, follows_others).await,
            Method::Patch(..) => {
                let (resource, key) = batch.locate(manifest)?;
                match batch.session.client.patch(checked.request(&resource, &key, true)).await {
                    Err(error) if error.reason == ErrorReason::Forbidden => Ok(DryRun::Forbidden(error)),
                    reply => reply.map(DryRun::Passed).map_err(|error| apply::explain(error, &resource)),
                }
            }
            Method::Recreate => Ok(DryRun::Deferred),
            Method::Delete => return Ok(Self { outcome: Some(Outcome::Deleted), ..checked }),
            Method::Refuse(reason) => Err(anyhow!("{reason}")),
        };
        match dry_run {
            Ok(DryRun::Passed(reply)) => {
                let (resource, key) = batch.locate(manifest)?;
                let before = batch.session.find(&resource, &key).await?.unwrap_or_default();
                let after = serde_json::from_str(&reply.object.unwrap_or_default().json)?;
                (checked.outcome, checked.warnings) =
                    (Some(Outcome::between(&before, &after)), reply.warnings);
            }
            Ok(DryRun::Forbidden(error)) => checked.refusal = Some(error),
            Ok(DryRun::Deferred) => {}
            Err(error) if is_transient(&error) => return Err(error.context(manifest.to_string())),
            Err(error) => checked.outcome = Some(Outcome::refused(&error)),
        }
        Ok(checked)
    }

    fn request(&self, resource: &Resource, key: &ObjectKey, dry_run: bool) -> PatchRequest {
        let apply = self.batch.request(self.step.manifest, resource, key, dry_run);
        match &self.step.method {
            Method::Patch(type_, patch) => {
                PatchRequest { r#type: (*type_).into(), json: patch.to_string(), force: false, ..apply }
            }
            _ => apply,
        }
    }

    fn operation(&self) -> Result<Operation> {
        let Step { manifest, method, hook } = self.step;
        let (resource, key) = self.batch.locate(manifest)?;
        let request = self.request(&resource, &key, false);
        let (manifest, action) = match (method, hook) {
            (Method::Delete, _) => (Value::Null, Action::Delete),
            (_, Some(_)) => (
                manifest.object.clone(),
                Action::Hook { request, replaces: matches!(method, Method::Recreate) },
            ),
            (_, None) => (manifest.object.clone(), Action::Patch(request)),
        };
        Ok(Operation { resource, key, manifest, action, refusal: self.refusal.clone() })
    }

    /// Combines both results. Only the copy has the effects of earlier manifests, and only the dry run has those of
    /// webhooks.
    fn conclude(&self, result: OperationResult, Operation { resource, .. }: &Operation) -> Option<Object> {
        Some(self.describe(match (result, self.outcome.clone()) {
            (OperationResult::Skipped, _) => return None,
            (OperationResult::Deleted, _) => Outcome::Deleted,
            (OperationResult::Refused(error), _) => Outcome::refused(&apply::explain(error, resource)),
            (OperationResult::Written { after, .. }, _)
                if self.step.manifest.is_a(&apply::DEFINITIONS) && !apply::is_established(&after) =>
            {
                Outcome::Refused { reason: "its names are in use, so it would never be established".into() }
            }
            (_, Some(outcome)) => outcome,
            (OperationResult::Written { before, after }, None) => Outcome::between(&before, &after),
            (OperationResult::NotCopied, None) => Outcome::Created,
        }))
    }

    fn describe(&self, outcome: Outcome) -> Object {
        let Step { manifest, hook, .. } = *self.step;
        let (name, namespace) = match self.batch.locate(manifest) {
            Ok((resource, key)) => (resource.kubectl_name(&key.name), key.namespace),
            Err(_) => (manifest.name().into(), SmolStr::default()),
        };
        Object {
            name,
            namespace,
            source: manifest.origin.clone(),
            outcome,
            hook,
            warnings: self.warnings.clone(),
        }
    }
}

impl Outcome {
    fn between(before: &Value, after: &Value) -> Self {
        if before.is_null() {
            return Self::Created;
        }
        match diff::between(before, after) {
            changes if changes.is_empty() => Self::Unchanged,
            changes => Self::Configured { changes },
        }
    }

    fn refused(error: &Error) -> Self {
        Self::Refused { reason: format!("{error:#}") }
    }
}

/// Whether a dry run failed for a reason that has nothing to do with the manifest.
fn is_transient(error: &Error) -> bool {
    use ErrorReason::{ServiceUnavailable, TooManyRequests, Unauthorized};
    error.downcast_ref::<ApiError>().is_some_and(|error| {
        error.is_outcome_unknown()
            || matches!(error.reason, ServiceUnavailable | TooManyRequests | Unauthorized)
    })
}
