//! Rollouts that look after themselves: the annotations that ask for them, and what the API server and
//! the controllers must agree on to carry them out.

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
    references::{self, Site, Source},
};

/// Asks for a rollout whenever the data of one of the template's [`sources`] changes.
pub const RESTART_ON_CONFIG_CHANGE: &str = "flyball/restart-on-config-change";
/// Asks for a rollout that fails to be taken back.
pub const AUTO_ROLLBACK: &str = "flyball/auto-rollback";
/// Kept on the workload by the API server: a keyed digest of the data of each source.
pub const CONFIG_DIGESTS: &str = "flyball/config-digests";
/// Set on the template by the API server: a [`Restart`].
pub const RESTARTED: &str = "flyball/restarted";
/// On the workload: the [`Workload::template_id`] that it had when it was last fully available.
pub const LAST_AVAILABLE: &str = "flyball/last-available";
/// Kept on the workload by the API server: a [`FailedRestart`].
pub const FAILED_RESTART: &str = "flyball/failed-restart";

/// No vowels, so that a hash spells no word.
const HASH_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
pub const HASH_LENGTH: usize = 10;

/// A kind that rolls its pods over to each new template.
pub trait Workload: Kind + PartialEq {
    fn pod_template(&self) -> &PodTemplateSpec;
    fn pod_template_mut(&mut self) -> &mut PodTemplateSpec;

    /// Whether the status answers the present spec, and has every pod up to date and available.
    /// A workload with no pods has shown nothing of the kind.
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
    let all = template.spec.iter().flat_map(references::all);
    for reference in all.filter(|reference| !matches!(reference.site, Site::CsiDriver { .. })) {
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
    let base = HASH_ALPHABET.len() as u64;
    let digits = std::iter::successors(Some(hasher.finish()), |rest| Some(rest / base));
    digits.take(HASH_LENGTH).map(|rest| char::from(HASH_ALPHABET[(rest % base) as usize])).collect()
}

/// What sets the template of a restart apart from all before it.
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

/// A restart that was taken back. The template has gone back and the data has not, so the pods that still run
/// say nothing about the next one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailedRestart {
    /// The [`Workload::template_id`] that was gone back to. The record says nothing about any other.
    pub template: String,
    pub at: Timestamp,
    /// Those that have changed, such as `ConfigMap prices`.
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
