//! What an administrator does around the other workloads.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{NAMESPACE, manifest, namespace, one_of};
use crate::{
    Edit, Propagation, State, Workload,
    state::{NAMESPACES, NODES, QUOTAS, items},
};

const QUOTA: &str = "quota";
const TAINT: &str = "repairs";

/// A tight quota that moves, and is lifted in the end.
pub struct Quota;

impl Workload for Quota {
    fn begin(&self, random: &mut Rng) -> Vec<Edit> {
        vec![Edit::create(manifest("v1", "ResourceQuota", QUOTA, tight(random)))]
    }

    fn edit(&self, random: &mut Rng, state: &State) -> Vec<Edit> {
        match state.get(QUOTAS, NAMESPACE, QUOTA) {
            None => self.begin(random),
            Some(quota) if random.u8(..5) == 0 => vec![Edit::delete(quota, Propagation::Background)],
            Some(quota) => vec![Edit::patch(quota, json!({"spec": tight(random)}))],
        }
    }

    fn finish(&self, state: &State) -> Vec<Edit> {
        let lifted = json!({"spec": limits(1000, 10_000, 1000)});
        state.get(QUOTAS, NAMESPACE, QUOTA).map(|quota| Edit::patch(quota, lifted)).into_iter().collect()
    }
}

fn tight(random: &mut Rng) -> Value {
    limits(random.u32(1..=5), one_of(random, [60, 200]), random.u32(1..=3))
}

fn limits(pods: u32, cpus: u32, others: u32) -> Value {
    json!({"hard": {"pods": pods, "requests.cpu": cpus, "services": others, "persistentvolumeclaims": others}})
}

/// Nodes are cordoned, tainted and deleted. A deleted one stays gone until its agent starts again.
pub struct NodeRepairs;

impl Workload for NodeRepairs {
    fn begin(&self, _: &mut Rng) -> Vec<Edit> {
        Vec::new()
    }

    fn edit(&self, random: &mut Rng, state: &State) -> Vec<Edit> {
        let Some(node) = random.choice(state.all(NODES).collect::<Vec<_>>()) else { return Vec::new() };
        let spec = match random.u8(..5) {
            0 => return vec![Edit::delete(node, Propagation::Background)],
            1 => return self.finish(state),
            2 => json!({"unschedulable": true}),
            _ => json!({"taints": [{"key": TAINT, "effect": one_of(random, ["NoSchedule", "NoExecute"])}]}),
        };
        vec![Edit::patch(node, json!({"spec": spec}))]
    }

    fn finish(&self, state: &State) -> Vec<Edit> {
        let closed = state.all(NODES).filter(|node| {
            node["spec"]["unschedulable"] == true
                || items(&node["spec"]["taints"]).iter().any(|it| it["key"] == TAINT)
        });
        closed
            .map(|node| Edit::patch(node, json!({"spec": {"unschedulable": null, "taints": null}})))
            .collect()
    }
}

/// The namespace goes with all that is in it, and comes back.
pub struct NamespaceDeletions;

impl Workload for NamespaceDeletions {
    fn begin(&self, _: &mut Rng) -> Vec<Edit> {
        Vec::new()
    }

    fn edit(&self, _: &mut Rng, state: &State) -> Vec<Edit> {
        let existing = state.get(NAMESPACES, "", NAMESPACE);
        vec![
            existing
                .map_or_else(|| Edit::create(namespace()), |it| Edit::delete(it, Propagation::Background)),
        ]
    }
}
