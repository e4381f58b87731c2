//! The pods of workloads: one for each ordinal, never too many, and each counted once.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::Uid;
use itertools::Itertools;

use crate::{
    Change, Commit, Object, State, Verdict,
    state::{JOBS, NODES, PODS, REPLICA_SETS, STATEFUL_SETS, count, items, number, text},
};

const ORDINAL: &str = "apps.kubernetes.io/pod-index";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// A successor has its predecessor's name, so it can start as soon as that is removed. Hence only its own
/// node may remove a pod that could still be running there.
#[derive(Clone, Default)]
pub struct Ordinals {
    deleted_nodes: BTreeSet<String>,
}

impl Ordinals {
    pub fn check(&mut self, commit: &Commit, state: &State) -> Verdict {
        let deleted = commit.changes_to(NODES).filter_map(Change::deleted);
        self.deleted_nodes.extend(deleted.map(|node| node.meta.name.to_string()));
        for change in commit.changes_to(PODS) {
            let pod = change.latest();
            let Some(set) = state.controller_of(pod).filter(|it| it.resource == STATEFUL_SETS) else {
                continue;
            };
            let ordinals = state.controlled(PODS, set).filter_map(|pod| pod.meta.label(ORDINAL));
            if let Some(ordinal) = ordinals.duplicates().next() {
                return Err(format!("{set} has two pods of ordinal {ordinal}"));
            }
            // By deleting a node, a user confirms that its pods are gone.
            let was_let_go = pod.has_ended() || pod.meta.deletion_grace_period_seconds == Some(0);
            let node = pod.node().filter(|node| !was_let_go && !self.deleted_nodes.contains(*node));
            if let (None, Some(node), Some(lease)) = (&change.new, node, commit.lease()) {
                return Err(format!("{lease} freed the name of {pod}, which may still run on {node}"));
            }
        }
        Ok(())
    }
}

/// For each ReplicaSet and Job, the most pods that each generation of its spec asks for.
#[derive(Clone, Default)]
pub struct Sizes(BTreeMap<Uid, BTreeMap<i64, i64>>);

impl Sizes {
    pub fn check(&mut self, commit: &Commit, state: &State) -> Verdict {
        for (resource, size) in [(REPLICA_SETS, "replicas"), (JOBS, "parallelism")] {
            for owner in commit.changes_to(resource).map(Change::latest) {
                let sizes = self.0.entry(owner.meta.uid.clone()).or_default();
                sizes.insert(owner.meta.generation, number(&owner["spec"][size]));
            }
        }
        for pod in commit.changes_to(PODS).filter_map(Change::created).filter(|_| commit.lease().is_some()) {
            let Some(owner) = state.controller_of(pod) else { continue };
            let Some(sizes) = self.0.get(&owner.meta.uid) else { continue };
            // The controller has seen the generation that it reports, and perhaps no later one.
            let believable = sizes.range(number(&owner["status"]["observedGeneration"])..);
            let most = believable.map(|(_, size)| *size).max().unwrap_or_default();
            let active = || state.controlled(PODS, owner).filter(|pod| pod.is_active());
            require!(count(active()) <= most, "{pod} is one more than the {most} that {owner} asks for");
            if let Some(index) = active().filter_map(|pod| pod.meta.label(INDEX)).duplicates().next() {
                return Err(format!("{owner} has two pods for index {index}"));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct JobCounts(BTreeMap<Uid, JobHistory>);

#[derive(Clone, Default)]
struct JobHistory {
    pods: BTreeSet<Uid>,
    /// The indexes or, where there are none, the uids of the pods that have succeeded.
    successes: BTreeSet<String>,
    /// The pods that the status has listed, and then turned into a number.
    counted: BTreeSet<String>,
}

impl JobCounts {
    pub fn check(&mut self, commit: &Commit, _: &State) -> Verdict {
        for pod in commit.changes_to(PODS).map(Change::latest) {
            let Some(job) = pod.meta.controller().filter(|owner| owner.kind == "Job") else { continue };
            let history = self.0.entry(job.uid.clone()).or_default();
            history.pods.insert(pod.meta.uid.clone());
            if pod["status"]["phase"] == "Succeeded" {
                history.successes.insert(pod.meta.label(INDEX).unwrap_or(pod.meta.uid.as_str()).into());
            }
        }
        for change in commit.changes_to(JOBS) {
            if let (Some(old), Some(job)) = (&change.old, &change.new) {
                self.0.entry(job.meta.uid.clone()).or_default().audit(old, job)?;
            }
        }
        Ok(())
    }
}

impl JobHistory {
    fn audit(&mut self, old: &Object, job: &Object) -> Verdict {
        let listed = |job: &Object, result: &str| -> Vec<String> {
            items(&job["status"]["uncountedTerminatedPods"][result])
                .iter()
                .map(|uid| text(uid).into())
                .collect()
        };
        let total = |result| number(&job["status"][result]) + count(listed(job, result));
        for result in ["succeeded", "failed"] {
            let (before, now) = (listed(old, result), listed(job, result));
            if let Some(pod) = now.iter().find(|pod| self.counted.contains(*pod)) {
                return Err(format!("{job} lists pod {pod}, which it has counted already"));
            }
            let settled = before.into_iter().filter(|pod| !now.contains(pod)).collect_vec();
            let rise = number(&job["status"][result]) - number(&old["status"][result]);
            let is_by_index = result == "succeeded" && job["spec"]["completionMode"] == "Indexed";
            require!(
                is_by_index || rise == count(&settled),
                "{job} counts {rise} more {result} for the pods {settled:?}"
            );
            self.counted.extend(settled);
        }
        let (succeeded, failed) = (total("succeeded"), total("failed"));
        let (successes, pods) = (count(&self.successes), count(&self.pods));
        require!(succeeded <= successes, "{job} counts {succeeded} successes, and had {successes}");
        require!(succeeded + failed <= pods, "{job} counts {succeeded} and {failed} of its {pods} pods");
        Ok(())
    }
}
