//! The identity that an ordinal gives a pod: its name, hostname, labels, volumes and template.

use std::borrow::Cow;

use flyball_api::{
    Kind,
    kinds::{PodView, StatefulSet},
    well_known::labels,
};
use flyball_control_loop::Write;
use serde_json::json;

use super::{Observed, ordinals, storage};
use crate::workload::{
    history::{self, HistoryOwner},
    template,
};

const NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

/// `None` if the pod is below the partition, and the revision that it needs holds no template.
pub(super) fn create(observed: &Observed, ordinal: u32) -> Option<Write> {
    let set = observed.set;
    let (revision, template) = if ordinal < ordinals::partition(set) {
        (observed.current, Cow::Owned(history::template_of(observed.current)?))
    } else {
        (observed.update, Cow::Borrowed(&set.spec.template))
    };
    let key = ordinals::pod_key(set, ordinal);
    let mut pod = template::pod(&template, &set.metadata);
    pod.metadata.name = key.name.clone();
    pod.metadata.labels.insert(NAME_LABEL, key.name.clone());
    pod.metadata.labels.insert(INDEX_LABEL, ordinal.to_string());
    pod.metadata.labels.insert(labels::CONTROLLER_REVISION_HASH, StatefulSet::pod_label(revision));
    pod.spec.hostname = Some(key.name.to_string());
    pod.spec.subdomain = set.spec.service_name.clone();
    pod.spec.volumes = Some(storage::volumes(set, &key, pod.spec.volumes.take().unwrap_or_default()));
    Some(Write::create_for(set, pod))
}

/// For a pod that was adopted without the labels of its identity, or has lost them.
pub fn restore_identity(pod: &PodView, ordinal: u32) -> Option<Write> {
    let (meta, index) = (&pod.metadata, ordinal.to_string());
    let is_whole = meta.label(NAME_LABEL) == Some(&meta.name) && meta.label(INDEX_LABEL) == Some(&index);
    (!is_whole).then(|| {
        let labels = json!({NAME_LABEL: meta.name, INDEX_LABEL: index});
        Write::patch(PodView::resource(), meta, json!({"metadata": {"labels": labels}})).at_any_revision()
    })
}
