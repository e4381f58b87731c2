//! The scorers that look at a node alone.

use std::iter;

use flyball_api::{
    kinds::{PodView, TaintEffect},
    placement::{self, NodeRule},
};
use k8s_openapi::api::core::v1::PreferredSchedulingTerm;

use super::{Scoring, normalized};
use crate::cache::Load;

/// By the `PreferNoSchedule` taints that the pod does not tolerate.
pub fn fewest_taints(scoring: &Scoring) -> Vec<f64> {
    let (tolerations, effects) = (&scoring.pod.spec.tolerations, [TaintEffect::PreferNoSchedule]);
    normalized(
        scoring.each(|info| placement::untolerated(tolerations, &info.node, &effects).map(|_| -1).sum()),
    )
}

/// By the weights of the preferred node affinity terms that the node meets.
pub fn most_preferred(scoring: &Scoring) -> Vec<f64> {
    let terms = preferences(scoring.pod);
    let rules: Vec<_> =
        terms.iter().map(|it| (NodeRule::any_of([&it.preference]), i64::from(it.weight))).collect();
    normalized(
        scoring.each(|info| rules.iter().filter(|(rule, _)| rule.admits(&info.node)).map(|it| it.1).sum()),
    )
}

pub fn preferences(pod: &PodView) -> &[PreferredSchedulingTerm] {
    let affinity = pod.spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    affinity
        .and_then(|it| it.preferred_during_scheduling_ignored_during_execution.as_deref())
        .unwrap_or_default()
}

/// By the share of CPU or of memory, whichever is greater, that would be taken: 1 for none, and a
/// half for all. Going by the greater also keeps the two in balance.
pub fn least_loaded(scoring: &Scoring) -> Vec<f64> {
    let added = Load::of_pod(scoring.pod_info);
    scoring.each(|info| {
        let offered = iter::zip(info.load.plus(added, 1.0).0, info.capacity.0).filter(|&(_, all)| all > 0.0);
        1.0 / (1.0 + offered.map(|(taken, all)| taken / all).reduce(f64::max).unwrap_or(1.0))
    })
}
