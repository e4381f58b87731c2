//! Keeps one ReplicaSet for each of a Deployment's templates, and moves the pods to the current one.
//!
//! Sizes change only while every ReplicaSet's status reflects its latest spec, so the bounds of a rolling
//! update hold for the actual pods and not only for the sums of the specs.

mod revisions;
mod sizes;
mod status;
mod strategy;
#[cfg(test)]
mod tests;

use flyball_api::{
    ObjectKey, Selector, SmolStr,
    kinds::{Deployment, PodView, ReplicaSet, ResourceQuota},
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};

use self::{revisions::Revisions, strategy::Strategy};
pub use self::{revisions::number_of, status::has_timed_out};
use crate::{
    replica_set::Replicated,
    workload::claim::{self, Adopter, claim},
};

#[derive(Clone)]
pub struct Deployments;

#[derive(Debug)]
enum Why {
    NewTemplate { replicas: i32 },
    NameTaken,
    Scale { from: i32, to: i32 },
    Bookkeeping,
    BeyondHistoryLimit,
    Status,
    ProgressDeadline,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        let scaled = |set, from, to| {
            let direction = if to > from { "up" } else { "down" };
            Note::normal(
                "ScalingReplicaSet",
                format_args!("Scaled {direction} replica set {set} from {from} to {to}"),
            )
        };
        match (self, outcome) {
            (&Self::NewTemplate { replicas: replicas @ 1.. }, Outcome::Done(set)) => {
                Some(scaled(set, 0, replicas))
            }
            (Self::NewTemplate { .. }, Outcome::Refused(error)) => {
                Some(Note::warning("ReplicaSetCreateError", error))
            }
            (&Self::Scale { from, to }, Outcome::Done(set)) => Some(scaled(set, from, to)),
            _ => None,
        }
    }
}

impl Adopter for Deployment {
    fn selector(&self) -> Option<Selector> {
        Selector::try_from(&self.spec.selector).ok()
    }
}

impl Controller for Deployments {
    const NAME: &'static str = "deployment-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Deployment>();
        claim::watch::<_, Deployment, ReplicaSet>(watches);
        watches.retries_on::<ResourceQuota>();
        // Recreate waits for the old pods to end or leave, which their ReplicaSet's status does not show.
        watches.on::<PodView>(|_, change, trigger| {
            let has_left = change.affects(|pod| &pod.metadata.owner_references);
            let is_over = has_left || change.new.is_none_or(PodView::is_finished);
            let Some(pod) = change.old.filter(|_| is_over) else { return };
            let set = trigger.cluster.controller_of::<ReplicaSet>(&pod.metadata);
            let deployment = set.and_then(|set| trigger.cluster.controller_of::<Deployment>(&set.metadata));
            let waiting = deployment.filter(|deployment| Strategy::of(deployment) == Strategy::Recreate);
            trigger.queue_all(waiting.map(|deployment| deployment.metadata.key()));
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(deployment) = cx.cluster.get::<Deployment>(key) else { return Plan::idle() };
        match claim(deployment, cx.cluster) {
            Ok(sets) => plan(&Revisions::new(deployment, sets), cx),
            Err(claiming) => *claiming,
        }
    }
}

fn plan(revisions: &Revisions, cx: &Context) -> Plan {
    let deployment = revisions.deployment;
    let mut plan = Plan::about(deployment);
    let mut created: Option<SmolStr> = None;

    if !deployment.metadata.is_deleting() {
        let has_running_pods = |set: &ReplicaSet| {
            cx.cluster.controlled::<PodView>(&set.metadata).iter().any(|pod| !pod.is_finished())
        };
        let sizes = sizes::next(revisions, has_running_pods);
        match (revisions.current, sizes.current) {
            (Some(current), Some(size)) => resize(revisions, current, size, &mut plan),
            (None, Some(replicas)) => {
                let set = revisions.new_set(replicas);
                if cx.cluster.get::<ReplicaSet>(&set.metadata.key()).is_some() {
                    return plan.with(count_collision(deployment), Why::NameTaken);
                }
                created = Some(set.metadata.name.clone());
                plan.write(Write::create_for(deployment, set), Why::NewTemplate { replicas });
            }
            (_, None) => {}
        }
        // The new ReplicaSet may be refused, so the old ones are not scaled down in the same plan.
        if created.is_none() {
            for (old, size) in revisions.old.iter().zip(sizes.old) {
                resize(revisions, old, size, &mut plan);
            }
        }
    }

    let report = status::report(revisions, created, cx);
    if let Some(deadline) = report.deadline {
        plan.wake_at(deadline, Why::ProgressDeadline);
    }
    if report.is_idle && !plan.has_writes() {
        for set in revisions.beyond_history_limit() {
            plan.write(Write::delete_if_unchanged(set), Why::BeyondHistoryLimit);
        }
    }
    plan.with(report.write.map(Write::deferrable), Why::Status)
}

fn resize(revisions: &Revisions, set: &ReplicaSet, to: i32, plan: &mut Plan) {
    let from = set.replicas();
    let why = if from == to { Why::Bookkeeping } else { Why::Scale { from, to } };
    plan.write(revisions.update(set, to), why);
}

fn count_collision(deployment: &Deployment) -> Option<Write> {
    let collisions = deployment.status.collision_count.unwrap_or_default().saturating_add(1);
    Write::update_status(deployment, |deployment| deployment.status.collision_count = Some(collisions))
}

fn desired(deployment: &Deployment) -> i32 {
    deployment.spec.replicas.unwrap_or(1)
}

fn is_paused(deployment: &Deployment) -> bool {
    deployment.spec.paused == Some(true)
}
