//! ValidatingAdmissionPolicy.

use flyball_api::names::{self, FormatResult, require};
use serde_json::Value;

use super::matching;
use super::program::{PolicyProgram, REASONS};
use crate::{Column, Edit, Field, Rules, formats::is_one_line};

const MAX_AUDIT_ANNOTATIONS: usize = 20;
const MAX_VALUE_EXPRESSION_BYTES: usize = 5 << 10;

pub struct Policy;

impl Rules for Policy {
    fn set_defaults(&self, policy: &mut Value) {
        let spec = policy.ensure("spec").or_insert("failurePolicy", "Fail");
        spec.at_mut("matchConstraints").into_iter().for_each(matching::set_defaults);
    }

    fn validate(&self, policy: Field) {
        let spec = policy.get("spec");
        spec.get("failurePolicy").one_of(&["Fail", "Ignore"]);
        if let Some(kind) = spec.get("paramKind").present() {
            kind.get("apiVersion").required().format(api_version);
            kind.get("kind").required().format(|kind| names::dns_1035_label(&kind.to_lowercase()));
        }
        if let Some(constraints) = spec.get("matchConstraints").required().present() {
            constraints.get("resourceRules").required();
            matching::validate_match_resources(constraints);
        }
        matching::validate_match_conditions(spec.get("matchConditions"));
        for variable in spec.get("variables").items() {
            variable.get("name").required().format(identifier);
        }
        let lists = ["validations", "auditAnnotations"].map(|name| spec.get(name));
        if lists.iter().all(|list| list.is_empty()) {
            lists.iter().for_each(|list| list.missing("a policy needs a validation or an audit annotation"));
        }
        for validation in spec.get("validations").items() {
            let message = validation.get("message").unless_zero();
            message.must(is_one_line(message.str()), "must be one line that is not blank");
            validation.get("reason").one_of(&REASONS.map(|reason| reason.as_str()));
        }
        validate_annotations(spec.get("auditAnnotations"), policy.at("metadata.name").str());
        PolicyProgram::compile(spec);
    }

    fn validate_status(&self, new: Field, _old: Field) {
        for warning in new.at("status.typeChecking.expressionWarnings").items() {
            warning.get("fieldRef").required();
            warning.get("warning").required();
        }
        for condition in new.at("status.conditions").unique("type").items() {
            condition.get("type").required().format(names::qualified_name);
            condition.get("status").one_of(&["False", "True", "Unknown"]);
            condition.get("reason").required();
        }
    }

    fn columns(&self) -> Vec<Column> {
        let param_kind = |policy: Field| match policy.at("spec.paramKind").present() {
            Some(kind) => format!("{}/{}", kind.get("apiVersion").str(), kind.get("kind").str()),
            None => "<unset>".into(),
        };
        vec![
            Column::new("Validations", "integer", |it, _| it.at("spec.validations").len().into()),
            Column::text("ParamKind", param_kind),
            Column::age(),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}

/// In the audit log, each key follows the policy's name and a slash.
fn validate_annotations(annotations: Field, policy_name: &str) {
    annotations.max_items(MAX_AUDIT_ANNOTATIONS).unique("key");
    for annotation in annotations.items() {
        let key = annotation.get("key");
        key.part_has_format(&format!("{policy_name}/{}", key.str()), names::qualified_name);
        annotation.get("valueExpression").max_bytes(MAX_VALUE_EXPRESSION_BYTES);
    }
}

fn api_version(text: &str) -> FormatResult {
    match text.split_once('/') {
        Some(("", version)) => names::dns_1035_label(version),
        Some((group, version)) => names::dns_subdomain(group).and(names::dns_1035_label(version)),
        None => names::dns_1035_label(text),
    }
}

fn identifier(name: &str) -> FormatResult {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    require(
        is_word && !name.starts_with(|first: char| first.is_ascii_digit()) && !flyball_cel::is_keyword(name),
        "must be a CEL identifier",
    )
}
