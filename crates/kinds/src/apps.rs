//! The kinds of `apps/v1`.

mod controller_revision;
mod daemon_set;
mod deployment;
mod replica_set;
mod stateful_set;
#[cfg(test)]
mod tests;

use flyball_api::{Resource, Scope::Namespaced};

use crate::Definition;

pub fn definitions() -> Vec<Definition> {
    let resource = |kind, id| Resource::new("apps/v1", kind, id, Namespaced);
    let workload =
        |definition: Definition, short_name| definition.short_name(short_name).category("all").with_status();
    vec![
        Definition::new(
            resource("ControllerRevision", "controllerrevisions.apps"),
            controller_revision::ControllerRevision,
        ),
        workload(Definition::new(resource("DaemonSet", "daemonsets.apps"), daemon_set::DaemonSet), "ds"),
        workload(
            Definition::new(resource("Deployment", "deployments.apps"), deployment::Deployment),
            "deploy",
        )
        .with_scale(),
        workload(Definition::new(resource("ReplicaSet", "replicasets.apps"), replica_set::ReplicaSet), "rs")
            .with_scale(),
        workload(
            Definition::new(resource("StatefulSet", "statefulsets.apps"), stateful_set::StatefulSet),
            "sts",
        )
        .with_scale(),
    ]
}
