//! The decision for one pod, as a pure function of the cache and the snapshot.

use std::collections::BTreeMap;

use flyball_api::{SmolStr, kinds::PodView};
use flyball_control_loop::{Change, Snapshot};
use itertools::Either;

use crate::{
    cache::{NodeCache, NodeInfo},
    diagnosis::{Diagnosis, FilterFailure, UnschedulableReason},
    filter::{self, Filters},
    pod_info::PodInfo,
    preemption::{self, Budgets, PreemptionCandidate},
    requirements::PodRequirements,
    score::{self, Scoring},
    state::{AssumedClaims, State},
    storage::ClaimBinding,
};

/// The search for nodes that fit ends when it has this many.
const MAX_FEASIBLE: usize = 100;
/// The same for a pod with preferred terms, which a small sample is more likely to miss.
const MAX_FEASIBLE_WITH_PREFERENCES: usize = 500;

pub enum Decision<'a> {
    Bind(&'a NodeInfo),
    /// The pod goes here once its claims are bound.
    AwaitVolumes(&'a NodeInfo, Vec<ClaimBinding<'a>>),
    Preempt(PreemptionCandidate<'a>, Diagnosis),
    Unschedulable(Diagnosis),
}

/// `kept` is the node that was chosen for the pod before its claims were bound.
pub fn decide<'a>(
    pod: &PodView,
    pod_info: &PodInfo,
    needs: &'a PodRequirements,
    kept: Option<&str>,
    state: State<'a>,
    budgets: Budgets,
) -> Decision<'a> {
    let filters = Filters::new(needs, state);
    let fits = |info: &&NodeInfo| filters.admit(info, &[]);
    let nominated = needs.nomination.as_ref().and_then(|nomination| state.cache.node_info(&nomination.node));
    let kept = kept.and_then(|node| state.cache.node_info(node));
    let best = kept.into_iter().chain(nominated).find(fits).or_else(|| {
        let sample =
            if score::has_preferences(pod, pod_info) { MAX_FEASIBLE_WITH_PREFERENCES } else { MAX_FEASIBLE };
        let nodes: Vec<_> = candidates(needs, state.cache).filter(fits).take(sample).collect();
        nodes.get(Scoring { pod, pod_info, nodes: &nodes, state }.best()).copied()
    });
    match best {
        Some(info) if filters.storage.is_bound() => Decision::Bind(info),
        Some(info) => {
            Decision::AwaitVolumes(info, filters.storage.on(&info.node).flatten().flatten().collect())
        }
        None => {
            let nodes = nominated.into_iter().chain(candidates(needs, state.cache));
            match needs.may_preempt.then(|| preemption::cheapest(nodes, &filters, budgets)).flatten() {
                Some(candidate) => Decision::Preempt(candidate, diagnose(&filters, state.cache)),
                None => Decision::Unschedulable(diagnose(&filters, state.cache)),
            }
        }
    }
}

/// Whether a pod with these needs could run on this node, with preemption if necessary.
pub fn could_fit(needs: &PodRequirements, info: &NodeInfo, state: State) -> bool {
    let lower_priority: Vec<_> = info.pods_below(needs.priority).take_while(|_| needs.may_preempt).collect();
    filter::admit_locally(needs, info, &lower_priority) && {
        let filters = Filters::new(needs, state);
        filters.admit(info, &[]) || (!lower_priority.is_empty() && filters.admit(info, &lower_priority))
    }
}

/// For each node, every reason why the pod cannot go there now. A node that fits has none.
///
/// The snapshot must hold pods, nodes, namespaces, claims, volumes and storage classes. The time
/// taken grows with the number of pods in it.
pub fn explain(cluster: &Snapshot, pod: &PodView) -> BTreeMap<SmolStr, Vec<FilterFailure>> {
    let mut cache = NodeCache::of(cluster);
    // If the pod is already bound, it must not count against itself.
    cache.track_pod(&Change { old: Some(pod), new: None });
    let needs = PodRequirements::of(pod, &PodInfo::of(pod), &cache);
    let assumed_claims = AssumedClaims::new();
    let filters = Filters::new(&needs, State { cluster, cache: &cache, assumed_claims: &assumed_claims });
    cache.nodes().map(|info| (info.name().clone(), filters.failures(info))).collect()
}

/// Every node, unless the pod names some, as those of a DaemonSet do.
fn candidates<'a>(needs: &'a PodRequirements, cache: &'a NodeCache) -> impl Iterator<Item = &'a NodeInfo> {
    match needs.nodes.names() {
        Some(names) => Either::Left(names.into_iter().filter_map(|name| cache.node_info(name))),
        None => Either::Right(cache.nodes()),
    }
}

fn diagnose(filters: &Filters, cache: &NodeCache) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    candidates(filters.needs, cache).for_each(|info| diagnosis.add(1, filters.failures(info)));
    diagnosis.add(cache.node_count() - diagnosis.node_count, [UnschedulableReason::NotSelected.into()]);
    diagnosis
}
