//! The identity that an ordinal gives a pod: its name, hostname, labels, volumes and template.

use std::{borrow::Cow, ops::Range};

use flyball_api::{
    Kind, Meta, ObjectKey,
    kinds::{PodView, StatefulSet},
};
use flyball_control_loop::Write;
use serde_json::json;

use super::{Observed, storage};
use crate::workload::{
    history::{self, REVISION_LABEL, Versioned},
    template,
};

const NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

/// The ordinals that should have a pod.
pub fn ordinals(set: &StatefulSet) -> Range<u32> {
    let start = natural(set.spec.ordinals.as_ref().and_then(|ordinals| ordinals.start));
    start..start + natural(set.spec.replicas.or(Some(1)))
}

/// The first ordinal that takes a new template.
pub fn partition(set: &StatefulSet) -> u32 {
    let rolling = set.spec.update_strategy.as_ref().and_then(|strategy| strategy.rolling_update.as_ref());
    ordinals(set).start + natural(rolling.and_then(|rolling| rolling.partition))
}

/// Two of these add up without overflow.
fn natural(number: Option<i32>) -> u32 {
    number.and_then(|number| number.try_into().ok()).unwrap_or_default()
}

pub fn key(set: &StatefulSet, ordinal: u32) -> ObjectKey {
    set.metadata.key().sibling(format!("{}-{ordinal}", set.metadata.name))
}

pub fn ordinal(set: &StatefulSet, pod: &Meta) -> Option<u32> {
    split_name(&pod.name).filter(|(prefix, _)| *prefix == set.metadata.name).map(|(_, ordinal)| ordinal)
}

/// `db-1` is `db` and 1. `db-01` is nothing, or it would be a second pod of that ordinal.
pub fn split_name(name: &str) -> Option<(&str, u32)> {
    let (prefix, digits) = name.rsplit_once('-')?;
    let is_plain = digits == "0" || !digits.starts_with('0');
    Some((prefix, digits.parse().ok().filter(|_| is_plain)?))
}

/// `None` if the pod is below the partition, and the revision that it needs holds no template.
pub(super) fn create(observed: &Observed, ordinal: u32) -> Option<Write> {
    let set = observed.set;
    let (revision, template) = if ordinal < partition(set) {
        (observed.current, Cow::Owned(history::template_of(observed.current)?))
    } else {
        (observed.update, Cow::Borrowed(&set.spec.template))
    };
    let key = key(set, ordinal);
    let mut pod = template::pod(&template, &set.metadata);
    pod.metadata.name = key.name.clone();
    pod.metadata.labels.insert(NAME_LABEL, key.name.clone());
    pod.metadata.labels.insert(INDEX_LABEL, ordinal.to_string());
    pod.metadata.labels.insert(REVISION_LABEL, StatefulSet::mark(revision));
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
