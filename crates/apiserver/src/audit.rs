//! What admission has to say about a write for the record, as opposed to the warnings that its caller gets.

use flyball_api::ApiError;
use tracing::info;

use crate::{Target, User};

/// Kubernetes' audit annotations, such as `pod-security.kubernetes.io/audit-violations`, of one attempt.
#[derive(Debug, Default)]
pub struct AuditAnnotations(Vec<(&'static str, String)>);

impl AuditAnnotations {
    pub fn add(&mut self, key: &'static str, value: String) {
        self.0.push((key, value));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.0.iter().map(|(key, value)| (*key, value.as_str()))
    }

    /// Logs a line for each, once the write's outcome is known.
    pub(crate) fn log(
        &self,
        user: &User,
        verb: &str,
        target: &Target,
        dry_run: bool,
        error: Option<&ApiError>,
    ) {
        for (annotation, value) in self.iter() {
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
