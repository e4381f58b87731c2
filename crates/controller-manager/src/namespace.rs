//! Empties a namespace that is being deleted, and then lets it go. Pods go first, so that none runs
//! without its network policies, its credentials or its configuration.
//!
//! The API server admits nothing new into such a namespace, so once the snapshot shows it empty, it is.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use flyball_api::{
    Condition, Kind, Meta, ObjectKey, ResourceId,
    kinds::{Event, Namespace, PodView},
    well_known::finalizers,
};
use flyball_control_loop::{Context, Controller, Plan, Reason, Watches, Write};

const CONTENT_REMAINING: &str = "NamespaceContentRemaining";
/// A condition names this many objects, and counts the rest.
const MAX_NAMED: usize = 10;
/// Pods, and what would keep trying to replace them.
const FIRST_TO_GO: [&str; 8] = [
    "pods",
    "replicationcontrollers",
    "daemonsets.apps",
    "deployments.apps",
    "replicasets.apps",
    "statefulsets.apps",
    "cronjobs.batch",
    "jobs.batch",
];

#[derive(Clone)]
pub struct Namespaces;

#[derive(Debug)]
enum Why {
    NamespaceDeleted,
    Empty,
    Status,
}

impl Reason for Why {}

impl Controller for Namespaces {
    const NAME: &'static str = "namespace-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Namespace>();
        watches.on_any(|_, change, trigger| {
            let home = ObjectKey::cluster_wide(change.metadata().latest().namespace.clone());
            if trigger.cluster.get::<Namespace>(&home).is_some_and(is_to_be_emptied) {
                trigger.queue(home);
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let Some(namespace) =
            cx.cluster.get::<Namespace>(key).filter(|namespace| is_to_be_emptied(namespace))
        else {
            return Plan::idle();
        };
        let has_pods = cx.cluster.contents(&key.name).any(|(id, _)| *id == PodView::resource().id);
        let is_due = |id: &ResourceId| !has_pods || FIRST_TO_GO.contains(&id.as_str());
        let contents: Vec<_> = cx.cluster.contents(&key.name).filter(|(id, _)| is_due(id)).collect();
        let mut plan = Plan::about(namespace);
        let report = || {
            Write::update_status(namespace, |namespace| {
                for condition in conditions(&contents, cx) {
                    namespace.status.conditions.set(condition, cx.now);
                }
            })
        };
        if contents.is_empty() {
            // Another finalizer may keep the namespace, so its conditions must stop naming objects that are
            // gone.
            if namespace.status.conditions.is_true(CONTENT_REMAINING) {
                return plan.with(report(), Why::Status);
            }
            // Events are not in the snapshot, and nothing can hold them up for long.
            plan.write(Write::delete_collection(Event::resource(), &key.name), Why::NamespaceDeleted);
            plan.then();
            return plan.with(release(namespace), Why::Empty);
        }

        let untouched: BTreeSet<_> =
            contents.iter().filter(|(_, object)| !object.is_deleting()).map(|(id, _)| *id).collect();
        for resource in untouched.iter().filter_map(|id| cx.cluster.resource(id)) {
            plan.write(Write::delete_collection(resource, &key.name), Why::NamespaceDeleted);
        }
        // Conditions are written only when the deletion is stuck. Otherwise they would be out of date before
        // anybody read them.
        if untouched.is_empty() || cx.refusal.is_some() {
            plan.write(report(), Why::Status);
        }
        plan
    }
}

fn is_to_be_emptied(namespace: &Namespace) -> bool {
    namespace.metadata.is_deleting()
        && namespace.spec.finalizers.iter().flatten().any(|finalizer| finalizer == finalizers::KUBERNETES)
}

fn release(namespace: &Namespace) -> Option<Write> {
    let release = |namespace: &mut Namespace| {
        namespace.spec.finalizers.get_or_insert_default().retain(|held| held != finalizers::KUBERNETES)
    };
    Write::update(namespace, release).map(|write| write.through("finalize"))
}

fn conditions(contents: &[(&ResourceId, &Meta)], cx: &Context) -> [Condition; 3] {
    let remaining = contents.iter().map(|(id, object)| format!("{id}/{}", object.name));
    let held = contents.iter().filter(|(_, object)| !object.finalizers.is_empty());
    let held =
        held.map(|(id, object)| format!("{id}/{} by {}", object.name, object.finalizers.join(" and ")));
    let refused = cx.refusal.map(|refusal| refusal.error.to_string());
    let condition = |type_, problem: Option<String>, [if_so, if_not]: [&str; 2]| {
        let reason = if problem.is_some() { if_so } else { if_not };
        Condition::new(type_, problem.is_some()).because(reason, problem.unwrap_or_default())
    };
    [
        condition("NamespaceDeletionContentFailure", refused, ["ContentDeletionFailed", "ContentDeleted"]),
        condition(
            CONTENT_REMAINING,
            listed("Still here", remaining),
            ["SomeResourcesRemain", "ContentRemoved"],
        ),
        condition(
            "NamespaceFinalizersRemaining",
            listed("Held", held),
            ["SomeFinalizersRemain", "ContentHasNoFinalizers"],
        ),
    ]
}

fn listed(heading: &str, mut items: impl Iterator<Item = String>) -> Option<String> {
    let mut named: Vec<_> = items.by_ref().take(MAX_NAMED).collect();
    named.extend(Some(items.count()).filter(|more| *more > 0).map(|more| format!("and {more} more")));
    (!named.is_empty()).then(|| format!("{heading}: {}", named.join(", ")))
}
