//! What Deployments, StatefulSets and DaemonSets have in common: one revision object for each template.

use flyball_api::{
    Kind, Object,
    rollouts::{LAST_AVAILABLE, Workload, template_hash},
};
use flyball_control_loop::Snapshot;
use k8s_openapi::api::core::v1::PodTemplateSpec;

pub trait Revisioned: Workload {
    /// The label in which a revision holds the hash of the template that it was made for.
    const HASH_LABEL: &'static str;

    /// ReplicaSet or ControllerRevision.
    type Revision: Kind;

    /// As `kubectl rollout history` shows it.
    fn number(revision: &Self::Revision) -> u64;
    fn template_of(revision: &Self::Revision) -> Option<PodTemplateSpec>;

    /// The revision of the template with this [`template_id`](Workload::template_id).
    fn revision<'a>(&self, id: &str, cluster: &'a Snapshot) -> Option<&'a Self::Revision> {
        let all = cluster.controlled::<Self::Revision>(self.meta());
        let labelled = all.iter().find(|revision| revision.meta().label(Self::HASH_LABEL) == Some(id));
        labelled.or_else(|| all.iter().find(|revision| has_id::<Self>(revision, id))).copied()
    }

    /// Whether an automatic rollback would go to this revision, which `revisionHistoryLimit` must then keep.
    fn is_last_available(&self, revision: &Self::Revision) -> bool {
        self.meta().annotation(LAST_AVAILABLE).is_some_and(|id| has_id::<Self>(revision, id))
    }
}

/// Either test alone can miss: the label differs after a name collision, and the template differs if admission
/// has changed it.
fn has_id<K: Revisioned>(revision: &K::Revision, id: &str) -> bool {
    revision.meta().label(K::HASH_LABEL) == Some(id)
        || K::template_of(revision).is_some_and(|template| template_hash(&template, None) == id)
}
