//! The kinds of the core group.

mod config;
mod endpoints;
mod limit_range;
mod namespace;
mod node;
mod pod;
mod pod_template;
mod replication_controller;
mod resource_list;
mod resource_quota;
pub mod service;
#[cfg(test)]
mod tests;

use flyball_api::{Resource, Scope::Namespaced};

use crate::Definition;

const PROXY_VERBS: &[&str] = &["create", "delete", "get", "patch", "update"];

pub fn definitions() -> Vec<Definition> {
    let namespaced = |kind, id| Resource::new("v1", kind, id, Namespaced);
    let cluster_wide = |kind, id| Resource::new("v1", kind, id, flyball_api::Scope::Cluster);
    vec![
        Definition::new(namespaced("ConfigMap", "configmaps"), config::ConfigMap).short_name("cm"),
        Definition::new(namespaced("Endpoints", "endpoints"), endpoints::Endpoints).short_name("ep"),
        crate::events::core_definition(),
        Definition::new(namespaced("LimitRange", "limitranges"), limit_range::LimitRange)
            .short_name("limits"),
        Definition::new(cluster_wide("Namespace", "namespaces"), namespace::Namespace)
            .short_name("ns")
            .verbs(&["create", "delete", "get", "list", "patch", "update", "watch"])
            .with_status()
            // Kubernetes takes no patch here, but daemons write only with patches.
            .subresource("finalize", &["patch", "update"]),
        Definition::new(cluster_wide("Node", "nodes"), node::Node).short_name("no").with_status().action(
            "proxy",
            PROXY_VERBS,
            ("v1", "NodeProxyOptions"),
        ),
        Definition::new(namespaced("PersistentVolumeClaim", "persistentvolumeclaims"), crate::storage::Claim)
            .short_name("pvc")
            .with_status(),
        Definition::new(cluster_wide("PersistentVolume", "persistentvolumes"), crate::storage::Volume)
            .short_name("pv")
            .with_status(),
        Definition::new(namespaced("ResourceQuota", "resourcequotas"), resource_quota::ResourceQuota)
            .short_name("quota")
            .with_status(),
        Definition::new(namespaced("Secret", "secrets"), config::Secret),
        Definition::new(namespaced("ServiceAccount", "serviceaccounts"), config::ServiceAccount)
            .short_name("sa")
            .action("token", &["create"], ("authentication.k8s.io/v1", "TokenRequest")),
        Definition::new(namespaced("Service", "services"), service::Service)
            .short_name("svc")
            .category("all")
            .with_status()
            .action("proxy", PROXY_VERBS, ("v1", "ServiceProxyOptions")),
        Definition::new(namespaced("Pod", "pods"), pod::Pod)
            .short_name("po")
            .category("all")
            .with_status()
            .action("attach", &["create", "get"], ("v1", "PodAttachOptions"))
            .action("binding", &["create"], ("v1", "Binding"))
            .subresource("ephemeralcontainers", &["get", "patch", "update"])
            .action("eviction", &["create"], ("policy/v1", "Eviction"))
            .action("exec", &["create", "get"], ("v1", "PodExecOptions"))
            .subresource("log", &["get"])
            .action("portforward", &["create", "get"], ("v1", "PodPortForwardOptions"))
            .action("proxy", PROXY_VERBS, ("v1", "PodProxyOptions"))
            .subresource("resize", &["get", "patch", "update"]),
        Definition::new(namespaced("PodTemplate", "podtemplates"), pod_template::PodTemplate),
        Definition::new(
            namespaced("ReplicationController", "replicationcontrollers"),
            replication_controller::ReplicationController,
        )
        .short_name("rc")
        .category("all")
        .with_status()
        .with_scale(),
    ]
}
