//! The pods of a Job: how one is made, and what is read from it afterwards.

use flyball_api::{
    kinds::{Job, Phase, Pod, PodView},
    names::LABEL_MAX,
    well_known::finalizers,
};
use flyball_control_loop::Context;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource, ObjectFieldSelector};

use super::{
    awaits_terminating_pods,
    failure_policy::{self, Action},
    index_count, tracking,
};
use crate::workload::template;

/// Both a label and an annotation.
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
const COUNTED_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
const IGNORED_FAILURES: &str = "batch.kubernetes.io/job-index-ignored-failure-count";
/// The API server cuts a prefix to this length before it adds its five characters.
const NAME_PREFIX_MAX: usize = LABEL_MAX - 5;

/// How often an index has failed. With `backoffLimitPerIndex`, each pod carries the numbers so far.
#[derive(Clone, Copy, Default)]
pub struct IndexFailures {
    pub counted: u32,
    ignored: u32,
}

impl IndexFailures {
    pub fn before(pod: &PodView) -> Self {
        let read =
            |key| pod.metadata.annotation(key).and_then(|number| number.parse().ok()).unwrap_or_default();
        Self { counted: read(COUNTED_FAILURES), ignored: read(IGNORED_FAILURES) }
    }

    pub fn after(job: &Job, failed: &PodView) -> Self {
        let Self { counted, ignored } = Self::before(failed);
        match failure_policy::action(job, failed) {
            Action::Ignore => Self { counted, ignored: ignored.saturating_add(1) },
            _ => Self { counted: counted.saturating_add(1), ignored },
        }
    }

    pub fn total(self) -> u32 {
        self.counted.saturating_add(self.ignored)
    }
}

pub fn plain(job: &Job) -> Pod {
    let mut pod = template::pod(&job.spec.template, &job.metadata);
    if !pod.metadata.has_finalizer(finalizers::JOB_TRACKING) {
        pod.metadata.finalizers.push(finalizers::JOB_TRACKING.into());
    }
    pod
}

pub fn indexed(job: &Job, index: u32, index_failures: IndexFailures) -> Pod {
    let (mut pod, name, suffix) = (plain(job), &job.metadata.name, format!("-{index}-"));
    let stem = name[..name.floor_char_boundary(NAME_PREFIX_MAX - suffix.len())].trim_end_matches('.');
    pod.metadata.generate_name = format!("{stem}{suffix}").into();
    pod.metadata.labels.insert(INDEX, index.to_string());
    let mut annotate =
        |key: &str, number: u32| pod.metadata.annotations.insert(key.into(), number.to_string());
    annotate(INDEX, index);
    if job.spec.backoff_limit_per_index.is_some() {
        annotate(COUNTED_FAILURES, index_failures.counted);
    }
    if index_failures.ignored > 0 {
        annotate(IGNORED_FAILURES, index_failures.ignored);
    }

    pod.spec.hostname = Some(format!("{name}-{index}"));
    for container in pod.spec.containers.iter_mut().chain(pod.spec.init_containers.iter_mut().flatten()) {
        let variables = container.env.get_or_insert_default();
        if variables.iter().all(|variable| variable.name != INDEX_VARIABLE) {
            variables.push(index_variable());
        }
    }
    pod
}

fn index_variable() -> EnvVar {
    let field = ObjectFieldSelector { field_path: format!("metadata.labels['{INDEX}']"), api_version: None };
    let source = EnvVarSource { field_ref: Some(field), ..EnvVarSource::default() };
    EnvVar { name: INDEX_VARIABLE.into(), value: None, value_from: Some(source) }
}

/// `None` also for an index that the Job no longer has.
pub fn index(job: &Job, pod: &PodView) -> Option<u32> {
    let count = index_count(job)?;
    pod.metadata.annotation(INDEX)?.parse().ok().filter(|index| *index < count)
}

pub fn has_succeeded(pod: &PodView) -> bool {
    pod.status.phase == Phase::Succeeded
}

pub fn has_failed(job: &Job, pod: &PodView) -> bool {
    pod.status.phase == Phase::Failed || (is_terminating(pod) && !awaits_terminating_pods(job))
}

pub fn is_terminating(pod: &PodView) -> bool {
    pod.metadata.is_deleting() && !pod.is_finished()
}

/// Whether the pod's end counts towards the backoff. It does not if the Job itself deleted the pod.
pub fn counts_for_backoff(pod: &PodView) -> bool {
    tracking::is_tracked(pod) || !pod.metadata.is_deleting()
}

/// When the pod's last container stopped, or the nearest thing to that which the pod shows.
pub fn end(pod: &PodView, cx: &Context) -> Timestamp {
    let containers = pod.status.container_statuses.iter().chain(&pod.status.init_container_statuses);
    let last_exit = containers.filter_map(|container| container.state.terminated.as_ref()?.finished_at).max();
    let unready = pod.status.conditions.get("Ready").filter(|ready| !ready.is_true());
    let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or_default();
    let deleted = pod
        .metadata
        .deletion_timestamp
        .map(|due| flyball_control_loop::after_seconds(due, grace.saturating_neg()));
    let signs = [last_exit, unready.and_then(|ready| ready.last_transition_time), deleted];
    cx.happened_at(signs.into_iter().flatten().next().unwrap_or(pod.metadata.creation_timestamp))
}
