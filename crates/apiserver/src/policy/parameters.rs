//! A policy's parameters: finding them, and who may refer to them.
//!
//! The server reads them with its own rights, and a message can quote them. So whoever names them in a policy or
//! a binding must be allowed to read them.

use std::sync::Arc;

use flyball_api::{ApiError, FieldError, ObjectKey, Problem, ResourceId, Selector, SmolStr};
use flyball_kinds::Field;
use serde_json::Value;

use crate::admission::{AdmissionResult, request::AdmissionRequest};
use crate::json::{at, text};
use crate::registry::ADMISSION_POLICIES;
use crate::webhook::Converter;
use crate::{Attributes, Authorizer, Cache, Detail, Object, Review, Selection, Served};

pub struct ParamKind {
    api_version: SmolStr,
    kind: SmolStr,
}

impl ParamKind {
    pub fn of(policy: &Value) -> Option<Self> {
        let kind = policy["spec"].get("paramKind")?;
        Some(Self { api_version: text(&kind["apiVersion"]).into(), kind: text(&kind["kind"]).into() })
    }

    pub fn resolve(&self, cache: &Cache) -> Result<Arc<Served>, ApiError> {
        let Self { api_version, kind } = self;
        cache.registry().find_kind(api_version, kind).cloned().ok_or_else(|| {
            ApiError::bad_request(format_args!(
                "failed to find resource referenced by paramKind: '{api_version}, Kind={kind}'"
            ))
        })
    }

    /// A kind that is not served yet may come to be any resource of its group.
    fn resource(&self, cache: &Cache) -> ResourceId {
        let group = self.api_version.rsplit_once('/').map_or("", |(group, _)| group);
        self.resolve(cache).map_or_else(|_| ResourceId::new(group, "*"), |it| it.resource().id.clone())
    }
}

pub struct ParamRef {
    /// Empty for that of the request.
    namespace: SmolStr,
    choice: Choice,
    may_find_none: bool,
}

enum Choice {
    Named(SmolStr),
    Selected(Selector),
}

impl ParamRef {
    pub fn new(reference: Field) -> Self {
        let named = || Choice::Named(reference.get("name").str().into());
        Self {
            namespace: reference.get("namespace").str().into(),
            choice: reference.get("selector").selector().map_or_else(named, Choice::Selected),
            may_find_none: reference.get("parameterNotFoundAction").str() == "Allow",
        }
    }

    pub async fn find(
        &self,
        kind: &Arc<Served>,
        request: &AdmissionRequest<'_>,
        converter: &Converter,
    ) -> Result<Vec<Object>, ApiError> {
        let namespace = self.namespace_for(kind, request).map_err(ApiError::bad_request)?;
        let mut found = match &self.choice {
            Choice::Named(name) => {
                Vec::from_iter(request.cache.get_as(kind, &ObjectKey::new(namespace, name.clone())))
            }
            Choice::Selected(labels) => {
                let all = Selection::all(kind.resource().id.clone());
                let selection = Selection { namespace: namespace.into(), labels: labels.clone(), ..all };
                request.cache.select_as(kind.clone(), &selection)?
            }
        };
        if found.is_empty() && !self.may_find_none {
            return Err(ApiError::bad_request(
                "no params found for policy binding with `Deny` parameterNotFoundAction",
            ));
        }
        converter.to_served(&mut found).await?;
        Ok(found)
    }

    fn namespace_for<'a>(
        &'a self,
        kind: &Served,
        request: &'a AdmissionRequest,
    ) -> Result<&'a str, &'static str> {
        match (kind.resource().is_namespaced(), self.namespace.as_str(), request.namespace()) {
            (false, "", _) => Ok(""),
            (false, ..) => Err("paramRef.namespace is set, but the paramKind is cluster-scoped"),
            (true, "", "") => Err("paramRef.namespace is needed for a request that is in no namespace"),
            (true, "", namespace) | (true, namespace, _) => Ok(namespace),
        }
    }
}

/// Bindings may exist already, so a policy's author must be allowed to get every object of its `paramKind`.
pub fn authorize_policy(authorizer: &dyn Authorizer, review: &Review) -> AdmissionResult {
    let Some(kind) = ParamKind::of(review.object).filter(|_| changes(review, "spec.paramKind")) else {
        return Ok(());
    };
    let resource = &kind.resource(review.cache);
    let wanted =
        Attributes { verb: "get", resource, subresource: "", namespace: "", name: "", selection: None };
    require(authorizer, review, &wanted, "spec.paramKind")
}

/// While the policy names no kind, the reference may come to mean an object of any.
pub fn authorize_binding(authorizer: &dyn Authorizer, review: &Review) -> AdmissionResult {
    let spec = &review.object["spec"];
    let is_new = changes(review, "spec.paramRef") || changes(review, "spec.policyName");
    let Some(reference) = spec.get("paramRef").filter(|_| is_new) else { return Ok(()) };
    let policy = review.cache.get(&ADMISSION_POLICIES, &ObjectKey::cluster_wide(text(&spec["policyName"])));
    let kind = policy.and_then(|it| ParamKind::of(&it.to_value(Detail::WithoutManagedFields)));
    let resource = &kind.map_or_else(|| ResourceId::new("*", "*"), |kind| kind.resource(review.cache));
    let (namespace, name) = (text(&reference["namespace"]), text(&reference["name"]));
    let verb = if name.is_empty() { "list" } else { "get" };
    let wanted = Attributes { verb, resource, subresource: "", namespace, name, selection: None };
    require(authorizer, review, &wanted, "spec.paramRef")
}

fn changes(review: &Review, path: &str) -> bool {
    review.old.is_none_or(|old| at(old, path) != at(review.object, path))
}

fn require(
    authorizer: &dyn Authorizer,
    review: &Review,
    wanted: &Attributes,
    field: &str,
) -> AdmissionResult {
    authorizer.authorize(review.cache, review.user, wanted).map_err(|refusal| {
        let why = format!("its writer must be allowed to read the parameters: {refusal}");
        review.invalid(FieldError::new(field, Problem::Forbidden, why))
    })
}
