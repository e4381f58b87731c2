//! Preferred affinity and anti-affinity between pods, from both sides.

use super::{Contest, stretched};
use crate::{decision::World, ledger::Tally, peers::Term, resident::Stance};

/// By what the pod thinks of each pod in the node's domains, and what each of those thinks of it.
pub fn best_company(contest: &Contest) -> Vec<f64> {
    let World { ledger, cluster, .. } = contest.world;
    let mut appeal = vec![0; contest.hosts.len()];
    let mut weigh = |term: &Term, tally: &Tally, weight: i64| {
        for (appeal, host) in appeal.iter_mut().zip(contest.hosts) {
            *appeal += term.domain(&host.node).map_or(0, |domain| weight * tally.of(domain));
        }
    };
    for (stance, term) in &contest.resident.stances {
        if let Stance::Prefers(weight) = stance {
            weigh(term, &ledger.tally(term, None, cluster), *weight);
        }
    }
    ledger.stakes_in(contest.resident).for_each(|(term, stakes)| weigh(term, &stakes.pull, 1));
    stretched(appeal)
}
