//! The resources of `authentication.k8s.io` and `authorization.k8s.io`: questions that are posted and
//! answered, and never stored.

mod authentication;
mod authorization;

use std::sync::Arc;

use flyball_api::{ApiError, FieldError, Problem, Resource, Scope};
use futures::future::{BoxFuture, ready};
use serde_json::Value;

use super::Access;
use crate::{Action, ActionRoute, Api, Target, User, WriteOptions, registry::no_such_resource};

const AUTHENTICATION: &str = "authentication.k8s.io/v1";
const AUTHORIZATION: &str = "authorization.k8s.io/v1";

/// Returns the `status`, and may complete the `spec`.
type Answerer = fn(&Question, &mut Value) -> Result<Value, ApiError>;

pub fn actions(access: &Arc<Access>) -> Vec<Arc<dyn Action>> {
    use Scope::{Cluster, Namespaced};
    let whole = |api_version: &'static str, kind: &'static str, scope, answer: Answerer| {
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
        (token, authentication::request_token as Answerer),
        whole(AUTHENTICATION, "SelfSubjectReview", Cluster, authentication::who_am_i),
        whole(AUTHENTICATION, "TokenReview", Cluster, authentication::review_token),
        whole(AUTHORIZATION, "LocalSubjectAccessReview", Namespaced, authorization::can_they_here),
        whole(AUTHORIZATION, "SelfSubjectAccessReview", Cluster, authorization::can_i),
        whole(AUTHORIZATION, "SelfSubjectRulesReview", Cluster, authorization::what_can_i),
        whole(AUTHORIZATION, "SubjectAccessReview", Cluster, authorization::can_they),
    ];
    reviews.map(|(route, answer)| Arc::new(Review { access: access.clone(), route, answer }) as _).into()
}

struct Review {
    access: Arc<Access>,
    route: ActionRoute,
    answer: Answerer,
}

struct Question<'a> {
    access: &'a Access,
    route: &'a ActionRoute,
    api: &'a Api,
    user: &'a User,
    target: &'a Target,
    dry_run: bool,
}

impl Action for Review {
    fn route(&self) -> ActionRoute {
        self.route.clone()
    }

    fn perform<'a>(
        &'a self,
        api: &'a Api,
        user: &'a User,
        target: &'a Target,
        body: Value,
        options: &'a WriteOptions,
    ) -> BoxFuture<'a, Result<Value, ApiError>> {
        let question = Question {
            access: &self.access,
            route: &self.route,
            api,
            user,
            target,
            dry_run: options.dry_run,
        };
        Box::pin(ready(question.answer(self.answer, body)))
    }
}

impl Question<'_> {
    fn answer(&self, answer: Answerer, mut body: Value) -> Result<Value, ApiError> {
        // Or a right in one namespace would do for a question about the whole cluster.
        if self.route.resource.is_namespaced() == self.target.key.namespace.is_empty() {
            return Err(no_such_resource());
        }
        body["status"] = answer(self, &mut body)?;
        Ok(body)
    }

    fn invalid(&self, field: &str, why: &str) -> ApiError {
        let ActionRoute { api_version, kind, .. } = *self.route;
        let id =
            flyball_api::ResourceId::new(api_version.trim_end_matches("/v1"), self.target.resource.plural());
        let resource = Resource { id, kind: kind.into(), ..self.route.resource.clone() };
        ApiError::invalid(&resource, &self.target.key.name, FieldError::new(field, Problem::Invalid, why))
    }
}
