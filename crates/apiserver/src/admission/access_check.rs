//! Answers what an expression asks of its `authorizer`.

use std::sync::Arc;

use flyball_api::{ObjectKey, ResourceId};
use flyball_kinds::expressions::{AccessCheck, AccessQuestion, AccessTarget, ResourceAccess};

use super::request::AdmissionRequest;
use crate::{Attributes, Authorizer, Cache, Selection, User, users};

pub fn access_check(authorizer: &Arc<dyn Authorizer>, request: &AdmissionRequest) -> AccessCheck {
    let (authorizer, cache, caller) = (authorizer.clone(), request.cache.clone(), request.user.clone());
    Arc::new(move |question: &AccessQuestion| {
        let account = question.service_account.map(service_account);
        let user = account.as_ref().unwrap_or(&caller);
        match question.target {
            AccessTarget::Path(path) => authorizer.allows_path(&cache, user, question.verb, path),
            AccessTarget::Resource(target) => allows(&*authorizer, &cache, user, question.verb, target),
        }
    })
}

fn service_account(key: &ObjectKey) -> User {
    User {
        name: users::of_service_account(&key.namespace, &key.name),
        groups: users::service_account_groups(&key.namespace).into(),
        ..User::default()
    }
}

/// A selector can only widen what is allowed, so one that does not parse counts as none.
fn allows(
    authorizer: &dyn Authorizer,
    cache: &Cache,
    user: &User,
    verb: &str,
    target: &ResourceAccess,
) -> bool {
    let ResourceAccess { group, resource, subresource, namespace, name, field_selector } = target;
    let (plural, subresource) = resource.split_once('/').unwrap_or((resource, subresource));
    let resource = &ResourceId::new(group, plural);
    let fields = field_selector.parse().ok().filter(|_| !field_selector.is_empty());
    let selection = fields.map(|fields| Selection { fields, ..Selection::all(resource.clone()) });
    let attributes =
        Attributes { verb, resource, subresource, namespace, name, selection: selection.as_ref() };
    authorizer.authorize(cache, user, &attributes).is_ok()
}
