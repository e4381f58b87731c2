//! A DaemonSet's pods, sorted by node and by what is to become of them.

use std::collections::HashMap;

use flyball_api::kinds::{Node, PodView};
use flyball_control_loop::Snapshot;

use super::eligibility::{self, Eligibility, NodeRequirements};
use crate::workload::history::revision_label_of;

/// A node that should have a pod, or has one.
pub struct NodePods<'a> {
    pub node: &'a str,
    pub eligibility: Eligibility,
    /// The active pods of the present template, and those of others. The most worth keeping comes first.
    pub new: Vec<&'a PodView>,
    pub old: Vec<&'a PodView>,
    /// Finished, and not yet deleted.
    pub ended: Vec<&'a PodView>,
    /// Deleted, and not yet finished.
    pub stopping: Vec<&'a PodView>,
}

/// The pods of each node, in the order of the nodes' names, and the unbound pods that are pinned to a node that
/// does not exist.
///
/// A pod that is bound to such a node is left to the pod collector, which gives the node time to return.
pub fn by_node<'a>(
    rules: &NodeRequirements,
    pods: &[&'a PodView],
    revision_label: &str,
    cluster: &'a Snapshot,
) -> (Vec<NodePods<'a>>, Vec<&'a PodView>) {
    let mut by_node: HashMap<_, Vec<_>> = HashMap::with_capacity(pods.len());
    for pod in pods.iter().filter(|pod| !(pod.is_finished() && pod.metadata.is_deleting())) {
        by_node.entry(eligibility::node_of(pod)).or_default().push(*pod);
    }
    let nodes = cluster.all::<Node>().filter_map(|node| {
        let (name, eligibility) = (node.metadata.name.as_str(), rules.eligibility(node));
        let pods = by_node.remove(&Some(name)).unwrap_or_default();
        (eligibility == Eligibility::Wanted || !pods.is_empty())
            .then(|| NodePods::new(name, eligibility, pods, revision_label))
    });
    let nodes = nodes.collect();
    let is_for_missing_node = |pod: &&PodView| {
        let target = eligibility::node_of(pod);
        pod.node().is_none()
            && !pod.metadata.is_deleting()
            && target.is_some()
            && by_node.contains_key(&target)
    };
    (nodes, pods.iter().copied().filter(is_for_missing_node).collect())
}

/// Lower is better: ready, then scheduled, then created earlier.
pub fn rank(pod: &PodView) -> impl Ord + use<> {
    (!pod.is_ready(), pod.node().is_none(), pod.metadata.creation_timestamp)
}

impl<'a> NodePods<'a> {
    fn new(
        node: &'a str,
        eligibility: Eligibility,
        mut pods: Vec<&'a PodView>,
        revision_label: &str,
    ) -> Self {
        let mut node_pods =
            Self { node, eligibility, new: vec![], old: vec![], ended: vec![], stopping: vec![] };
        pods.sort_by_key(|pod| rank(pod));
        for pod in pods {
            let group = if pod.metadata.is_deleting() {
                &mut node_pods.stopping
            } else if pod.is_finished() {
                &mut node_pods.ended
            } else if revision_label_of(pod) == revision_label {
                &mut node_pods.new
            } else {
                &mut node_pods.old
            };
            group.push(pod);
        }
        node_pods
    }

    pub fn active(&self) -> impl Iterator<Item = &'a PodView> {
        self.old.iter().chain(&self.new).copied()
    }

    /// The pod by which the status judges the node. During a surge that is the old one, until it goes.
    pub fn representative(&self) -> Option<&'a PodView> {
        self.active().chain(self.ended.iter().chain(&self.stopping).copied()).next()
    }
}
