//! One trait for ReplicaSet and ReplicationController, which differ only in their selectors.

use flyball_api::{
    Selector,
    kinds::{ReplicaSet, ReplicaSetStatus, ReplicationController},
};
use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::workload::claim::Adopter;

pub trait Replicated: Adopter + PartialEq {
    const CONTROLLER: &'static str;

    fn replicas(&self) -> i32;
    fn min_ready_seconds(&self) -> Option<i32>;
    fn template(&self) -> Option<&PodTemplateSpec>;
    fn status(&self) -> &ReplicaSetStatus;
    fn status_mut(&mut self) -> &mut ReplicaSetStatus;
}

macro_rules! replicated {
    ($kind:ty, $controller:literal) => {
        impl Replicated for $kind {
            const CONTROLLER: &'static str = $controller;

            fn replicas(&self) -> i32 {
                self.spec.replicas.unwrap_or(1)
            }

            fn min_ready_seconds(&self) -> Option<i32> {
                self.spec.min_ready_seconds
            }

            fn template(&self) -> Option<&PodTemplateSpec> {
                self.spec.template.as_ref()
            }

            fn status(&self) -> &ReplicaSetStatus {
                &self.status
            }

            fn status_mut(&mut self) -> &mut ReplicaSetStatus {
                &mut self.status
            }
        }
    };
}

replicated!(ReplicaSet, "replicaset-controller");
replicated!(ReplicationController, "replication-controller");

impl Adopter for ReplicaSet {
    fn selector(&self) -> Option<Selector> {
        Selector::try_from(&self.spec.selector).ok()
    }
}

impl Adopter for ReplicationController {
    fn selector(&self) -> Option<Selector> {
        self.spec.selector.as_ref().map(Selector::exactly)
    }
}
