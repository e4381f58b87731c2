//! Marks the pods of a node that is down as unready, and deletes a pod when its toleration of its
//! node's `NoExecute` taints runs out.

use std::{collections::BTreeMap, time::Duration};

use flyball_api::{
    Condition, ConditionStatus, ObjectKey,
    kinds::{Node, PodView, Taint, TaintEffect},
};
use flyball_control_loop::{
    Context, Controller, Note, Outcome, Plan, Reason, Snapshot, Watches, Write, after_seconds,
};

use super::{is_down, readiness};

#[derive(Clone, Default)]
pub struct Evictor {
    /// The uptime at which each pod's toleration began to run.
    tolerating_since: BTreeMap<ObjectKey, Duration>,
}

#[derive(Debug)]
enum Why {
    NodeDown,
    AboutToBeDeleted,
    TolerationOver,
    Tolerating,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::NodeDown, Outcome::Done(_)) => Some(Note::warning("NodeNotReady", "Node is not ready")),
            (Self::TolerationOver, Outcome::Done(_)) => {
                Some(Note::normal("TaintManagerEviction", "Deleted for a NoExecute taint on its node"))
            }
            _ => None,
        }
    }
}

impl Controller for Evictor {
    const NAME: &'static str = "taint-eviction-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<Node>(|_, change, trigger| {
            if change.affects(|node| (readiness(node), Vec::from_iter(evicting_taints(node))))
                && change.states().any(is_down_or_tainted)
            {
                trigger.queue_all(
                    trigger
                        .cluster
                        .pods_on(&change.latest().metadata.name)
                        .into_iter()
                        .map(|pod| pod.metadata.key()),
                );
            }
        });
        watches.on::<PodView>(|this, change, trigger| match change.new {
            None => drop(this.tolerating_since.remove(&change.latest().metadata.key())),
            Some(pod) => trigger.queue_all(
                node_of(pod, trigger.cluster)
                    .filter(|node| is_down_or_tainted(node))
                    .map(|_| pod.metadata.key()),
            ),
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let since = self.tolerating_since.remove(key).unwrap_or(cx.uptime);
        let Some((pod, node)) =
            cx.cluster.get::<PodView>(key).and_then(|pod| Some((pod, node_of(pod, cx.cluster)?)))
        else {
            return Plan::idle();
        };
        let mut plan = Plan::about(pod);
        if let Some(toleration_seconds) =
            toleration_seconds(pod, node).filter(|_| !pod.metadata.is_deleting())
        {
            self.tolerating_since.insert(key.clone(), since);
            let end = after_seconds(cx.now - (cx.uptime - since), toleration_seconds);
            if end <= cx.now {
                let mark = |pod: &mut PodView| {
                    pod.mark_disrupted("DeletionByTaintManager", "Its node has a NoExecute taint.", cx.now)
                };
                plan.write(Write::update_status(pod, mark), Why::AboutToBeDeleted);
                plan.then();
                return plan.with(Write::delete(pod), Why::TolerationOver);
            }
            plan.wake_at(end, Why::Tolerating);
        }
        if is_wrongly_ready(pod, node) {
            let unready = Condition::new("Ready", false).because("NodeNotReady", "Its node is not ready.");
            plan.write(
                Write::update_status(pod, |pod| pod.status.conditions.set(unready, cx.now)),
                Why::NodeDown,
            );
        }
        plan
    }
}

/// For how many seconds the pod tolerates its node's taints, or `None` for ever.
fn toleration_seconds(pod: &PodView, node: &Node) -> Option<i64> {
    let for_taint = |taint| match pod.spec.tolerations.iter().find(|toleration| toleration.tolerates(taint)) {
        Some(toleration) => toleration.toleration_seconds.map(|seconds| seconds.max(0)),
        None => Some(0),
    };
    evicting_taints(node).filter_map(for_taint).min()
}

/// An agent that reports its node as unready is alive, so a pod that it has reported as ready since then stays
/// ready.
fn is_wrongly_ready(pod: &PodView, node: &Node) -> bool {
    let (Some(ready_since), Some(node_ready)) = (pod.ready_since(), node.status.conditions.get("Ready"))
    else {
        return false;
    };
    match node_ready.status {
        ConditionStatus::True => false,
        ConditionStatus::False => {
            node_ready.last_transition_time.is_some_and(|unready_since| ready_since <= unready_since)
        }
        ConditionStatus::Unknown => true,
    }
}

fn node_of<'a>(pod: &PodView, cluster: &'a Snapshot) -> Option<&'a Node> {
    cluster.get(&ObjectKey::cluster_wide(pod.node()?.clone()))
}

fn evicting_taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.taints.iter().filter(|taint| taint.effect == TaintEffect::NoExecute)
}

fn is_down_or_tainted(node: &Node) -> bool {
    is_down(node) || evicting_taints(node).next().is_some()
}
