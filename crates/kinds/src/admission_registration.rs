//! The configurations of admission webhooks, and what they share with a definition's conversion webhook.

#[cfg(test)]
mod tests;

use std::collections::HashSet;

use flyball_api::names::{self, FormatResult};
use flyball_api::{Resource, Scope::Cluster};
use flyball_cel::{Budget, Compiler, Environment, Input, Program, Type, formats::Url};
use serde_json::{Value, json};

use crate::formats::require;
use crate::{Column, Definition, Edit, Field, Rules};

const MAX_MATCH_CONDITIONS: usize = 64;
const MAX_TIMEOUT_SECONDS: i64 = 30;

/// One of a webhook's `matchConditions`.
pub struct MatchCondition(Program);

pub fn match_condition(source: &str) -> Result<MatchCondition, String> {
    let environment = Environment::default()
        .variable("object", Type::Dyn)
        .variable("oldObject", Type::Dyn)
        .variable("request", Type::Dyn);
    Compiler::default().compile(source, &environment, &Type::Bool).map(MatchCondition)
}

impl MatchCondition {
    /// Takes the object, its old state and the request, in that order.
    pub fn holds(&self, variables: [&Value; 3]) -> Result<bool, String> {
        self.0.holds(&variables.map(Input::Json), &Budget::default()).map_err(|error| error.to_string())
    }
}

pub fn definitions() -> Vec<Definition> {
    let define = |kind, id, rules| {
        let resource = Resource::new("admissionregistration.k8s.io/v1", kind, id, Cluster);
        Definition::new(resource, rules).category("api-extensions")
    };
    vec![
        define(
            "MutatingWebhookConfiguration",
            "mutatingwebhookconfigurations.admissionregistration.k8s.io",
            Configuration::Mutating,
        ),
        define(
            "ValidatingWebhookConfiguration",
            "validatingwebhookconfigurations.admissionregistration.k8s.io",
            Configuration::Validating,
        ),
    ]
}

#[derive(PartialEq)]
enum Configuration {
    Mutating,
    Validating,
}

impl Rules for Configuration {
    fn set_defaults(&self, configuration: &mut Value) {
        for webhook in configuration.each_mut("webhooks") {
            webhook
                .or_insert("failurePolicy", "Fail")
                .or_insert("matchPolicy", "Equivalent")
                .or_insert("namespaceSelector", json!({}))
                .or_insert("objectSelector", json!({}))
                .or_insert("timeoutSeconds", 10);
            if *self == Self::Mutating {
                webhook.or_insert("reinvocationPolicy", "Never");
            }
            webhook.each_mut("rules").for_each(|rule| _ = rule.or_insert("scope", "*"));
            default_client_config(webhook);
        }
    }

    fn validate(&self, configuration: Field) {
        for webhook in configuration.get("webhooks").unique("name").items() {
            webhook.get("name").required().unless_zero().format(fully_qualified_name);
            webhook.get("failurePolicy").one_of(&["Fail", "Ignore"]);
            webhook.get("matchPolicy").one_of(&["Equivalent", "Exact"]);
            webhook.get("sideEffects").required().one_of(&["None", "NoneOnDryRun"]);
            webhook.get("timeoutSeconds").in_range(1..=MAX_TIMEOUT_SECONDS);
            webhook.get("namespaceSelector").label_selector();
            webhook.get("objectSelector").label_selector();
            if *self == Self::Mutating {
                webhook.get("reinvocationPolicy").one_of(&["IfNeeded", "Never"]);
            }
            webhook.get("rules").items().for_each(validate_rule);
            validate_match_conditions(webhook.get("matchConditions"));
            validate_client_config(webhook.get("clientConfig"));
            validate_review_versions(webhook.get("admissionReviewVersions"));
        }
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::new("Webhooks", "integer", |it, _| it.get("webhooks").len().into()), Column::age()]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn is_new_generation(&self, new: &Value, old: &Value) -> bool {
        new["webhooks"] != old["webhooks"]
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}

fn validate_rule(rule: Field) {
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

fn validate_match_conditions(conditions: Field) {
    conditions.max_items(MAX_MATCH_CONDITIONS).unique("name");
    for condition in conditions.items().take(MAX_MATCH_CONDITIONS) {
        condition.get("name").required().unless_zero().format(names::qualified_name);
        let source = condition.get("expression").required();
        if let Some(Err(why)) = source.unless_zero().as_str().map(match_condition) {
            source.invalid(format_args!("compilation failed: {why}"));
        }
    }
}

pub fn default_client_config(webhook: &mut Value) {
    if let Some(service) = webhook.at_mut("clientConfig.service") {
        service.or_insert("port", 443);
    }
}

pub fn validate_client_config(config: Field) {
    match config.required().exactly_one_of(&["url", "service"], "destination") {
        Some(("url", url)) => _ = url.format(https_url),
        Some((_, service)) => {
            service.get("name").required();
            service.get("namespace").required();
            service.get("port").port();
            service.get("path").unless_zero().format(path);
        }
        None => {}
    }
}

pub fn validate_review_versions(versions: Field) {
    versions.required().unique_by(Field::str).each_has_format(names::dns_1035_label).must(
        versions.strs().any(|version| matches!(version, "v1" | "v1beta1")),
        "must include at least one of v1, v1beta1",
    );
}

fn fully_qualified_name(name: &str) -> FormatResult {
    names::dns_subdomain(name)?;
    require(name.split('.').count() >= 3, "expected a name of three parts or more, such as pods.example.com")
}

fn https_url(text: &str) -> FormatResult {
    let url = Url::parse(text)
        .filter(|url| url.scheme == "https" && !url.host.is_empty())
        .ok_or("expected https://host[/path]")?;
    require(
        url.user.is_none() && url.query.is_empty() && url.fragment.is_empty(),
        "may have no user, query or fragment",
    )
}

fn path(path: &str) -> FormatResult {
    path.strip_prefix('/')
        .ok_or("must start with a '/'")?
        .split_terminator('/')
        .try_for_each(names::dns_subdomain)
}
