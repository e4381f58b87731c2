//! One trait for StatefulSet and DaemonSet, whose histories differ only in how their pods name a revision.

use flyball_api::{
    Selector,
    kinds::{ControllerRevision, DaemonSet, StatefulSet},
    well_known::labels,
};
use k8s_openapi::api::core::v1::PodTemplateSpec;

use super::template_of;
use crate::workload::{claim::Adopter, revisioned::Revisioned};

/// A kind that keeps its history in ControllerRevisions.
pub trait HistoryOwner: Adopter + Revisioned<Revision = ControllerRevision> {
    fn history_limit(&self) -> Option<i32>;
    fn collisions(&self) -> Option<i32>;
    fn set_collisions(&mut self, collisions: i32);
    /// The value of [`labels::CONTROLLER_REVISION_HASH`] on the pods of a revision.
    fn pod_label(revision: &ControllerRevision) -> &str;
}

macro_rules! history_owner {
    ($kind:ty, $hash_label:expr, $pod_label:ident) => {
        impl Adopter for $kind {
            fn selector(&self) -> Option<Selector> {
                Selector::try_from(&self.spec.selector).ok()
            }
        }

        impl Revisioned for $kind {
            const HASH_LABEL: &'static str = $hash_label;

            type Revision = ControllerRevision;

            fn number(revision: &ControllerRevision) -> u64 {
                revision.revision.try_into().unwrap_or_default()
            }

            fn template_of(revision: &ControllerRevision) -> Option<PodTemplateSpec> {
                template_of(revision)
            }
        }

        impl HistoryOwner for $kind {
            fn history_limit(&self) -> Option<i32> {
                self.spec.revision_history_limit
            }

            fn collisions(&self) -> Option<i32> {
                self.status.collision_count
            }

            fn set_collisions(&mut self, collisions: i32) {
                self.status.collision_count = Some(collisions);
            }

            fn pod_label(revision: &ControllerRevision) -> &str {
                $pod_label(revision)
            }
        }
    };
}

history_owner!(StatefulSet, "controller.kubernetes.io/hash", whole_name);
history_owner!(DaemonSet, labels::CONTROLLER_REVISION_HASH, hash_alone);

fn whole_name(revision: &ControllerRevision) -> &str {
    &revision.metadata.name
}

fn hash_alone(revision: &ControllerRevision) -> &str {
    revision.metadata.label(labels::CONTROLLER_REVISION_HASH).unwrap_or_default()
}
