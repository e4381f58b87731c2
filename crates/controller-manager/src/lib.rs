//! Flyball's built-in controllers, one module each. `workload` holds what those that run pods share.

mod address_pool;
mod autoscaler;
mod cron_job;
mod daemon_set;
mod deployment;
mod disruption;
mod endpoints;
mod garbage_collector;
mod job;
mod label_index;
mod load_balancer;
mod namespace;
mod node_lifecycle;
mod owner_references;
mod pod_collector;
mod replica_set;
mod resource_quota;
mod rollouts;
mod selection;
mod service_account;
mod stateful_set;
#[cfg(test)]
mod testing;
mod volume;
mod workload;

use std::time::Duration;

use flyball_api::{
    kinds::{ReplicaSet, ReplicationController},
    well_known::leases,
};
use flyball_control_loop::Manager;
use ipnet::Ipv4Net;

pub use self::selection::UnknownController;

/// The Lease in `kube-system` that replicas compete for.
pub const LEASE: &str = leases::CONTROLLER_MANAGER;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Controllers")]
pub struct Options {
    /// Which controllers run: names, `*` for all, and `-NAME` to leave one out
    #[arg(long, env = "FLYBALL_CONTROLLERS", default_value = "*", value_name = "LIST")]
    #[arg(value_delimiter = ',', allow_hyphen_values = true)]
    pub controllers: Vec<String>,

    /// How often an autoscaler looks at its metrics
    #[arg(long, env = "FLYBALL_AUTOSCALER_SECONDS", default_value_t = 15, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub autoscaler_seconds: u32,

    /// How long a node may be silent before it counts as lost
    #[arg(long, env = "FLYBALL_NODE_GRACE_SECONDS", default_value_t = 50, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub node_grace_seconds: u32,

    /// The addresses from which a node that has no pod range of its own gets a /24
    #[arg(long, env = "FLYBALL_CLUSTER_RANGE", default_value = "10.128.0.0/9", value_name = "CIDR")]
    pub cluster_range: Ipv4Net,

    /// The virtual addresses for Services of type LoadBalancer, which otherwise get those of the nodes
    #[arg(long, env = "FLYBALL_LOAD_BALANCER_RANGE", value_name = "CIDR")]
    pub load_balancer_range: Option<Ipv4Net>,

    /// How many finished pods the cluster keeps before the oldest are deleted
    #[arg(long, env = "FLYBALL_FINISHED_PODS_KEPT", default_value_t = 12_500, value_name = "N")]
    pub finished_pods_kept: usize,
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
        ("statefulset", &|manager| manager.add(stateful_set::StatefulSets::default())),
        ("daemonset", &|manager| manager.add(daemon_set::DaemonSets::default())),
        ("restart-on-config-change", &rollouts::add_restarts),
        ("auto-rollback", &rollouts::add_rollbacks),
        ("job", &|manager| {
            manager.add(job::Jobs::default());
            manager.add(job::FinalizerRemover);
        }),
        ("ttl-after-finished", &|manager| manager.add(job::JobExpiry)),
        ("cronjob", &|manager| manager.add(cron_job::CronJobs)),
        ("horizontalpodautoscaler", &|manager| {
            manager.add(autoscaler::Autoscalers::every(options.autoscaler_seconds))
        }),
        ("garbage-collector", &|manager| {
            manager.add(garbage_collector::GarbageCollector::default());
            manager.add(pod_collector::PodCollector::keeping(options.finished_pods_kept));
        }),
        ("endpoints", &|manager| manager.add(endpoints::ServiceEndpoints::default())),
        ("service", &|manager| manager.add(load_balancer::LoadBalancers::new(options.load_balancer_range))),
        ("resourcequota", &|manager| manager.add(resource_quota::Quotas::default())),
        ("disruption", &|manager| manager.add(disruption::Budgets)),
        ("volume", &|manager| {
            manager.add(volume::Claims::default());
            manager.add(volume::Volumes);
            manager.add(volume::EphemeralClaims);
            manager.add(volume::Attachments);
        }),
        ("node-lifecycle", &|manager| {
            manager.add(node_lifecycle::Monitor::new(Duration::from_secs(options.node_grace_seconds.into())));
            manager.add(node_lifecycle::Evictor::default());
            manager.add(node_lifecycle::PodRanges::new(options.cluster_range));
        }),
        ("namespace", &|manager| manager.add(namespace::Namespaces)),
        ("serviceaccount", &|manager| manager.add(service_account::ServiceAccounts::new(authority))),
    ];
    selection::select(all, &options.controllers)?.into_iter().for_each(|add| add(manager));
    Ok(())
}
