//! The resources of `authentication.k8s.io` and `authorization.k8s.io`: questions that are posted and
//! answered, and never stored.

mod authentication;
mod authorization;

use std::sync::Arc;

use flyball_api::{ApiError, FieldError, Problem, Resource, Scope};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde_json::Value;

use super::Access;
use crate::action::{Call, Decision};
use crate::{Action, ActionRoute, Cache, Target, User, registry::no_such_resource};

const AUTHENTICATION: &str = "authentication.k8s.io/v1";
const AUTHORIZATION: &str = "authorization.k8s.io/v1";

/// Returns the `status`, and may complete the `spec`.
type Handler = fn(&ReviewCall, &mut Value) -> Result<Value, ApiError>;

pub fn actions(access: &Arc<Access>) -> Vec<Arc<dyn Action>> {
    use Scope::{Cluster, Namespaced};
    let whole = |api_version: &'static str, kind: &'static str, scope, answer: Handler| {
        let group = api_version.trim_end_matches("/v1");
        let id = format!("{}s.{group}", kind.to_lowercase()).as_str().into();
        let resource = Resource { id, api_version: api_version.into(), kind: kind.into(), scope };
        (ActionRoute { resource, subresource: "", api_version, kind }, answer)
    };
    let token = ActionRoute {
        resource: Resource::new("v1", "ServiceAccount", "serviceaccounts", Namespaced),
        subresource: "token",
        api_version: AUTHENTICATION,
        kind: "TokenRequest",
    };
    let reviews = [
        (token, authentication::token_request as Handler),
        whole(AUTHENTICATION, "SelfSubjectReview", Cluster, authentication::self_subject_review),
        whole(AUTHENTICATION, "TokenReview", Cluster, authentication::token_review),
        whole(
            AUTHORIZATION,
            "LocalSubjectAccessReview",
            Namespaced,
            authorization::local_subject_access_review,
        ),
        whole(AUTHORIZATION, "SelfSubjectAccessReview", Cluster, authorization::self_subject_access_review),
        whole(AUTHORIZATION, "SelfSubjectRulesReview", Cluster, authorization::self_subject_rules_review),
        whole(AUTHORIZATION, "SubjectAccessReview", Cluster, authorization::subject_access_review),
    ];
    reviews
        .map(|(route, answer)| Arc::new(ReviewAction { access: access.clone(), route, answer }) as _)
        .into()
}

struct ReviewAction {
    access: Arc<Access>,
    route: ActionRoute,
    answer: Handler,
}

/// One request for a review or a token.
struct ReviewCall<'a> {
    access: &'a Access,
    route: &'a ActionRoute,
    cache: &'a Cache,
    now: Timestamp,
    user: &'a User,
    target: &'a Target,
    dry_run: bool,
}

impl Action for ReviewAction {
    fn route(&self) -> ActionRoute {
        self.route.clone()
    }

    fn prepare<'a>(&'a self, document: &'a Value) -> BoxFuture<'a, Result<(), ApiError>> {
        Box::pin(authentication::await_key(&self.access, self.route.kind, &document["spec"]))
    }

    fn decide(&self, call: &Call, mut document: Value) -> Result<Decision, ApiError> {
        let (Self { access, route, answer }, &Call { user, target, dry_run, cache, now }) = (self, call);
        // Otherwise a right in one namespace would do for a question about the whole cluster.
        if route.resource.is_namespaced() == target.key.namespace.is_empty() {
            return Err(no_such_resource());
        }
        document["status"] =
            answer(&ReviewCall { access, route, cache, now, user, target, dry_run }, &mut document)?;
        Ok(Decision::Answer(document))
    }
}

impl ReviewCall<'_> {
    fn invalid(&self, field: &str, why: &str) -> ApiError {
        let ActionRoute { api_version, kind, .. } = *self.route;
        let id =
            flyball_api::ResourceId::new(api_version.trim_end_matches("/v1"), self.target.resource.plural());
        let resource = Resource { id, kind: kind.into(), ..self.route.resource.clone() };
        ApiError::invalid(&resource, &self.target.key.name, FieldError::new(field, Problem::Invalid, why))
    }
}
