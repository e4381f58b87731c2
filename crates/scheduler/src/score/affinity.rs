//! Preferred affinity and anti-affinity between pods, from both sides.

use super::{Scoring, normalized};
use crate::{
    cache::DomainCounts,
    pod_info::{AffinityKind, AffinityTerm},
    state::State,
};

/// By the pod's preferred terms, and by the terms of existing pods that match it.
pub fn pod_affinity(scoring: &Scoring) -> Vec<f64> {
    let State { cache, cluster, .. } = scoring.state;
    let mut totals = vec![0; scoring.nodes.len()];
    let mut weigh = |term: &AffinityTerm, counts: &DomainCounts, weight: i64| {
        for (totals, info) in totals.iter_mut().zip(scoring.nodes) {
            *totals += term.domain(&info.node).map_or(0, |domain| weight * counts.of(domain));
        }
    };
    for (kind, term) in &scoring.pod_info.affinity_terms {
        if let AffinityKind::Preferred(weight) = kind {
            weigh(term, &cache.counts(term, None, cluster), *weight);
        }
    }
    cache.effects_on(scoring.pod_info).for_each(|(term, effects)| weigh(term, &effects.weights, 1));
    normalized(totals)
}
