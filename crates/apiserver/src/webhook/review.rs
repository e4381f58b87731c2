//! One exchange with an admission webhook: an AdmissionReview out, and its response back.

use std::{borrow::Cow, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::{ApiError, ErrorReason, document};
use flyball_kinds::expressions::Inputs;
use flyball_schema::Patch;
use serde::Deserialize;
use serde_json::Value;
use tracing::warn;

use super::client::WebhookClient;
use super::conversion::Converter;
use super::hook::Hook;
use crate::admission::access_check::access_check;
use crate::admission::request::AdmissionRequest;
use crate::{Authorizer, Operation, Served};

const MAX_WARNINGS: usize = 100;

/// What a webhook that let the request pass had to say.
pub struct Approval {
    pub warnings: Vec<String>,
    /// The object as its patch leaves it, in the version of the request.
    pub patched: Option<Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Mutating,
    Validating,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    #[serde(default)]
    allowed: bool,
    status: Option<Status>,
    patch: Option<String>,
    patch_type: Option<String>,
    warnings: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct Status {
    code: Option<i64>,
    message: Option<String>,
    reason: Option<String>,
}

/// Sends AdmissionReviews.
pub struct Reviewer {
    pub client: Arc<WebhookClient>,
    pub converter: Converter,
    /// For match conditions.
    pub authorizer: Arc<dyn Authorizer>,
}

impl Reviewer {
    /// Returns nothing if the request does not concern the webhook, or if that failed and may be ignored.
    pub async fn review(
        &self,
        hook: &Hook,
        phase: Phase,
        request: &AdmissionRequest<'_>,
        object: &Value,
    ) -> Result<Option<Approval>, ApiError> {
        let Some(version) = hook.matcher.version_for(request, object) else { return Ok(None) };
        let shown = self.converter.in_version(request, object, &version).await?;
        let old = self.converter.in_version(request, request.old(), &version).await?;
        let response = match self.send(hook, phase, request, &version, &shown, old).await {
            Ok(Some(response)) => response,
            Ok(None) => return Ok(None),
            Err(why) if hook.fails_open => {
                warn!(webhook = hook.name, why, "a webhook failed, and its failure policy ignores that");
                return Ok(None);
            }
            Err(why) => return Err(failure(hook, "failed calling webhook", why)),
        };
        if !response.allowed {
            return Err(denial(hook, response.status.unwrap_or_default()));
        }
        let patched = match response.patch() {
            Some(patch) => self.patch(hook, request, &version, shown.into_owned(), object, patch).await?,
            None => None,
        };
        let warnings = response.warnings.into_iter().flatten().take(MAX_WARNINGS).collect();
        Ok(Some(Approval { warnings, patched }))
    }

    /// Returns nothing if a match condition is false. An error is the webhook's own failure, which its failure
    /// policy may ignore.
    async fn send(
        &self,
        hook: &Hook,
        phase: Phase,
        asked: &AdmissionRequest<'_>,
        version: &Served,
        object: &Value,
        old: Cow<'_, Value>,
    ) -> Result<Option<Response>, String> {
        let mut request = asked.to_json(version, object);
        if let Some(conditions) = &hook.conditions {
            let inputs = Inputs {
                object,
                old_object: &old,
                request: &request,
                namespace_object: &Value::Null,
                params: &Value::Null,
                access: &access_check(&self.authorizer, asked),
            };
            if !conditions.hold(&inputs).map_err(|why| format!("a match condition failed: {why}"))? {
                return Ok(None);
            }
        }
        request["object"] = object.clone();
        request["oldObject"] = old.into_owned();
        let response =
            self.client.call(&hook.endpoint, "admission.k8s.io", "AdmissionReview", request).await?;
        Response::read(response, phase).map(Some)
    }

    /// `shown` is `object` as the webhook saw it. Returns nothing if the patch changes nothing.
    async fn patch(
        &self,
        hook: &Hook,
        request: &AdmissionRequest<'_>,
        version: &Served,
        mut shown: Value,
        object: &Value,
        patch: &str,
    ) -> Result<Option<Value>, ApiError> {
        let unusable = |why| failure(hook, "cannot apply the patch of webhook", why);
        let operations = BASE64_STANDARD.decode(patch).map_err(|error| unusable(error.to_string()))?;
        let operations = document::read_json(&operations).map_err(|error| unusable(error.to_string()))?.value;
        if operations.is_null() || operations.as_array().is_some_and(Vec::is_empty) {
            return Ok(None);
        }
        if !matches!(request.operation, Operation::Create | Operation::Update) {
            return Err(unusable(format!("a {} has nothing to change", request.operation_name())));
        }
        Patch::Json(operations)
            .apply(&version.schema, &mut shown)
            .map_err(|error| unusable(error.to_string()))?;
        let mut patched = if request.is_own(object) {
            self.converter.convert(shown, version, request.served).await?
        } else {
            shown
        };
        request.conform_patched(object, &mut patched).map_err(unusable)?;
        Ok(Some(patched).filter(|patched| patched != object))
    }
}

fn failure(hook: &Hook, what: &str, why: String) -> ApiError {
    ApiError::internal(format_args!("Internal error occurred: {what} {:?}: {why}", hook.name))
}

/// Daemons act on the reason, so a webhook cannot make one believe that a write may have committed, or
/// that an object is gone.
fn denial(hook: &Hook, Status { code, message, reason }: Status) -> ApiError {
    use ErrorReason::{BadRequest, Forbidden, InternalError, Invalid, TooManyRequests};
    let code = code.and_then(|code| u16::try_from(code).ok()).filter(|code| (400..600).contains(code));
    let code = code.unwrap_or(BadRequest.http_code());
    let known = [BadRequest, Invalid, TooManyRequests, InternalError];
    let why = [message, reason].into_iter().flatten().find(|text| !text.is_empty());
    let why = why.map_or(" without explanation".into(), |why| format!(": {why}"));
    let message = format_args!("admission webhook {:?} denied the request{why}", hook.name);
    let reason = known.into_iter().find(|it| it.http_code() == code).unwrap_or(Forbidden);
    ApiError::new(reason, message).with_http_code(code)
}

impl Response {
    fn read(response: Value, phase: Phase) -> Result<Self, String> {
        let response =
            Self::deserialize(response).map_err(|error| format!("its response is malformed: {error}"))?;
        match (response.patch(), response.patch_type.as_deref(), phase) {
            (None, ..) | (_, None | Some("JSONPatch"), Phase::Mutating) => Ok(response),
            (_, _, Phase::Validating) => Err("a validating webhook may not return a patch".into()),
            (_, Some(_), _) => Err("its patchType is not JSONPatch".into()),
        }
    }

    fn patch(&self) -> Option<&str> {
        self.patch.as_deref().filter(|patch| !patch.is_empty())
    }
}
