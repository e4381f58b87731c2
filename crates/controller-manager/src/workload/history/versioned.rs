//! One face for StatefulSet and DaemonSet, which differ only in how their pods name a revision.

use flyball_api::{
    Selector,
    kinds::{ControllerRevision, DaemonSet, StatefulSet},
};
use k8s_openapi::api::core::v1::PodTemplateSpec;

use super::REVISION_LABEL;
use crate::workload::claim::Claimant;

/// A kind that keeps its history in ControllerRevisions.
pub trait Versioned: Claimant + PartialEq {
    /// The label in which a revision holds the hash of its template.
    const HASH_LABEL: &'static str;

    fn template(&self) -> &PodTemplateSpec;
    fn history_limit(&self) -> Option<i32>;
    fn collisions(&self) -> Option<i32>;
    fn set_collisions(&mut self, collisions: i32);
    /// What the pods of a revision know it by.
    fn mark(revision: &ControllerRevision) -> &str;
}

macro_rules! versioned {
    ($kind:ty, $hash_label:expr, $mark:ident) => {
        impl Claimant for $kind {
            fn selector(&self) -> Option<Selector> {
                Selector::try_from(&self.spec.selector).ok()
            }
        }

        impl Versioned for $kind {
            const HASH_LABEL: &'static str = $hash_label;

            fn template(&self) -> &PodTemplateSpec {
                &self.spec.template
            }

            fn history_limit(&self) -> Option<i32> {
                self.spec.revision_history_limit
            }

            fn collisions(&self) -> Option<i32> {
                self.status.collision_count
            }

            fn set_collisions(&mut self, collisions: i32) {
                self.status.collision_count = Some(collisions);
            }

            fn mark(revision: &ControllerRevision) -> &str {
                $mark(revision)
            }
        }
    };
}

versioned!(StatefulSet, "controller.kubernetes.io/hash", whole_name);
versioned!(DaemonSet, REVISION_LABEL, hash_alone);

fn whole_name(revision: &ControllerRevision) -> &str {
    &revision.metadata.name
}

fn hash_alone(revision: &ControllerRevision) -> &str {
    revision.metadata.label(REVISION_LABEL).unwrap_or_default()
}
