//! What the agent reads of the objects around its pods.

use std::{collections::BTreeMap, net::IpAddr};

use flyball_api::{
    SmolStr, kind,
    kinds::{Protocol, null_as_default},
};
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

kind! {
    Secret("v1", "Secret", "secrets", Namespaced) {
        data: BTreeMap<String, ByteString>,
    }
    Service("v1", "Service", "services", Namespaced) {
        spec: ServiceSpec,
        status: ServiceStatus,
    }
    EndpointSlice("discovery.k8s.io/v1", "EndpointSlice", "endpointslices.discovery.k8s.io", Namespaced) {
        endpoints: Vec<Endpoint>,
        ports: Vec<EndpointPort>,
    }
}

impl Service {
    /// A headless or ExternalName Service has none.
    pub fn cluster_ip(&self) -> Option<IpAddr> {
        self.spec.cluster_ip.parse().ok()
    }

    pub fn is_api_server(&self) -> bool {
        self.metadata.namespace == "default" && self.metadata.name == "kubernetes"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    pub cluster_ip: SmolStr,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<SmolStr>,
    pub ports: Vec<ServicePort>,
    pub session_affinity: SmolStr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: SmolStr,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LoadBalancer {
    pub ingress: Vec<Ingress>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ingress {
    pub ip: SmolStr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    #[serde(deserialize_with = "null_as_default")]
    pub addresses: Vec<SmolStr>,
    pub conditions: EndpointConditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointConditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointPort {
    pub name: SmolStr,
    pub protocol: Protocol,
    pub port: Option<i32>,
}
