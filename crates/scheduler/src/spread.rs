//! A pod's topology spread constraints, and the nodes that take part in each.

use std::sync::Arc;

use flyball_api::{
    SmolStr,
    kinds::{Node, PodView, TaintEffect, Toleration},
    placement::{self, NodeRule},
};
use k8s_openapi::api::core::v1::TopologySpreadConstraint;

use crate::pod_info::{AffinityTerm, Namespaces, PodInfo};

/// The taints that keep a new pod off a node.
pub const BLOCKING_EFFECTS: &[TaintEffect] = &[TaintEffect::NoSchedule, TaintEffect::NoExecute];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spread {
    pub term: Arc<AffinityTerm>,
    pub eligible: Arc<EligibleNodes>,
    pub includes_self: bool,
    pub max_skew: i64,
    pub min_domains: usize,
}

/// The nodes that take part in a spread. The default is all of them.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EligibleNodes {
    nodes: NodeRule,
    /// Unset where taints make no difference.
    tolerations: Option<Vec<Toleration>>,
    labels: Vec<SmolStr>,
}

impl Spread {
    /// The pod's constraints with this `whenUnsatisfiable`.
    pub fn all(
        when_unsatisfiable: &str,
        pod: &PodView,
        pod_info: &PodInfo,
        namespaces: &Namespaces,
    ) -> Vec<Self> {
        let specs = pod.spec.topology_spread_constraints.iter();
        let specs = specs.filter(|spec| spec.when_unsatisfiable == when_unsatisfiable);
        let spread = |spec: &TopologySpreadConstraint| {
            let ignores_affinity = spec.node_affinity_policy.as_deref() == Some("Ignore");
            let honors_taints = spec.node_taints_policy.as_deref() == Some("Honor");
            let eligible = EligibleNodes {
                nodes: if ignores_affinity { NodeRule::default() } else { NodeRule::of(&pod.spec) },
                tolerations: honors_taints.then(|| pod.spec.tolerations.to_vec()),
                labels: specs.clone().map(|spec| spec.topology_key.as_str().into()).collect(),
            };
            let term = AffinityTerm::of_spread(spec, &pod.metadata);
            Self {
                includes_self: term.includes(pod_info, namespaces),
                term,
                eligible: eligible.into(),
                max_skew: spec.max_skew.into(),
                min_domains: spec.min_domains.and_then(|count| count.try_into().ok()).unwrap_or(1),
            }
        };
        specs.clone().map(spread).collect()
    }
}

impl EligibleNodes {
    pub fn includes(&self, node: &Node) -> bool {
        let tolerates = |all: &Vec<_>| placement::untolerated(all, node, BLOCKING_EFFECTS).next().is_none();
        self.labels.iter().all(|label| node.metadata.labels.contains_key(label))
            && self.nodes.admits(node)
            && self.tolerations.as_ref().is_none_or(tolerates)
    }
}
