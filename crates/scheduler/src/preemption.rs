//! Making room for a pod, at the least cost to pods of lower priority.

#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use flyball_api::{ObjectKey, Uid, kinds::PodDisruptionBudget};
use flyball_control_loop::{Index, Snapshot};
use itertools::Itertools;
use smol_str::format_smolstr;

use crate::{cache::NodeInfo, filter::Filters, pod_info::PodInfo};

/// The search ends once it has this many nodes to choose from.
const MAX_CANDIDATES: usize = 100;

/// By namespace and, where they require one, a label.
static BUDGETS: Index<PodDisruptionBudget> = Index(|budget| {
    let (Some(selector), namespace) = (budget.selector(), &budget.metadata.namespace) else {
        return Vec::new();
    };
    let labelled =
        selector.required_labels().map(|(key, value)| format_smolstr!("{namespace}/{key}={value}"));
    vec![labelled.last().unwrap_or(namespace.clone())]
});

/// For each budget, the victims that have been chosen since it last changed.
pub type PendingDisruptions = BTreeMap<ObjectKey, BTreeSet<Uid>>;

pub struct PreemptionCandidate<'a> {
    pub info: &'a NodeInfo,
    /// Without the pods that are leaving anyway, so there may be none.
    pub victims: Vec<&'a PodInfo>,
}

/// The cheapest way to fit the pod on one of these hosts; of equals, the first.
pub fn cheapest<'a>(
    nodes: impl Iterator<Item = &'a NodeInfo>,
    filters: &Filters,
    budgets: Budgets,
) -> Option<PreemptionCandidate<'a>> {
    let options = nodes.filter_map(|info| victims_on(info, filters, budgets)).take(MAX_CANDIDATES);
    // A node that needs no victim, because its pods are already terminating, cannot be beaten.
    options.take_while_inclusive(|option| !option.victims.is_empty()).min_by_key(
        |PreemptionCandidate { victims, .. }| {
            let priorities = || victims.iter().map(|pod| i64::from(pod.priority));
            let violations = budgets.violations(victims).len();
            (violations, priorities().max(), victims.len(), priorities().sum::<i64>())
        },
    )
}

fn victims_on<'a>(
    info: &'a NodeInfo,
    filters: &Filters,
    budgets: Budgets,
) -> Option<PreemptionCandidate<'a>> {
    let mut candidates: Vec<_> = info.pods_below(filters.needs.priority).collect();
    if candidates.is_empty() || !filters.admit(info, &candidates) {
        return None;
    }
    candidates.sort_by_key(|pod| (!pod.is_terminating, pod.priority, Reverse(pod.created)));
    let protected = budgets.violations(&candidates);
    candidates.sort_by_key(|pod| protected.contains(&pod.uid));
    let mut victims = fewest(candidates, |removed| filters.admit(info, removed));
    victims.retain(|pod| !pod.is_terminating);
    Some(PreemptionCandidate { info, victims })
}

/// Drops every candidate that is not needed, starting from the last. All candidates together must suffice.
fn fewest<T>(mut candidates: Vec<T>, suffice: impl Fn(&[T]) -> bool) -> Vec<T> {
    let lengths: Vec<_> = (0..candidates.len()).collect();
    let mut needed = 0;
    loop {
        // The shortest prefix that suffices ends in a candidate that is needed. Move it to the needed ones in
        // front.
        let too_short = lengths[needed..candidates.len()].partition_point(|&it| !suffice(&candidates[..it]));
        candidates.truncate(needed + too_short);
        if too_short == 0 {
            return candidates;
        }
        candidates[needed..].rotate_right(1);
        needed += 1;
    }
}

#[derive(Clone, Copy)]
pub struct Budgets<'a> {
    pub cluster: &'a Snapshot,
    pub pending_disruptions: &'a PendingDisruptions,
}

impl<'a> Budgets<'a> {
    pub fn covering(self, pod: &PodInfo) -> Vec<&'a PodDisruptionBudget> {
        if self.cluster.in_namespace::<PodDisruptionBudget>(&pod.key.namespace).next().is_none() {
            return Vec::new();
        }
        let namespace = &pod.key.namespace;
        let terms = pod.labels.iter().map(|(key, value)| format_smolstr!("{namespace}/{key}={value}"));
        let budgets = terms.chain([namespace.clone()]).flat_map(|term| self.cluster.indexed(&BUDGETS, &term));
        budgets.filter(|budget| budget.selector().is_some_and(|it| it.matches(&pod.labels))).collect()
    }

    /// Those of the pods that a budget would not allow, were they evicted in this order.
    fn violations<'p>(self, pods: &[&'p PodInfo]) -> BTreeSet<&'p Uid> {
        let (mut allowances, mut violations) = (BTreeMap::new(), BTreeSet::new());
        for pod in pods.iter().filter(|pod| !pod.is_terminating) {
            for PodDisruptionBudget { metadata, status, .. } in self.covering(pod) {
                let spent = self.pending_disruptions.get(&metadata.key());
                if status.disrupted_pods.contains_key(&pod.key.name)
                    || spent.is_some_and(|it| it.contains(&pod.uid))
                {
                    continue;
                }
                let unspent = i64::from(status.disruptions_allowed) - spent.map_or(0, BTreeSet::len) as i64;
                let allowance = allowances.entry(&metadata.uid).or_insert(unspent);
                *allowance -= 1;
                if *allowance < 0 {
                    violations.insert(&pod.uid);
                }
            }
        }
        violations
    }
}
