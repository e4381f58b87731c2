//! Notices nodes that stop sending heartbeats, evicts their pods, and gives each node a pod address range.
//!
//! Every wait here is measured on the leader's own monotonic clock, from the start of its term at
//! the earliest. So a node's clock has no effect, and after an outage of the control plane each
//! node has its whole grace period, and each pod its whole toleration, again.

mod evictor;
mod monitor;
mod pod_ranges;
#[cfg(test)]
mod tests;
mod zones;

use flyball_api::{ConditionStatus, kinds::Node};

pub use self::{evictor::Evictor, monitor::Monitor, pod_ranges::PodRanges};

/// `None` until the node has reported.
fn readiness(node: &Node) -> Option<ConditionStatus> {
    node.status.conditions.get("Ready").map(|ready| ready.status)
}

fn is_down(node: &Node) -> bool {
    readiness(node).is_some_and(|ready| ready != ConditionStatus::True)
}
