//! Removes the pods that no node agent will: those of a node that is gone or out of service, and the
//! oldest finished ones when there are too many.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{Node, Phase, PodView, Taint},
};
use flyball_control_loop::{Context, Controller, Plan, Reason, Watches, Write};
use jiff::Timestamp;

use crate::workload::MAX_PODS_PER_PLAN;

/// A node may be about to register, or to register again, with its pods still running.
const QUARANTINE: Duration = Duration::from_secs(40);

#[derive(Clone)]
pub struct PodCollector {
    max_finished: usize,
    /// Oldest first.
    finished: BTreeSet<(Timestamp, ObjectKey)>,
    /// The uptime at which each node that has pods was first found missing.
    missing_since: BTreeMap<SmolStr, Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    PodsOn(SmolStr),
    NeverPlaced(ObjectKey),
    Finished,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug)]
enum Why {
    NodeMissing,
    NodeOutOfService,
    DeletedBeforePlacement,
    TooManyFinished,
}

impl Reason for Why {}

impl PodCollector {
    pub fn keeping(max_finished: usize) -> Self {
        Self { max_finished, finished: BTreeSet::new(), missing_since: BTreeMap::new() }
    }

    fn clear_node(&mut self, name: &SmolStr, cx: &Context) -> Plan {
        let node = cx.cluster.get::<Node>(&ObjectKey::cluster_wide(name.clone()));
        let mut pods = cx.cluster.pods_on(name);
        if node.is_some() || pods.is_empty() {
            self.missing_since.remove(name);
            pods.retain(|pod| node.is_some_and(is_out_of_service) && pod.metadata.is_deleting());
            return force_delete(pods, Why::NodeOutOfService, cx.now);
        }
        let missing_for = cx.uptime - *self.missing_since.entry(name.clone()).or_insert(cx.uptime);
        let mut plan = Plan::idle();
        match QUARANTINE.saturating_sub(missing_for) {
            Duration::ZERO => plan = force_delete(pods, Why::NodeMissing, cx.now),
            left => plan.wake_at(cx.now + left, Why::NodeMissing),
        }
        plan
    }

    fn trim_finished(&self, cx: &Context) -> Plan {
        let excess = self.finished.len().saturating_sub(self.max_finished).min(MAX_PODS_PER_PLAN);
        let oldest = self.finished.iter().take(excess).filter_map(|(_, key)| cx.cluster.get::<PodView>(key));
        oldest.fold(Plan::idle(), |plan, pod| plan.with(Write::delete(pod), Why::TooManyFinished))
    }
}

impl Controller for PodCollector {
    const NAME: &'static str = "pod-garbage-collector";
    type Key = Task;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<Node>(|_, change, trigger| {
            if change.affects(is_out_of_service) {
                trigger.queue(Task::PodsOn(change.latest().metadata.name.clone()));
            }
        });
        watches.on::<PodView>(|this, change, trigger| {
            let pod = change.latest();
            let is_abandoned = |name: &SmolStr| {
                trigger.cluster.get(&ObjectKey::cluster_wide(name.clone())).is_none_or(is_out_of_service)
            };
            match pod.node() {
                Some(name) if is_abandoned(name) => trigger.queue(Task::PodsOn(name.clone())),
                None if pod.metadata.is_deleting() => trigger.queue(Task::NeverPlaced(pod.metadata.key())),
                _ => {}
            }

            let is_kept = |pod: &&PodView| pod.is_finished() && !pod.metadata.is_deleting();
            let entry = || (pod.metadata.creation_timestamp, pod.metadata.key());
            if change.new.filter(is_kept).is_some() {
                this.finished.insert(entry());
            } else if change.old.filter(is_kept).is_some() {
                this.finished.remove(&entry());
            }
            if this.finished.len() > this.max_finished {
                trigger.queue(Task::Finished);
            }
        });
    }

    fn plan(&mut self, task: &Task, cx: &Context) -> Plan {
        match task {
            Task::PodsOn(node) => self.clear_node(node, cx),
            Task::Finished => self.trim_finished(cx),
            Task::NeverPlaced(key) => {
                let pod = cx
                    .cluster
                    .get::<PodView>(key)
                    .filter(|pod| pod.node().is_none() && pod.metadata.is_deleting());
                force_delete(Vec::from_iter(pod), Why::DeletedBeforePlacement, cx.now)
            }
        }
    }
}

fn is_out_of_service(node: &Node) -> bool {
    !node.is_ready() && node.spec.taints.iter().any(|taint| taint.key == Taint::OUT_OF_SERVICE)
}

/// Marks pods as failed, so that a Job counts them, and then deletes them without waiting for a node.
fn force_delete(pods: Vec<&PodView>, why: Why, now: Timestamp) -> Plan {
    let mut plan = Plan::idle();
    for pod in pods.iter().copied().filter(|pod| !pod.is_finished()) {
        let fail = |pod: &mut PodView| {
            pod.status.phase = Phase::Failed;
            if let Why::NodeMissing = why {
                pod.mark_disrupted("DeletionByPodGC", "Its node no longer exists.", now);
            }
        };
        plan.write(Write::update_status(pod, fail), why);
    }
    plan.then();
    for pod in pods.into_iter().filter(|pod| pod.metadata.deletion_grace_period_seconds != Some(0)) {
        plan.write(Write::delete(pod).at_once(), why);
    }
    plan
}
