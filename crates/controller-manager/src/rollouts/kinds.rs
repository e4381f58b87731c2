//! What the restart and rollback controllers need to know about each of the three kinds that roll out.

use flyball_api::{
    Meta,
    kinds::{ControllerRevision, DaemonSet, Deployment, PodView, ReplicaSet, StatefulSet},
};
use flyball_control_loop::Snapshot;

use crate::{
    deployment::{self, number_of},
    workload::{
        history::{HistoryOwner, revision_label_of},
        revisioned::Revisioned,
    },
};

pub trait RolloutKind: Revisioned {
    const RESTART_CONTROLLER: &'static str;
    const ROLLBACK_CONTROLLER: &'static str;

    fn pods_of<'a>(&self, revision: &Self::Revision, cluster: &'a Snapshot) -> Vec<&'a PodView>;
    fn deadline(&self, current: &Self::Revision) -> Deadline;

    fn owner_of<'a>(pod: &Meta, cluster: &'a Snapshot) -> Option<&'a Self> {
        cluster.controller_of(pod)
    }
}

/// The state of a rollout's progress deadline.
pub enum Deadline {
    Paused,
    /// The workload's own controller has not reported it as exceeded, or there is none.
    NotExceeded,
    /// The workload's own controller reports it as exceeded.
    Exceeded,
    /// The kind has no deadline of its own. The rollout is to bring up so many pods, each of which may take
    /// `min_ready_seconds` to count.
    Untracked {
        pods: i32,
        min_ready_seconds: Option<i32>,
    },
}

impl RolloutKind for Deployment {
    const RESTART_CONTROLLER: &'static str = "deployment-restart-controller";
    const ROLLBACK_CONTROLLER: &'static str = "deployment-rollback-controller";

    fn pods_of<'a>(&self, set: &ReplicaSet, cluster: &'a Snapshot) -> Vec<&'a PodView> {
        cluster.controlled(&set.metadata)
    }

    /// Until the Deployment bears the number of its current ReplicaSet, its condition is about an earlier one.
    fn deadline(&self, current: &ReplicaSet) -> Deadline {
        let is_about_current = self.status.observed_generation >= self.metadata.generation
            && number_of(&self.metadata) == Self::number(current);
        if self.spec.paused == Some(true) {
            Deadline::Paused
        } else if is_about_current && deployment::has_timed_out(self) {
            Deadline::Exceeded
        } else {
            Deadline::NotExceeded
        }
    }

    fn owner_of<'a>(pod: &Meta, cluster: &'a Snapshot) -> Option<&'a Self> {
        cluster.controller_of(&cluster.controller_of::<ReplicaSet>(pod)?.metadata)
    }
}

macro_rules! rollout_kind {
    ($kind:ty, $name:literal, $awaited:ident) => {
        impl RolloutKind for $kind {
            const RESTART_CONTROLLER: &'static str = concat!($name, "-restart-controller");
            const ROLLBACK_CONTROLLER: &'static str = concat!($name, "-rollback-controller");

            fn pods_of<'a>(&self, revision: &ControllerRevision, cluster: &'a Snapshot) -> Vec<&'a PodView> {
                let mut pods = cluster.controlled::<PodView>(&self.metadata);
                pods.retain(|pod| revision_label_of(pod) == Self::pod_label(revision));
                pods
            }

            fn deadline(&self, _: &ControllerRevision) -> Deadline {
                match self.spec.update_strategy.as_ref().and_then(|strategy| strategy.type_.as_deref()) {
                    Some("OnDelete") => Deadline::NotExceeded,
                    _ => Deadline::Untracked {
                        pods: $awaited(self),
                        min_ready_seconds: self.spec.min_ready_seconds,
                    },
                }
            }
        }
    };
}

rollout_kind!(StatefulSet, "statefulset", above_partition);
rollout_kind!(DaemonSet, "daemonset", one_for_each_node);

fn above_partition(set: &StatefulSet) -> i32 {
    let rolling = set.spec.update_strategy.as_ref().and_then(|strategy| strategy.rolling_update.as_ref());
    set.spec.replicas.unwrap_or(1).saturating_sub(rolling.and_then(|it| it.partition).unwrap_or_default())
}

fn one_for_each_node(set: &DaemonSet) -> i32 {
    set.status.desired_number_scheduled
}
