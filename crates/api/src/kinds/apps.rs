//! The kinds that keep pods running. Counts are plain numbers here, since the API leaves out a zero.

use k8s_openapi::api::{
    apps::v1::{DaemonSetSpec, DeploymentSpec, ReplicaSetSpec, StatefulSetSpec},
    core::v1::ReplicationControllerSpec,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;

use crate::{Conditions, kind};

kind! {
    Deployment("apps/v1", "Deployment", "deployments.apps", Namespaced) {
        spec: DeploymentSpec,
        status: DeploymentStatus,
    }
    ReplicaSet("apps/v1", "ReplicaSet", "replicasets.apps", Namespaced) {
        spec: ReplicaSetSpec,
        status: ReplicaSetStatus,
    }
    ReplicationController("v1", "ReplicationController", "replicationcontrollers", Namespaced) {
        spec: ReplicationControllerSpec,
        status: ReplicaSetStatus,
    }
    StatefulSet("apps/v1", "StatefulSet", "statefulsets.apps", Namespaced) {
        spec: StatefulSetSpec,
        status: StatefulSetStatus,
    }
    DaemonSet("apps/v1", "DaemonSet", "daemonsets.apps", Namespaced) {
        spec: DaemonSetSpec,
        status: DaemonSetStatus,
    }
    ControllerRevision("apps/v1", "ControllerRevision", "controllerrevisions.apps", Namespaced) {
        data: Value,
        revision: i64,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentStatus {
    pub observed_generation: i64,
    pub replicas: i32,
    pub updated_replicas: i32,
    pub ready_replicas: i32,
    pub available_replicas: i32,
    pub unavailable_replicas: i32,
    pub collision_count: Option<i32>,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaSetStatus {
    pub observed_generation: i64,
    pub replicas: i32,
    pub fully_labeled_replicas: i32,
    pub ready_replicas: i32,
    pub available_replicas: i32,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulSetStatus {
    pub observed_generation: i64,
    pub replicas: i32,
    pub ready_replicas: i32,
    pub available_replicas: i32,
    pub current_replicas: i32,
    pub updated_replicas: i32,
    pub current_revision: SmolStr,
    pub update_revision: SmolStr,
    pub collision_count: Option<i32>,
}

/// The counts are of nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonSetStatus {
    pub observed_generation: i64,
    pub desired_number_scheduled: i32,
    pub current_number_scheduled: i32,
    pub updated_number_scheduled: i32,
    pub number_misscheduled: i32,
    pub number_ready: i32,
    pub number_available: i32,
    pub number_unavailable: i32,
    pub collision_count: Option<i32>,
}
