//! One exchange with an admission webhook: an AdmissionReview out, and its verdict back.

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::{ApiError, ErrorReason, document};
use flyball_schema::Patch;
use serde::Deserialize;
use serde_json::Value;
use tracing::warn;

use super::hook::Hook;
use super::subject::Subject;
use crate::Served;

const MAX_WARNINGS: usize = 100;

/// What a webhook that let the request pass had to say.
pub struct Consent {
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

impl Hook {
    /// Returns nothing if the request does not concern it, or if it failed and may be ignored.
    pub async fn review(
        &self,
        phase: Phase,
        subject: &Subject<'_>,
        object: &Value,
    ) -> Result<Option<Consent>, ApiError> {
        let version = self.version_for(subject).filter(|_| self.selects(subject, object));
        let Some(version) = version else { return Ok(None) };
        let shown = subject.convert(object, &version).await?;
        let response = match self.ask(phase, subject, &version, &shown).await? {
            Ok(Some(response)) => response,
            Ok(None) => return Ok(None),
            Err(why) if self.fails_open => {
                warn!(webhook = self.name, why, "a webhook failed, and its failure policy ignores that");
                return Ok(None);
            }
            Err(why) => return Err(self.fault("failed calling webhook", why)),
        };
        if !response.allowed {
            return Err(self.denial(response.status.unwrap_or_default()));
        }
        let patched = match response.patch() {
            Some(patch) => self.patch(subject, &version, shown.into_owned(), object, patch).await?,
            None => None,
        };
        let warnings = response.warnings.into_iter().flatten().take(MAX_WARNINGS).collect();
        Ok(Some(Consent { warnings, patched }))
    }

    /// The inner error is the webhook's own failure, which its policy may excuse.
    async fn ask(
        &self,
        phase: Phase,
        subject: &Subject<'_>,
        version: &Served,
        shown: &Value,
    ) -> Result<Result<Option<Response>, String>, ApiError> {
        let old = subject.convert(subject.old(), version).await?;
        let mut request = subject.describe(version, shown);
        let exchange = async {
            if !self.meets_conditions([shown, &*old, &request])? {
                return Ok(None);
            }
            request["object"] = shown.clone();
            request["oldObject"] = old.into_owned();
            let response =
                self.endpoint.call(subject.api, "admission.k8s.io", "AdmissionReview", request).await?;
            Response::read(response, phase).map(Some)
        };
        Ok(exchange.await)
    }

    async fn patch(
        &self,
        subject: &Subject<'_>,
        version: &Served,
        mut shown: Value,
        object: &Value,
        patch: &str,
    ) -> Result<Option<Value>, ApiError> {
        let unusable = |why| self.fault("cannot apply the patch of webhook", why);
        let operations = BASE64_STANDARD.decode(patch).map_err(|error| unusable(error.to_string()))?;
        let operations = document::read_json(&operations).map_err(|error| unusable(error.to_string()))?.value;
        if operations.is_null() || operations.as_array().is_some_and(Vec::is_empty) {
            return Ok(None);
        }
        if !subject.verb.takes_patches() {
            return Err(unusable(format!("a {} has nothing to change", subject.verb.as_str())));
        }
        Patch::Json(operations)
            .apply(&version.schema, &mut shown)
            .map_err(|error| unusable(error.to_string()))?;
        let mut patched = if subject.is_own(object) {
            subject.api.convert(shown, version, subject.served).await?
        } else {
            shown
        };
        subject.settle(object, &mut patched).map_err(unusable)?;
        Ok(Some(patched).filter(|patched| patched != object))
    }

    fn fault(&self, what: &str, why: String) -> ApiError {
        ApiError::internal(format_args!("Internal error occurred: {what} {:?}: {why}", self.name))
    }

    /// Daemons act on the reason, so a webhook cannot make one believe that a write may have committed, or
    /// that an object is gone.
    fn denial(&self, Status { code, message, reason }: Status) -> ApiError {
        use ErrorReason::{BadRequest, Forbidden, InternalError, Invalid, TooManyRequests};
        let code = code.and_then(|code| u16::try_from(code).ok()).filter(|code| (400..600).contains(code));
        let code = code.unwrap_or(BadRequest.http_code());
        let known = [BadRequest, Invalid, TooManyRequests, InternalError];
        let why = [message, reason].into_iter().flatten().find(|text| !text.is_empty());
        let why = why.map_or(" without explanation".into(), |why| format!(": {why}"));
        let message = format_args!("admission webhook {:?} denied the request{why}", self.name);
        let reason = known.into_iter().find(|it| it.http_code() == code).unwrap_or(Forbidden);
        ApiError::new(reason, message).with_http_code(code)
    }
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
