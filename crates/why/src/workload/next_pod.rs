//! Whether a workload could start another pod. Its running pods do not show that, since they have already read
//! what they need.

use flyball_api::{
    Meta, Selector,
    kinds::PodView,
    references::Source,
    rollouts::{self, FailedRestart, MIN_HEALTHY_SECONDS, Workload},
};
use itertools::Itertools;
use k8s_openapi::api::core::v1::PodSpec;

use crate::{Evidence, Finding, Health, admission, claim, references, wording};

/// Adds what the template names and the cluster lacks, unless `finding` has it already.
pub fn check(evidence: &Evidence, finding: Finding, owner: &Meta, spec: Option<&PodSpec>) -> Finding {
    let Some(spec) = spec else { return finding };
    let mut obstacles = [
        admission::missing(evidence, owner, spec),
        references::of_template(evidence, owner, spec),
        claim::of_template(evidence, owner, spec),
    ]
    .concat();
    obstacles.retain(|new| {
        !finding.includes(&|known| match new.subject {
            Some(_) => (&known.subject, known.reason) == (&new.subject, new.reason),
            None => known == new,
        })
    });
    if !finding.includes(&admission::is_for_pod_security) {
        obstacles.extend(admission::pod_security(evidence, owner, spec));
    }
    let (faults, others): (Vec<_>, Vec<_>) = obstacles.into_iter().partition(Finding::is_fault);
    let (notes, unreadable): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|it| it.health == Health::Healthy);
    let blocked =
        (!faults.is_empty()).then(|| Finding::fault("NoNewPod", "no new pod can start").because(faults));
    // A viewer may not read Secrets, and can still be told that the pods run well.
    let unchecked = unreadable.into_iter().filter(|_| finding.health == Health::Healthy).map(|unread| {
        let subject = unread.subject.map(|it| format!("{it}: ")).unwrap_or_default();
        Finding::note("Unreadable", format!("not checked for a new pod: {subject}{}", unread.summary))
    });
    let causes = blocked.into_iter().chain(notes).chain(unchecked).collect_vec();
    finding.because(causes)
}

/// A rollback restores the template, and leaves the data that the restart failed on.
pub fn failed_restart<K: Workload>(evidence: &Evidence, workload: &K, labels: &Selector) -> Option<Finding> {
    let (record, meta) = (FailedRestart::of(workload)?, workload.meta());
    let has_run_with_the_data = |pod: &&PodView| {
        let is_steady =
            |since: jiff::Timestamp| evidence.now.as_second() - since.as_second() >= MIN_HEALTHY_SECONDS;
        pod.metadata.creation_timestamp.as_second() >= record.at.as_second()
            && crate::pod::is_healthy(pod, evidence.now)
            && pod
                .status
                .conditions
                .get("Ready")
                .and_then(|ready| ready.last_transition_time)
                .is_some_and(is_steady)
    };
    let pods = evidence.list::<PodView>(&meta.namespace, |all| all.labels(labels)).unwrap_or_default();
    let sources = rollouts::sources(workload.pod_template()).into_keys();
    let changed = sources.filter(|source| record.sources.contains(&source.to_string())).collect_vec();
    let name = |source: &Source| source.kind.resource().kubectl_name(source.name);
    let (names, ago) = (changed.iter().map(name).join(" and "), wording::elapsed(record.at, evidence.now));
    let retry = wording::kubectl("rollout restart", K::resource(), meta, &[]);
    if pods.iter().any(has_run_with_the_data) {
        let summary =
            format!("its restart for {names} was rolled back {ago} ago, so older pods have older data");
        return Some(Finding::note("RestartRolledBack", summary).fix(retry));
    }
    let undo = |source| {
        let command = shlex::try_join(["flyball", "undo", &name(source), "-n", &meta.namespace]);
        command.unwrap_or_else(|_| "…".into())
    };
    let fix = format!("correct {names}, or take the change back: {}", changed.iter().map(undo).join("; "));
    Some(if record.same_spec {
        let summary = format!(
            "no new pod can start: those that read the changed {names} failed, and were rolled back {ago} ago. \
             The data was not, and the pods that run have the earlier data"
        );
        Finding::fault("RestartRolledBack", summary).fix(format!("{fix}; if the data is right: {retry}"))
    } else {
        let summary = format!(
            "no pod has started well since {names} changed. That rollout also changed the template, and was rolled \
             back {ago} ago"
        );
        let finding = Finding { health: Health::Unknown, ..Finding::note("RestartRolledBack", summary) };
        finding.fix(format!("try the data alone: {retry}; if that fails, {fix}"))
    })
}
