//! The admission that users configure, in its order: mutating webhooks, policies, validating webhooks.

use std::sync::OnceLock;

use flyball_api::ApiError;
use futures::future::{BoxFuture, ready};
use serde_json::Value;

use crate::admission::AdmissionResult;
use crate::admission::request::{AdmissionRequest, projected, proposed, request_of};
use crate::policy::Policies;
use crate::registry::{ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS};
use crate::webhook::AdmissionWebhooks;
use crate::{Admission, AuditAnnotations, Cache, Operation, Review, Served, Target, User};

pub struct DynamicAdmission {
    cache: Cache,
    webhooks: AdmissionWebhooks,
    policies: Policies,
}

impl Admission for DynamicAdmission {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        self.webhooks.mutate(review)
    }

    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        if review.writes(&ADMISSION_POLICIES) {
            return Box::pin(ready(self.policies.admit_policy(review)));
        }
        if review.writes(&ADMISSION_POLICY_BINDINGS) {
            return Box::pin(ready(self.policies.admit_binding(review)));
        }
        let Some(policies) =
            self.policies.for_request(review.user, review.served).filter(|_| !review.is_action)
        else {
            return self.webhooks.validate(review);
        };
        Box::pin(async move {
            let old = review.old.map(|old| projected(review, old));
            let request = request_of(review, old.as_deref());
            let verdict = self.policies.judge(&policies, &request, &proposed(review)).await;
            let warnings = verdict.deliver(review.audit)?;
            review.warnings.extend(warnings);
            self.webhooks.validate(review).await
        })
    }

    fn reads_managed_fields(&self, user: &User, served: &Served) -> bool {
        self.webhooks.reads_managed_fields(user, served) || self.policies.for_request(user, served).is_some()
    }
}

impl DynamicAdmission {
    pub fn new(cache: Cache, webhooks: AdmissionWebhooks, policies: Policies) -> Self {
        Self { cache, webhooks, policies }
    }

    /// Admits a request whose document is not itself stored, such as an `Eviction` or the options of an exec.
    /// Returns the warnings.
    pub async fn admit_document(
        &self,
        user: &User,
        operation: Operation,
        target: &Target,
        document: &mut Value,
        dry_run: bool,
    ) -> Result<Vec<String>, ApiError> {
        let registry = self.cache.registry();
        let Ok(served) = registry.find(&target.resource, &target.version) else { return Ok(Vec::new()) };
        let request = AdmissionRequest {
            cache: &self.cache,
            user,
            operation,
            served,
            key: &target.key,
            subresource: &target.subresource,
            dry_run,
            field_manager: "",
            deletion: None,
            old: None,
            other_versions: OnceLock::new(),
        };
        let mut warnings = self.webhooks.mutate_document(&request, document).await?;
        if let Some(policies) = self.policies.for_request(user, served) {
            let mut audit = AuditAnnotations::default();
            let outcome = self.policies.judge(&policies, &request, document).await.deliver(&mut audit);
            audit.log(
                user,
                &request.operation_name().to_lowercase(),
                target,
                dry_run,
                outcome.as_ref().err(),
            );
            warnings.extend(outcome?);
        }
        warnings.extend(self.webhooks.validate_document(&request, document).await?);
        Ok(warnings)
    }
}
