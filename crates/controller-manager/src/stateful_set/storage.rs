//! The claims of a StatefulSet's pods.
//!
//! The controller never deletes a claim. The retention policy decides who owns it, the set, the pod or
//! nobody, and the garbage collector does the rest. A claim that something else controls is left alone.

use std::collections::BTreeMap;

use flyball_api::{
    Kind, Meta, ObjectKey, OwnerReference,
    kinds::{PersistentVolumeClaim, PodView, StatefulSet},
};
use flyball_control_loop::{Plan, Snapshot, Write};
use k8s_openapi::api::core::v1::{self as core, PersistentVolumeClaimVolumeSource, Volume};

use super::{Observed, Why, ordinals};
use crate::{
    owner_references::set_owners,
    workload::{MAX_PODS_PER_PLAN, template},
};

/// A pod's claims, and then those volumes of its template that have another name.
pub fn volumes(set: &StatefulSet, pod: &ObjectKey, mut own: Vec<Volume>) -> Vec<Volume> {
    flyball_api::references::drop_replaced_volumes(set, &mut own);
    let claimed = templates(set).map(|template| Volume {
        name: name_of(template).into(),
        persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource {
            claim_name: key(template, pod).name.into(),
            read_only: None,
        }),
        ..Volume::default()
    });
    claimed.chain(own).collect()
}

/// The writes that create the claims that a pod lacks.
pub fn missing(set: &StatefulSet, pod: &ObjectKey, cluster: &Snapshot) -> Vec<Write> {
    let is_missing = |template: &&_| cluster.get::<PersistentVolumeClaim>(&key(template, pod)).is_none();
    let create = |template: &core::PersistentVolumeClaim| {
        let ObjectKey { namespace, name } = key(template, pod);
        let mut claim = PersistentVolumeClaim {
            metadata: Meta { namespace, name, ..template::metadata(Some(&template.metadata)) },
            spec: template.spec.clone().unwrap_or_default(),
            ..PersistentVolumeClaim::default()
        };
        for (label, value) in set.spec.selector.match_labels.iter().flatten() {
            claim.metadata.labels.insert(label, value);
        }
        claim.metadata.owner_references.extend(Retention::of(set).owner(set, None));
        Write::create(&claim).while_alive(set)
    };
    templates(set).filter(is_missing).map(create).collect()
}

/// A claim that a new pod must not be given, because it is being deleted or was to go with the last one.
pub fn deleting_claim(set: &StatefulSet, pod: &ObjectKey, cluster: &Snapshot) -> Option<ObjectKey> {
    let is_deleting =
        |claim: &&Meta| claim.is_deleting() || claim.controller().is_some_and(|owner| is_pod(owner, pod));
    claims(set, pod, cluster).find(is_deleting).map(Meta::key)
}

/// Gives each claim the owner that the policy asks for, and says whether any had another.
pub(super) fn apply_retention(observed: &Observed, cluster: &Snapshot, plan: &mut Plan) -> bool {
    let (set, retention) = (observed.set, Retention::of(observed.set));
    let mut changes = BTreeMap::new();
    if !retention.deletes_with_set {
        // Also those whose pods went in an earlier scaling.
        let owned = cluster.controlled::<PersistentVolumeClaim>(&set.metadata);
        changes.extend(owned.into_iter().map(|claim| (&claim.metadata.name, (&claim.metadata, None))));
    }
    for (ordinal, pod) in &observed.pods {
        let key = pod.metadata.key();
        let owner = retention.owner(set, Some(*pod).filter(|_| !ordinals::wanted(set).contains(ordinal)));
        let is_ours = |owner: &OwnerReference| owner.uid == set.metadata.uid || is_pod(owner, &key);
        for claim in claims(set, &key, cluster) {
            if claim.controller().is_none_or(is_ours) && claim.controller() != owner.as_ref() {
                changes.insert(&claim.name, (claim, owner.clone()));
            }
        }
    }
    // Surplus pods may be deleted next, so their claims cannot be left for a later plan.
    let (urgent, others): (Vec<_>, Vec<_>) = changes
        .values()
        .partition(|(_, owner)| owner.as_ref().is_some_and(|owner| owner.uid != set.metadata.uid));
    for (claim, owner) in urgent.into_iter().chain(others.into_iter().take(MAX_PODS_PER_PLAN)) {
        let others_kept =
            claim.owner_references.iter().filter(|other| !other.controller && other.uid != set.metadata.uid);
        let owners = Vec::from_iter(others_kept.chain(owner));
        plan.write(
            set_owners(PersistentVolumeClaim::resource(), claim, &owners).while_alive(set),
            Why::Retention,
        );
    }
    !changes.is_empty()
}

/// The sets that may have a claim of this name: what follows one of its dashes names one of their pods.
pub fn users(claim: &Meta, cluster: &Snapshot) -> Vec<ObjectKey> {
    let stem = ordinals::split_name(&claim.name).map_or("", |(stem, _)| stem);
    let keys = stem.match_indices('-').map(|(dash, _)| claim.key().sibling(&stem[dash + 1..]));
    keys.filter(|key| cluster.get::<StatefulSet>(key).is_some()).collect()
}

#[derive(Clone, Copy)]
struct Retention {
    deletes_with_set: bool,
    deletes_with_surplus_pod: bool,
}

impl Retention {
    fn of(set: &StatefulSet) -> Self {
        let policy = set.spec.persistent_volume_claim_retention_policy.as_ref();
        let deletes = |choice: &Option<String>| choice.as_deref() == Some("Delete");
        Self {
            deletes_with_set: policy.is_some_and(|policy| deletes(&policy.when_deleted)),
            deletes_with_surplus_pod: policy.is_some_and(|policy| deletes(&policy.when_scaled)),
        }
    }

    fn owner(self, set: &StatefulSet, surplus_pod: Option<&PodView>) -> Option<OwnerReference> {
        match surplus_pod {
            Some(pod) if self.deletes_with_surplus_pod => Some(OwnerReference::controller(pod)),
            _ => self.deletes_with_set.then(|| OwnerReference::controller(set)),
        }
    }
}

fn is_pod(owner: &OwnerReference, pod: &ObjectKey) -> bool {
    owner.is_a(PodView::resource()) && owner.name == pod.name
}

fn claims<'a>(set: &StatefulSet, pod: &ObjectKey, cluster: &'a Snapshot) -> impl Iterator<Item = &'a Meta> {
    let claims =
        templates(set).filter_map(|template| cluster.get::<PersistentVolumeClaim>(&key(template, pod)));
    claims.map(|claim| &claim.metadata)
}

fn templates(set: &StatefulSet) -> impl Iterator<Item = &core::PersistentVolumeClaim> {
    set.spec.volume_claim_templates.iter().flatten()
}

fn key(template: &core::PersistentVolumeClaim, pod: &ObjectKey) -> ObjectKey {
    pod.sibling(format!("{}-{}", name_of(template), pod.name))
}

fn name_of(template: &core::PersistentVolumeClaim) -> &str {
    template.metadata.name.as_deref().unwrap_or_default()
}
