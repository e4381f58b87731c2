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

use crate::{filter::Filters, ledger::Host, resident::Resident};

/// The search ends once it has this many nodes to choose from.
const MOST_OPTIONS: usize = 100;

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
pub type Spending = BTreeMap<ObjectKey, BTreeSet<Uid>>;

pub struct Clearance<'a> {
    pub host: &'a Host,
    /// Without the pods that are leaving anyway, so there may be none.
    pub victims: Vec<&'a Resident>,
}

/// The cheapest way to fit the pod on one of these hosts; of equals, the first.
pub fn cheapest<'a>(
    hosts: impl Iterator<Item = &'a Host>,
    filters: &Filters,
    budgets: Budgets,
) -> Option<Clearance<'a>> {
    let options = hosts.filter_map(|host| clear(host, filters, budgets)).take(MOST_OPTIONS);
    // Nothing is cheaper than room that is coming anyway.
    options.take_while_inclusive(|option| !option.victims.is_empty()).min_by_key(
        |Clearance { victims, .. }| {
            let priorities = || victims.iter().map(|pod| i64::from(pod.priority));
            let breaches = budgets.breaches(victims).len();
            (breaches, priorities().max(), victims.len(), priorities().sum::<i64>())
        },
    )
}

fn clear<'a>(host: &'a Host, filters: &Filters, budgets: Budgets) -> Option<Clearance<'a>> {
    let mut candidates: Vec<_> = host.residents_below(filters.needs.priority).collect();
    if candidates.is_empty() || !filters.admit(host, &candidates) {
        return None;
    }
    candidates.sort_by_key(|pod| (!pod.is_leaving, pod.priority, Reverse(pod.created)));
    let protected = budgets.breaches(&candidates);
    candidates.sort_by_key(|pod| protected.contains(&pod.uid));
    let mut victims = fewest(candidates, |going| filters.admit(host, going));
    victims.retain(|pod| !pod.is_leaving);
    Some(Clearance { host, victims })
}

/// Spares every candidate that can be spared, beginning with the last. Together they must suffice.
fn fewest<T>(mut candidates: Vec<T>, suffice: impl Fn(&[T]) -> bool) -> Vec<T> {
    let lengths: Vec<_> = (0..candidates.len()).collect();
    let mut needed = 0;
    loop {
        // The shortest run that suffices ends in a candidate that is needed, which joins those in front.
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
    pub spending: &'a Spending,
}

impl<'a> Budgets<'a> {
    pub fn covering(self, pod: &Resident) -> Vec<&'a PodDisruptionBudget> {
        if self.cluster.in_namespace::<PodDisruptionBudget>(&pod.key.namespace).next().is_none() {
            return Vec::new();
        }
        let namespace = &pod.key.namespace;
        let terms = pod.labels.iter().map(|(key, value)| format_smolstr!("{namespace}/{key}={value}"));
        let budgets = terms.chain([namespace.clone()]).flat_map(|term| self.cluster.indexed(&BUDGETS, &term));
        budgets.filter(|budget| budget.selector().is_some_and(|it| it.matches(&pod.labels))).collect()
    }

    /// Those of the pods that a budget would not allow, were they evicted in this order.
    fn breaches<'p>(self, pods: &[&'p Resident]) -> BTreeSet<&'p Uid> {
        let (mut allowances, mut breaches) = (BTreeMap::new(), BTreeSet::new());
        for pod in pods.iter().filter(|pod| !pod.is_leaving) {
            for PodDisruptionBudget { metadata, status, .. } in self.covering(pod) {
                let spent = self.spending.get(&metadata.key());
                if status.disrupted_pods.contains_key(&pod.key.name)
                    || spent.is_some_and(|it| it.contains(&pod.uid))
                {
                    continue;
                }
                let unspent = i64::from(status.disruptions_allowed) - spent.map_or(0, BTreeSet::len) as i64;
                let allowance = allowances.entry(&metadata.uid).or_insert(unspent);
                *allowance -= 1;
                if *allowance < 0 {
                    breaches.insert(&pod.uid);
                }
            }
        }
        breaches
    }
}
