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
    apply::{self, Batch, Trial},
    diff,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

pub use self::upgrade::Hook;
use self::upgrade::Upgrade;
use crate::{Action, Application, Fate, Gap, Proposal, Workload, forecast};

const READS_AT_ONCE: usize = 16;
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
    /// The namespace that goes without saying.
    #[serde(skip)]
    pub home: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub helm_release: Option<HelmRelease>,
    /// Of a Helm chart that is not installed yet: how many of its tests and hooks an install does not run.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped_hooks: usize,
    pub objects: Vec<Object>,
    pub drained: Vec<String>,
    pub workloads: Vec<Workload>,
    pub unread: Vec<Gap>,
    pub assumptions: &'static [&'static str],
}

/// The release that is upgraded, as it is.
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
    let mut report = foresee(&batch, &steps, drained, now).await?;
    report.skipped_hooks = skipped_hooks;
    report.home.clone_from(&batch.session.namespace);
    if let Some(Upgrade { release, revision, .. }) = &upgrade {
        let ObjectKey { namespace, name } = release.clone();
        report.helm_release = Some(HelmRelease { name, namespace, revision: *revision });
        // Helm makes no dry run, so it writes until it meets the refusal.
        report.stops_before_writing = false;
    }
    Ok(report)
}

async fn foresee(batch: &Batch, steps: &[Step<'_>], drained: &[String], now: Timestamp) -> Result<Report> {
    let tried = steps.iter().enumerate().map(|(index, step)| Tried::new(batch, step, index > 0));
    let mut tried: Vec<_> = stream::iter(tried).buffered(READS_AT_ONCE).try_collect().await?;
    let stops_before_writing = tried.iter().any(|it| matches!(it.outcome, Some(Outcome::Refused { .. })));
    if stops_before_writing {
        let objects = tried.into_iter().filter_map(|it| Some(it.describe(it.outcome.clone()?))).collect();
        return Ok(Report { stops_before_writing, objects, ..Report::default() });
    }

    let proposal = Arc::new(Proposal {
        applications: tried.iter().map(Tried::application).collect::<Result<_>>()?,
        drained: drained.iter().unique().cloned().collect(),
        namespace: batch.session.namespace.as_str().into(),
    });
    // The dry run of an object that comes a second time knew nothing of the first.
    let mut seen = HashSet::new();
    for (tried, Application { resource, key, .. }) in tried.iter_mut().zip(&proposal.applications) {
        tried.outcome.take_if(|_| !seen.insert((&resource.id, key)));
    }
    let forecast = forecast(&batch.session.client, proposal.clone(), now).await?;
    let fates = forecast.fates.into_iter().zip(&proposal.applications);
    let objects =
        tried.iter().zip(fates).filter_map(|(it, (fate, application))| it.conclude(fate, application));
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
struct Tried<'a> {
    batch: &'a Batch,
    step: &'a Step<'a>,
    outcome: Option<Outcome>,
    objection: Option<ApiError>,
    warnings: Vec<String>,
}

impl<'a> Tried<'a> {
    async fn new(batch: &'a Batch, step: &'a Step<'a>, follows_others: bool) -> Result<Self> {
        let mut tried = Self { batch, step, outcome: None, objection: None, warnings: Vec::new() };
        let manifest = step.manifest;
        let trial = match &step.method {
            Method::Apply => batch.check(manifest, follows_others).await,
            Method::Patch(..) => {
                let (resource, key) = batch.locate(manifest)?;
                match batch.session.client.patch(tried.request(&resource, &key, true)).await {
                    Err(error) if error.reason == ErrorReason::Forbidden => Ok(Trial::Forbidden(error)),
                    reply => reply.map(Trial::Passed).map_err(|error| apply::explain(error, &resource)),
                }
            }
            Method::Recreate => Ok(Trial::Premature),
            Method::Delete => return Ok(Self { outcome: Some(Outcome::Deleted), ..tried }),
            Method::Refuse(reason) => Err(anyhow!("{reason}")),
        };
        match trial {
            Ok(Trial::Passed(reply)) => {
                let (resource, key) = batch.locate(manifest)?;
                let before = batch.session.find(&resource, &key).await?.unwrap_or_default();
                let after = serde_json::from_str(&reply.object.unwrap_or_default().json)?;
                (tried.outcome, tried.warnings) = (Some(Outcome::between(&before, &after)), reply.warnings);
            }
            Ok(Trial::Forbidden(error)) => tried.objection = Some(error),
            Ok(Trial::Premature) => {}
            Err(error) if is_no_verdict(&error) => return Err(error.context(manifest.to_string())),
            Err(error) => tried.outcome = Some(Outcome::refused(&error)),
        }
        Ok(tried)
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

    fn application(&self) -> Result<Application> {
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
        Ok(Application { resource, key, manifest, action, objection: self.objection.clone() })
    }

    /// The copy knows what the earlier manifests do to this one, and the real cluster what webhooks do.
    fn conclude(&self, fate: Fate, Application { resource, .. }: &Application) -> Option<Object> {
        Some(self.describe(match (fate, self.outcome.clone()) {
            (Fate::Unreached, _) => return None,
            (Fate::Deleted, _) => Outcome::Deleted,
            (Fate::Refused(error), _) => Outcome::refused(&apply::explain(error, resource)),
            (Fate::Written { after, .. }, _)
                if self.step.manifest.is_a(&apply::DEFINITIONS) && !apply::is_established(&after) =>
            {
                Outcome::Refused { reason: "its names are in use, so it would never be established".into() }
            }
            (_, Some(outcome)) => outcome,
            (Fate::Written { before, after }, None) => Outcome::between(&before, &after),
            (Fate::Untried, None) => Outcome::Created,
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

/// Whether a dry run failed without the cluster having judged the manifest.
fn is_no_verdict(error: &Error) -> bool {
    use ErrorReason::{ServiceUnavailable, TooManyRequests, Unauthorized};
    error.downcast_ref::<ApiError>().is_some_and(|error| {
        error.is_outcome_unknown()
            || matches!(error.reason, ServiceUnavailable | TooManyRequests | Unauthorized)
    })
}
