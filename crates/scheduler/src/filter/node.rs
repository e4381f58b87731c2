//! The node must match the pod's selector and node affinity, and the pod must tolerate its taints.

use flyball_api::{
    kinds::{Taint, Toleration},
    placement::{self, NodeRule},
};

use super::{Filter, NodeView};
use crate::{
    diagnosis::{FilterFailure, UnschedulableReason},
    spread::BLOCKING_EFFECTS,
};

impl Filter for NodeRule {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        if !self.admits(view.node) {
            failures.push(UnschedulableReason::NotSelected.into());
        }
    }
}

impl Filter for Vec<Toleration> {
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>) {
        let obstacle = |Taint { key, value, effect, .. }: &Taint| match key.as_str() {
            Taint::UNSCHEDULABLE => UnschedulableReason::Cordoned,
            Taint::NOT_READY | Taint::UNREACHABLE => UnschedulableReason::NotReady,
            _ => UnschedulableReason::Taint { key: key.clone(), value: value.clone(), effect: *effect },
        };
        failures.extend(
            placement::untolerated(self, view.node, BLOCKING_EFFECTS).map(obstacle).map(FilterFailure::from),
        );
    }
}
