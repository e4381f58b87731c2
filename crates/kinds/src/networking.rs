//! The kinds of `networking.k8s.io/v1`.

mod addresses;
mod ingress;
mod policy;
#[cfg(test)]
mod tests;

use flyball_api::Scope::{Cluster, Namespaced};
use flyball_api::{Resource, well_known::annotations};

use crate::Definition;

pub fn definitions() -> Vec<Definition> {
    let resource = |kind, id, scope| Resource::new("networking.k8s.io/v1", kind, id, scope);
    vec![
        Definition::new(
            resource("IPAddress", "ipaddresses.networking.k8s.io", Cluster),
            addresses::IpAddress,
        )
        .short_name("ip"),
        Definition::new(
            resource("IngressClass", "ingressclasses.networking.k8s.io", Cluster),
            ingress::Class,
        )
        .marking_default(&[annotations::DEFAULT_INGRESS_CLASS]),
        Definition::new(resource("Ingress", "ingresses.networking.k8s.io", Namespaced), ingress::Ingress)
            .short_name("ing")
            .with_status(),
        Definition::new(
            resource("NetworkPolicy", "networkpolicies.networking.k8s.io", Namespaced),
            policy::NetworkPolicy,
        )
        .short_name("netpol"),
        Definition::new(
            resource("ServiceCIDR", "servicecidrs.networking.k8s.io", Cluster),
            addresses::ServiceCidr,
        )
        .with_status(),
    ]
}
