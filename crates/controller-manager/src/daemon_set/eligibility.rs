//! Which nodes a DaemonSet's pods belong on, and how a pod is tied to its node.

use flyball_api::{
    kinds::{self, DaemonSet, Node, PodSpecView, PodView, Taint, TaintEffect},
    placement::{self, NAME_FIELD, NodeRule},
};
use k8s_openapi::api::core::v1::{
    NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Toleration,
};
use serde_json::json;

/// A DaemonSet's pod serves its node, so it keeps running while the node is unready, cordoned or under
/// pressure.
const ALWAYS_TOLERATED: [(&str, &str); 6] = [
    (Taint::NOT_READY, "NoExecute"),
    (Taint::UNREACHABLE, "NoExecute"),
    (Taint::DISK_PRESSURE, "NoSchedule"),
    (Taint::MEMORY_PRESSURE, "NoSchedule"),
    (Taint::PID_PRESSURE, "NoSchedule"),
    (Taint::UNSCHEDULABLE, "NoSchedule"),
];
const TOLERATED_ON_HOST_NETWORK: (&str, &str) = (Taint::NETWORK_UNAVAILABLE, "NoSchedule");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eligibility {
    Wanted,
    /// The node gets no pod, but one that is there may stay.
    Tolerated,
    Ineligible,
}

/// What a set's template asks of a node.
pub struct NodeRequirements {
    name: Option<String>,
    selection: NodeRule,
    tolerations: Vec<kinds::Toleration>,
}

impl NodeRequirements {
    /// `None` for a template that validation would have refused.
    pub fn of(set: &DaemonSet) -> Option<Self> {
        let spec = set.spec.template.spec.as_ref()?;
        let selection = NodeRule::of(&PodSpecView {
            node_selector: spec.node_selector.iter().flatten().collect(),
            affinity: spec.affinity.clone().map(Box::new),
            ..PodSpecView::default()
        });
        let tolerations = serde_json::from_value(json!(tolerations(spec))).ok()?;
        Some(Self { name: spec.node_name.clone(), selection, tolerations })
    }

    pub fn eligibility(&self, node: &Node) -> Eligibility {
        let has_untolerated = |effect| placement::untolerated(&self.tolerations, node, &[effect]).count() > 0;
        let is_named = self.name.as_ref().is_none_or(|name| *name == node.metadata.name);
        if !is_named || !self.selection.admits(node) || has_untolerated(TaintEffect::NoExecute) {
            Eligibility::Ineligible
        } else if has_untolerated(TaintEffect::NoSchedule) {
            Eligibility::Tolerated
        } else {
            Eligibility::Wanted
        }
    }
}

/// The template's tolerations with the automatic ones, which override any time limit on the same.
pub fn tolerations(spec: &PodSpec) -> Vec<Toleration> {
    let host_network = Some(TOLERATED_ON_HOST_NETWORK).filter(|_| spec.host_network == Some(true));
    let automatic = ALWAYS_TOLERATED.into_iter().chain(host_network).map(|(key, effect)| Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        effect: Some(effect.into()),
        ..Toleration::default()
    });
    let automatic: Vec<_> = automatic.collect();
    let mut all = spec.tolerations.clone().unwrap_or_default();
    all.retain(|own| !automatic.contains(&Toleration { toleration_seconds: None, ..own.clone() }));
    all.extend(automatic);
    all
}

/// Replaces the pod's required node affinity with one for `node` alone, which is known to satisfy the original.
pub fn pin(spec: &mut PodSpec, node: &str) {
    let name = NodeSelectorRequirement {
        key: NAME_FIELD.into(),
        operator: "In".into(),
        values: Some(vec![node.into()]),
    };
    let term = NodeSelectorTerm { match_fields: Some(vec![name]), match_expressions: None };
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    affinity.required_during_scheduling_ignored_during_execution =
        Some(NodeSelector { node_selector_terms: vec![term] });
}

/// The node that a pod is on, or is pinned to.
pub fn node_of(pod: &PodView) -> Option<&str> {
    if let Some(node) = pod.node() {
        return Some(node);
    }
    let affinity = pod.spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let terms = &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
    let mut fields = terms.iter().flat_map(|term| term.match_fields.iter().flatten());
    match fields.find(|field| field.key == NAME_FIELD && field.operator == "In")?.values.as_deref()? {
        [node] => Some(node),
        _ => None,
    }
}
