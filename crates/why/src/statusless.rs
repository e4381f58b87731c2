//! The built-in kinds that have no status, and name nothing that could be looked up.

use flyball_api::Resource;

use crate::Finding;

/// Whatever reads one of these works as soon as it exists.
const DATA: [&str; 16] = [
    "clusterroles.rbac.authorization.k8s.io",
    "configmaps",
    "controllerrevisions.apps",
    "csinodes.storage.k8s.io",
    "csistoragecapacities.storage.k8s.io",
    "events",
    "events.events.k8s.io",
    "ipaddresses.networking.k8s.io",
    "limitranges",
    "podtemplates",
    "priorityclasses.scheduling.k8s.io",
    "prioritylevelconfigurations.flowcontrol.apiserver.k8s.io",
    "roles.rbac.authorization.k8s.io",
    "secrets",
    "serviceaccounts",
    "volumeattributesclasses.storage.k8s.io",
];

/// `None` for a resource that is not one of these.
pub fn diagnose(resource: &Resource) -> Option<Finding> {
    let unreported = match resource.id.as_str() {
        "ingressclasses.networking.k8s.io" => "its controller runs; ask about an Ingress of the class",
        "networkpolicies.networking.k8s.io" => "it is enforced",
        "runtimeclasses.node.k8s.io" => "a node has its handler; ask about a pod of the class",
        id if DATA.contains(&id) => return Some(Finding::state(true, "it exists, and only holds data")),
        _ => return None,
    };
    Some(Finding::unproven(format!("nothing reports whether {unreported}")))
}
