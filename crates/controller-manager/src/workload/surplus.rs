//! Which pods to delete when there are too many: those whose loss hurts least.

use std::{cmp::Reverse, collections::BTreeMap};

use flyball_api::{
    kinds::{Phase, PodView},
    well_known::annotations,
};

use super::availability::Availability;

/// The `count` most expendable of `pods`, in that order.
pub fn choose<'a>(pods: &[&'a PodView], count: usize, availability: Availability) -> Vec<&'a PodView> {
    let mut pods = pods.to_vec();
    pods.sort_by_cached_key(|pod| Reverse((usefulness(pod, availability), stability_rank(pod))));

    // The best pod on a node has no pod ahead of it, the second best has one, and so on.
    let mut on_node = BTreeMap::new();
    let mut pods_ahead_on_node =
        |pod: &'a PodView| *on_node.entry(pod.node()).and_modify(|seen| *seen += 1).or_insert(0);
    let mut ranked: Vec<(_, &PodView)> = pods
        .into_iter()
        .map(|pod| {
            ((usefulness(pod, availability), Reverse(pods_ahead_on_node(pod)), stability_rank(pod)), pod)
        })
        .collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().take(count).map(|(_, pod)| pod).collect()
}

fn usefulness(pod: &PodView, availability: Availability) -> impl Ord + Copy + use<> {
    let progress = match pod.status.phase {
        Phase::Running => 2,
        Phase::Unknown => 1,
        _ => 0,
    };
    let cost: i32 = pod
        .metadata
        .annotation(annotations::POD_DELETION_COST)
        .and_then(|cost| cost.parse().ok())
        .unwrap_or_default();
    (pod.node().is_some(), progress, pod.is_ready(), availability.holds_for(pod), cost)
}

/// Ready for longer, restarted less, created earlier.
fn stability_rank(pod: &PodView) -> impl Ord + Copy + use<> {
    let restarts = pod.status.container_statuses.iter().map(|container| container.restart_count).max();
    Reverse((pod.ready_since(), restarts.unwrap_or_default(), pod.metadata.creation_timestamp))
}
