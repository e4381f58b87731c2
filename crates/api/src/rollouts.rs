//! Automatic restarts and rollbacks: the annotations that turn them on, and the rules that the API server and
//! the controllers share.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    hash::Hasher,
};

use fnv::FnvHasher;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::{Deserialize, Serialize};

use crate::{
    Kind,
    kinds::{DaemonSet, Deployment, StatefulSet},
    names::GENERATED_ALPHABET,
    references::{self, Source},
};

/// Asks for a rollout whenever the data of one of the template's [`sources`] changes.
pub const RESTART_ON_CONFIG_CHANGE: &str = "flyball/restart-on-config-change";
/// Asks for a failed rollout to be rolled back.
pub const AUTO_ROLLBACK: &str = "flyball/auto-rollback";
/// How long a rollout may make no progress, for the kinds that have no `progressDeadlineSeconds`.
pub const PROGRESS_DEADLINE: &str = "flyball/progress-deadline-seconds";
/// Kept on the workload by the API server: a keyed digest of the data of each source.
pub const CONFIG_DIGESTS: &str = "flyball/config-digests";
/// Set on the template by the API server: a [`Restart`].
pub const RESTARTED: &str = "flyball/restarted";
/// On the workload: the [`Workload::template_id`] that it had when it was last fully available.
pub const LAST_AVAILABLE: &str = "flyball/last-available";
/// Kept on the workload by the API server: a [`FailedRestart`].
pub const FAILED_RESTART: &str = "flyball/failed-restart";

/// A container with no readiness probe is ready until it crashes, so a new pod counts as healthy only after this long.
pub const MIN_HEALTHY_SECONDS: i64 = 10;
pub const HASH_LENGTH: usize = 10;

/// A kind that rolls its pods over to each new template.
pub trait Workload: Kind + PartialEq {
    fn pod_template(&self) -> &PodTemplateSpec;
    fn pod_template_mut(&mut self) -> &mut PodTemplateSpec;

    /// Whether the status is of the current generation, and has every pod up to date and available.
    /// It is false for a workload with no pods, which is no evidence that its template works.
    fn is_fully_available(&self) -> bool;

    /// Whether it has turned on [`RESTART_ON_CONFIG_CHANGE`] or [`AUTO_ROLLBACK`].
    fn asks_for(&self, annotation: &str) -> bool {
        self.meta().annotation(annotation) == Some("true")
    }

    fn template_id(&self) -> String {
        template_hash(self.pod_template(), None)
    }
}

macro_rules! workload {
    ($kind:ty, |$spec:pat_param, $status:ident| $wanted:expr, [$($count:ident),+]) => {
        impl Workload for $kind {
            fn pod_template(&self) -> &PodTemplateSpec {
                &self.spec.template
            }

            fn pod_template_mut(&mut self) -> &mut PodTemplateSpec {
                &mut self.spec.template
            }

            fn is_fully_available(&self) -> bool {
                let ($spec, $status) = (&self.spec, &self.status);
                let wanted = $wanted;
                let is_observed = $status.observed_generation >= self.metadata.generation;
                is_observed && wanted > 0 && [$($status.$count),+].iter().all(|count| *count == wanted)
            }
        }
    };
}

workload!(
    Deployment,
    |spec, status| spec.replicas.unwrap_or(1),
    [replicas, updated_replicas, available_replicas]
);
workload!(
    StatefulSet,
    |spec, status| spec.replicas.unwrap_or(1),
    [replicas, updated_replicas, available_replicas]
);
workload!(
    DaemonSet,
    |_, status| status.desired_number_scheduled,
    [updated_number_scheduled, number_available]
);

/// Whether a template marks every reference to a source as optional.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Optional,
    Required,
}

/// The ConfigMaps and Secrets for whose data a workload restarts. A volume counts even if the template does not
/// mount it, since a webhook may add the container that does.
pub fn sources(template: &PodTemplateSpec) -> BTreeMap<Source<'_>, Need> {
    let mut sources = BTreeMap::new();
    for reference in template.spec.iter().flat_map(references::read_by_containers) {
        let need = sources.entry(reference.source).or_insert(Need::Optional);
        if !reference.optional {
            *need = Need::Required;
        }
    }
    sources
}

/// A short name for a template. A higher `collisions` gives the same template another name.
pub fn template_hash(template: &PodTemplateSpec, collisions: Option<i32>) -> String {
    let mut hasher = FnvHasher::default();
    hasher.write(&collisions.unwrap_or_default().to_le_bytes());
    hasher.write(serde_json::json!(template).to_string().as_bytes());
    let base = GENERATED_ALPHABET.len() as u64;
    let digits = std::iter::successors(Some(hasher.finish()), |rest| Some(rest / base));
    digits.take(HASH_LENGTH).map(|rest| char::from(GENERATED_ALPHABET[(rest % base) as usize])).collect()
}

/// The value of [`RESTARTED`]. It makes the template differ from every earlier one, which starts a rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart<'a> {
    /// The workload's generation that began with it.
    pub generation: i64,
    /// Such as `ConfigMap prices changed`.
    pub cause: &'a str,
}

impl<'a> Restart<'a> {
    /// The last restart that went into a template.
    pub fn of(template: &'a PodTemplateSpec) -> Option<Self> {
        let text = template.metadata.as_ref()?.annotations.as_ref()?.get(RESTARTED)?;
        let (generation, cause) = text.strip_prefix("generation ")?.split_once(": ")?;
        Some(Self { generation: generation.parse().ok()?, cause })
    }

    /// Whether its cause names this source.
    pub fn names(&self, source: Source) -> bool {
        self.cause.contains(&format!("{source} "))
    }
}

impl fmt::Display for Restart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "generation {}: {}", self.generation, self.cause)
    }
}

/// A restart that was rolled back. The template is the old one but the data is still the new, so a new pod may
/// fail although the running ones are healthy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailedRestart {
    /// The [`Workload::template_id`] that was rolled back to. The record applies only to that template.
    pub template: String,
    pub at: Timestamp,
    /// The sources that changed, such as `ConfigMap prices`.
    pub sources: BTreeSet<String>,
    /// Whether the pods that failed had the same spec as this template, so that only the data set them apart.
    pub same_spec: bool,
}

impl FailedRestart {
    /// The record, if it is about the workload's present template.
    pub fn of(workload: &impl Workload) -> Option<Self> {
        let record: Self = serde_json::from_str(workload.meta().annotation(FAILED_RESTART)?).ok()?;
        (record.template == workload.template_id()).then_some(record)
    }
}
