//! One configured admission webhook, and which requests concern it.

use std::{sync::Arc, time::Duration};

use flyball_api::{Labels, Resource, Selector};
use flyball_kinds::{Document, Field, MatchCondition, match_condition};
use serde_json::Value;

use super::client::Endpoint;
use super::request::{AdmissionRequest, labels_of};
use crate::Served;

pub struct Hook {
    pub name: String,
    pub endpoint: Endpoint,
    pub fails_open: bool,
    /// Whether it is asked once more if others change the object after it.
    pub is_reinvoked: bool,
    rules: Vec<Rule>,
    matches_equivalent: bool,
    namespaces: Selector,
    objects: Selector,
    conditions: Vec<(String, Result<MatchCondition, String>)>,
}

struct Rule {
    operations: Vec<String>,
    groups: Vec<String>,
    versions: Vec<String>,
    /// Each a resource, or `resource/subresource`.
    paths: Vec<String>,
    scope: String,
}

impl Hook {
    pub fn all_of(configuration: &Value) -> Vec<Self> {
        Document::new(configuration).root().get("webhooks").items().map(Self::new).collect()
    }

    fn new(webhook: Field) -> Self {
        let timeout = Duration::from_secs(webhook.get("timeoutSeconds").int().unsigned_abs());
        let condition =
            |it: Field| (it.get("name").str().into(), match_condition(it.get("expression").str()));
        Self {
            name: webhook.get("name").str().into(),
            endpoint: Endpoint::new(webhook.value(), "admissionReviewVersions", timeout),
            fails_open: webhook.get("failurePolicy").str() == "Ignore",
            is_reinvoked: webhook.value()["reinvocationPolicy"] == "IfNeeded",
            rules: webhook.get("rules").items().map(Rule::new).collect(),
            matches_equivalent: webhook.get("matchPolicy").str() == "Equivalent",
            namespaces: webhook.get("namespaceSelector").selector().unwrap_or_default(),
            objects: webhook.get("objectSelector").selector().unwrap_or_default(),
            conditions: webhook.get("matchConditions").items().map(condition).collect(),
        }
    }

    /// The version in which its rules ask to see `request`, if they cover it at all.
    pub fn version_for(&self, request: &AdmissionRequest) -> Option<Arc<Served>> {
        let covers = |served: &Arc<Served>| self.rules.iter().any(|it| it.covers(request, served.resource()));
        if covers(request.served) {
            return Some(request.served.clone());
        }
        let others = self.matches_equivalent.then(|| request.other_versions());
        others?.iter().find(|served| covers(served)).cloned()
    }

    /// A change that takes an object out of the selection is still selected.
    pub fn selects(&self, request: &AdmissionRequest, object: &Value) -> bool {
        let is_selected = |labels: Labels| self.objects.matches(&labels);
        (self.namespaces.is_empty()
            || request.namespace_labels(object).is_none_or(|it| self.namespaces.matches(&it)))
            && (self.objects.is_empty()
                || [object, request.old()].into_iter().filter_map(labels_of).any(is_selected))
    }

    /// A condition that is false decides, even beside one that cannot be evaluated.
    pub fn meets_conditions(&self, variables: [&Value; 3]) -> Result<bool, String> {
        let mut outcome = Ok(true);
        for (name, condition) in &self.conditions {
            match condition.as_ref().map_err(String::clone).and_then(|it| it.holds(variables)) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(why) => outcome = outcome.and(Err(format!("its match condition {name:?} failed: {why}"))),
            }
        }
        outcome
    }
}

impl Rule {
    fn new(rule: Field) -> Self {
        let [operations, groups, versions, paths] = ["operations", "apiGroups", "apiVersions", "resources"]
            .map(|list| rule.get(list).strs().map(String::from).collect());
        Self { operations, groups, versions, paths, scope: rule.get("scope").str().into() }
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
    }
}
