//! The kinds that keep pods running. A workload's status says how far it is from its spec, and its pods say why.

mod matching;
pub mod next_pod;
mod owned_pods;

use std::cmp::Reverse;

use flyball_api::{
    Kind, Meta, Selector,
    kinds::{DaemonSet, Deployment, ReplicaSet, ReplicaSetStatus, ReplicationController, StatefulSet},
    references::drop_replaced_volumes,
    well_known::annotations,
};

pub use self::{
    matching::{SELECTS_NOTHING, is_scaled_to_zero, matching},
    owned_pods::{OwnedPods, pods, selector},
};
use crate::{
    Evidence, Finding, ReadError, admission::Refusal, daemons, deletion, finding::or_unknown, pod, wording,
};

pub fn deployment(evidence: &Evidence, deployment: &Deployment) -> Finding {
    let (meta, spec, status) = (&deployment.metadata, &deployment.spec, &deployment.status);
    let wanted = spec.replicas.unwrap_or(1);
    let outdated = status.replicas.saturating_sub(status.updated_replicas);
    let is_complete = [status.replicas, status.updated_replicas, status.available_replicas] == [wanted; 3];
    let progress =
        Progress { wanted, available: status.available_replicas, ready: status.ready_replicas, outdated };
    let progressing = status.conditions.get("Progressing").filter(|_| !is_complete);
    let has_never_rolled_out = meta.annotation(annotations::DEPLOYMENT_REVISION).is_none() && !is_complete;
    let halt = match progressing.map(|condition| (condition.reason.as_str(), condition)) {
        _ if spec.paused == Some(true) && (outdated > 0 || has_never_rolled_out) => {
            Some(Finding::fault("Paused", "the rollout is paused").fix(wording::kubectl(
                "rollout resume",
                Deployment::resource(),
                meta,
                &[],
            )))
        }
        Some(("ProgressDeadlineExceeded", _)) => Some(stalled(deployment, outdated > 0)),
        Some((reason @ "ReplicaSetCreateError", condition)) => {
            let event =
                evidence.latest_event(meta, Default::default(), |it| it.reason == reason).ok().flatten();
            Some(event.map_or(Refusal::Condition(&condition.message), Refusal::Event).finding())
        }
        _ => None,
    };
    let finding = Finding::state(is_complete, progress.summary())
        .because(unobserved(evidence, meta, status.observed_generation))
        .because(halt)
        .because(or_unknown(revisions(evidence, deployment, is_complete)))
        .because(next_pod::failed_restart(evidence, deployment, &selector(&spec.selector)));
    next_pod::check(evidence, finding, meta, spec.template.spec.as_ref())
}

fn stalled(deployment: &Deployment, can_go_back: bool) -> Finding {
    let deadline = deployment.spec.progress_deadline_seconds.unwrap_or(600);
    let undo = wording::kubectl("rollout undo", Deployment::resource(), &deployment.metadata, &[]);
    let back = if can_go_back { format!(", or go back: {undo}") } else { String::new() };
    Finding::fault(
        "RolloutStalled",
        format!("the rollout has stalled: no progress within its deadline of {deadline}s"),
    )
    .fix(format!("mend the new pods{back}"))
}

/// The faults of a Deployment's ReplicaSets, the newest first.
fn revisions(
    evidence: &Evidence,
    deployment: &Deployment,
    is_complete: bool,
) -> Result<Vec<Finding>, ReadError> {
    let (meta, labels) = (&deployment.metadata, selector(&deployment.spec.selector));
    let mut sets = evidence.list::<ReplicaSet>(&meta.namespace, |all| all.labels(&labels))?;
    sets.retain(|set| set.metadata.is_controlled_by(meta));
    let number = |set: &ReplicaSet| {
        set.metadata.annotation(annotations::DEPLOYMENT_REVISION).and_then(|it| it.parse::<u64>().ok())
    };
    sets.sort_by_key(|set| Reverse(number(set)));
    let is_recreated =
        deployment.spec.strategy.as_ref().is_some_and(|it| it.type_.as_deref() == Some("Recreate"));
    let mut findings = Vec::new();
    for set in sets {
        let finding = if set.metadata.is_deleting() && !is_complete {
            deletion::diagnose(evidence, ReplicaSet::resource(), &set.metadata)
        } else if set.spec.replicas != Some(0) {
            replicas(evidence, pods_of_set(set), set.spec.replicas, &set.status)
        } else if is_recreated && !is_complete {
            let pods = pods(evidence, &set.metadata, &selector(&set.spec.selector))?;
            let lingering = pod::faults(evidence, pods.into_iter().filter(|pod| !pod.is_finished()));
            Finding::state(true, "its pods must be gone before the new ones start").because(lingering)
        } else {
            continue;
        };
        let summary = match number(set) {
            Some(number) => format!("revision {number}, {}", finding.summary),
            None => finding.summary.clone(),
        };
        findings.extend(Finding { summary, ..finding }.of::<ReplicaSet>(&set.metadata).unless_healthy());
    }
    Ok(findings)
}

pub fn replica_set(evidence: &Evidence, set: &ReplicaSet) -> Finding {
    // A ReplicaSet with no replicas is an earlier revision, so its template need not be able to start.
    let template = pods_of_set(set).template.filter(|_| set.spec.replicas != Some(0));
    let finding = replicas(evidence, pods_of_set(set), set.spec.replicas, &set.status);
    next_pod::check(evidence, finding, &set.metadata, template)
}

fn pods_of_set(set: &ReplicaSet) -> OwnedPods<'_> {
    OwnedPods::new(&set.metadata, selector(&set.spec.selector), set.spec.template.as_ref())
}

pub fn replication_controller(evidence: &Evidence, set: &ReplicationController) -> Finding {
    let labels = Selector::exactly(set.spec.selector.iter().flatten());
    let owned = OwnedPods::new(&set.metadata, labels, set.spec.template.as_ref());
    let template = owned.template;
    next_pod::check(
        evidence,
        replicas(evidence, owned, set.spec.replicas, &set.status),
        &set.metadata,
        template,
    )
}

fn replicas<'a>(
    evidence: &Evidence,
    owned: OwnedPods<'a>,
    wanted: Option<i32>,
    status: &'a ReplicaSetStatus,
) -> Finding {
    let wanted = wanted.unwrap_or(1);
    let progress =
        Progress { wanted, available: status.available_replicas, ready: status.ready_replicas, outdated: 0 };
    let refusal = status.conditions.get("ReplicaFailure").map(|failure| Refusal::Condition(&failure.message));
    progress.diagnose(evidence, OwnedPods { refusal, ..owned }, status.observed_generation)
}

pub fn stateful_set(evidence: &Evidence, set: &StatefulSet) -> Finding {
    let (spec, status) = (&set.spec, &set.status);
    let wanted = spec.replicas.unwrap_or(1);
    let held_back = match &spec.update_strategy {
        Some(strategy) if strategy.type_.as_deref() == Some("OnDelete") => wanted,
        Some(strategy) => strategy.rolling_update.as_ref().and_then(|it| it.partition).unwrap_or(0),
        None => 0,
    };
    let outdated =
        status.replicas.min(wanted).saturating_sub(held_back).saturating_sub(status.updated_replicas);
    let progress =
        Progress { wanted, available: status.available_replicas, ready: status.ready_replicas, outdated };
    let mut template = spec.template.clone();
    if let Some(volumes) = template.spec.as_mut().and_then(|it| it.volumes.as_mut()) {
        drop_replaced_volumes(set, volumes);
    }
    let owned = OwnedPods {
        is_ordered: spec.pod_management_policy.as_deref() != Some("Parallel"),
        ..OwnedPods::new(&set.metadata, selector(&spec.selector), Some(&template))
    };
    let restart = next_pod::failed_restart(evidence, set, &owned.labels);
    let finding = progress.diagnose(evidence, owned, status.observed_generation).because(restart);
    next_pod::check(evidence, finding, &set.metadata, template.spec.as_ref())
}

pub fn daemon_set(evidence: &Evidence, set: &DaemonSet) -> Finding {
    let (spec, status) = (&set.spec, &set.status);
    let rolls = spec.update_strategy.as_ref().is_none_or(|it| it.type_.as_deref() != Some("OnDelete"));
    let progress = Progress {
        wanted: status.desired_number_scheduled,
        available: status.number_available,
        ready: status.number_ready,
        outdated: if rolls {
            status.current_number_scheduled.saturating_sub(status.updated_number_scheduled)
        } else {
            0
        },
    };
    let idle = (progress.wanted == 0 && status.observed_generation >= set.metadata.generation).then(|| {
        Finding::unproven("no node both matches its selector and has only taints that it tolerates")
            .fix("label a node to match, or add a toleration, unless it is meant to run nowhere")
    });
    let owned = OwnedPods::new(&set.metadata, selector(&spec.selector), Some(&spec.template));
    let restart = next_pod::failed_restart(evidence, set, &owned.labels);
    let finding =
        progress.diagnose(evidence, owned, status.observed_generation).because(idle).because(restart);
    next_pod::check(evidence, finding, &set.metadata, spec.template.spec.as_ref())
}

/// A workload's counts of pods.
struct Progress {
    wanted: i32,
    available: i32,
    ready: i32,
    /// The pods that a rollout has yet to replace.
    outdated: i32,
}

impl Progress {
    fn diagnose(&self, evidence: &Evidence, owned: OwnedPods, observed_generation: i64) -> Finding {
        Finding::state(self.available >= self.wanted && self.outdated <= 0, self.summary())
            .because(unobserved(evidence, owned.owner, observed_generation))
            .because(owned.faults(evidence, self.wanted))
    }

    fn summary(&self) -> String {
        let Self { wanted, available, ready, outdated } = *self;
        let mut summary = if available > wanted {
            format!("{} available, for a goal of {wanted}", wording::count(available, "pod"))
        } else if wanted == 0 {
            "it wants no pods, and has none available".into()
        } else {
            format!("{available} of {} available", wording::count(wanted, "pod"))
        };
        if ready > available {
            summary += &format!(", {} ready for less than minReadySeconds", ready.saturating_sub(available));
        }
        if outdated > 0 {
            summary += &format!(", {outdated} still to be replaced");
        }
        summary
    }
}

/// The counts in a status mean nothing until the controller has observed the current spec.
fn unobserved(evidence: &Evidence, object: &Meta, observed_generation: i64) -> Option<Finding> {
    (observed_generation < object.generation).then(|| daemons::unobserved(evidence))
}
