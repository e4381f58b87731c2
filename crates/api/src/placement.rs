//! Whether a pod may run on a node, as far as that depends on no other object.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use smol_str::SmolStr;

use crate::{
    Requirement, Selector, Test,
    kinds::{Node, PodSpecView, Taint, TaintEffect, Toleration},
};

pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
pub const REGION_LABEL: &str = "topology.kubernetes.io/region";
pub const OS_LABEL: &str = "kubernetes.io/os";
pub const ARCH_LABEL: &str = "kubernetes.io/arch";
pub const NAME_FIELD: &str = "metadata.name";

/// A node selector and node affinity, parsed once to be matched against many nodes. The default admits every node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeRule {
    labels: Selector,
    /// If given, a node must also match one of these.
    alternatives: Option<Vec<Alternative>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Alternative {
    labels: Selector,
    name: Vec<Test>,
}

impl NodeRule {
    /// The pod's `nodeSelector` together with its required node affinity.
    pub fn of(pod: &PodSpecView) -> Self {
        let affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let required =
            affinity.and_then(|nodes| nodes.required_during_scheduling_ignored_during_execution.as_ref());
        let labels = pod.node_selector.iter().map(|(key, value)| (key.clone(), value.clone()));
        Self { labels: Selector::exactly(labels), ..required.map(Self::from).unwrap_or_default() }
    }

    /// An empty term matches no node, nor does one that cannot be understood.
    pub fn any_of<'a>(terms: impl IntoIterator<Item = &'a NodeSelectorTerm>) -> Self {
        Self {
            alternatives: Some(terms.into_iter().filter_map(Alternative::parse).collect()),
            ..Self::default()
        }
    }

    pub fn admits(&self, node: &Node) -> bool {
        let meta = &node.metadata;
        let matches = |alternative: &Alternative| {
            alternative.labels.matches(&meta.labels)
                && alternative.name.iter().all(|test| test.admits(Some(&meta.name)))
        };
        self.labels.matches(&meta.labels)
            && self.alternatives.as_ref().is_none_or(|any| any.iter().any(matches))
    }

    /// The only names that an admitted node can have, if the rule lists them.
    pub fn names(&self) -> Option<BTreeSet<&SmolStr>> {
        self.listed(|alternative| alternative.name.iter().find_map(listed))
    }

    /// The only values that an admitted node can have for a label, if each alternative lists them.
    pub fn values_of(&self, label: &str) -> Option<BTreeSet<&SmolStr>> {
        self.listed(|alternative| {
            alternative.labels.0.iter().filter(|it| it.key == label).find_map(|it| listed(&it.test))
        })
    }

    fn listed(
        &self,
        list: impl Fn(&Alternative) -> Option<&BTreeSet<SmolStr>>,
    ) -> Option<BTreeSet<&SmolStr>> {
        let lists: Option<Vec<_>> = self.alternatives.as_ref()?.iter().map(list).collect();
        Some(lists?.into_iter().flatten().collect())
    }
}

impl From<&NodeSelector> for NodeRule {
    fn from(selector: &NodeSelector) -> Self {
        Self::any_of(&selector.node_selector_terms)
    }
}

impl Alternative {
    fn parse(term: &NodeSelectorTerm) -> Option<Self> {
        let parse = |it: &NodeSelectorRequirement| {
            Requirement::new(&it.key, &it.operator, it.values.as_deref().unwrap_or_default()).ok()
        };
        let name_test = |field| parse(field).filter(|it| it.key == NAME_FIELD).map(|it| it.test);
        let labels = Selector(term.match_expressions.iter().flatten().map(parse).collect::<Option<_>>()?);
        let name: Vec<_> = term.match_fields.iter().flatten().map(name_test).collect::<Option<_>>()?;
        (!labels.is_empty() || !name.is_empty()).then_some(Self { labels, name })
    }
}

fn listed(test: &Test) -> Option<&BTreeSet<SmolStr>> {
    if let Test::In(values) = test { Some(values) } else { None }
}

/// The node's taints with one of these effects that none of the tolerations covers.
pub fn untolerated<'a>(
    tolerations: &'a [Toleration],
    node: &'a Node,
    effects: &'a [TaintEffect],
) -> impl Iterator<Item = &'a Taint> {
    let is_untolerated = |taint: &&Taint| {
        effects.contains(&taint.effect) && !tolerations.iter().any(|toleration| toleration.tolerates(taint))
    };
    node.spec.taints.iter().filter(is_untolerated)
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
            let selector: NodeSelector = from_value(json!({"nodeSelectorTerms": terms})).unwrap();
            assert_eq!(NodeRule::from(&selector).admits(&node()), matches, "{terms}");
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
            let untolerated_count = untolerated(&tolerations, &node(), &[TaintEffect::NoSchedule]).count();
            assert_eq!(untolerated_count == 0, covers, "{toleration}");
        }
    }
}
