//! The kinds that keep pods running. Counts are plain numbers here, since the API leaves out a zero.

use k8s_openapi::api::{
    apps::v1::{DeploymentSpec, ReplicaSetSpec},
    core::v1::ReplicationControllerSpec,
};
use serde::{Deserialize, Serialize};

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
