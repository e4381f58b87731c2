//! Which requests concern a webhook, a policy or a binding, by their rules and selectors.

use std::sync::Arc;

use flyball_api::{Labels, Resource, Selector};
use flyball_kinds::Field;
use serde_json::Value;

use super::request::{AdmissionRequest, labels_of};
use crate::Served;

pub struct Matcher {
    /// Nothing stands for every request.
    rules: Option<Vec<Rule>>,
    exclusions: Vec<Rule>,
    matches_equivalent: bool,
    namespaces: Selector,
    objects: Selector,
}

struct Rule {
    operations: Vec<String>,
    groups: Vec<String>,
    versions: Vec<String>,
    /// Each a resource, or `resource/subresource`.
    paths: Vec<String>,
    /// Empty for any name.
    names: Vec<String>,
    scope: String,
}

impl Matcher {
    pub fn of_webhook(webhook: Field) -> Self {
        Self::new(webhook, Some(Rule::all_of(webhook.get("rules"))), Vec::new())
    }

    /// Takes a `MatchResources`, which may be absent.
    pub fn of_resources(resources: Field) -> Self {
        let rules = Some(Rule::all_of(resources.get("resourceRules"))).filter(|rules| !rules.is_empty());
        Self::new(resources, rules, Rule::all_of(resources.get("excludeResourceRules")))
    }

    fn new(matching: Field, rules: Option<Vec<Rule>>, exclusions: Vec<Rule>) -> Self {
        Self {
            rules,
            exclusions,
            matches_equivalent: matching.get("matchPolicy").str() == "Equivalent",
            namespaces: matching.get("namespaceSelector").selector().unwrap_or_default(),
            objects: matching.get("objectSelector").selector().unwrap_or_default(),
        }
    }

    /// The version in which the rules ask to see `request`, if it matches at all.
    pub fn version_for(&self, request: &AdmissionRequest, object: &Value) -> Option<Arc<Served>> {
        let version =
            self.rules.as_ref().map_or(Some(request.served), |rules| self.covered(rules, request))?;
        let is_excluded = !self.exclusions.is_empty() && self.covered(&self.exclusions, request).is_some();
        (!is_excluded && self.selects(request, object)).then(|| version.clone())
    }

    /// The version of the request if `rules` cover that, and otherwise an equivalent one that they cover.
    fn covered<'r>(&self, rules: &[Rule], request: &'r AdmissionRequest) -> Option<&'r Arc<Served>> {
        let covers = |served: &Arc<Served>| rules.iter().any(|it| it.covers(request, served.resource()));
        if covers(request.served) {
            return Some(request.served);
        }
        let others = self.matches_equivalent.then(|| request.other_versions());
        others?.iter().find(|served| covers(served))
    }

    /// A change that takes an object out of the selection is still selected.
    fn selects(&self, request: &AdmissionRequest, object: &Value) -> bool {
        let is_selected = |labels: Labels| self.objects.matches(&labels);
        (self.namespaces.is_empty()
            || request.namespace_labels(object).is_none_or(|it| self.namespaces.matches(&it)))
            && (self.objects.is_empty()
                || [object, request.old()].into_iter().filter_map(labels_of).any(is_selected))
    }
}

impl Rule {
    fn all_of(rules: Field) -> Vec<Self> {
        rules.items().map(Self::new).collect()
    }

    fn new(rule: Field) -> Self {
        let [operations, groups, versions, paths] = ["operations", "apiGroups", "apiVersions", "resources"]
            .map(|list| rule.get(list).strs().map(String::from).collect());
        // A webhook's rule has no such field.
        let names = rule.key("resourceNames").strs().map(String::from).collect();
        Self { operations, groups, versions, paths, names, scope: rule.get("scope").str().into() }
    }

    fn covers(&self, request: &AdmissionRequest, resource: &Resource) -> bool {
        let matches = |pattern: &str, value: &str| pattern == "*" || pattern == value;
        let lists = |patterns: &[String], value| patterns.iter().any(|pattern| matches(pattern, value));
        let matches_path = |path: &String| {
            let (plural, subresource) = path.split_once('/').unwrap_or((path, ""));
            matches(plural, resource.id.plural()) && matches(subresource, request.subresource)
        };
        lists(&self.operations, request.operation_name())
            && lists(&self.groups, resource.group())
            && lists(&self.versions, resource.version())
            && matches(&self.scope, if resource.is_namespaced() { "Namespaced" } else { "Cluster" })
            && self.paths.iter().any(matches_path)
            && (self.names.is_empty() || self.names.iter().any(|name| name == request.key.name.as_str()))
    }
}
