//! What the user does in the test of Flyball itself. All of it happens in one namespace, so that the
//! workloads of a run compete for its quota and for the nodes.

mod administration;
mod apps;
mod objects;
mod rollouts;

use fastrand::Rng;
use serde_json::{Value, json};

use self::{
    administration::{NamespaceDeletions, NodeRepairs, Quota},
    apps::{App, Pods},
    objects::{Owners, Services, Volumes},
    rollouts::AutoRollout,
};
use crate::{Edit, Object, Propagation, Simulation, State};

const NAMESPACE: &str = "shop";
const URGENT: &str = "urgent";

pub fn add(simulation: Simulation) -> Simulation {
    let priority = json!({
        "apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": URGENT}, "value": 100,
    });
    prepare(simulation)
        .object(priority)
        .sometimes(0.25, App::Deployment)
        .sometimes(0.2, App::ReplicaSet)
        .sometimes(0.2, App::StatefulSet)
        .sometimes(0.1, App::DaemonSet)
        .sometimes(0.25, App::Job)
        .sometimes(0.1, AutoRollout::Deployment)
        .sometimes(0.1, AutoRollout::StatefulSet)
        .sometimes(0.05, AutoRollout::DaemonSet)
        .sometimes(0.2, Pods)
        .sometimes(0.15, Services)
        .sometimes(0.15, Volumes)
        .sometimes(0.15, Owners)
        .sometimes(0.25, Quota)
        .sometimes(0.2, NodeRepairs)
        .sometimes(0.05, NamespaceDeletions)
}

pub fn add_rollouts(simulation: Simulation) -> Simulation {
    prepare(simulation)
        .sometimes(0.3, AutoRollout::Deployment)
        .sometimes(0.3, AutoRollout::StatefulSet)
        .sometimes(0.3, AutoRollout::DaemonSet)
}

/// What every set of workloads needs: the namespace, and the rule for which containers crash.
fn prepare(simulation: Simulation) -> Simulation {
    Simulation { always_crashes: rollouts::always_crashes, ..simulation }.object(namespace())
}

fn namespace() -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
}

fn manifest(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec})
}

fn ours<'a>(state: &'a State, resource: &str) -> Vec<&'a Object> {
    state.all(resource).filter(|object| object.meta.namespace == NAMESPACE).collect()
}

fn one_of<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).expect("there is a choice")
}

fn delete_somehow(random: &mut Rng, object: &Object) -> Edit {
    Edit::delete(
        object,
        one_of(random, [Propagation::Background, Propagation::Foreground, Propagation::Orphan]),
    )
}

fn delete_one(random: &mut Rng, objects: Vec<&Object>) -> Vec<Edit> {
    let propagation = if random.u8(..4) == 0 { Propagation::Foreground } else { Propagation::Background };
    random.choice(objects).map(|object| Edit::delete(object, propagation)).into_iter().collect()
}
