//! Admits a pod's resize as a whole, or leaves the pod at the size that it has.

use std::{cmp::Reverse, sync::Arc};

use flyball_api::{Condition, Resources};
use flyball_runtime::Failure;
use itertools::Itertools;
use jiff::Timestamp;

use super::{Allocation, Allocations, shortage};
use crate::pod::Pod;

const DEFERRED: &str = "Deferred";

impl Allocations {
    /// Takes in a pod's change, and returns the pod as the node should run it.
    pub fn update(&mut self, pod: Arc<Pod>, capacity: &Resources) -> Arc<Pod> {
        let uid = &pod.metadata.uid;
        if pod.status.is_finished() {
            self.remove(uid);
        }
        self.deferred.remove(uid);
        let Some(held) = self.by_pod.get(uid).filter(|held| held.differs_from(&pod)) else { return pod };
        let Err(failure) = self.check_resize(&pod, held, capacity) else {
            self.allocate(uid, &pod.spec.view());
            return pod;
        };
        let mut admitted = pod.resized(|name, resources| {
            *resources = held.containers.get(name).cloned().unwrap_or_default();
        });
        if failure.reason == DEFERRED {
            self.deferred.insert(uid.clone(), pod.clone());
        }
        admitted.spec.pending_resize = Some(failure.into());
        admitted.into()
    }

    /// Admits the most urgent of the deferred resizes that now fit, and returns its pod.
    pub fn admit_deferred(&mut self, capacity: &Resources) -> Option<Arc<Pod>> {
        let fits = |pod: &&Arc<Pod>| {
            let held = self.by_pod.get(&pod.metadata.uid);
            held.is_some_and(|held| self.check_resize(pod, held, capacity).is_ok())
        };
        let pod = self.deferred.values().filter(fits).min_by_key(|pod| turn(pod))?.clone();
        Some(self.update(pod, capacity))
    }

    /// A request that does not grow always fits, even on a node that is overcommitted.
    fn check_resize(&self, pod: &Pod, held: &Allocation, capacity: &Resources) -> Result<(), Failure> {
        let requests = pod.spec.view().requests();
        let growing =
            ["memory", "cpu"].into_iter().filter(|name| requests.amount(name) > held.requests.amount(name));
        let growing = growing.map(|name| (name, requests.amount(name), capacity.amount(name))).collect_vec();
        if let Some((name, requested, offered)) =
            growing.iter().find(|(_, requested, offered)| requested > offered)
        {
            let why = format!(
                "Node didn't have enough capacity: {name}, requested: {requested}, capacity: {offered}"
            );
            return Err(Failure::new(Condition::RESIZE_INFEASIBLE, why));
        }
        for (name, requested, offered) in growing {
            let used_by_others = self.used.amount(name) - held.requests.amount(name);
            if used_by_others + requested > offered {
                return Err(Failure::new(DEFERRED, shortage(name, requested, used_by_others, offered)));
            }
        }
        Ok(())
    }
}

impl Allocation {
    fn differs_from(&self, pod: &Pod) -> bool {
        pod.containers().any(|it| self.containers.get(&it.name).is_some_and(|held| *held != it.resources))
    }
}

/// The lowest goes first: by priority, then by QoS class, then by how long the resize has waited.
fn turn(pod: &Pod) -> impl Ord + use<> {
    let since = pod.status.conditions.get(Condition::RESIZE_PENDING).and_then(|it| it.last_transition_time);
    (Reverse(pod.spec.priority), Reverse(pod.status.qos_class), since.unwrap_or(Timestamp::MAX))
}

#[cfg(test)]
mod tests {
    use flyball_api::{Kind, Quantity};
    use serde_json::json;

    use super::*;

    fn capacity() -> Resources {
        Resources::from_iter([("cpu", Quantity::from_units(6))])
    }

    /// A pod that asks for `cpu`, and whose status says that it was admitted with 2.
    fn pod(uid: &str, priority: i32, cpu: &str) -> Arc<Pod> {
        let container = json!({"name": "a", "resources": {"requests": {"cpu": cpu}}});
        let status =
            json!({"name": "a", "resources": {"requests": {"cpu": "1"}}, "allocatedResources": {"cpu": "2"}});
        let pod = json!({
            "metadata": {"uid": uid},
            "spec": {"priority": priority, "containers": [container]},
            "status": {"containerStatuses": [status]},
        });
        Pod::decode(&pod.to_string()).unwrap().into()
    }

    fn full_node() -> Allocations {
        let mut allocations = Allocations::default();
        ["x", "y", "z"].into_iter().for_each(|uid| allocations.add(&pod(uid, 0, "5")));
        allocations
    }

    fn verdict(pod: Arc<Pod>) -> String {
        let pending = pod.spec.pending_resize.as_ref().map_or("admitted", |failure| failure.reason.as_str());
        format!("{} {} {pending}", pod.metadata.uid, pod.resources().requests.amount("cpu"))
    }

    #[test]
    fn a_resize_that_does_not_fit_leaves_the_pod_as_it_was_admitted() {
        let mut node = full_node();
        for (cpu, expected) in [
            ("3", "x 2 Deferred"),
            ("7", "x 2 Infeasible"),
            ("1", "x 1 admitted"),
            ("6", "x 1 Deferred"),
            ("2", "x 2 admitted"),
        ] {
            assert_eq!(verdict(node.update(pod("x", 0, cpu), &capacity())), expected);
        }
        node.remove(&"y".into());
        node.remove(&"z".into());
        assert_eq!(node.admit_deferred(&capacity()), None);
    }

    #[test]
    fn room_goes_to_the_deferred_resize_of_the_highest_priority() {
        let mut node = full_node();
        node.update(pod("x", 0, "4"), &capacity());
        node.update(pod("y", 1, "4"), &capacity());
        assert_eq!(node.admit_deferred(&capacity()), None);
        for (leaving, expected) in [("z", "y 4 admitted"), ("y", "x 4 admitted")] {
            node.remove(&leaving.into());
            assert_eq!(node.admit_deferred(&capacity()).map(verdict).as_deref(), Some(expected));
            assert_eq!(node.admit_deferred(&capacity()), None);
        }
    }
}
