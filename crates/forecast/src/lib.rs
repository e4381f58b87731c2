//! Predicts what a change would do to a cluster, by making it in a copy.
//!
//! [`forecast`] reads the real cluster at one revision, and loads it into a cluster in memory. There the real
//! controllers and scheduler finish what they were doing, the [`Proposal`] is made, and the two settled states are
//! compared. [`plan`] builds a proposal from manifests, and adds the fields that they change.
//!
//! Nothing here prints or writes to the real cluster. The copy calls no webhook, and every run ends.

mod capture;
mod comparison;
mod coverage;
mod needs;
pub mod plan;
mod rehearsal;
mod stand_ins;
mod standing;
mod supposition;

use std::{
    collections::{BTreeMap, BTreeSet},
    panic,
    sync::Arc,
};

use anyhow::Result;
use flyball_api::{ApiError, Kind, ObjectKey, Resource, SmolStr, proto::PatchRequest};
use flyball_apiserver::{Detail, Object};
use flyball_client::Client;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use self::{capture::Capture, rehearsal::Rehearsal};
pub use self::{coverage::Gap, standing::Count};

/// The objects are applied in order, and the nodes drained after that.
#[derive(Default)]
pub struct Proposal {
    pub applications: Vec<Application>,
    pub drained: Vec<String>,
    /// Where to look, beside the objects' own namespaces, for a user who may not look everywhere.
    pub namespace: SmolStr,
}

/// One write.
pub struct Application {
    pub resource: Resource,
    pub key: ObjectKey,
    /// The object as its author states it. Null for a deletion.
    pub manifest: Value,
    pub action: Action,
    /// Why the real cluster forbade it in a dry run. That stands, unless the copy knows the cause, which
    /// the applications before this one may then remove.
    pub objection: Option<ApiError>,
}

pub enum Action {
    Patch(PatchRequest),
    /// As Helm runs a hook: the object of its last run goes first if it `replaces` that, and the later applications
    /// wait until a Job or a pod has succeeded.
    Hook {
        request: PatchRequest,
        replaces: bool,
    },
    Delete,
}

pub struct Forecast {
    /// One for each application.
    pub fates: Vec<Fate>,
    /// Those that the proposal affects, and those that it names and leaves in trouble.
    pub workloads: Vec<Workload>,
    pub gaps: Vec<Gap>,
}

pub enum Fate {
    /// `before` is null for a new object.
    Written {
        before: Value,
        after: Value,
    },
    Deleted,
    Refused(ApiError),
    /// A hook before it has not succeeded.
    Unreached,
    /// The copy holds no objects of this kind.
    Untried,
}

/// What becomes of one controller's pods, or of a pod that has none.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    #[serde(flatten)]
    pub id: WorkloadId,
    /// Unset where it does not exist, and for a kind whose controller the copy does not run.
    pub before: Option<Count>,
    pub after: Option<Count>,
    pub created: Vec<Placement>,
    /// Pods that are waiting now, and would run.
    pub started: Vec<Placement>,
    pub deleted: Vec<Departure>,
    /// Of a workload that the proposal does not name, only those that it is to blame for.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadId {
    pub namespace: SmolStr,
    pub kind: SmolStr,
    pub name: SmolStr,
    pub api_version: SmolStr,
}

#[derive(Debug, Serialize)]
pub struct Placement {
    /// The real pod will have another name, if this one was generated.
    pub pod: SmolStr,
    pub node: Option<SmolStr>,
}

#[derive(Debug, Serialize)]
pub struct Departure {
    #[serde(flatten)]
    pub placement: Placement,
    #[serde(flatten)]
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(tag = "cause", rename_all = "camelCase")]
pub enum Cause {
    /// Its controller has no more use for it.
    Retired,
    Drained,
    /// It does not tolerate a taint of its node.
    Tainted,
    Preempted {
        by: WorkloadId,
    },
}

#[derive(Debug, Serialize)]
pub struct Problem {
    pub kind: ProblemKind,
    pub message: String,
    /// Empty if it is about the workload as a whole.
    pub pods: Vec<SmolStr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ProblemKind {
    /// The API server refuses what the controller creates.
    Refused,
    Unschedulable,
    Unstartable,
    /// The pod's eviction is refused.
    Blocked,
    /// The pod is deleted, and nothing replaces it.
    Lost,
    /// The pod is deleted, and does not go.
    Terminating,
    Stalled,
    Failed,
}

/// The copy runs on a blocking thread, with a virtual clock that starts at `now`.
pub async fn forecast(client: &Client, proposal: Arc<Proposal>, now: Timestamp) -> Result<Forecast> {
    let capture = Capture::read(client, &proposal).await?;
    let run = tokio::task::spawn_blocking(move || capture.compare_futures(&proposal, now));
    run.await.unwrap_or_else(|failure| panic::resume_unwind(failure.into_panic()))
}

impl Capture {
    fn compare_futures(&self, proposal: &Proposal, now: Timestamp) -> Result<Forecast> {
        let (fates, mut workloads, elapsed) = Rehearsal::run(self, proposal, now, async |rehearsal| {
            rehearsal.remove_old_hooks(&proposal.applications).await?;
            let fates = rehearsal.apply(&proposal.applications).await?;
            rehearsal.settle().await;
            rehearsal.drain(&proposal.drained).await?;
            Ok((fates, rehearsal.workloads(&proposal.applications), rehearsal.elapsed()))
        })?;

        // Time has passed, and timers have rung that would ring in any case. A second copy shows which.
        let applied: BTreeSet<_> =
            proposal.applications.iter().map(|it| WorkloadId::new(&it.resource, &it.key)).collect();
        let is_bystander = |workload: &Workload| !applied.contains(&workload.id) && !workload.is_displaced();
        if workloads.iter().any(is_bystander) {
            let anyway: BTreeMap<_, _> = Rehearsal::run(self, proposal, now, async |rehearsal| {
                tokio::time::sleep(elapsed).await;
                Ok(rehearsal.workloads(&[]).into_iter().map(|it| (it.id, it.problems)).collect())
            })?;
            let is_no_news = |workload: &Workload| {
                anyway.get(&workload.id).is_some_and(|problems| workload.has_no_problem_beyond(problems))
            };
            workloads.retain(|workload| !(is_bystander(workload) && is_no_news(workload)));
        }
        Ok(Forecast { fates, workloads, gaps: self.coverage.gaps() })
    }
}

impl Application {
    fn request(&self) -> Option<&PatchRequest> {
        match &self.action {
            Action::Patch(request) | Action::Hook { request, .. } => Some(request),
            Action::Delete => None,
        }
    }
}

impl Workload {
    fn is_displaced(&self) -> bool {
        self.deleted
            .iter()
            .any(|departure| matches!(departure.cause, Cause::Drained | Cause::Preempted { .. }))
            || self.problems.iter().any(|problem| problem.kind == ProblemKind::Blocked)
    }

    fn has_no_problem_beyond(&self, known: &[Problem]) -> bool {
        self.problems.iter().all(|problem| known.iter().any(|it| it.kind == problem.kind))
    }
}

impl WorkloadId {
    fn new(resource: &Resource, key: &ObjectKey) -> Self {
        let (ObjectKey { namespace, name }, Resource { kind, api_version, .. }) =
            (key.clone(), resource.clone());
        Self { namespace, kind, name, api_version }
    }
}

fn decode<K: Kind>(object: &Object) -> Option<K> {
    K::decode(&object.to_json(Detail::WithoutManagedFields)).ok()
}
