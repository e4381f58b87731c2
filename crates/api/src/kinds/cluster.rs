//! Namespaces, accounts, configuration, Leases, Events and other small kinds.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::{
        coordination::v1::LeaseSpec,
        core::v1::{EventSource, NamespaceSpec, ObjectReference},
    },
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{Conditions, kind, limit_range::LimitRangeSpec};

kind! {
    Namespace("v1", "Namespace", "namespaces", Cluster) {
        spec: NamespaceSpec,
        status: NamespaceStatus,
    }
    ServiceAccount("v1", "ServiceAccount", "serviceaccounts", Namespaced) {}
    LimitRange("v1", "LimitRange", "limitranges", Namespaced) {
        spec: LimitRangeSpec,
    }
    PriorityClass("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses.scheduling.k8s.io", Cluster) {}
    ConfigMap("v1", "ConfigMap", "configmaps", Namespaced) {
        data: BTreeMap<String, String>,
        binary_data: BTreeMap<String, ByteString>,
    }
    Secret("v1", "Secret", "secrets", Namespaced) {
        data: BTreeMap<String, ByteString>,
    }
    Lease("coordination.k8s.io/v1", "Lease", "leases.coordination.k8s.io", Namespaced) {
        spec: LeaseSpec,
    }
    Event("v1", "Event", "events", Namespaced) {
        involved_object: ObjectReference,
        #[serde(rename = "type")]
        type_: SmolStr,
        reason: SmolStr,
        message: String,
        count: i32,
        first_timestamp: Option<jiff::Timestamp>,
        last_timestamp: Option<jiff::Timestamp>,
        source: EventSource,
        reporting_component: SmolStr,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NamespaceStatus {
    pub phase: SmolStr,
    pub conditions: Conditions,
}
