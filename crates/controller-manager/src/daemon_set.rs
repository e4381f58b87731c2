//! Keeps one pod of a DaemonSet on each eligible node.
//!
//! A plan takes one pass over the nodes and the set's pods. A node's heartbeats cause none, nor do
//! labels and taints that leave its eligibility as it was.

mod eligibility;
mod rollout;
mod site;
#[cfg(test)]
mod tests;

use flyball_api::{
    ObjectKey,
    kinds::{ControllerRevision, DaemonSet, DaemonSetStatus, Node, Phase, PodView},
};
use flyball_control_loop::{
    Change, Context, Controller, Note, Outcome, Plan, Reason, Trigger, Watches, Write,
};

pub use self::eligibility::node_of;
use self::{
    eligibility::{Eligibility, Rules},
    rollout::Step,
    site::Site,
};
use crate::workload::{
    self, MOST_PODS_AT_ONCE,
    availability::Availability,
    claim::{self, claim},
    count,
    history::{History, REVISION_LABEL, Versioned, mark_of},
    places::PlaceFailures,
    template,
};

/// The API server counts the changes of the template in this annotation, and pods carry the count as a label.
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
const GENERATION_LABEL: &str = "pod-template-generation";

#[derive(Clone, Default)]
pub struct DaemonSets {
    failures: PlaceFailures,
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
        watches.on::<Node>(|_, change, trigger| notice_node(&change, trigger));
        watches.on::<DaemonSet>(|this, change, _| this.failures.notice_owner(&change));
        watches.on::<PodView>(|this, change, trigger| {
            this.failures.notice_pod::<DaemonSet>(&change, node_of(change.latest()), trigger);
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(set) = cx.cluster.get::<DaemonSet>(key) else { return Plan::idle() };
        self.plan_set(set, cx).unwrap_or_else(|first| *first)
    }
}

fn notice_node(change: &Change<Node>, trigger: &mut Trigger<ObjectKey>) {
    if !change.affects(|node| (&node.metadata.labels, &node.spec.taints)) {
        return;
    }
    let (Some(old), Some(new)) = (change.old, change.new) else {
        return trigger.queue_all(trigger.cluster.all::<DaemonSet>().map(|set| set.metadata.key()));
    };
    let minds = |set: &&DaemonSet| Rules::of(set).is_some_and(|rules| rules.judge(old) != rules.judge(new));
    trigger.queue_all(trigger.cluster.all::<DaemonSet>().filter(minds).map(|set| set.metadata.key()));
}

impl DaemonSets {
    fn plan_set(&self, set: &DaemonSet, cx: &Context) -> Result<Plan, Box<Plan>> {
        let pods = claim::<PodView>(set, cx.cluster)?;
        let rules = Rules::of(set).ok_or_else(Box::default)?;
        let availability = Availability::new(set.spec.min_ready_seconds, cx);
        let report = |sites: &[Site], mark: &str| {
            let status = status(set, sites, mark, availability);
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
                let mark = going.map_or(hash.as_str(), |history| DaemonSet::mark(history.latest));
                return Ok(report(&site::survey(&rules, &pods, mark, cx.cluster).0, mark));
            }
        };
        let mark = DaemonSet::mark(history.latest);
        let (sites, homeless) = site::survey(&rules, &pods, mark, cx.cluster);
        let mut plan = report(&sites, mark);

        let mut steps = rollout::steps(set, &sites, availability);
        steps.extend(homeless.into_iter().map(|pod| Step::Delete(pod, Why::Ineligible)));
        let paused_until = |step: &Step| match step {
            Step::Clear { node, .. } => self.failures.paused_until(&set.metadata.key(), node, cx.now),
            Step::Create { .. } | Step::Delete(..) => None,
        };
        if let Some(time) = steps.iter().filter_map(paused_until).min() {
            plan.wake_at(time, Why::PodKeepsFailing);
        }
        for step in steps.into_iter().filter(|step| paused_until(step).is_none()).take(MOST_PODS_AT_ONCE) {
            match step {
                Step::Create { node } => plan.write(create(set, node, mark), Why::Missing),
                Step::Clear { pod, .. } => {
                    let why = if pod.status.phase == Phase::Failed { Why::Failed } else { Why::Succeeded };
                    plan.write(Write::delete(pod), why);
                }
                Step::Delete(pod, why) => plan.write(Write::delete(pod), why),
            }
        }
        history.trim(set, pods.iter().map(|pod| mark_of(pod)), &mut plan);
        Ok(plan)
    }
}

fn create(set: &DaemonSet, node: &str, mark: &str) -> Write {
    let mut pod = template::pod(&set.spec.template, &set.metadata);
    pod.metadata.labels.insert(REVISION_LABEL, mark);
    if let Some(generation) = set.metadata.annotation(TEMPLATE_GENERATION) {
        pod.metadata.labels.insert(GENERATION_LABEL, generation);
    }
    pod.spec.tolerations = Some(eligibility::tolerations(&pod.spec));
    eligibility::pin(&mut pod.spec, node);
    Write::create_for(set, pod)
}

fn status(set: &DaemonSet, sites: &[Site], mark: &str, availability: Availability) -> DaemonSetStatus {
    let desired = || sites.iter().filter(|site| site.eligibility == Eligibility::Wanted);
    let scheduled = || desired().filter_map(Site::representative);
    // A pod that is on its way out completes no rollout.
    let staying = || scheduled().filter(|pod| pod.is_active());
    let number_available = count(staying().filter(|pod| availability.holds_for(pod)));
    DaemonSetStatus {
        observed_generation: set.metadata.generation,
        desired_number_scheduled: count(desired()),
        current_number_scheduled: count(scheduled()),
        updated_number_scheduled: count(staying().filter(|pod| mark_of(pod) == mark)),
        number_misscheduled: count(sites) - count(desired()),
        number_ready: count(scheduled().filter(|pod| pod.is_ready())),
        number_available,
        number_unavailable: count(desired()) - number_available,
        collision_count: set.status.collision_count,
    }
}
