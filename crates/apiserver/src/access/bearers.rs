//! Whose a bearer token is: a ServiceAccount's, or that of a user of the OIDC provider.

use anyhow::ensure;
use flyball_api::ApiError;
use jiff::Timestamp;

use super::{
    Access,
    oidc::{OidcOptions, Provider},
    tokens::{Bearer, Issuer},
};
use crate::{Cache, User, clock::Clock};

/// Who issues the tokens that a server accepts.
#[derive(Default)]
pub struct TokenConfig {
    pub(super) issuer: Issuer,
    pub(super) provider: Option<Provider>,
}

impl TokenConfig {
    pub(crate) fn new(issuer: Issuer, oidc: OidcOptions) -> anyhow::Result<Self> {
        ensure!(
            oidc.oidc_issuer_url.as_ref().is_none_or(|url| !issuer.is_own(url)),
            "--oidc-issuer-url must differ from the issuer of ServiceAccount tokens"
        );
        Ok(Self { issuer, provider: Provider::new(oidc)? })
    }
}

impl Access {
    /// The bearer of a token that is meant for this server. It waits only if a key is missing.
    pub async fn authenticate(
        &self,
        cache: &Cache,
        clock: &Clock,
        token: &str,
    ) -> Result<Option<User>, ApiError> {
        let verify = || Some(self.verify_token(cache, clock.now(), token, &[]).ok()?.user);
        if let Some(user) = verify() {
            return Ok(Some(user));
        }
        Box::pin(self.await_key_of(token)).await?;
        Ok(verify())
    }

    /// Uses the keys that are at hand. No `audiences` means this server.
    pub(super) fn verify_token(
        &self,
        cache: &Cache,
        now: Timestamp,
        token: &str,
        audiences: &[&str],
    ) -> Result<Bearer, &'static str> {
        let Some(provider) = self.provider_of(token) else {
            return self.tokens.verify(cache, now, token, audiences);
        };
        // A provider's token is good for this server and nothing else.
        let issuer = self.tokens.issuer();
        let audiences = if audiences.is_empty() { &[issuer.url.as_str()] } else { audiences };
        let audiences: Vec<_> =
            audiences.iter().filter(|it| issuer.is_own(it)).map(|&it| it.into()).collect();
        if audiences.is_empty() {
            return Err("the token is meant for another audience");
        }
        Ok(Bearer { user: provider.verify(cache, now, token)?, audiences })
    }

    /// Tries to get the key that has signed `token`.
    pub(super) async fn await_key_of(&self, token: &str) -> Result<(), ApiError> {
        match self.provider_of(token) {
            Some(provider) => provider.await_key_of(token).await?,
            None => self.tokens.await_key_of(token).await,
        }
        Ok(())
    }

    fn provider_of(&self, token: &str) -> Option<&Provider> {
        self.provider.as_ref().filter(|provider| provider.is_named_by(token))
    }
}
