//! Acting as somebody else, which takes the verb `impersonate` on each part of that identity.

use flyball_api::{ApiError, ObjectKey};

use super::{AUTHENTICATED, Access, tokens};
use crate::{Attributes, Authorizer, Cache, Target, User};

const ANONYMOUS: &str = "system:anonymous";
const UNAUTHENTICATED: &str = "system:unauthenticated";

impl Access {
    /// Returns `disguise` with the groups that its name implies.
    pub fn impersonate(&self, cache: &Cache, user: &User, mut disguise: User) -> Result<User, ApiError> {
        let named = |resource: &str, name: &str| Target::new(resource, ObjectKey::cluster_wide(name));
        let account = tokens::account_of(&disguise.name);
        let mut parts = vec![match &account {
            Some(account) => Target::new(super::SERVICE_ACCOUNTS, account.clone()),
            None => named("users", &disguise.name),
        }];
        parts.extend(disguise.groups.iter().map(|group| named("groups", group)));
        parts.extend((!disguise.uid.is_empty()).then(|| named("uids.authentication.k8s.io", &disguise.uid)));
        for (key, values) in &disguise.extra {
            parts.extend(
                values.iter().map(|value| named("userextras.authentication.k8s.io", value).subresource(key)),
            );
        }
        parts
            .iter()
            .try_for_each(|part| self.authorize(cache, user, &Attributes::of("impersonate", part)))?;

        if let (Some(account), true) = (account, disguise.groups.is_empty()) {
            disguise.groups.extend(tokens::groups(&account.namespace));
        }
        if !disguise.is_in(AUTHENTICATED) && !disguise.is_in(UNAUTHENTICATED) {
            disguise
                .groups
                .push(if disguise.name == ANONYMOUS { UNAUTHENTICATED } else { AUTHENTICATED }.into());
        }
        let (lineage, expiry) = (user.lineage.clone(), user.expiry);
        Ok(User { impersonator: Some(user.name.clone()), lineage, expiry, ..disguise })
    }
}
