//! Sign-in with an OpenID Connect provider, whose ID tokens are bearer tokens here.
//!
//! A token is checked against the keys in memory. Only one that names the provider and fits none of them waits for
//! the provider, so a provider that is down holds up nothing else.

mod claims;
mod fetch;
mod key_set;
mod options;

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use flyball_api::{ApiError, ErrorReason};
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

pub use self::options::OidcOptions;
use self::{fetch::Fetcher, key_set::KeySet};
use crate::{Cache, User};

/// A key that the provider has withdrawn is trusted until the next fetch that succeeds.
const REFRESH_INTERVAL: Duration = Duration::from_mins(10);
/// Anybody can cause a fetch with a made-up token, so this is what spares the provider.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a request waits for new keys.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// Those who wait are not authenticated, so they may hold only a few of the places that such callers share.
const MAX_WAITERS: usize = 8;

pub struct Provider {
    issuer: String,
    options: OidcOptions,
    fetcher: Fetcher,
    state: watch::Sender<State>,
    fetch_wanted: Notify,
    waiters: Semaphore,
}

#[derive(Default)]
struct State {
    /// From the last fetch that succeeded.
    keys: KeySet,
    /// When the last fetch that has ended began.
    fetched: Option<Instant>,
}

impl Provider {
    /// Nothing, unless the options name an issuer. It contacts nobody.
    pub fn new(options: OidcOptions) -> anyhow::Result<Option<Self>> {
        let Some(issuer) = options.oidc_issuer_url.clone() else { return Ok(None) };
        let fetcher = Fetcher::new(options.oidc_ca_file.as_deref())?;
        let (fetch_wanted, waiters) = (Notify::new(), Semaphore::new(MAX_WAITERS));
        Ok(Some(Self { issuer, options, fetcher, state: Default::default(), fetch_wanted, waiters }))
    }

    /// Whether `token` says that it is from this provider, which proves nothing.
    pub(super) fn is_named_by(&self, token: &str) -> bool {
        let payload = token.split('.').nth(1).and_then(|payload| BASE64.decode(payload).ok());
        let claims = payload.and_then(|payload| serde_json::from_slice::<Value>(&payload).ok());
        claims.is_some_and(|claims| claims["iss"] == self.issuer)
    }

    pub(super) fn verify(&self, cache: &Cache, now: Timestamp, token: &str) -> Result<User, &'static str> {
        let claims = self.open(token).ok_or("no key of the OIDC provider has signed the token")?;
        claims::user(&self.issuer, &self.options, &claims, cache, now)
    }

    /// Has the keys fetched again unless one of them has signed `token`.
    pub(super) async fn await_key_of(&self, token: &str) -> Result<(), ApiError> {
        if self.open(token).is_some() {
            return Ok(());
        }
        // A fetch that is under way may have been answered before the key was published.
        let (asked, mut state) = (Some(Instant::now()), self.state.subscribe());
        self.fetch_wanted.notify_one();
        let crowded = |_| {
            ApiError::new(ErrorReason::TooManyRequests, "the OIDC provider's keys are being fetched")
                .retry_after(1)
        };
        let _place = self.waiters.try_acquire().map_err(crowded)?;
        let has_news = |state: &State| state.fetched >= asked || self.open_with(&state.keys, token).is_some();
        timeout(MAX_WAIT, state.wait_for(has_news)).await.ok();
        Ok(())
    }

    /// Never ends.
    pub(super) async fn keep_keys_fresh(&self) {
        let mut was_reached = None;
        loop {
            let began = Instant::now();
            let outcome = self.fetcher.keys_of(&self.issuer).await;
            if was_reached.replace(outcome.is_ok()) != Some(outcome.is_ok()) {
                match &outcome {
                    Ok(_) => info!(issuer = self.issuer, "fetched the OIDC provider's keys"),
                    Err(error) => {
                        warn!(error = format!("{error:#}"), "cannot fetch the OIDC provider's keys")
                    }
                }
            }
            self.state.send_modify(|state| {
                state.fetched = Some(began);
                if let Ok(keys) = outcome {
                    state.keys = keys;
                }
            });
            sleep(MIN_FETCH_INTERVAL).await;
            timeout(REFRESH_INTERVAL, self.fetch_wanted.notified()).await.ok();
        }
    }

    fn open(&self, token: &str) -> Option<Value> {
        self.open_with(&self.state.borrow().keys, token)
    }

    fn open_with(&self, keys: &KeySet, token: &str) -> Option<Value> {
        keys.open(token, &self.options.oidc_signing_algs)
    }
}
