//! The size that each of a Deployment's ReplicaSets should have next.

use std::cmp::Reverse;

use flyball_api::kinds::ReplicaSet;

use super::{
    desired, is_paused,
    revisions::{Revisions, is_observed},
    strategy::Strategy,
};
use crate::replica_set::Replicated;

pub struct Sizes {
    /// `None` leaves the current ReplicaSet as it is, or not yet created.
    pub current: Option<i32>,
    /// In the order of [`Revisions::old`]. Empty leaves them as they are.
    pub old: Vec<i32>,
}

impl Sizes {
    const UNCHANGED: Self = Self { current: None, old: Vec::new() };
}

pub fn next(revisions: &Revisions, has_running_pods: impl Fn(&ReplicaSet) -> bool) -> Sizes {
    let (desired, strategy) = (desired(revisions.deployment), Strategy::of(revisions.deployment));
    match strategy {
        _ if is_paused(revisions.deployment) => rescaled(revisions, desired, strategy),
        Strategy::Recreate => recreated(revisions, desired, has_running_pods),
        Strategy::Rolling { .. } if revisions.is_rescaled() => rescaled(revisions, desired, strategy),
        Strategy::Rolling { .. } if revisions.all().all(is_observed) => rolled(revisions, desired, strategy),
        Strategy::Rolling { .. } => Sizes::UNCHANGED,
    }
}

fn recreated(revisions: &Revisions, desired: i32, has_running_pods: impl Fn(&ReplicaSet) -> bool) -> Sizes {
    let is_over = |set: &&ReplicaSet| set.replicas() == 0 && is_observed(set) && !has_running_pods(set);
    Sizes { current: revisions.old.iter().all(is_over).then_some(desired), old: vec![0; revisions.old.len()] }
}

/// One step of a rolling update: the current set grows into the room that surging allows, and the
/// old ones give up what availability can spare, their unavailable pods first.
fn rolled(revisions: &Revisions, desired: i32, strategy: Strategy) -> Sizes {
    let footprint = sum(revisions.all().map(|set| set.replicas().max(set.status.replicas)));
    let room = (strategy.max_pods(desired) - footprint).max(0);
    let current = revisions.current.map_or(0, Replicated::replicas).saturating_add(room).min(desired);

    // A set that is shrinking still counts the pods that it is about to lose.
    let available = |set: &ReplicaSet| set.status.available_replicas.min(set.replicas());
    let mut old: Vec<_> = revisions.old.iter().map(|set| set.replicas()).collect();
    let serving_or_old = sum(old.iter().copied().chain(revisions.current.map(available)));
    let mut spare = serving_or_old - strategy.min_available(desired);
    for floor in [available, |_: &ReplicaSet| 0] {
        for (size, set) in old.iter_mut().zip(&revisions.old) {
            let taken = (*size - floor(set)).min(spare).max(0);
            (*size, spare) = (*size - taken, spare - taken);
        }
    }
    Sizes { current: Some(current), old }
}

/// Follows `spec.replicas` without taking the rollout any further.
fn rescaled(revisions: &Revisions, desired: i32, strategy: Strategy) -> Sizes {
    let mut sizes: Vec<_> = revisions.all().map(Replicated::replicas).collect();
    let in_use: Vec<_> = (0..sizes.len()).filter(|&position| sizes[position] > 0).collect();
    let is_current_enough =
        revisions.current.is_some_and(|set| set.status.available_replicas.min(set.replicas()) >= desired);
    let sole = match in_use[..] {
        [only] => Some(only),
        [_, _, ..] if !is_current_enough => None,
        _ => sizes.len().checked_sub(1),
    };
    if let Some(sole) = sole {
        sizes.fill(0);
        sizes[sole] = desired;
    } else if revisions.is_rescaled() {
        sizes = in_proportion(&sizes, strategy.max_pods(desired));
    }
    Sizes { current: revisions.current.and_then(|_| sizes.pop()), old: sizes }
}

/// Shares `total` out as `sizes` are shared, by largest remainder. A tie favours the later.
fn in_proportion(sizes: &[i32], total: i32) -> Vec<i32> {
    let whole: i64 = sizes.iter().copied().map(i64::from).sum();
    let exact = |position: usize| i64::from(sizes[position]) * i64::from(total);
    let mut shares: Vec<_> = (0..sizes.len()).map(|position| (exact(position) / whole) as i32).collect();
    let mut by_remainder: Vec<_> = (0..sizes.len()).collect();
    by_remainder.sort_by_key(|&position| Reverse((exact(position) % whole, position)));
    let left_over = total - sum(shares.iter().copied());
    by_remainder.into_iter().take(left_over as usize).for_each(|position| shares[position] += 1);
    shares
}

/// Users choose the sizes, so their sum must not overflow.
pub fn sum(sizes: impl Iterator<Item = i32>) -> i32 {
    sizes.fold(0, i32::saturating_add)
}
