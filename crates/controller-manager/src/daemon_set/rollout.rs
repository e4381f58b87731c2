//! What each node needs, and how far a rolling update may go.
//!
//! An old pod that is unavailable is replaced at once, since nothing is lost with it. It still uses up the
//! budget, so a series of bad templates never reaches the pods that still serve.

use flyball_api::kinds::{DaemonSet, PodView};

use super::{
    Why,
    eligibility::Eligibility,
    node_pods::{self, NodePods},
};
use crate::workload::{Rounding, availability::Availability, count, share};

pub(super) enum Step<'a> {
    Create {
        node: &'a str,
    },
    /// The pod has finished, and is deleted so that it can be replaced.
    Clear {
        node: &'a str,
        pod: &'a PodView,
    },
    Delete(&'a PodView, Why),
}

/// Each number is how many nodes may be updating at once.
#[derive(Clone, Copy)]
enum Strategy {
    OnDelete,
    StopFirst(usize),
    StartFirst(usize),
}

/// Where a node stands in a rolling update.
enum Progress<'a> {
    Settled,
    Underway,
    /// Takes this step whatever the budget.
    Urgent(Step<'a>),
    /// Takes this step when the budget has room.
    Waiting(Step<'a>),
}

pub(super) fn steps<'a>(
    set: &DaemonSet,
    nodes: &[NodePods<'a>],
    availability: Availability,
) -> Vec<Step<'a>> {
    let strategy = Strategy::of(
        set,
        count(nodes.iter().filter(|node_pods| node_pods.eligibility == Eligibility::Wanted)),
    );
    let (mut steps, mut waiting, mut underway) = (Vec::new(), Vec::new(), 0);
    for node_pods in nodes {
        let before = steps.len();
        clean_up(node_pods, strategy, &mut steps);
        let progress = match strategy {
            _ if node_pods.eligibility == Eligibility::Ineligible => Progress::Settled,
            Strategy::OnDelete => Progress::Settled,
            Strategy::StopFirst(_) if steps.len() > before => Progress::Underway,
            Strategy::StopFirst(_) => stop_first(node_pods, availability),
            Strategy::StartFirst(_) => start_first(node_pods, availability),
        };
        underway += usize::from(matches!(progress, Progress::Underway | Progress::Urgent(_)));
        match progress {
            Progress::Urgent(step) => steps.push(step),
            Progress::Waiting(step) => waiting.push(step),
            Progress::Settled | Progress::Underway => {}
        }
    }
    if let Strategy::StopFirst(budget) | Strategy::StartFirst(budget) = strategy {
        steps.extend(waiting.into_iter().take(budget.saturating_sub(underway)));
    }
    steps
}

/// Leaves a node with the one pod that it should have, or during a surge with one old and one new.
fn clean_up<'a>(node_pods: &NodePods<'a>, strategy: Strategy, steps: &mut Vec<Step<'a>>) {
    let node = node_pods.node;
    if node_pods.eligibility == Eligibility::Ineligible {
        let pods = node_pods.active().chain(node_pods.ended.iter().copied());
        return steps.extend(pods.map(|pod| Step::Delete(pod, Why::Ineligible)));
    }
    steps.extend(node_pods.ended.iter().map(|pod| Step::Clear { node, pod }));

    let may_overlap = matches!(strategy, Strategy::StartFirst(_));
    let duplicates: Vec<_> = if may_overlap {
        node_pods.old.iter().skip(1).chain(node_pods.new.iter().skip(1)).copied().collect()
    } else {
        let best = node_pods.active().min_by_key(|pod| node_pods::rank(pod)).map(|pod| &pod.metadata.uid);
        node_pods.active().filter(|pod| Some(&pod.metadata.uid) != best).collect()
    };
    steps.extend(duplicates.into_iter().map(|pod| Step::Delete(pod, Why::Duplicate)));

    let is_vacant = node_pods.active().next().is_none()
        && node_pods.ended.is_empty()
        && (may_overlap || node_pods.stopping.is_empty());
    if is_vacant && node_pods.eligibility == Eligibility::Wanted {
        steps.push(Step::Create { node });
    }
}

fn stop_first<'a>(node_pods: &NodePods<'a>, availability: Availability) -> Progress<'a> {
    match (node_pods.old.first(), node_pods.new.first()) {
        (Some(old), _) if availability.holds_for(old) => Progress::Waiting(Step::Delete(old, Why::Outdated)),
        (Some(old), _) => Progress::Urgent(Step::Delete(old, Why::Outdated)),
        (None, Some(new)) if availability.holds_for(new) => Progress::Settled,
        (None, _) => Progress::Underway,
    }
}

fn start_first<'a>(node_pods: &NodePods<'a>, availability: Availability) -> Progress<'a> {
    let create = Step::Create { node: node_pods.node };
    match (node_pods.old.first(), node_pods.new.first()) {
        (None, _) => Progress::Settled,
        (Some(old), Some(new)) if availability.holds_for(new) || !old.is_ready() => {
            Progress::Urgent(Step::Delete(old, Why::Outdated))
        }
        (Some(_), Some(_)) => Progress::Underway,
        (Some(_), None) if node_pods.eligibility != Eligibility::Wanted => Progress::Settled,
        // What is left of an earlier attempt goes first.
        (Some(_), None) if node_pods.old.len() > 1 || !node_pods.ended.is_empty() => Progress::Underway,
        (Some(old), None) if availability.holds_for(old) => Progress::Waiting(create),
        (Some(_), None) => Progress::Urgent(create),
    }
}

impl Strategy {
    fn of(set: &DaemonSet, desired: i32) -> Self {
        let strategy = set.spec.update_strategy.clone().unwrap_or_default();
        if strategy.type_.as_deref() == Some("OnDelete") {
            return Self::OnDelete;
        }
        let rolling = strategy.rolling_update.unwrap_or_default();
        let nodes = |amount| share(amount, desired.max(1), Rounding::Up).try_into().unwrap_or_default();
        match nodes(rolling.max_surge.as_ref()) {
            0 => Self::StopFirst(nodes(rolling.max_unavailable.as_ref()).max(1)),
            surge => Self::StartFirst(surge),
        }
    }
}
