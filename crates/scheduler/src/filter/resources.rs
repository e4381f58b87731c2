//! The node must have enough of each resource left, and the pod's host ports must be free.

use flyball_api::HostPort;

use super::{Filter, NodeView};
use crate::{
    amounts::Amounts,
    diagnosis::{FilterFailure, UnschedulableReason},
};

impl Filter for Amounts {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        for (resource, requested) in self.iter() {
            let free = view.info.free.get(resource) - view.delta(|pod| pod.requests.get(resource));
            if requested > free {
                let obstacle = UnschedulableReason::Insufficient { resource: resource.name(), requested };
                failures.push(FilterFailure { obstacle, shortfall: requested - free });
            }
        }
    }
}

impl Filter for Vec<HostPort> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        for port in self {
            let clashes =
                |taken: &[HostPort]| taken.iter().map(|it| i64::from(it.clashes_with(port))).sum::<i64>();
            if clashes(&view.info.ports) + view.delta(|pod| clashes(&pod.ports)) > 0 {
                failures.push(UnschedulableReason::PortTaken(port.clone()).into());
            }
        }
    }
}
