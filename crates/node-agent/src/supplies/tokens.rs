//! A pod's service account tokens, each renewed at 80% of its life.

use std::{collections::HashMap, time::Duration};

use anyhow::Context as _;
use flyball_api::{Kind, SmolStr, kinds::ServiceAccount, proto::Target};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{context::Context, plan::after, pod::Pod};

/// What the API server gives when no lifetime is asked for.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);
const SHORTEST_USE: Duration = Duration::from_secs(60);

/// An audience, and a lifetime in seconds.
pub type Terms = (Option<SmolStr>, Option<i64>);

pub struct Token {
    pub text: String,
    pub expiry: Timestamp,
    requested_at: Timestamp,
    renew_at: Timestamp,
}

#[derive(Default)]
pub struct Tokens(HashMap<Terms, Token>);

impl Tokens {
    pub async fn current(&mut self, context: &Context, pod: &Pod, terms: &Terms) -> anyhow::Result<&Token> {
        self.renew(terms, context.clock.now(), request(context, pod, terms))
            .await
            .context("cannot get a token")
    }

    /// Also one that could not be renewed.
    pub fn latest(&self, terms: &Terms) -> Option<&Token> {
        self.0.get(terms)
    }

    /// One that is overdue has failed, and is left to the retries.
    pub fn next_renewal(&self, now: Timestamp) -> Option<Timestamp> {
        self.0.values().map(|token| token.renew_at).filter(|renew_at| *renew_at > now).min()
    }

    /// Awaits `request` only if a token is due, or the clock has been set back so that its age is unknown.
    async fn renew(
        &mut self,
        terms: &Terms,
        now: Timestamp,
        request: impl Future<Output = anyhow::Result<(String, Timestamp)>>,
    ) -> anyhow::Result<&Token> {
        if self.latest(terms).is_none_or(|token| now < token.requested_at || token.renew_at <= now) {
            let (text, expiry) = request.await?;
            let lifetime: Duration = expiry.duration_since(now).try_into().unwrap_or_default();
            // By a clock that is behind the API server's, the token would seem to last longer than it does.
            let asked =
                terms.1.map_or(DEFAULT_LIFETIME, |seconds| Duration::from_secs(seconds.unsigned_abs()));
            let renew_at = after(now, (lifetime.min(asked) / 5 * 4).clamp(SHORTEST_USE, LONGEST_USE));
            self.0.insert(terms.clone(), Token { text, expiry, requested_at: now, renew_at });
        }
        Ok(&self.0[terms])
    }
}

async fn request(
    context: &Context,
    pod: &Pod,
    (audience, seconds): &Terms,
) -> anyhow::Result<(String, Timestamp)> {
    let meta = &pod.metadata;
    let account = meta.key().sibling(pod.spec.service_account_name.clone());
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
        "audiences": audience.as_slice(),
        "expirationSeconds": seconds,
        "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid},
    }});
    let target = Target::new(ServiceAccount::resource(), &account).subresource("token");
    let answer = context.create(target, &request).await?.object.unwrap_or_default();
    let status = &serde_json::from_str::<Value>(&answer.json)?["status"];
    let expiry = status["expirationTimestamp"].as_str().unwrap_or_default().parse()?;
    Ok((status["token"].as_str().context("the answer holds none")?.into(), expiry))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_token_is_renewed_before_it_expires_and_kept_while_that_fails() {
        let (mut tokens, terms) = (Tokens::default(), (None, Some(1000)));
        let at = |second| Timestamp::from_second(second).unwrap();
        for (second, is_answered, text, wake) in [
            (0_i64, true, "0", Some(800)),
            (799, true, "0", Some(800)),
            (800, false, "0", None),
            (810, true, "810", Some(1610)),
        ] {
            let answer = is_answered.then(|| (second.to_string(), at(second + 1000))).context("no answer");
            assert_eq!(tokens.renew(&terms, at(second), async { answer }).await.is_ok(), is_answered);
            assert_eq!(tokens.latest(&terms).unwrap().text, text);
            assert_eq!(tokens.next_renewal(at(second)), wake.map(at));
        }
    }

    #[tokio::test]
    async fn a_token_is_renewed_when_the_clock_is_set_back() {
        let (mut tokens, terms) = (Tokens::default(), (None, Some(1000)));
        let at = |second| Timestamp::from_second(second).unwrap();
        for second in [1_000_000_i64, 60] {
            let answer = async { Ok((second.to_string(), at(1060))) };
            assert_eq!(tokens.renew(&terms, at(second), answer).await.unwrap().text, second.to_string());
        }
        assert_eq!(tokens.next_renewal(at(60)), Some(at(860)));
    }

    #[tokio::test]
    async fn a_token_is_used_for_no_longer_than_was_asked_or_granted() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (expiry, wake) in [(500, 400), (90_000, 800)] {
            let mut tokens = Tokens::default();
            tokens
                .renew(&(None, Some(1000)), at(0), async { Ok((String::new(), at(expiry))) })
                .await
                .unwrap();
            assert_eq!(tokens.next_renewal(at(0)), Some(at(wake)));
        }
    }
}
