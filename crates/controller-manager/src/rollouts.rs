//! Automatic restarts and rollbacks, for the workloads that ask for them with an annotation.
//!
//! Both controllers change only the template, and leave the rollout to the workload's own controller.
//! What they need to remember is on the workload, where the API server keeps it safe from manifests.

mod kinds;
mod restart;
mod rollback;
#[cfg(test)]
mod tests;

use flyball_api::kinds::{DaemonSet, Deployment, StatefulSet};
use flyball_control_loop::Manager;

use self::{restart::Restarts, rollback::Rollbacks};

pub fn add_restarts(manager: &mut Manager) {
    manager.add(Restarts::<Deployment>::default());
    manager.add(Restarts::<StatefulSet>::default());
    manager.add(Restarts::<DaemonSet>::default());
}

pub fn add_rollbacks(manager: &mut Manager) {
    manager.add(Rollbacks::<Deployment>::default());
    manager.add(Rollbacks::<StatefulSet>::default());
    manager.add(Rollbacks::<DaemonSet>::default());
}
