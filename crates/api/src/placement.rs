//! Whether a pod may run on a node, judged by those two alone.

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};

use crate::{
    Requirement,
    kinds::{Node, PodSpecView, Taint, TaintEffect, Toleration},
};

/// Whether the node meets the pod's `nodeSelector` and its required node affinity.
pub fn is_selected(pod: &PodSpecView, node: &Node) -> bool {
    let affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required =
        affinity.and_then(|nodes| nodes.required_during_scheduling_ignored_during_execution.as_ref());
    pod.node_selector.iter().all(|(key, value)| node.metadata.labels.get(key) == Some(value))
        && required.is_none_or(|selector| selector_matches(selector, node))
}

pub fn selector_matches(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| term_matches(term, node))
}

/// An empty term matches no node, nor does one that cannot be understood.
pub fn term_matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let labels = term.match_expressions.as_deref().unwrap_or_default();
    let fields = term.match_fields.as_deref().unwrap_or_default();
    labels.len() + fields.len() > 0
        && labels.iter().all(|label| admits(label, node.metadata.label(&label.key)))
        && fields.iter().all(|field| field.key == "metadata.name" && admits(field, Some(&node.metadata.name)))
}

fn admits(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    Requirement::new(&requirement.key, &requirement.operator, values)
        .is_ok_and(|parsed| parsed.test.admits(value))
}

/// The node's taints with one of these effects that none of the tolerations covers.
pub fn untolerated<'a>(
    tolerations: &'a [Toleration],
    node: &'a Node,
    effects: &'a [TaintEffect],
) -> impl Iterator<Item = &'a Taint> {
    let repels = |taint: &&Taint| {
        effects.contains(&taint.effect) && !tolerations.iter().any(|toleration| toleration.tolerates(taint))
    };
    node.spec.taints.iter().filter(repels)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::Kind;

    fn node() -> Node {
        let taints = json!([{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]);
        let node = json!({"metadata": {"name": "n1", "labels": {"zone": "a", "cores": "8"}}, "spec": {"taints": taints}});
        Node::decode(&node.to_string()).unwrap()
    }

    #[test]
    fn terms_are_alternatives() {
        let label = |key, operator, values: Value| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        let name = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]});
        for (terms, matches) in [
            (json!([label("zone", "In", json!(["b"])), label("cores", "Gt", json!(["4"]))]), true),
            (json!([label("zone", "NotIn", json!(["a"]))]), false),
            (json!([label("cores", "Gt", json!(["many"]))]), false),
            (json!([name]), true),
            (json!([{}]), false),
        ] {
            let selector = from_value(json!({"nodeSelectorTerms": terms})).unwrap();
            assert_eq!(selector_matches(&selector, &node()), matches, "{terms}");
        }
    }

    #[test]
    fn tolerations_cover_taints() {
        for (toleration, covers) in [
            (json!({"key": "gpu", "value": "yes"}), true),
            (json!({"key": "gpu", "value": "no"}), false),
            (json!({"operator": "Exists"}), true),
            (json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}), false),
        ] {
            let tolerations = [from_value(toleration.clone()).unwrap()];
            let repelled = untolerated(&tolerations, &node(), &[TaintEffect::NoSchedule]).count();
            assert_eq!(repelled == 0, covers, "{toleration}");
        }
    }
}
