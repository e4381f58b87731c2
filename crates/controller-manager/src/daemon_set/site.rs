//! A DaemonSet's pods, sorted by node and by what is to become of them.

use std::collections::HashMap;

use flyball_api::kinds::{Node, PodView};
use flyball_control_loop::Snapshot;

use super::eligibility::{self, Eligibility, Rules};
use crate::workload::history::mark_of;

/// A node that should have a pod, or has one.
pub struct Site<'a> {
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

/// The sites in the order of their names, and the pods that are waiting for a node that does not exist.
///
/// A pod that is bound to such a node is left to the collector of pods, which gives the node time to return.
pub fn survey<'a>(
    rules: &Rules,
    pods: &[&'a PodView],
    mark: &str,
    cluster: &'a Snapshot,
) -> (Vec<Site<'a>>, Vec<&'a PodView>) {
    let mut by_node: HashMap<_, Vec<_>> = HashMap::with_capacity(pods.len());
    for pod in pods.iter().filter(|pod| !(pod.is_finished() && pod.metadata.is_deleting())) {
        by_node.entry(eligibility::node_of(pod)).or_default().push(*pod);
    }
    let sites = cluster.all::<Node>().filter_map(|node| {
        let (name, eligibility) = (node.metadata.name.as_str(), rules.judge(node));
        let pods = by_node.remove(&Some(name)).unwrap_or_default();
        (eligibility == Eligibility::Wanted || !pods.is_empty())
            .then(|| Site::new(name, eligibility, pods, mark))
    });
    let sites = sites.collect();
    let is_homeless = |pod: &&PodView| {
        let target = eligibility::node_of(pod);
        pod.node().is_none()
            && !pod.metadata.is_deleting()
            && target.is_some()
            && by_node.contains_key(&target)
    };
    (sites, pods.iter().copied().filter(is_homeless).collect())
}

/// Lower is better: ready, then scheduled, then created earlier.
pub fn rank(pod: &PodView) -> impl Ord + use<> {
    (!pod.is_ready(), pod.node().is_none(), pod.metadata.creation_timestamp)
}

impl<'a> Site<'a> {
    fn new(node: &'a str, eligibility: Eligibility, mut pods: Vec<&'a PodView>, mark: &str) -> Self {
        let mut site = Self { node, eligibility, new: vec![], old: vec![], ended: vec![], stopping: vec![] };
        pods.sort_by_key(|pod| rank(pod));
        for pod in pods {
            let group = if pod.metadata.is_deleting() {
                &mut site.stopping
            } else if pod.is_finished() {
                &mut site.ended
            } else if mark_of(pod) == mark {
                &mut site.new
            } else {
                &mut site.old
            };
            group.push(pod);
        }
        site
    }

    pub fn active(&self) -> impl Iterator<Item = &'a PodView> {
        self.old.iter().chain(&self.new).copied()
    }

    /// The pod by which the status judges the node. During a surge that is the old one, until it goes.
    pub fn representative(&self) -> Option<&'a PodView> {
        self.active().chain(self.ended.iter().chain(&self.stopping).copied()).next()
    }
}
