//! The configurations of admission webhooks, and what they share with a definition's conversion webhook.
//! Admission policies and their bindings are in the modules below.

mod authorizer;
mod binding;
mod expressions;
mod matching;
mod policy;
mod program;
#[cfg(test)]
mod tests;
mod type_checking;

use flyball_api::names::{self, FormatResult};
use flyball_api::{Resource, Scope::Cluster};
use flyball_cel::formats::Url;
use serde_json::Value;

pub use self::authorizer::{AccessCheck, AccessQuestion, AccessTarget, ResourceAccess};
pub use self::expressions::{Inputs, MatchConditions};
use self::matching::{validate_match_conditions, validate_rule};
pub use self::program::{Evaluation, PolicyProgram, Violation};
pub use self::type_checking::{CheckedKind, type_warnings};
use crate::formats::require;
use crate::{Column, Definition, Edit, Field, Rules};

const MAX_TIMEOUT_SECONDS: i64 = 30;

pub fn definitions() -> Vec<Definition> {
    fn define(kind: &'static str, id: &'static str, rules: impl Rules + 'static) -> Definition {
        let resource = Resource::new("admissionregistration.k8s.io/v1", kind, id, Cluster);
        Definition::new(resource, rules).category("api-extensions")
    }
    vec![
        define(
            "MutatingWebhookConfiguration",
            "mutatingwebhookconfigurations.admissionregistration.k8s.io",
            Configuration::Mutating,
        ),
        define(
            "ValidatingAdmissionPolicy",
            "validatingadmissionpolicies.admissionregistration.k8s.io",
            policy::Policy,
        )
        .with_status(),
        define(
            "ValidatingAdmissionPolicyBinding",
            "validatingadmissionpolicybindings.admissionregistration.k8s.io",
            binding::Binding,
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
            webhook.or_insert("failurePolicy", "Fail").or_insert("timeoutSeconds", 10);
            matching::set_defaults(webhook);
            if *self == Self::Mutating {
                webhook.or_insert("reinvocationPolicy", "Never");
            }
            default_client_config(webhook);
        }
    }

    fn validate(&self, configuration: Field) {
        for webhook in configuration.get("webhooks").unique("name").items() {
            webhook.get("name").required().unless_zero().format(fully_qualified_name);
            webhook.get("failurePolicy").one_of(&["Fail", "Ignore"]);
            webhook.get("sideEffects").required().one_of(&["None", "NoneOnDryRun"]);
            webhook.get("timeoutSeconds").in_range(1..=MAX_TIMEOUT_SECONDS);
            matching::validate_selection(webhook);
            if *self == Self::Mutating {
                webhook.get("reinvocationPolicy").one_of(&["IfNeeded", "Never"]);
            }
            webhook.get("rules").items().for_each(validate_rule);
            validate_match_conditions(webhook.get("matchConditions"));
            MatchConditions::compile(webhook.get("matchConditions"));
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
