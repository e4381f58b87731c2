//! One face for the three kinds that roll out: their revisions, the pods of each, and their deadlines.

use flyball_api::{
    Kind, Meta, Object,
    kinds::{ControllerRevision, DaemonSet, Deployment, PodView, ReplicaSet, StatefulSet},
    rollouts::{LAST_AVAILABLE, Workload, template_hash},
};
use flyball_control_loop::Snapshot;
use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::{
    deployment::{self, HASH_LABEL, number_of},
    workload::history::{self, Versioned, mark_of},
};

pub trait Revised: Workload {
    const RESTART_CONTROLLER: &'static str;
    const ROLLBACK_CONTROLLER: &'static str;
    /// The label in which a revision holds the hash of the template that it was made for.
    const REVISION_HASH: &'static str;

    type Revision: Kind;

    /// As `kubectl rollout history` shows it.
    fn number(revision: &Self::Revision) -> u64;
    fn template_of(revision: &Self::Revision) -> Option<PodTemplateSpec>;
    fn pods_of<'a>(&self, revision: &Self::Revision, cluster: &'a Snapshot) -> Vec<&'a PodView>;
    fn pace(&self, current: &Self::Revision) -> Pace;

    fn owner_of<'a>(pod: &Meta, cluster: &'a Snapshot) -> Option<&'a Self> {
        cluster.controller_of(pod)
    }

    /// The revision of the template with this [`template_id`](Workload::template_id).
    fn revision<'a>(&self, id: &str, cluster: &'a Snapshot) -> Option<&'a Self::Revision> {
        let all = cluster.controlled::<Self::Revision>(self.meta());
        let labelled = all.iter().find(|revision| revision.meta().label(Self::REVISION_HASH) == Some(id));
        labelled.or_else(|| all.iter().find(|revision| has_id::<Self>(revision, id))).copied()
    }
}

/// How a rollout stands with time.
pub enum Pace {
    Paused,
    /// Somebody else keeps the time, or nobody does.
    InTime,
    /// The workload's own controller says so.
    Overdue,
    /// The kind has no deadline of its own. The rollout is to bring up so many pods, each of which may take
    /// `min_ready_seconds` to count.
    Untimed {
        pods: i32,
        min_ready_seconds: Option<i32>,
    },
}

/// Whether a rollback would need this revision, which no limit on history then removes.
pub fn is_last_available<K: Revised>(workload: &K, revision: &K::Revision) -> bool {
    workload.meta().annotation(LAST_AVAILABLE).is_some_and(|id| has_id::<K>(revision, id))
}

/// The label differs after a collision of names, and the template does if admission has altered it.
fn has_id<K: Revised>(revision: &K::Revision, id: &str) -> bool {
    revision.meta().label(K::REVISION_HASH) == Some(id)
        || K::template_of(revision).is_some_and(|template| template_hash(&template, None) == id)
}

impl Revised for Deployment {
    const RESTART_CONTROLLER: &'static str = "deployment-restart-controller";
    const ROLLBACK_CONTROLLER: &'static str = "deployment-rollback-controller";
    const REVISION_HASH: &'static str = HASH_LABEL;

    type Revision = ReplicaSet;

    fn number(set: &ReplicaSet) -> u64 {
        number_of(&set.metadata)
    }

    fn template_of(set: &ReplicaSet) -> Option<PodTemplateSpec> {
        let mut template = set.spec.template.clone()?;
        template.metadata.as_mut()?.labels.as_mut()?.remove(HASH_LABEL);
        Some(template)
    }

    fn pods_of<'a>(&self, set: &ReplicaSet, cluster: &'a Snapshot) -> Vec<&'a PodView> {
        cluster.controlled(&set.metadata)
    }

    /// Until the Deployment bears the number of its current ReplicaSet, its condition is about an earlier one.
    fn pace(&self, current: &ReplicaSet) -> Pace {
        let is_about_current = self.status.observed_generation >= self.metadata.generation
            && number_of(&self.metadata) == Self::number(current);
        if self.spec.paused == Some(true) {
            Pace::Paused
        } else if is_about_current && deployment::has_timed_out(self) {
            Pace::Overdue
        } else {
            Pace::InTime
        }
    }

    fn owner_of<'a>(pod: &Meta, cluster: &'a Snapshot) -> Option<&'a Self> {
        cluster.controller_of(&cluster.controller_of::<ReplicaSet>(pod)?.metadata)
    }
}

macro_rules! revised {
    ($kind:ty, $name:literal, $awaited:ident) => {
        impl Revised for $kind {
            const RESTART_CONTROLLER: &'static str = concat!($name, "-restart-controller");
            const ROLLBACK_CONTROLLER: &'static str = concat!($name, "-rollback-controller");
            const REVISION_HASH: &'static str = <Self as Versioned>::HASH_LABEL;

            type Revision = ControllerRevision;

            fn number(revision: &ControllerRevision) -> u64 {
                revision.revision.try_into().unwrap_or_default()
            }

            fn template_of(revision: &ControllerRevision) -> Option<PodTemplateSpec> {
                history::template_of(revision)
            }

            fn pods_of<'a>(&self, revision: &ControllerRevision, cluster: &'a Snapshot) -> Vec<&'a PodView> {
                let mut pods = cluster.controlled::<PodView>(&self.metadata);
                pods.retain(|pod| mark_of(pod) == Self::mark(revision));
                pods
            }

            fn pace(&self, _: &ControllerRevision) -> Pace {
                match self.spec.update_strategy.as_ref().and_then(|strategy| strategy.type_.as_deref()) {
                    Some("OnDelete") => Pace::InTime,
                    _ => {
                        Pace::Untimed { pods: $awaited(self), min_ready_seconds: self.spec.min_ready_seconds }
                    }
                }
            }
        }
    };
}

revised!(StatefulSet, "statefulset", above_partition);
revised!(DaemonSet, "daemonset", one_for_each_node);

fn above_partition(set: &StatefulSet) -> i32 {
    let rolling = set.spec.update_strategy.as_ref().and_then(|strategy| strategy.rolling_update.as_ref());
    set.spec.replicas.unwrap_or(1).saturating_sub(rolling.and_then(|it| it.partition).unwrap_or_default())
}

fn one_for_each_node(set: &DaemonSet) -> i32 {
    set.status.desired_number_scheduled
}
