//! Which of the nodes that fit is best. Each scorer gives them a score from 0 to 1, and the highest weighted
//! sum wins.

mod affinity;
mod node;
mod spread;
#[cfg(test)]
mod tests;

use flyball_api::kinds::PodView;

use crate::{
    cache::NodeInfo,
    pod_info::{AffinityKind, PodInfo},
    state::State,
};

/// Returns a score for each node, or nothing if it has no preference.
type Scorer = fn(&Scoring) -> Vec<f64>;

const SCORERS: [(f64, Scorer); 5] = [
    (3.0, node::fewest_taints),
    (2.0, node::most_preferred),
    (2.0, affinity::pod_affinity),
    (2.0, spread::fewest_peers),
    (2.0, node::least_loaded),
];

pub struct Scoring<'a> {
    pub pod: &'a PodView,
    pub pod_info: &'a PodInfo,
    pub nodes: &'a [&'a NodeInfo],
    pub state: State<'a>,
}

impl Scoring<'_> {
    /// The position of the best node. The first wins a tie.
    pub fn best(&self) -> usize {
        if self.nodes.len() < 2 {
            return 0;
        }
        let mut totals = vec![0.0_f64; self.nodes.len()];
        for (weight, scorer) in SCORERS {
            totals.iter_mut().zip(scorer(self)).for_each(|(total, score)| *total += weight * score);
        }
        (0..totals.len()).min_by(|&a, &b| totals[b].total_cmp(&totals[a])).unwrap_or_default()
    }

    fn each<T>(&self, measure: impl Fn(&NodeInfo) -> T) -> Vec<T> {
        self.nodes.iter().map(|info| measure(info)).collect()
    }
}

/// Whether the pod has preferred node affinity, pod affinity or anti-affinity terms.
pub fn has_preferences(pod: &PodView, pod_info: &PodInfo) -> bool {
    !node::preferences(pod).is_empty()
        || pod_info.affinity_terms.iter().any(|(kind, _)| matches!(kind, AffinityKind::Preferred(_)))
}

/// Scales the values so that the least is 0 and the greatest 1.
fn normalized(values: Vec<i64>) -> Vec<f64> {
    match values.iter().min().zip(values.iter().max()) {
        Some((least, most)) if least < most => {
            values.iter().map(|value| (value - least) as f64 / (most - least) as f64).collect()
        }
        _ => Vec::new(),
    }
}
