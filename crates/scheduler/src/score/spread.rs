//! Spreading as a preference: `ScheduleAnyway` constraints or, for a pod with no constraints at all,
//! the pods of its owner over hosts and zones.

use std::sync::Arc;

use flyball_api::placement::{HOSTNAME_LABEL, ZONE_LABEL};

use super::Scoring;
use crate::{pod_info::AffinityTerm, spread::Spread, state::State};

/// Each with its `maxSkew`.
const DEFAULT_TOPOLOGIES: [(&str, i64); 2] = [(HOSTNAME_LABEL, 3), (ZONE_LABEL, 5)];

/// By how many matching pods the node's domains have. A node that lacks a label that the pod's own constraints
/// name scores 0.
pub fn fewest_peers(scoring: &Scoring) -> Vec<f64> {
    let (spreads, State { cache, cluster, .. }) = (spreads(scoring), scoring.state);
    if spreads.is_empty() {
        return Vec::new();
    }
    let is_default = scoring.pod.spec.topology_spread_constraints.is_empty();
    let mut peer_load = vec![Some(0.0); scoring.nodes.len()];
    for spread in &spreads {
        let peers = cache.counts(&spread.term, Some(&spread.eligible), cluster);
        // A pod weighs more when there are many domains, and a large `maxSkew` reduces the differences.
        let (weight, slack) = ((cache.domain_count(spread) as f64 + 2.0).ln(), (spread.max_skew - 1) as f64);
        for (peer_load, info) in peer_load.iter_mut().zip(scoring.nodes) {
            *peer_load = match spread.term.domain(&info.node) {
                Some(domain) => peer_load.map(|sum| sum + peers.of(domain) as f64 * weight + slack),
                None => peer_load.filter(|_| is_default).map(|sum| sum + slack),
            };
        }
    }
    let known = || peer_load.iter().flatten().copied();
    let (least, most) = (known().fold(f64::INFINITY, f64::min), known().fold(0.0, f64::max));
    let score = |peer_load: f64| if most > 0.0 { 1.0 - (peer_load - least) / most } else { 1.0 };
    peer_load.iter().map(|peer_load| peer_load.map_or(0.0, score)).collect()
}

fn spreads(&Scoring { pod, pod_info, state, .. }: &Scoring) -> Vec<Spread> {
    if !pod.spec.topology_spread_constraints.is_empty() {
        return Spread::all("ScheduleAnyway", pod, pod_info, state.cache.namespaces());
    }
    let spread = |(topology, max_skew)| {
        let term = AffinityTerm::of_siblings(pod_info, topology)?;
        Some(Spread { term, eligible: Arc::default(), includes_self: true, max_skew, min_domains: 1 })
    };
    DEFAULT_TOPOLOGIES.into_iter().filter_map(spread).filter(|it| state.cache.domain_count(it) > 0).collect()
}
