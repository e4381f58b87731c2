//! Spreading as a preference: `ScheduleAnyway` constraints or, for a pod with no constraints at all,
//! the pods of its owner over hosts and zones.

use std::sync::Arc;

use flyball_api::placement::{HOSTNAME_LABEL, ZONE_LABEL};

use super::Contest;
use crate::{decision::World, needs::Spread, peers::Term};

/// Each with its `maxSkew`.
const DEFAULT_TOPOLOGIES: [(&str, i64); 2] = [(HOSTNAME_LABEL, 3), (ZONE_LABEL, 5)];

/// By how crowded with peers the node's domains are. A node that lacks a label which the pod's own
/// constraints name comes last.
pub fn fewest_peers(contest: &Contest) -> Vec<f64> {
    let (spreads, World { ledger, cluster, .. }) = (spreads(contest), contest.world);
    if spreads.is_empty() {
        return Vec::new();
    }
    let is_default = contest.pod.spec.topology_spread_constraints.is_empty();
    let mut crowding = vec![Some(0.0); contest.hosts.len()];
    for spread in &spreads {
        let peers = ledger.tally(&spread.term, Some(&spread.terrain), cluster);
        // A peer counts for more among many domains, and a generous skew plays differences down.
        let (weight, slack) = ((ledger.domain_count(spread) as f64 + 2.0).ln(), (spread.max_skew - 1) as f64);
        for (crowding, host) in crowding.iter_mut().zip(contest.hosts) {
            *crowding = match spread.term.domain(&host.node) {
                Some(domain) => crowding.map(|sum| sum + peers.of(domain) as f64 * weight + slack),
                None => crowding.filter(|_| is_default).map(|sum| sum + slack),
            };
        }
    }
    let known = || crowding.iter().flatten().copied();
    let (least, most) = (known().fold(f64::INFINITY, f64::min), known().fold(0.0, f64::max));
    let mark = |crowding: f64| if most > 0.0 { 1.0 - (crowding - least) / most } else { 1.0 };
    crowding.iter().map(|crowding| crowding.map_or(0.0, mark)).collect()
}

fn spreads(&Contest { pod, resident, world, .. }: &Contest) -> Vec<Spread> {
    if !pod.spec.topology_spread_constraints.is_empty() {
        return Spread::all("ScheduleAnyway", pod, resident, world.ledger);
    }
    let spread = |(topology, max_skew)| {
        let term = Term::of_siblings(resident, topology)?;
        Some(Spread { term, terrain: Arc::default(), includes_self: true, max_skew, min_domains: 1 })
    };
    DEFAULT_TOPOLOGIES.into_iter().filter_map(spread).filter(|it| world.ledger.domain_count(it) > 0).collect()
}
