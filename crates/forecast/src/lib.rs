//! Predicts what a change would do to a cluster, by making it in a copy.
//!
//! [`forecast`] reads the real cluster at one revision, and loads it into a cluster in memory. There the real
//! controllers and scheduler finish what they were doing, the [`Proposal`] is made, and the two settled states are
//! compared. [`plan`] builds a proposal from manifests, and adds the fields that they change.
//!
//! Nothing here prints or writes to the real cluster. The copy calls no webhook, and every run ends.
//! The tests are those of `flyball plan`, in the crate `flyball`.

mod capture;
mod comparison;
mod copy;
mod coverage;
mod placeholders;
pub mod plan;
mod prerequisites;
mod progress;
mod simulated;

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

use self::{capture::Capture, copy::ClusterCopy};
pub use self::{coverage::CoverageGap, progress::Count};

/// A change to a cluster. The operations are made in order, and the nodes drained after that.
#[derive(Default)]
pub struct Proposal {
    pub operations: Vec<Operation>,
    pub drained: Vec<String>,
    /// Where to look, beside the objects' own namespaces, for a user who may not look everywhere.
    pub namespace: SmolStr,
}

/// One write.
pub struct Operation {
    pub resource: Resource,
    pub key: ObjectKey,
    /// The object as its author states it. Null for a deletion.
    pub manifest: Value,
    pub action: Action,
    /// Why the real cluster forbade it in a dry run. That is final unless the copy refuses it for the same cause,
    /// in which case an earlier operation may remove the cause.
    pub refusal: Option<ApiError>,
}

pub enum Action {
    Patch(PatchRequest),
    /// A Helm hook. With `replaces`, the object of its last run is deleted first. Later operations
    /// wait until a Job or a pod has succeeded.
    Hook {
        request: PatchRequest,
        replaces: bool,
    },
    Delete,
}

pub struct Forecast {
    /// One for each operation.
    pub results: Vec<OperationResult>,
    /// Those that the proposal affects, and those that it names and that have a problem.
    pub workloads: Vec<Workload>,
    pub gaps: Vec<CoverageGap>,
}

pub enum OperationResult {
    /// `before` is null for a new object.
    Written {
        before: Value,
        after: Value,
    },
    Deleted,
    Refused(ApiError),
    /// A hook before it has not succeeded.
    Skipped,
    /// The copy leaves this kind out, so the operation was not tried.
    NotCopied,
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
    pub deleted: Vec<DeletedPod>,
    /// Of a workload that the proposal does not name, only the problems that the proposal causes.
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
pub struct DeletedPod {
    #[serde(flatten)]
    pub placement: Placement,
    #[serde(flatten)]
    pub cause: DeletionCause,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(tag = "cause", rename_all = "camelCase")]
pub enum DeletionCause {
    /// Its controller deletes it, in a rollout or to scale down.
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
    let run = tokio::task::spawn_blocking(move || capture.run(&proposal, now));
    run.await.unwrap_or_else(|failure| panic::resume_unwind(failure.into_panic()))
}

impl Capture {
    fn run(&self, proposal: &Proposal, now: Timestamp) -> Result<Forecast> {
        let (results, mut workloads, elapsed) = ClusterCopy::run(self, proposal, now, async |copy| {
            copy.remove_old_hooks(&proposal.operations).await?;
            let results = copy.apply(&proposal.operations).await?;
            copy.settle().await;
            copy.drain(&proposal.drained).await?;
            Ok((results, copy.workloads(&proposal.operations), copy.elapsed()))
        })?;

        // Some changes come from timers that would have fired anyway. A second, unchanged copy shows which.
        let applied: BTreeSet<_> =
            proposal.operations.iter().map(|it| WorkloadId::new(&it.resource, &it.key)).collect();
        let is_unrelated = |workload: &Workload| !applied.contains(&workload.id) && !workload.is_displaced();
        if workloads.iter().any(is_unrelated) {
            let anyway: BTreeMap<_, _> = ClusterCopy::run(self, proposal, now, async |copy| {
                tokio::time::sleep(elapsed).await;
                Ok(copy.workloads(&[]).into_iter().map(|it| (it.id, it.problems)).collect())
            })?;
            let happens_anyway = |workload: &Workload| {
                anyway.get(&workload.id).is_some_and(|problems| workload.has_no_problem_beyond(problems))
            };
            workloads.retain(|workload| !(is_unrelated(workload) && happens_anyway(workload)));
        }
        Ok(Forecast { results, workloads, gaps: self.coverage.gaps() })
    }
}

impl Operation {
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
            .any(|pod| matches!(pod.cause, DeletionCause::Drained | DeletionCause::Preempted { .. }))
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
