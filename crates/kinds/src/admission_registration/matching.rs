//! The fields by which webhooks, policies and bindings choose their requests.

use std::collections::HashSet;

use flyball_api::names;
use serde_json::{Value, json};

use crate::{Edit, Field};

pub const MAX_MATCH_CONDITIONS: usize = 64;

/// For a webhook or a `MatchResources`.
pub fn set_defaults(matching: &mut Value) {
    matching
        .or_insert("matchPolicy", "Equivalent")
        .or_insert("namespaceSelector", json!({}))
        .or_insert("objectSelector", json!({}));
    for list in ["rules", "resourceRules", "excludeResourceRules"] {
        matching.each_mut(list).for_each(|rule| _ = rule.or_insert("scope", "*"));
    }
}

/// For a webhook or a `MatchResources`.
pub fn validate_selection(matching: Field) {
    matching.get("matchPolicy").one_of(&["Equivalent", "Exact"]);
    matching.get("namespaceSelector").label_selector();
    matching.get("objectSelector").label_selector();
}

pub fn validate_match_resources(matching: Field) {
    validate_selection(matching);
    for rule in ["resourceRules", "excludeResourceRules"].into_iter().flat_map(|it| matching.get(it).items())
    {
        rule.get("resourceNames").unique_by(Field::str).each_has_format(names::path_segment);
        validate_rule(rule);
    }
}

/// All but their expressions.
pub fn validate_match_conditions(conditions: Field) {
    conditions.max_items(MAX_MATCH_CONDITIONS).unique("name");
    for condition in conditions.items().take(MAX_MATCH_CONDITIONS) {
        condition.get("name").required().unless_zero().format(names::qualified_name);
    }
}

pub fn validate_rule(rule: Field) {
    let [operations, _, versions] = ["operations", "apiGroups", "apiVersions"].map(|name| {
        let list = rule.get(name).required();
        list.must(list.len() == 1 || list.strs().all(|item| item != "*"), "'*' must stand alone")
    });
    operations.items().for_each(|it| _ = it.one_of(&["*", "CONNECT", "CREATE", "DELETE", "UPDATE"]));
    versions.items().for_each(|version| _ = version.required());
    rule.get("scope").one_of(&["*", "Cluster", "Namespaced"]);
    validate_resources(rule.get("resources").required());
}

/// No entry may repeat what a wildcard covers.
fn validate_resources(resources: Field) {
    let mut earlier = HashSet::new();
    for entry in resources.items().map(Field::required) {
        let Some((resource, subresource)) = entry.str().split_once('/') else { continue };
        let is_covered = earlier.contains(&(resource, "*")) || earlier.contains(&("*", subresource));
        entry.must(!is_covered, "an earlier wildcard covers it");
        earlier.insert((resource, subresource));
    }
    let has = |wildcard| resources.strs().any(|entry| entry == wildcard);
    let names_a_resource = resources.strs().any(|entry| entry != "*" && !entry.contains('/'));
    resources
        .must(resources.len() == 1 || !has("*/*"), "'*/*' must stand alone")
        .must(!(has("*") && names_a_resource), "beside '*', name only subresources");
}
