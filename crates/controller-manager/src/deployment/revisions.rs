//! A Deployment's ReplicaSets as its history: which is current, how each is numbered, and the
//! annotations that `kubectl rollout` reads.

use flyball_api::{
    Meta,
    kinds::{Deployment, ReplicaSet},
    names::SUBDOMAIN_MAX,
    rollouts::{CONFIG_DIGESTS, FAILED_RESTART, LAST_AVAILABLE},
    well_known::annotations,
};
use flyball_control_loop::Write;
use k8s_openapi::api::{apps::v1::ReplicaSetSpec, core::v1::PodTemplateSpec};

use super::{desired, strategy::Strategy};
use crate::{
    replica_set::Replicated,
    workload::{
        revisioned::Revisioned,
        template::{self, HASH_LENGTH},
    },
};

/// The numbers that a ReplicaSet had before it was rolled back to.
const EARLIER_REVISIONS: &str = "deployment.kubernetes.io/revision-history";
/// The Deployment's size when the ReplicaSet was last sized, by which a later scaling is noticed.
const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";
/// A Deployment's other annotations pass to its current ReplicaSet.
const NOT_INHERITED: [&str; 8] = [
    CONFIG_DIGESTS,
    FAILED_RESTART,
    LAST_AVAILABLE,
    annotations::DEPLOYMENT_REVISION,
    EARLIER_REVISIONS,
    DESIRED_REPLICAS,
    MAX_REPLICAS,
    annotations::LAST_APPLIED,
];
const HASH_LABEL: &str = "pod-template-hash";
const EARLIER_REVISIONS_KEPT: usize = 100;

pub struct Revisions<'a> {
    pub deployment: &'a Deployment,
    /// The ReplicaSet of the present template.
    pub current: Option<&'a ReplicaSet>,
    /// Oldest first.
    pub old: Vec<&'a ReplicaSet>,
}

impl<'a> Revisions<'a> {
    pub fn new(deployment: &'a Deployment, mut sets: Vec<&'a ReplicaSet>) -> Self {
        sets.sort_by_key(|set| (number_of(&set.metadata), set.metadata.creation_timestamp));
        let template = &deployment.spec.template;
        // Admission may have altered the template in the ReplicaSet that was made for it, but not its hash.
        let current = sets
            .iter()
            .rposition(|set| set.template().is_some_and(|theirs| is_same(theirs, template)))
            .or_else(|| {
                let hash = template::hash(template, deployment.status.collision_count);
                sets.iter().position(|set| set.metadata.label(HASH_LABEL) == Some(&hash))
            });
        Self { deployment, current: current.map(|position| sets.remove(position)), old: sets }
    }

    /// Oldest first, and the current one last.
    pub fn all(&self) -> impl Iterator<Item = &'a ReplicaSet> + Clone {
        self.old.iter().copied().chain(self.current)
    }

    /// The number that the current ReplicaSet has, or is about to get.
    pub fn current_number(&self) -> u64 {
        let after_the_old = self.old.last().map_or(0, |set| number_of(&set.metadata)).saturating_add(1);
        self.current.map_or(0, |set| number_of(&set.metadata)).max(after_the_old)
    }

    /// Whether the Deployment has been scaled since its ReplicaSets were last sized.
    pub fn is_rescaled(&self) -> bool {
        let sized_for = |set: &ReplicaSet| set.metadata.annotation(DESIRED_REPLICAS)?.parse::<i32>().ok();
        self.all()
            .filter(|set| set.replicas() > 0)
            .filter_map(sized_for)
            .any(|size| size != desired(self.deployment))
    }

    /// The ReplicaSet for the present template.
    pub fn new_set(&self, replicas: i32) -> ReplicaSet {
        let Deployment { metadata, spec, status } = self.deployment;
        let hash = template::hash(&spec.template, status.collision_count);
        let (mut template, mut selector) = (spec.template.clone(), spec.selector.clone());
        for labels in [&mut template.metadata.get_or_insert_default().labels, &mut selector.match_labels] {
            labels.get_or_insert_default().insert(HASH_LABEL.into(), hash.clone());
        }
        let prefix = &metadata.name[..metadata.name.floor_char_boundary(SUBDOMAIN_MAX - HASH_LENGTH - 1)];
        let key = metadata.key().sibling(format!("{}-{hash}", prefix.trim_end_matches('.')));
        let mut set = ReplicaSet {
            metadata: Meta {
                labels: template::metadata(template.metadata.as_ref()).labels,
                ..Meta::named(&key)
            },
            spec: ReplicaSetSpec { selector, template: Some(template), ..ReplicaSetSpec::default() },
            ..ReplicaSet::default()
        };
        self.mark_current(&mut set);
        self.set_size(&mut set, replicas);
        set
    }

    /// Gives a ReplicaSet this size, and brings up to date what it carries of the Deployment.
    pub fn update(&self, set: &ReplicaSet, replicas: i32) -> Option<Write> {
        let is_current = self.current.is_some_and(|current| current.metadata.uid == set.metadata.uid);
        if !is_current && replicas == 0 && set.replicas() == 0 {
            return None;
        }
        Write::update(set, |set| {
            if is_current {
                self.mark_current(set);
            }
            self.set_size(set, replicas);
        })
    }

    pub fn beyond_history_limit(&self) -> impl Iterator<Item = &'a ReplicaSet> {
        let limit = self.deployment.spec.revision_history_limit.and_then(|limit| limit.try_into().ok());
        let kept_or_not = self.old.iter().copied().rev().filter(|set| !set.metadata.is_deleting());
        let is_empty =
            |set: &&ReplicaSet| set.replicas() == 0 && set.status.replicas == 0 && is_observed(set);
        let beyond = kept_or_not.skip(limit.unwrap_or(usize::MAX));
        beyond.filter(is_empty).filter(|set| !self.deployment.is_last_available(set))
    }

    fn mark_current(&self, set: &mut ReplicaSet) {
        set.spec.min_ready_seconds = self.deployment.spec.min_ready_seconds;
        let annotations = &mut set.metadata.annotations;
        let inherited = self
            .deployment
            .metadata
            .annotations
            .iter()
            .filter(|(key, _)| !NOT_INHERITED.contains(&key.as_str()));
        annotations.extend(inherited.map(|(key, value)| (key.clone(), value.clone())));

        let number = self.current_number().to_string();
        if let Some(former) = annotations
            .insert(annotations::DEPLOYMENT_REVISION.into(), number.clone())
            .filter(|former| *former != number)
        {
            let history = annotations.entry(EARLIER_REVISIONS.into()).or_default();
            let numbers: Vec<_> = history.split_terminator(',').chain([former.as_str()]).collect();
            *history = numbers[numbers.len().saturating_sub(EARLIER_REVISIONS_KEPT)..].join(",");
        }
    }

    fn set_size(&self, set: &mut ReplicaSet, replicas: i32) {
        let desired = desired(self.deployment);
        set.spec.replicas = Some(replicas);
        for (key, size) in
            [(DESIRED_REPLICAS, desired), (MAX_REPLICAS, Strategy::of(self.deployment).max_pods(desired))]
        {
            set.metadata.annotations.insert(key.into(), size.to_string());
        }
    }
}

impl Revisioned for Deployment {
    const HASH_LABEL: &'static str = HASH_LABEL;

    type Revision = ReplicaSet;

    fn number(set: &ReplicaSet) -> u64 {
        number_of(&set.metadata)
    }

    fn template_of(set: &ReplicaSet) -> Option<PodTemplateSpec> {
        let mut template = set.spec.template.clone()?;
        template.metadata.as_mut()?.labels.as_mut()?.remove(HASH_LABEL);
        Some(template)
    }
}

/// Whether the set's status reflects its latest spec.
pub fn is_observed(set: &ReplicaSet) -> bool {
    set.status.observed_generation >= set.metadata.generation
}

pub fn number_of(meta: &Meta) -> u64 {
    meta.annotation(annotations::DEPLOYMENT_REVISION)
        .and_then(|number| number.parse().ok())
        .unwrap_or_default()
}

fn is_same(a: &PodTemplateSpec, b: &PodTemplateSpec) -> bool {
    let without_hash = |template: &PodTemplateSpec| {
        let mut metadata = template.metadata.clone().unwrap_or_default();
        metadata.labels.get_or_insert_default().remove(HASH_LABEL);
        metadata
    };
    a.spec == b.spec && without_hash(a) == without_hash(b)
}
