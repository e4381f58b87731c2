//! Computes how many disruptions each PodDisruptionBudget allows. The API server reduces that number in the
//! commit of each eviction, so the snapshot never shows one without the other.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use flyball_api::{
    Condition, Kind, Meta, ObjectKey, OwnerReference,
    kinds::{Deployment, PodDisruptionBudget as Budget, PodView, ReplicaSet, Scale},
    proto::Target,
};
use flyball_control_loop::{Context, Controller, Index, Note, Outcome, Plan, Query, Reason, Watches, Write};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::{
    label_index,
    workload::{Rounding, count, share},
};

static BY_SELECTOR: Index<Budget> = Index(|budget| label_index::terms(&budget.metadata, budget.selector()));

#[derive(Clone)]
pub struct Budgets;

#[derive(Debug)]
enum Why {
    Status,
    SizeUnknown(String),
}

impl Reason for Why {
    fn note(&self, _: Outcome) -> Option<Note> {
        let Self::SizeUnknown(why) = self else { return None };
        Some(Note::warning("CalculateExpectedPodCountFailed", why))
    }
}

/// How many pods there should be, or why that cannot be known; or else the plan that finds out.
type Size = Result<Result<i32, String>, Box<Plan>>;

impl Controller for Budgets {
    const NAME: &'static str = "disruption-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Budget>();
        watches.reads::<ReplicaSet>();
        watches.reads::<Deployment>();
        watches.on::<PodView>(|_, change, trigger| {
            if change.affects(|pod| (is_healthy(pod), &pod.metadata.labels, pod.metadata.controller())) {
                let cluster = trigger.cluster;
                let budgets = change
                    .states()
                    .flat_map(|pod| label_index::candidates(cluster, &BY_SELECTOR, &pod.metadata));
                trigger.queue_all(budgets.map(|budget| budget.metadata.key()));
            }
        });
        // An owner of any kind may have been scaled.
        watches.on_any(|_, change, trigger| {
            let (cluster, owner) = (trigger.cluster, change.metadata());
            if owner.old.is_some()
                && owner.affects(|owner| owner.generation)
                && change.resource != PodView::resource().id
            {
                let budgets = cluster.in_namespace::<Budget>(&owner.latest().namespace);
                trigger.queue_all(
                    budgets
                        .filter(|budget| fixed_minimum(budget).is_none())
                        .map(|budget| budget.metadata.key()),
                );
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(budget) = cx.cluster.get::<Budget>(key) else { return Plan::idle() };
        let pods = budget
            .selector()
            .map(|selector| cx.cluster.matching(&key.namespace, &selector))
            .unwrap_or_default();
        let size = match (&budget.spec.min_available, &budget.spec.max_unavailable) {
            // A budget that states no limit spares nothing.
            (None, None) => Ok(Ok(0)),
            _ if fixed_minimum(budget).is_some() => Ok(Ok(count(&pods))),
            _ => intended_size(&pods, cx),
        };
        match size {
            Ok(expected) => plan(budget, &pods, expected, cx),
            Err(asking) => *asking,
        }
    }
}

fn plan(budget: &Budget, pods: &[&PodView], expected: Result<i32, String>, cx: &Context) -> Plan {
    let (mut plan, mut status) = (Plan::about(budget), budget.status.clone());
    status.observed_generation = budget.metadata.generation;
    status.current_healthy = count(pods.iter().filter(|pod| is_healthy(pod)));
    status.disruptions_allowed = 0;
    let (reason, message) = match expected {
        Ok(expected) => {
            status.expected_pods = expected;
            status.desired_healthy = match &budget.spec.max_unavailable {
                Some(spared) => (expected - share(Some(spared), expected, Rounding::Up)).max(0),
                None => share(budget.spec.min_available.as_ref(), expected, Rounding::Up),
            };
            if expected > 0 {
                status.disruptions_allowed = (status.current_healthy - status.desired_healthy).max(0);
            }
            (
                if status.disruptions_allowed > 0 { "SufficientPods" } else { "InsufficientPods" },
                String::new(),
            )
        }
        Err(why) => {
            plan.wait(Why::SizeUnknown(why.clone()));
            ("SyncFailed", why)
        }
    };
    let allowed =
        Condition::new("DisruptionAllowed", status.disruptions_allowed > 0).because(reason, message);
    status.conditions.set(Condition { observed_generation: status.observed_generation, ..allowed }, cx.now);
    plan.with(Write::update_status(budget, |budget| budget.status = status), Why::Status)
}

/// The sum of the sizes of the pods' controllers. A pod without one adds nothing.
fn intended_size(pods: &[&PodView], cx: &Context) -> Size {
    let controllers = pods.iter().filter_map(|pod| {
        let set = cx.cluster.controller_of::<ReplicaSet>(&pod.metadata);
        let deployed = set.filter(|set| cx.cluster.controller_of::<Deployment>(&set.metadata).is_some());
        let dependent = deployed.map_or(&pod.metadata, |set| &set.metadata);
        dependent.controller().map(|controller| (&controller.uid, (controller, dependent)))
    });
    let mut total = 0_i32;
    for (controller, dependent) in controllers.collect::<BTreeMap<_, _>>().into_values() {
        match size_of(controller, dependent, cx)? {
            Ok(size) => total = total.saturating_add(size),
            Err(why) => {
                return Ok(Err(format!(
                    "Cannot read the scale of {} {}: {why}",
                    controller.kind, controller.name
                )));
            }
        }
    }
    Ok(Ok(total))
}

fn size_of(controller: &OwnerReference, dependent: &Meta, cx: &Context) -> Size {
    let deployed =
        cx.cluster.controller_of::<Deployment>(dependent).and_then(|deployment| deployment.spec.replicas);
    if let Some(size) = deployed.or_else(|| cx.cluster.controller_of::<ReplicaSet>(dependent)?.spec.replicas)
    {
        return Ok(Ok(size));
    }
    let Some(resource) = cx.cluster.resource_of(controller) else {
        return Ok(Err("no such kind is served".into()));
    };
    let answer =
        cx.ask(Query::Get(Target::new(resource, &controller.key(resource, dependent)).subresource("scale")))?;
    Ok(Scale::read(answer).map(|scale| scale.spec.replicas))
}

fn fixed_minimum(budget: &Budget) -> Option<i32> {
    match budget.spec.min_available {
        Some(IntOrString::Int(minimum)) => Some(minimum),
        _ => None,
    }
}

fn is_healthy(pod: &PodView) -> bool {
    pod.is_ready() && pod.is_active()
}
