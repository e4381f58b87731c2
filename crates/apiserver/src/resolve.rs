//! Finds the served resource that a request names, and checks that it supports the request's verb.

use std::sync::Arc;

use flyball_api::{ApiError, ResourceId};

use crate::{Cache, Selection, Served, Target};

pub fn target(cache: &Cache, verb: &str, target: &Target) -> Result<Arc<Served>, ApiError> {
    let served = find(cache, &target.resource, &target.version)?;
    served.check_verb(verb, &target.subresource).map_err(|refusal| {
        // An action's route exists, though `served` does not list it. It takes only `create`.
        let is_action = cache.registry().actions().any(|route| route.leads_to(target));
        if is_action { served.method_not_allowed(verb, &target.subresource) } else { refusal }
    })?;
    served.check_namespace(&target.key.namespace)?;
    if served.resource().is_namespaced() && target.key.namespace.is_empty() {
        return Err(ApiError::bad_request(format_args!("a namespace is required for {}", target.resource)));
    }
    Ok(served)
}

pub fn selection(cache: &Cache, verb: &str, selection: &Selection) -> Result<Arc<Served>, ApiError> {
    let served = find(cache, &selection.resource, &selection.version)?;
    served.check_verb(verb, "")?;
    Ok(served)
}

fn find(cache: &Cache, resource: &ResourceId, version: &str) -> Result<Arc<Served>, ApiError> {
    cache.registry().find(resource, version).cloned().map_err(|error| error.at(cache.revision()))
}
