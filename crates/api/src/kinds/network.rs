//! Services, and the two kinds that list their endpoints.

use k8s_openapi::api::core::v1::{LoadBalancerStatus, ServiceSpec};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Protocol, is_default};
use crate::{Uid, kind};

kind! {
    Service("v1", "Service", "services", Namespaced) {
        spec: ServiceSpec,
        status: ServiceStatus,
    }
    Endpoints("v1", "Endpoints", "endpoints", Namespaced) {
        subsets: Vec<Subset>,
    }
    EndpointSlice("discovery.k8s.io/v1", "EndpointSlice", "endpointslices.discovery.k8s.io", Namespaced) {
        address_type: AddressType,
        endpoints: Vec<Endpoint>,
        ports: Vec<EndpointPort>,
    }
}

/// Leaves out the conditions, which nothing validates and `k8s-openapi` cannot read without their times.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub load_balancer: Option<LoadBalancerStatus>,
}

impl EndpointSlice {
    /// The label that names a slice's Service.
    pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AddressType {
    #[default]
    IPv4,
    IPv6,
    #[serde(rename = "FQDN")]
    Fqdn,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointPort {
    /// That of the Service's port.
    pub name: SmolStr,
    pub protocol: Protocol,
    pub port: Option<i32>,
    pub app_protocol: Option<SmolStr>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<SmolStr>,
    pub conditions: EndpointConditions,
    pub hostname: Option<SmolStr>,
    pub node_name: Option<SmolStr>,
    pub zone: Option<SmolStr>,
    pub target_ref: Option<EndpointTarget>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointConditions {
    /// Unset means ready.
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointTarget {
    pub kind: SmolStr,
    pub namespace: SmolStr,
    pub name: SmolStr,
    pub uid: Uid,
}

/// Addresses that share their ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subset {
    pub addresses: Vec<SubsetAddress>,
    pub not_ready_addresses: Vec<SubsetAddress>,
    pub ports: Vec<EndpointPort>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SubsetAddress {
    pub ip: SmolStr,
    #[serde(skip_serializing_if = "is_default")]
    pub hostname: Option<SmolStr>,
    pub node_name: Option<SmolStr>,
    pub target_ref: Option<EndpointTarget>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    #[test]
    fn a_condition_without_a_time_does_not_hide_a_service() {
        let json =
            r#"{"status": {"conditions": [{"type": "A", "lastTransitionTime": null}], "loadBalancer": {}}}"#;
        assert!(Service::decode(json).unwrap().status.load_balancer.is_some());
    }
}
