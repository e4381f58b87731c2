//! Acting as somebody else, which takes the verb `impersonate` on each part of that identity.

use flyball_api::{ApiError, ObjectKey};

use super::Access;
use crate::registry::SERVICE_ACCOUNTS;
use crate::users::{self, AUTHENTICATED};
use crate::{Attributes, Authorizer, Cache, Target, User};

const ANONYMOUS: &str = "system:anonymous";
const UNAUTHENTICATED: &str = "system:unauthenticated";

impl Access {
    /// Returns `impersonated` with the groups that its name implies.
    pub fn impersonate(&self, cache: &Cache, user: &User, mut impersonated: User) -> Result<User, ApiError> {
        let named = |resource: &str, name: &str| Target::new(resource, ObjectKey::cluster_wide(name));
        let account = users::service_account(&impersonated.name);
        let mut parts = vec![match &account {
            Some(account) => Target::new(SERVICE_ACCOUNTS, account.clone()),
            None => named("users", &impersonated.name),
        }];
        parts.extend(impersonated.groups.iter().map(|group| named("groups", group)));
        parts.extend(
            (!impersonated.uid.is_empty()).then(|| named("uids.authentication.k8s.io", &impersonated.uid)),
        );
        for (key, values) in &impersonated.extra {
            parts.extend(
                values.iter().map(|value| named("userextras.authentication.k8s.io", value).subresource(key)),
            );
        }
        parts
            .iter()
            .try_for_each(|part| self.authorize(cache, user, &Attributes::of("impersonate", part)))?;

        if let (Some(account), true) = (account, impersonated.groups.is_empty()) {
            impersonated.groups.extend(users::service_account_groups(&account.namespace));
        }
        if !impersonated.is_in(AUTHENTICATED) && !impersonated.is_in(UNAUTHENTICATED) {
            impersonated
                .groups
                .push(if impersonated.name == ANONYMOUS { UNAUTHENTICATED } else { AUTHENTICATED }.into());
        }
        let (lineage, expiry) = (user.lineage.clone(), user.expiry);
        Ok(User { impersonator: Some(user.name.clone()), lineage, expiry, ..impersonated })
    }
}
