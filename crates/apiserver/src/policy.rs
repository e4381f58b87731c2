//! Validating admission policies: expressions that judge a request inside the API server.
//!
//! A policy counts from the moment that a binding names it, and is compiled only then. Each binding that matches a
//! request evaluates its policy once for each parameter. All of them run, so that a denial hides nothing from the
//! audit log, and the first denial is the answer.

mod bound;
mod parameters;
mod type_checking;
mod verdict;

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, ObjectKey};
use flyball_kinds::expressions::Inputs;
use parking_lot::Mutex;
use serde_json::Value;

use self::bound::{Binding, BoundPolicies, BoundPolicy, Policy};
use self::verdict::Verdict;
use crate::admission::AdmissionResult;
use crate::admission::access_check::access_check;
use crate::admission::request::{AdmissionRequest, is_exempt};
use crate::registry::{ADMISSION_POLICY_BINDINGS, NAMESPACES};
use crate::webhook::Converter;
use crate::{Authorizer, Cache, Detail, Review, Served, User};

/// Each is evaluated with a budget of its own, and whoever may write objects of their kind can add more.
const MAX_PARAMETERS: usize = 256;

pub struct Policies {
    cache: Cache,
    converter: Converter,
    authorizer: Arc<dyn Authorizer>,
    bound: Mutex<Option<Arc<BoundPolicies>>>,
}

impl Policies {
    pub fn new(cache: Cache, converter: Converter, authorizer: Arc<dyn Authorizer>) -> Self {
        Self { cache, converter, authorizer, bound: Mutex::default() }
    }

    /// The policies in force. Nothing if there is no binding, or if the request is exempt.
    pub fn for_request(&self, user: &User, served: &Served) -> Option<Arc<BoundPolicies>> {
        if self.cache.is_empty(&ADMISSION_POLICY_BINDINGS) {
            *self.bound.lock() = None;
            return None;
        }
        if is_exempt(user, served) {
            return None;
        }
        let mut bound = self.bound.lock();
        *bound = Some(BoundPolicies::current(&self.cache, bound.take()));
        bound.clone()
    }

    pub async fn judge(
        &self,
        policies: &BoundPolicies,
        request: &AdmissionRequest<'_>,
        object: &Value,
    ) -> Verdict {
        let mut verdict = Verdict::new(request);
        for bound in policies.iter() {
            let Some(version) = bound.policy.matcher.version_for(request, object) else { continue };
            if let Err(error) = self.apply(bound, request, object, &version, &mut verdict).await {
                verdict.note_misconfiguration(&bound.policy, None, &error.message);
            }
        }
        verdict
    }

    /// Checks a policy that is being written, and gives it its status.
    pub fn admit_policy(&self, review: &mut Review) -> AdmissionResult {
        parameters::authorize_policy(&*self.authorizer, review)?;
        type_checking::update_status(review);
        Ok(())
    }

    /// Checks a binding that is being written.
    pub fn admit_binding(&self, review: &Review) -> AdmissionResult {
        parameters::authorize_binding(&*self.authorizer, review)
    }

    /// Evaluates a policy that matches the request in `version`, under each of its bindings that matches too.
    async fn apply(
        &self,
        BoundPolicy { policy, bindings }: &BoundPolicy,
        request: &AdmissionRequest<'_>,
        object: &Value,
        version: &Served,
        verdict: &mut Verdict,
    ) -> Result<(), ApiError> {
        let param_kind = policy.param_kind.as_ref().map(|kind| kind.resolve(&self.cache)).transpose()?;
        let matching: Vec<_> =
            bindings.iter().filter(|it| it.matcher.version_for(request, object).is_some()).collect();
        if matching.is_empty() {
            return Ok(());
        }
        let object = self.converter.in_version(request, object, version).await?;
        let old_object = self.converter.in_version(request, request.old(), version).await?;
        let inputs = Inputs {
            object: &object,
            old_object: &old_object,
            request: &request.to_json(version, &object),
            namespace_object: &self.namespace_object(request),
            params: &Value::Null,
            access: &access_check(&self.authorizer, request),
        };
        for binding in matching {
            let Some((kind, reference)) = param_kind.as_ref().zip(binding.param_ref.as_ref()) else {
                evaluate(policy, binding, &inputs, verdict).await;
                continue;
            };
            match reference.find(kind, request, &self.converter).await {
                // Whatever the failure policy, or adding parameters would switch the others off.
                Ok(found) if found.len() > MAX_PARAMETERS => {
                    let why = format!("the binding selects more than {MAX_PARAMETERS} params");
                    verdict.deny(policy, Some(binding), ErrorReason::Invalid, &why);
                }
                Ok(found) => {
                    for params in found.iter().map(|it| it.to_value(Detail::WithoutManagedFields)) {
                        evaluate(policy, binding, &Inputs { params: &params, ..inputs }, verdict).await;
                    }
                }
                Err(error) => verdict.note_misconfiguration(policy, Some(binding), &error.message),
            }
        }
        Ok(())
    }

    /// Null outside namespaces.
    fn namespace_object(&self, request: &AdmissionRequest) -> Value {
        let namespace = self.cache.get(&NAMESPACES, &ObjectKey::cluster_wide(request.key.namespace.clone()));
        namespace.map(|it| it.to_value(Detail::WithoutManagedFields)).unwrap_or_default()
    }
}

/// Yields afterwards, since a budget bounds each evaluation but nothing bounds their number.
async fn evaluate(policy: &Policy, binding: &Binding, inputs: &Inputs<'_>, verdict: &mut Verdict) {
    verdict.note(policy, binding, policy.program.evaluate(inputs));
    tokio::task::yield_now().await;
}
