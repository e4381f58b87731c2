//! Which of the nodes that fit is best. Each scorer marks them from 0 to 1, and the highest
//! weighted sum wins.

mod affinity;
mod node;
mod spread;
#[cfg(test)]
mod tests;

use flyball_api::kinds::PodView;

use crate::{
    decision::World,
    ledger::Host,
    resident::{Resident, Stance},
};

/// Gives a mark for each host, or none at all if it has no opinion.
type Scorer = fn(&Contest) -> Vec<f64>;

const SCORERS: [(f64, Scorer); 5] = [
    (3.0, node::fewest_taints),
    (2.0, node::most_preferred),
    (2.0, affinity::best_company),
    (2.0, spread::fewest_peers),
    (2.0, node::least_loaded),
];

pub struct Contest<'a> {
    pub pod: &'a PodView,
    pub resident: &'a Resident,
    pub hosts: &'a [&'a Host],
    pub world: World<'a>,
}

impl Contest<'_> {
    /// The position of the best host; of equals, the first.
    pub fn winner(&self) -> usize {
        if self.hosts.len() < 2 {
            return 0;
        }
        let mut totals = vec![0.0_f64; self.hosts.len()];
        for (weight, scorer) in SCORERS {
            totals.iter_mut().zip(scorer(self)).for_each(|(total, mark)| *total += weight * mark);
        }
        (0..totals.len()).min_by(|&a, &b| totals[b].total_cmp(&totals[a])).unwrap_or_default()
    }

    fn each<T>(&self, measure: impl Fn(&Host) -> T) -> Vec<T> {
        self.hosts.iter().map(|host| measure(host)).collect()
    }
}

/// Whether the pod says which nodes or what company it prefers.
pub fn is_choosy(pod: &PodView, resident: &Resident) -> bool {
    !node::preferences(pod).is_empty()
        || resident.stances.iter().any(|(stance, _)| matches!(stance, Stance::Prefers(_)))
}

/// Marks the least value 0 and the greatest 1.
fn stretched(values: Vec<i64>) -> Vec<f64> {
    match values.iter().min().zip(values.iter().max()) {
        Some((least, most)) if least < most => {
            values.iter().map(|value| (value - least) as f64 / (most - least) as f64).collect()
        }
        _ => Vec::new(),
    }
}
