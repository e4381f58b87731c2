//! Many pods as a few findings. Pods are grouped by their symptoms, and one pod of each group is examined,
//! so the reads do not grow with their number.

use std::{cmp::Reverse, collections::BTreeMap};

use flyball_api::{
    Meta, ObjectKey, SmolStr, Uid,
    kinds::{ContainerStatusView, Phase, Pod, PodView},
    placement::NodeRule,
    well_known::labels,
};
use jiff::Timestamp;

use super::{diagnose, lost_node, pull::Failure};
use crate::{Evidence, Finding};

const MAX_SYMPTOMS: usize = 10;
/// For each symptom.
const MAX_VARIANTS: usize = 4;

/// The findings on those of the pods that are not healthy, the most widespread first.
pub fn faults<'a>(evidence: &Evidence, pods: impl IntoIterator<Item = &'a PodView>) -> Vec<Finding> {
    let mut groups: BTreeMap<Symptom, BTreeMap<Variant, Vec<&PodView>>> = BTreeMap::new();
    for pod in pods
        .into_iter()
        .filter(|pod| !super::is_healthy(pod, evidence.now) || lost_node(evidence, pod).is_some())
    {
        let variants = groups.entry(Symptom::of(pod, evidence.now)).or_default();
        variants.entry(Variant::of(pod, evidence.now)).or_default().push(pod);
    }
    let mut groups: Vec<Vec<Vec<&PodView>>> =
        groups.into_values().map(|it| it.into_values().collect()).collect();
    groups.sort_by_cached_key(|variants| Reverse(variants.iter().map(Vec::len).sum::<usize>()));
    let rest = groups.split_off(groups.len().min(MAX_SYMPTOMS)).concat().concat();
    let mut findings: Vec<_> = groups.into_iter().flat_map(|variants| examine(evidence, variants)).collect();
    findings.extend(unexamined(&rest));
    findings
}

fn examine(evidence: &Evidence, mut variants: Vec<Vec<&PodView>>) -> Vec<Finding> {
    variants.sort_by_key(|pods| Reverse(pods.len()));
    let rest = variants.split_off(variants.len().min(MAX_VARIANTS)).concat();
    let mut findings: Vec<Finding> = Vec::new();
    for mut pods in variants {
        // The oldest has had the most time to show what is wrong.
        pods.sort_by_key(|pod| pod.metadata.creation_timestamp);
        let Some((oldest, younger)) = pods.split_first() else { continue };
        let finding = diagnose(evidence, oldest);
        match findings.iter_mut().find(|it| it.summary == finding.summary && it.causes == finding.causes) {
            Some(same) => same.alike.extend(names(&pods)),
            None => findings.push(finding.and_alike(names(younger))),
        }
    }
    if let [only] = findings.as_mut_slice() {
        only.alike.extend(names(&rest));
    } else {
        findings.extend(unexamined(&rest));
    }
    findings
}

fn unexamined(pods: &[&PodView]) -> Option<Finding> {
    let (first, others) = pods.split_first()?;
    let finding = Finding::state(false, "not healthy either; ask about one by its name");
    Some(finding.of::<Pod>(&first.metadata).and_alike(names(others)))
}

fn names(pods: &[&PodView]) -> Vec<String> {
    pods.iter().map(|pod| pod.metadata.name.to_string()).collect()
}

/// What a pod's own status shows. Pods that have the same are likely to have one cause.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Symptom<'a> {
    owner: Option<&'a Uid>,
    template: Option<&'a str>,
    has_node: bool,
    has_failed: bool,
    is_lost: bool,
    reason: &'a str,
    held_by: Option<&'a [SmolStr]>,
    containers: Vec<ContainerSymptom<'a>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ContainerSymptom<'a> {
    Crashed(i32),
    NoImage(Option<Failure>),
    Waiting(&'a str),
    Ready(bool),
}

/// What sets a pod apart from others of its template, and may be the cause.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Variant<'a> {
    /// A pod that has no owner shares its spec with no other.
    unowned_name: Option<&'a str>,
    node: Option<&'a str>,
    pinned_to: NodeRule,
    claims: Vec<ObjectKey>,
}

impl<'a> Symptom<'a> {
    fn of(pod: &'a PodView, now: Timestamp) -> Self {
        let meta: &Meta = &pod.metadata;
        let symptom = |container: &'a ContainerStatusView| match (
            super::last_crash(container, now),
            &container.state.waiting,
        ) {
            (Some(exit), _) => ContainerSymptom::Crashed(exit.exit_code),
            (None, Some(wait)) if super::container::lacks_image(wait) => {
                ContainerSymptom::NoImage(Failure::of(&wait.message))
            }
            (None, Some(wait)) => ContainerSymptom::Waiting(wait.reason.as_str()),
            (None, None) => ContainerSymptom::Ready(container.ready),
        };
        Self {
            owner: meta.controller().map(|owner| &owner.uid),
            template: meta.label(labels::CONTROLLER_REVISION_HASH),
            has_node: pod.spec.node_name.is_some(),
            has_failed: pod.status.phase == Phase::Failed,
            is_lost: is_lost(pod),
            reason: pod.status.reason.as_str(),
            held_by: meta.is_deleting().then_some(meta.finalizers.as_slice()),
            containers: pod.container_statuses().map(symptom).collect(),
        }
    }
}

impl<'a> Variant<'a> {
    fn of(pod: &'a PodView, now: Timestamp) -> Self {
        let is_pending = pod.status.phase == Phase::Pending;
        let claims = pod.spec.volumes.iter().filter_map(|volume| volume.claim(&pod.metadata));
        Self {
            unowned_name: pod.metadata.controller().is_none().then_some(pod.metadata.name.as_str()),
            node: pod.spec.node_name.as_deref().filter(|_| {
                is_pending || is_lost(pod) || super::is_healthy(pod, now) || pod.metadata.is_deleting()
            }),
            pinned_to: if pod.spec.node_name.is_none() {
                NodeRule::of(&pod.spec)
            } else {
                NodeRule::default()
            },
            claims: claims.filter(|_| is_pending).collect(),
        }
    }
}

fn is_lost(pod: &PodView) -> bool {
    pod.status.conditions.get("Ready").is_some_and(|ready| ready.reason == "NodeNotReady")
}
