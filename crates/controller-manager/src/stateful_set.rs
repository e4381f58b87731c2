//! Keeps one pod for each ordinal of a StatefulSet, with its lasting name and claims.
//!
//! There are never two pods of one ordinal, because the ordinal is in the name: a pod has no
//! successor until it is gone.

mod identity;
mod ordinals;
mod steps;
mod storage;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use flyball_api::{
    Meta, ObjectKey, SmolStr,
    kinds::{ControllerRevision, PersistentVolumeClaim, PodView, StatefulSet, StatefulSetStatus},
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};

use self::steps::Step;
use crate::workload::{
    self,
    availability::Availability,
    claim::{self, claim_if},
    count,
    history::{History, HistoryOwner, revision_label_of},
    slot_backoff::SlotBackoff,
};

#[derive(Clone, Default)]
pub struct StatefulSets {
    failures: SlotBackoff,
}

/// A set with its pods and revisions.
struct Observed<'a> {
    set: &'a StatefulSet,
    pods: BTreeMap<u32, &'a PodView>,
    /// The revision from which the present rollout started, and the one to which it leads.
    current: &'a ControllerRevision,
    update: &'a ControllerRevision,
    availability: Availability<'a>,
}

#[derive(Debug)]
enum Why {
    Missing,
    MissingClaim,
    Ended,
    Surplus,
    Outdated,
    Identity,
    Retention,
    Status,
    PodKeepsFailing,
    NameTaken(SmolStr),
    ClaimIsGoing(SmolStr),
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::MissingClaim, Outcome::Done(claim)) => {
                Some(Note::normal("SuccessfulCreate", format_args!("Created claim: {claim}")))
            }
            (Self::Missing | Self::MissingClaim, _) => workload::pod_creation_note(outcome),
            (Self::Ended, Outcome::Done(pod)) => Some(Note::warning(
                "RecreatingFailedPod",
                format_args!("Pod {pod} has ended, and is made anew"),
            )),
            (Self::Ended | Self::Surplus | Self::Outdated, _) => workload::pod_deletion_note(outcome),
            (Self::Identity | Self::Retention, Outcome::Refused(error)) => {
                Some(Note::warning("FailedUpdate", error))
            }
            (Self::PodKeepsFailing, _) => {
                Some(Note::warning("BackOff", "A pod keeps failing, so the next one waits"))
            }
            (Self::NameTaken(pod), _) => {
                Some(Note::warning("FailedCreate", format_args!("Pod {pod} exists, and is not this set's")))
            }
            (Self::ClaimIsGoing(claim), _) => {
                Some(Note::normal("WaitingForClaim", format_args!("Waiting for claim {claim} to be deleted")))
            }
            (Self::Identity | Self::Retention | Self::Status, _) => None,
        }
    }
}

impl Controller for StatefulSets {
    const NAME: &'static str = "statefulset-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<StatefulSet>();
        claim::watch::<_, StatefulSet, PodView>(watches);
        claim::watch::<_, StatefulSet, ControllerRevision>(watches);
        workload::retry_refused_pods(watches);
        watches.on::<StatefulSet>(|this, change, _| this.failures.on_owner(&change));
        watches.on::<PodView>(|this, change, trigger| {
            let pod = &change.latest().metadata;
            this.failures.on_pod::<StatefulSet>(&change, Some(&pod.name), trigger);
            // A pod that the set does not own may have had a name that the set needs.
            if let (None, Some((set, _))) = (change.new, ordinals::split_name(&pod.name)) {
                let set = trigger.cluster.get::<StatefulSet>(&pod.key().sibling(set));
                trigger.queue_all(set.map(|set| set.metadata.key()));
            }
        });
        watches.on::<PersistentVolumeClaim>(|_, change, trigger| {
            if change.affects(|claim| &claim.metadata.owner_references) {
                trigger.queue_all(storage::users(&change.latest().metadata, trigger.cluster));
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(set) = cx.cluster.get::<StatefulSet>(key) else { return Plan::idle() };
        self.plan_set(set, cx).unwrap_or_else(|first| *first)
    }
}

impl StatefulSets {
    fn plan_set(&self, set: &StatefulSet, cx: &Context) -> Result<Plan, Box<Plan>> {
        let ordinal = |pod: &Meta| ordinals::of(set, pod);
        let pods = claim_if::<PodView>(set, cx.cluster, |pod| ordinal(pod).is_some())?;
        let availability = Availability::new(set.spec.min_ready_seconds, cx);
        let report = |current: &SmolStr, update: &SmolStr| {
            let status = status(set, &pods, current, update, availability);
            let write = Write::update_status(set, |set| set.status = status);
            let mut plan = Plan::about(set).with(write.map(Write::deferrable), Why::Status);
            availability.wake_for(pods.iter().copied(), &mut plan);
            plan
        };
        // In a foreground deletion, the revisions go before the pods do.
        if set.metadata.is_deleting() {
            return Ok(report(&set.status.current_revision, &set.status.update_revision));
        }

        let history = History::of(set, cx.cluster)?;
        let observed = Observed {
            set,
            pods: pods.iter().filter_map(|pod| Some((ordinal(&pod.metadata)?, *pod))).collect(),
            current: history.named(&set.status.current_revision).unwrap_or(history.latest),
            update: history.latest,
            availability,
        };
        let mut plan = report(&observed.current.metadata.name, &observed.update.metadata.name);
        self.act(&observed, cx, &mut plan);
        let in_use =
            pods.iter().map(|pod| revision_label_of(pod)).chain([StatefulSet::pod_label(observed.current)]);
        history.trim(set, in_use, &mut plan);
        Ok(plan)
    }

    /// Claims must have the right owner before any pod goes, and must exist before their own pod does.
    /// A claim that is refused holds up no pod that has all of its own.
    fn act(&self, observed: &Observed, cx: &Context, plan: &mut Plan) {
        let set = observed.set;
        if storage::apply_retention(observed, cx.cluster, plan) {
            plan.then();
        }
        let (mut claims, mut lacking_claims) = (Vec::new(), Vec::new());
        for step in steps::next(observed) {
            match step {
                Step::Create(ordinal) => {
                    let key = ordinals::pod_key(set, ordinal);
                    if cx.cluster.get::<PodView>(&key).is_some() {
                        plan.wait(Why::NameTaken(key.name));
                    } else if let Some(claim) = storage::deleting_claim(set, &key, cx.cluster) {
                        plan.wait(Why::ClaimIsGoing(claim.name));
                    } else {
                        let missing = storage::missing(set, &key, cx.cluster);
                        if missing.is_empty() {
                            plan.write(identity::create(observed, ordinal), Why::Missing);
                        } else {
                            claims.extend(missing);
                            lacking_claims.extend(identity::create(observed, ordinal));
                        }
                    }
                }
                Step::Repair(ordinal, pod) => {
                    claims.extend(storage::missing(set, &pod.metadata.key(), cx.cluster));
                    plan.write(identity::restore_identity(pod, ordinal), Why::Identity);
                }
                Step::Clear(pod) => {
                    match self.failures.paused_until(&set.metadata.key(), &pod.metadata.name, cx.now) {
                        Some(time) => plan.wake_at(time, Why::PodKeepsFailing),
                        None => plan.write(Write::delete(pod), Why::Ended),
                    }
                }
                Step::Delete(pod, why) => plan.write(Write::delete(pod), why),
            }
        }
        claims.into_iter().for_each(|claim| plan.write(claim, Why::MissingClaim));
        if !lacking_claims.is_empty() {
            plan.then();
        }
        lacking_claims.into_iter().for_each(|pod| plan.write(pod, Why::Missing));
    }
}

/// `current` and `update` name revisions. The second becomes the first once all its pods are available.
fn status(
    set: &StatefulSet,
    pods: &[&PodView],
    current: &SmolStr,
    update: &SmolStr,
    availability: Availability,
) -> StatefulSetStatus {
    let staying_at = |revision: &str| {
        count(pods.iter().filter(|pod| !pod.metadata.is_deleting() && revision_label_of(pod) == revision))
    };
    let (replicas, updated_replicas) = (count(pods), staying_at(update));
    let available_replicas = count(pods.iter().filter(|pod| pod.is_active() && availability.holds_for(pod)));
    let is_rolled_out =
        [replicas, updated_replicas, available_replicas] == [set.spec.replicas.unwrap_or(1); 3];
    let current = if is_rolled_out { update } else { current };
    StatefulSetStatus {
        observed_generation: set.metadata.generation,
        replicas,
        ready_replicas: count(pods.iter().filter(|pod| pod.is_ready() && !pod.is_finished())),
        available_replicas,
        current_replicas: staying_at(current),
        updated_replicas,
        current_revision: current.clone(),
        update_revision: update.clone(),
        collision_count: Some(set.status.collision_count.unwrap_or_default()),
    }
}

fn is_at(pod: &PodView, revision: &ControllerRevision) -> bool {
    revision_label_of(pod) == StatefulSet::pod_label(revision)
}
