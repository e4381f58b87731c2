//! Which nodes a pod can run on. Each filter checks one requirement, on a node as it is or as it would be after
//! preemption.

mod affinity;
mod node;
mod resources;
mod spread;
#[cfg(test)]
mod tests;
mod volumes;

use std::{iter::Sum, ops::Sub};

use flyball_api::kinds::Node;

use self::{
    affinity::{ExistingAntiAffinity, PodAffinity, PodAntiAffinity},
    spread::TopologySpread,
    volumes::{AttachLimits, ReadWriteOncePod},
};
use crate::{
    cache::NodeInfo, diagnosis::FilterFailure, pod_info::PodInfo, requirements::PodRequirements,
    state::State, storage::Storage,
};

trait Filter {
    /// Adds each reason why the pod cannot go there.
    fn check(&self, view: &NodeView, failures: &mut Vec<FilterFailure>);
}

/// All the filters for one pod.
pub struct Filters<'a> {
    pub needs: &'a PodRequirements,
    pub storage: Storage<'a>,
    /// The filters that depend on the pods of other nodes.
    cross_node: Vec<Box<dyn Filter + 'a>>,
}

impl<'a> Filters<'a> {
    pub fn new(needs: &'a PodRequirements, state: State<'a>) -> Self {
        fn boxed<'a>(filter: impl Filter + 'a) -> Box<dyn Filter + 'a> {
            Box::new(filter)
        }
        let mut cross_node = Vec::new();
        cross_node
            .extend(needs.affinity.iter().map(|affinity_term| boxed(PodAffinity::new(affinity_term, state))));
        cross_node.extend(needs.anti_affinity.iter().map(|term| boxed(PodAntiAffinity::new(term, state))));
        cross_node.extend(
            needs
                .existing_anti_affinity
                .iter()
                .filter_map(|term| ExistingAntiAffinity::new(term, state))
                .map(boxed),
        );
        cross_node.extend(needs.spreads.iter().map(|spread| boxed(TopologySpread::new(spread, state))));
        cross_node
            .extend(needs.claims.iter().filter_map(|it| ReadWriteOncePod::new(&it.claim, state)).map(boxed));
        cross_node.extend(AttachLimits::new(&needs.claims, state).map(boxed));
        Self { needs, storage: Storage::new(&needs.claims, state), cross_node }
    }

    /// Whether the pod fits the node once the pods in `without` are removed from it.
    pub fn admit(&self, info: &NodeInfo, without: &[&PodInfo]) -> bool {
        passes(self.all(), &NodeView::new(info, self.needs, without))
    }

    pub fn failures(&self, info: &NodeInfo) -> Vec<FilterFailure> {
        let (view, mut failures) = (NodeView::new(info, self.needs, &[]), Vec::new());
        self.all().for_each(|filter| filter.check(&view, &mut failures));
        failures.sort_by(|a, b| a.obstacle.cmp(&b.obstacle));
        failures.dedup();
        failures
    }

    fn all(&self) -> impl Iterator<Item = &(dyn Filter + 'a)> {
        let cross_node = self.cross_node.iter().map(Box::as_ref);
        local(self.needs).into_iter().chain(cross_node).chain([&self.storage as &dyn Filter])
    }
}

/// The part of [`Filters::admit`] that needs no preparation.
pub fn admit_locally(needs: &PodRequirements, info: &NodeInfo, without: &[&PodInfo]) -> bool {
    passes(local(needs), &NodeView::new(info, needs, without))
}

fn local<'a, 'b>(needs: &'a PodRequirements) -> [&'a (dyn Filter + 'b); 4] {
    [&needs.nodes, &needs.tolerations, &needs.requests, &needs.ports]
}

fn passes<'a, 'b: 'a>(filters: impl IntoIterator<Item = &'a (dyn Filter + 'b)>, view: &NodeView) -> bool {
    let mut failures = Vec::new();
    filters.into_iter().all(|filter| {
        filter.check(view, &mut failures);
        failures.is_empty()
    })
}

/// A node as it would be with some pods added and others removed.
struct NodeView<'a> {
    info: &'a NodeInfo,
    node: &'a Node,
    /// The nominated pods that the pod must leave room for.
    nominated: Vec<&'a PodInfo>,
    removed: &'a [&'a PodInfo],
}

impl<'a> NodeView<'a> {
    fn new(info: &'a NodeInfo, needs: &PodRequirements, removed: &'a [&'a PodInfo]) -> Self {
        let is_self = |pod: &PodInfo| needs.nomination.as_ref().is_some_and(|own| own.pod == pod.uid);
        let nominated =
            info.nominated_pods().filter(|pod| pod.priority >= needs.priority && !is_self(pod)).collect();
        Self { info, node: &info.node, nominated, removed }
    }

    /// How much the added and removed pods change a sum over the node's pods.
    fn delta<T: Default + Sum + Sub<Output = T>>(&self, share: impl Fn(&PodInfo) -> T) -> T {
        if self.nominated.is_empty() && self.removed.is_empty() {
            return T::default();
        }
        let total = |pods: &[&PodInfo]| pods.iter().map(|pod| share(pod)).sum::<T>();
        total(&self.nominated) - total(self.removed)
    }
}
