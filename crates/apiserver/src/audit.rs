//! What admission notes about a write for the logs. Its caller does not see these, as it does warnings.

use flyball_api::ApiError;
use tracing::info;

use crate::{Target, User, task};

/// Kubernetes' audit annotations, such as `pod-security.kubernetes.io/audit-violations`, of one attempt.
#[derive(Debug, Default)]
pub struct AuditAnnotations(Vec<(String, String)>);

impl AuditAnnotations {
    pub fn add(&mut self, key: impl Into<String>, value: String) {
        self.0.push((key.into(), value));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Once the write's outcome is known, logs a line for each, and adds it to the request's audit event.
    pub(crate) fn log(
        &self,
        user: &User,
        verb: &str,
        target: &Target,
        dry_run: bool,
        error: Option<&ApiError>,
    ) {
        for (annotation, value) in self.iter() {
            task::annotate(annotation, value);
            // A policy's expressions can quote any part of the object, even of a Secret.
            let value = annotation.starts_with("pod-security.kubernetes.io/").then_some(value);
            info!(
                user = %user.name,
                impersonator = user.impersonator.as_deref(),
                verb,
                resource = %target.resource,
                subresource = Some(target.subresource.as_str()).filter(|name| !name.is_empty()),
                object = %target.key,
                dry_run,
                refused = error.map(|error| error.reason.as_str()),
                annotation,
                value,
                "audit"
            );
        }
    }
}
