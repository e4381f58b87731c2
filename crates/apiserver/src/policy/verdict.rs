//! What the policies together make of a request: a refusal, warnings and audit annotations.
//!
//! The wording is Kubernetes', which clients match on.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{ApiError, ErrorCause, ErrorReason, ResourceId, SmolStr, StatusCause};
use flyball_kinds::expressions::{Evaluation, Violation};
use itertools::Itertools;
use serde_json::{Value, json};

use super::bound::{Binding, Policy, ValidationAction};
use crate::AuditAnnotations;
use crate::admission::request::AdmissionRequest;

const FAILURES_ANNOTATION: &str = "validation.policy.admission.k8s.io/validation_failure";
/// How many warnings, audited failures and values of one annotation are kept. Each parameter may add its own.
const MAX_ENTRIES: usize = 50;

pub struct Verdict {
    resource: ResourceId,
    name: SmolStr,
    refusal: Option<ApiError>,
    warnings: Vec<String>,
    audited_failures: Vec<Value>,
    annotations: BTreeMap<String, BTreeSet<String>>,
}

impl Verdict {
    pub(super) fn new(request: &AdmissionRequest) -> Self {
        Self {
            resource: request.served.resource().id.clone(),
            name: request.key.name.clone(),
            refusal: None,
            warnings: Vec::new(),
            audited_failures: Vec::new(),
            annotations: BTreeMap::new(),
        }
    }

    /// Adds to `audit` in any case, and returns the warnings unless the request is refused.
    pub fn deliver(self, audit: &mut AuditAnnotations) -> Result<Vec<String>, ApiError> {
        if !self.audited_failures.is_empty() {
            audit.add(FAILURES_ANNOTATION, Value::from(self.audited_failures).to_string());
        }
        for (key, values) in self.annotations {
            audit.add(key, values.iter().join(", "));
        }
        self.refusal.map_or(Ok(self.warnings), Err)
    }

    pub(super) fn note(&mut self, policy: &Policy, binding: &Binding, evaluation: Evaluation) {
        for violation in evaluation.violations.iter().filter(|it| !(it.is_error && policy.fails_open)) {
            binding.actions.iter().for_each(|action| self.act(*action, policy, binding, violation));
        }
        for annotation in evaluation.annotations {
            match annotation {
                Ok((key, value)) => {
                    let values = self.annotations.entry(format!("{}/{key}", policy.name)).or_default();
                    values.extend((values.len() < MAX_ENTRIES).then_some(value));
                }
                Err(_) if policy.fails_open => {}
                Err(why) => self.deny(policy, Some(binding), ErrorReason::Invalid, &why),
            }
        }
    }

    /// Unless the failure policy ignores it, this denies whatever the binding's actions are.
    pub(super) fn note_misconfiguration(&mut self, policy: &Policy, binding: Option<&Binding>, why: &str) {
        if !policy.fails_open {
            let what = if binding.is_some() { "binding" } else { "policy" };
            self.deny(policy, binding, ErrorReason::Invalid, &format!("failed to configure {what}: {why}"));
        }
    }

    fn act(&mut self, action: ValidationAction, policy: &Policy, binding: &Binding, violation: &Violation) {
        let Violation { index, message, reason, .. } = violation;
        match action {
            ValidationAction::Deny => self.deny(policy, Some(binding), *reason, message),
            ValidationAction::Warn => {
                let warning = format!("Validation failed for {}: {message}", describe(policy, Some(binding)));
                if self.warnings.len() < MAX_ENTRIES && !self.warnings.contains(&warning) {
                    self.warnings.push(warning);
                }
            }
            ValidationAction::Audit if self.audited_failures.len() == MAX_ENTRIES => {}
            ValidationAction::Audit => self.audited_failures.push(json!({
                "message": message, "policy": policy.name, "binding": binding.name,
                "expressionIndex": index, "validationActions": binding.actions,
            })),
        }
    }

    pub(super) fn deny(
        &mut self,
        policy: &Policy,
        binding: Option<&Binding>,
        reason: ErrorReason,
        why: &str,
    ) {
        self.refusal.get_or_insert_with(|| {
            let message = format!("{} denied request: {why}", describe(policy, binding));
            let refusal = ApiError { reason, ..ApiError::forbidden(&self.resource, &self.name, &message) };
            // For the reason Invalid, kubectl prints only the causes.
            let cause = ErrorCause::AdmissionPolicy;
            let listed = StatusCause { reason: cause.as_str(), message, field: String::new() };
            refusal.with_cause(cause).with_status_cause(listed)
        });
    }
}

fn describe(policy: &Policy, binding: Option<&Binding>) -> String {
    let binding = binding.map(|it| format!(" with binding '{}'", it.name)).unwrap_or_default();
    format!("ValidatingAdmissionPolicy '{}'{binding}", policy.name)
}
