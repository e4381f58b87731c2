//! The stage that holds a request to its route's [`Permission`].

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason};

use super::{
    request::{RequestTarget, Verb},
    routes::Permission,
};
use crate::{
    Api, Attributes, Selection, Target, User,
    access::Access,
    users::{self, MASTERS},
};

#[derive(Clone)]
pub struct Authorization {
    pub api: Api,
    pub access: Arc<Access>,
}

impl Authorization {
    pub fn check(
        &self,
        permission: Permission,
        user: &User,
        verb: &Verb,
        target: &RequestTarget,
    ) -> Result<(), ApiError> {
        // A gRPC message can arrive long after the head that was authenticated.
        user.lineage.check(self.api.cache())?;
        let forbidden =
            |why: &str| Err(ApiError::new(ErrorReason::Forbidden, format_args!("forbidden: {why}")));
        match (permission, target) {
            (
                Permission::Public | Permission::JoinToken | Permission::Authenticated | Permission::PerItem,
                _,
            ) => Ok(()),
            (Permission::Administrator { .. }, _) if user.is_in(MASTERS) => Ok(()),
            (Permission::Administrator { action }, _) => {
                forbidden(&format!("{:?} is not in the group {MASTERS}, and so cannot {action}", user.name))
            }
            (Permission::Daemon, _) if is_daemon(user) => Ok(()),
            (Permission::Daemon, _) => forbidden("only the certificates of daemons and nodes are renewed"),
            (Permission::RoleWithVerb(verb), _) => self.check_roles(user, verb, target),
            (Permission::RoleOnPods { subresource }, RequestTarget::Object(asked)) => {
                let pods = Target::new("pods", asked.key.clone()).subresource(subresource);
                self.api.authorize(user, &Attributes::of(verb.as_str(), &pods))
            }
            (Permission::RoleForWholeObjects, RequestTarget::Collections(selections)) => {
                let whole =
                    selections.iter().map(|asked| Selection { metadata_only: false, ..asked.clone() });
                self.check_roles(user, verb.as_str(), &RequestTarget::Collections(whole.collect()))
            }
            (Permission::Role | Permission::RoleOnPods { .. } | Permission::RoleForWholeObjects, _) => {
                self.check_roles(user, verb.as_str(), target)
            }
        }
    }

    fn check_roles(&self, user: &User, verb: &str, target: &RequestTarget) -> Result<(), ApiError> {
        let check_object = |target| self.api.authorize(user, &Attributes::of(verb, target));
        match target {
            RequestTarget::Object(target) => check_object(target),
            RequestTarget::Objects(targets) => targets.iter().try_for_each(check_object),
            RequestTarget::Collections(selections) => selections
                .iter()
                .try_for_each(|one| self.api.authorize(user, &Attributes::selecting(verb, one))),
            RequestTarget::Path(path) => self.access.authorize_path(self.api.cache(), user, verb, path),
        }
    }
}

fn is_daemon(user: &User) -> bool {
    users::DAEMONS.contains(&user.name.as_str())
        || (user.name.starts_with(users::NODE_PREFIX) && user.is_in(users::NODES_GROUP))
}
