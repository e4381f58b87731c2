//! Keeps one pod of a DaemonSet on each eligible node.
//!
//! A plan takes one pass over the nodes and the set's pods. A node's heartbeats cause none, nor do
//! labels and taints that leave its eligibility as it was.

mod eligibility;
mod node_pods;
mod rollout;
#[cfg(test)]
mod tests;

use flyball_api::{
    ObjectKey,
    kinds::{ControllerRevision, DaemonSet, DaemonSetStatus, Node, Phase, PodView},
    well_known::{annotations, labels},
};
use flyball_control_loop::{
    Change, Context, Controller, Note, Outcome, Plan, Reason, Trigger, Watches, Write,
};

pub use self::eligibility::node_of;
use self::{
    eligibility::{Eligibility, NodeRequirements},
    node_pods::NodePods,
    rollout::Step,
};
use crate::workload::{
    self, MAX_PODS_PER_PLAN,
    availability::Availability,
    claim::{self, claim},
    count,
    history::{History, HistoryOwner, revision_label_of},
    slot_backoff::SlotBackoff,
    template,
};

const GENERATION_LABEL: &str = "pod-template-generation";

#[derive(Clone, Default)]
pub struct DaemonSets {
    failures: SlotBackoff,
}

#[derive(Debug)]
enum Why {
    Missing,
    Failed,
    Succeeded,
    Ineligible,
    Duplicate,
    Outdated,
    PodKeepsFailing,
    Status,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::Missing, _) => workload::pod_creation_note(outcome),
            (Self::Failed, Outcome::Done(pod)) => {
                Some(Note::warning("FailedDaemonPod", format_args!("Pod {pod} has failed, and is replaced")))
            }
            (Self::Succeeded, Outcome::Done(pod)) => {
                Some(Note::normal("SucceededDaemonPod", format_args!("Pod {pod} has ended, and is replaced")))
            }
            (Self::Failed | Self::Succeeded | Self::Ineligible | Self::Duplicate | Self::Outdated, _) => {
                workload::pod_deletion_note(outcome)
            }
            (Self::PodKeepsFailing, _) => {
                Some(Note::warning("BackOff", "Pods keep failing on a node, so the next one waits"))
            }
            (Self::Status, _) => None,
        }
    }
}

impl Controller for DaemonSets {
    const NAME: &'static str = "daemonset-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<DaemonSet>();
        claim::watch::<_, DaemonSet, PodView>(watches);
        claim::watch::<_, DaemonSet, ControllerRevision>(watches);
        workload::retry_refused_pods(watches);
        watches.on::<Node>(|_, change, trigger| on_node(&change, trigger));
        watches.on::<DaemonSet>(|this, change, _| this.failures.on_owner(&change));
        watches.on::<PodView>(|this, change, trigger| {
            this.failures.on_pod::<DaemonSet>(&change, node_of(change.latest()), trigger);
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(set) = cx.cluster.get::<DaemonSet>(key) else { return Plan::idle() };
        self.plan_set(set, cx).unwrap_or_else(|first| *first)
    }
}

fn on_node(change: &Change<Node>, trigger: &mut Trigger<ObjectKey>) {
    if !change.affects(|node| (&node.metadata.labels, &node.spec.taints)) {
        return;
    }
    let (Some(old), Some(new)) = (change.old, change.new) else {
        return trigger.queue_all(trigger.cluster.all::<DaemonSet>().map(|set| set.metadata.key()));
    };
    let is_affected = |set: &&DaemonSet| {
        NodeRequirements::of(set).is_some_and(|rules| rules.eligibility(old) != rules.eligibility(new))
    };
    trigger.queue_all(trigger.cluster.all::<DaemonSet>().filter(is_affected).map(|set| set.metadata.key()));
}

impl DaemonSets {
    fn plan_set(&self, set: &DaemonSet, cx: &Context) -> Result<Plan, Box<Plan>> {
        let pods = claim::<PodView>(set, cx.cluster)?;
        let rules = NodeRequirements::of(set).ok_or_else(Box::default)?;
        let availability = Availability::new(set.spec.min_ready_seconds, cx);
        let report = |nodes: &[NodePods], revision_label: &str| {
            let status = status(set, nodes, revision_label, availability);
            let write = Write::update_status(set, |set| set.status = status);
            let mut plan = Plan::about(set).with(write.map(Write::deferrable), Why::Status);
            availability.wake_for(pods.iter().copied(), &mut plan);
            plan
        };
        let history = match History::of(set, cx.cluster) {
            Ok(history) if !set.metadata.is_deleting() => history,
            Err(first) if !set.metadata.is_deleting() => return Err(first),
            // In a foreground deletion, the revisions go before the pods do.
            going => {
                let hash = template::hash(&set.spec.template, set.status.collision_count);
                let revision_label =
                    going.map_or(hash.as_str(), |history| DaemonSet::pod_label(history.latest));
                return Ok(report(
                    &node_pods::by_node(&rules, &pods, revision_label, cx.cluster).0,
                    revision_label,
                ));
            }
        };
        let revision_label = DaemonSet::pod_label(history.latest);
        let (nodes, for_missing_nodes) = node_pods::by_node(&rules, &pods, revision_label, cx.cluster);
        let mut plan = report(&nodes, revision_label);

        let mut steps = rollout::steps(set, &nodes, availability);
        steps.extend(for_missing_nodes.into_iter().map(|pod| Step::Delete(pod, Why::Ineligible)));
        let paused_until = |step: &Step| match step {
            Step::Clear { node, .. } => self.failures.paused_until(&set.metadata.key(), node, cx.now),
            Step::Create { .. } | Step::Delete(..) => None,
        };
        if let Some(time) = steps.iter().filter_map(paused_until).min() {
            plan.wake_at(time, Why::PodKeepsFailing);
        }
        for step in steps.into_iter().filter(|step| paused_until(step).is_none()).take(MAX_PODS_PER_PLAN) {
            match step {
                Step::Create { node } => plan.write(create(set, node, revision_label), Why::Missing),
                Step::Clear { pod, .. } => {
                    let why = if pod.status.phase == Phase::Failed { Why::Failed } else { Why::Succeeded };
                    plan.write(Write::delete(pod), why);
                }
                Step::Delete(pod, why) => plan.write(Write::delete(pod), why),
            }
        }
        history.trim(set, pods.iter().map(|pod| revision_label_of(pod)), &mut plan);
        Ok(plan)
    }
}

fn create(set: &DaemonSet, node: &str, revision_label: &str) -> Write {
    let mut pod = template::pod(&set.spec.template, &set.metadata);
    pod.metadata.labels.insert(labels::CONTROLLER_REVISION_HASH, revision_label);
    if let Some(generation) = set.metadata.annotation(annotations::DAEMON_SET_TEMPLATE_GENERATION) {
        pod.metadata.labels.insert(GENERATION_LABEL, generation);
    }
    pod.spec.tolerations = Some(eligibility::tolerations(&pod.spec));
    eligibility::pin(&mut pod.spec, node);
    Write::create_for(set, pod)
}

fn status(
    set: &DaemonSet,
    nodes: &[NodePods],
    revision_label: &str,
    availability: Availability,
) -> DaemonSetStatus {
    let desired = || nodes.iter().filter(|node_pods| node_pods.eligibility == Eligibility::Wanted);
    let scheduled = || desired().filter_map(NodePods::representative);
    // A pod that is on its way out completes no rollout.
    let staying = || scheduled().filter(|pod| pod.is_active());
    let number_available = count(staying().filter(|pod| availability.holds_for(pod)));
    DaemonSetStatus {
        observed_generation: set.metadata.generation,
        desired_number_scheduled: count(desired()),
        current_number_scheduled: count(scheduled()),
        updated_number_scheduled: count(staying().filter(|pod| revision_label_of(pod) == revision_label)),
        number_misscheduled: count(nodes) - count(desired()),
        number_ready: count(scheduled().filter(|pod| pod.is_ready())),
        number_available,
        number_unavailable: count(desired()) - number_available,
        collision_count: set.status.collision_count,
    }
}
