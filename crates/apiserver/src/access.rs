//! Who may do what. The same rules govern both protocols.
//!
//! A request is allowed if its user is in `system:masters`, if a role that is bound to the user allows
//! it, or if it comes from a node and concerns that node. A decision rests on the cache, so it reflects
//! every write that was acknowledged before the request.

mod aggregation;
mod bearers;
mod builtin;
mod escalation;
mod impersonation;
mod node;
mod oidc;
mod policy;
mod reviews;
mod rules;
pub mod secret_metadata;
mod signers;
#[cfg(test)]
mod tests;
mod token_secrets;
mod tokens;

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason, proto::EVERY_OTHER_RESOURCE};
use futures::future::{BoxFuture, OptionFuture, join3, ready};
use rcgen::KeyPair;

pub use self::bearers::TokenConfig;
pub use self::oidc::OidcOptions;
pub use self::policy::is_bound;
pub use self::signers::{CLIENT_SIGNER, Sponsor, Sponsors};
pub use self::tokens::{CONFIGURATION_PATH, Issuer, KEYS_PATH, is_bearer_gone};
use self::{node::Node, oidc::Provider, policy::Policy, rules::Permission, tokens::Tokens};
use crate::{Admission, Api, Attributes, Authorizer, Cache, Config, Review, User, retry};

/// Creates the built-in roles and bindings, or gives them back what they lack. Returns what is left to do: a store
/// that is full refuses a new release's roles, and only a server that has started lets anybody make room.
pub async fn bootstrap(api: &Api) -> Result<impl Future<Output = ()> + use<>, ApiError> {
    let is_done = retry::is_done(builtin::ensure_all(api.writer()).await)?;
    let api = api.clone();
    Ok(async move {
        if !is_done {
            retry::until_ok("create the built-in roles", || builtin::ensure_all(api.writer())).await;
        }
    })
}

pub struct Access {
    policy: Policy,
    tokens: Tokens,
    provider: Option<Provider>,
}

impl Access {
    pub fn new(token_key: &KeyPair, TokenConfig { issuer, provider }: TokenConfig) -> Self {
        Self { policy: Policy::default(), tokens: Tokens::new(token_key, issuer), provider }
    }

    pub fn install(self: &Arc<Self>, config: &mut Config) {
        config.authorizer = self.clone();
        config.admission.push(self.clone());
        config.actions.extend(reviews::actions(self));
    }

    /// Keeps aggregated roles and token Secrets filled in, and the OIDC provider's keys fresh.
    pub async fn run_controllers(self: Arc<Self>, api: Api, root_pem: String) {
        let roles = retry::until_ok("aggregate roles", || aggregation::run(api.writer()));
        let secrets = retry::until_ok("fill in token Secrets", || {
            token_secrets::run(api.writer(), &self.tokens, &root_pem)
        });
        let keys = OptionFuture::from(self.provider.as_ref().map(|it| Box::pin(it.keep_keys_fresh())));
        join3(roles, secrets, keys).await;
    }

    pub fn tokens(&self) -> &Tokens {
        &self.tokens
    }

    /// For a path that names no resource.
    pub fn authorize_path(&self, cache: &Cache, user: &User, verb: &str, path: &str) -> Result<(), ApiError> {
        if self.allows_path(cache, user, verb, path) {
            return Ok(());
        }
        let message = format_args!("forbidden: User {:?} cannot {verb} path {path:?}", user.name);
        Err(ApiError::new(ErrorReason::Forbidden, message))
    }

    fn is_granted(&self, cache: &Cache, user: &User, attributes: &Attributes) -> bool {
        let Attributes { verb, resource, subresource, namespace, name, selection } = *attributes;
        let is_everything = resource.as_str() == EVERY_OTHER_RESOURCE && selection.is_some();
        let group = if is_everything { rules::ANY } else { resource.group() };
        let allows = |verb| {
            let permission =
                Permission::Resource { verb, group, resource: resource.plural(), subresource, name };
            self.policy.allows(cache, user, namespace, &permission)
        };
        // Two verbs of Flyball's own, which allow a gRPC read that asks for metadata only.
        let lesser_verb = match (verb, selection.is_some_and(|selection| selection.metadata_only)) {
            ("list", true) => Some("list-metadata"),
            ("watch", true) => Some("watch-metadata"),
            _ => None,
        };
        allows(verb) || lesser_verb.is_some_and(allows)
    }
}

impl Authorizer for Access {
    fn authorize(&self, cache: &Cache, user: &User, attributes: &Attributes) -> Result<(), ApiError> {
        if self.is_granted(cache, user, attributes) {
            return Ok(());
        }
        match Node::of(user) {
            Some(node) if node.may(cache, attributes)? => Ok(()),
            _ => Err(refusal(user, attributes)),
        }
    }

    fn allows_path(&self, cache: &Cache, user: &User, verb: &str, path: &str) -> bool {
        self.policy.allows(cache, user, "", &Permission::Path { verb, path })
    }
}

impl Admission for Access {
    fn check_proposal(&self, review: &Review<'_>) -> Result<(), ApiError> {
        node::restriction::check_write(review)
    }

    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Result<(), ApiError>> {
        let checked = escalation::check(&self.policy, review).map_err(|why| review.forbid(why));
        Box::pin(ready(checked.and_then(|()| signers::admit(&self.policy, review))))
    }
}

/// In Kubernetes' words, which people search for.
fn refusal(user: &User, attributes: &Attributes) -> ApiError {
    let Attributes { verb, resource, subresource, namespace, name, .. } = *attributes;
    let (path, group) = (rules::path(resource.plural(), subresource), resource.group());
    let scope = match namespace {
        "" => "at the cluster scope".into(),
        _ => format!("in the namespace {namespace:?}"),
    };
    let why =
        format_args!("User {:?} cannot {verb} resource {path:?} in API group {group:?} {scope}", user.name);
    ApiError::forbidden(resource, name, why)
}
