//! Flyball's built-in controllers, one module each. `workload` holds what those that run pods share.

mod deployment;
mod garbage_collector;
mod namespace;
mod replica_set;
mod selection;
mod service_account;
#[cfg(test)]
mod testing;
mod workload;

use flyball_api::kinds::{ReplicaSet, ReplicationController};
use flyball_control_loop::Manager;

pub use self::selection::UnknownController;

/// The Lease in `kube-system` that replicas compete for.
pub const LEASE: &str = "kube-controller-manager";

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Controllers")]
pub struct Options {
    /// Which controllers run: names, `*` for all, and `-NAME` to leave one out
    #[arg(long, env = "FLYBALL_CONTROLLERS", default_value = "*", value_name = "LIST")]
    #[arg(value_delimiter = ',', allow_hyphen_values = true)]
    pub controllers: Vec<String>,
}

/// Adds the controllers that `options` select. `authority` is the cluster's root certificate, as PEM.
pub fn add_controllers(
    manager: &mut Manager,
    options: &Options,
    authority: &str,
) -> Result<(), UnknownController> {
    type Add<'a> = &'a dyn Fn(&mut Manager);
    let all: &[(&str, Add)] = &[
        ("replicaset", &|manager| manager.add(replica_set::Replicator::<ReplicaSet>::default())),
        ("replicationcontroller", &|manager| {
            manager.add(replica_set::Replicator::<ReplicationController>::default())
        }),
        ("deployment", &|manager| manager.add(deployment::Deployments)),
        ("garbage-collector", &|manager| manager.add(garbage_collector::GarbageCollector::default())),
        ("namespace", &|manager| manager.add(namespace::Namespaces)),
        ("serviceaccount", &|manager| manager.add(service_account::ServiceAccounts::new(authority))),
    ];
    selection::select(all, &options.controllers)?.into_iter().for_each(|add| add(manager));
    Ok(())
}
