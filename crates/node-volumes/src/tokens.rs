//! A pod's service account tokens, each renewed at 80% of its life.

use std::{collections::HashMap, time::Duration};

use anyhow::Context as _;
use flyball_api::{Kind, SmolStr, kinds::ServiceAccount, proto::Target};
use flyball_node::{client::NodeClient, clock::Now, pod::Pod};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

/// What the API server gives when no lifetime is asked for.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_RENEWAL_PERIOD: Duration = Duration::from_secs(24 * 3600);
const MIN_RENEWAL_PERIOD: Duration = Duration::from_secs(60);

/// An audience, and a lifetime in seconds.
pub type TokenSpec = (Option<SmolStr>, Option<i64>);

pub struct Token {
    pub text: String,
    pub expiry: Timestamp,
    renew_at: Instant,
}

#[derive(Default)]
pub struct Tokens(HashMap<TokenSpec, Token>);

impl Tokens {
    pub async fn current(
        &mut self,
        client: &NodeClient,
        pod: &Pod,
        spec: &TokenSpec,
    ) -> anyhow::Result<&Token> {
        self.renew(spec, Now::read(&client.clock), request(client, pod, spec))
            .await
            .context("cannot get a token")
    }

    /// Returns a token even if it could not be renewed.
    pub fn latest(&self, spec: &TokenSpec) -> Option<&Token> {
        self.0.get(spec)
    }

    /// A token that is overdue could not be renewed, and is left to the retries.
    pub fn next_renewal(&self, now: Instant) -> Option<Instant> {
        self.0.values().map(|token| token.renew_at).filter(|renew_at| *renew_at > now).min()
    }

    /// Makes every token due. After a jump of the clock, a token may have expired or may not be valid yet.
    pub fn expire(&mut self, now: Instant) {
        self.0.values_mut().for_each(|token| token.renew_at = now);
    }

    /// Awaits `request` only if the token is due.
    async fn renew(
        &mut self,
        spec: &TokenSpec,
        now: Now,
        request: impl Future<Output = anyhow::Result<(String, Timestamp)>>,
    ) -> anyhow::Result<&Token> {
        if self.latest(spec).is_none_or(|token| token.renew_at <= now.instant) {
            let (text, expiry) = request.await?;
            let lifetime: Duration = expiry.duration_since(now.time).try_into().unwrap_or_default();
            // By a clock that is behind the API server's, the token would seem to last longer than it does.
            let asked =
                spec.1.map_or(DEFAULT_LIFETIME, |seconds| Duration::from_secs(seconds.unsigned_abs()));
            let renew_at =
                now.instant + (lifetime.min(asked) / 5 * 4).clamp(MIN_RENEWAL_PERIOD, MAX_RENEWAL_PERIOD);
            self.0.insert(spec.clone(), Token { text, expiry, renew_at });
        }
        Ok(&self.0[spec])
    }
}

async fn request(
    client: &NodeClient,
    pod: &Pod,
    (audience, seconds): &TokenSpec,
) -> anyhow::Result<(String, Timestamp)> {
    let meta = &pod.metadata;
    let account = meta.key().sibling(pod.spec.service_account_name.clone());
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
        "audiences": audience.as_slice(),
        "expirationSeconds": seconds,
        "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid},
    }});
    let target = Target::new(ServiceAccount::resource(), &account).subresource("token");
    let response = client.create(target, &request).await?.object.unwrap_or_default();
    let status = &serde_json::from_str::<Value>(&response.json)?["status"];
    let expiry = status["expirationTimestamp"].as_str().unwrap_or_default().parse()?;
    Ok((status["token"].as_str().context("the answer holds none")?.into(), expiry))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEC: TokenSpec = (None, Some(1000));

    /// Both clocks, this many seconds after `start`.
    fn at(start: Instant, second: u32) -> Now {
        let time = Timestamp::from_second(second.into()).unwrap();
        Now { time, instant: start + Duration::from_secs(second.into()) }
    }

    #[tokio::test]
    async fn a_token_is_renewed_before_it_expires_and_kept_while_that_fails() {
        let (mut tokens, start) = (Tokens::default(), Instant::now());
        let at = |second| at(start, second);
        for (second, is_answered, text, wake) in [
            (0, true, "0", Some(800)),
            (799, true, "0", Some(800)),
            (800, false, "0", None),
            (810, true, "810", Some(1610)),
        ] {
            let response =
                is_answered.then(|| (second.to_string(), at(second + 1000).time)).context("no answer");
            assert_eq!(tokens.renew(&SPEC, at(second), async { response }).await.is_ok(), is_answered);
            assert_eq!(tokens.latest(&SPEC).unwrap().text, text);
            assert_eq!(tokens.next_renewal(at(second).instant), wake.map(|wake| at(wake).instant));
        }
    }

    #[tokio::test]
    async fn a_small_step_back_of_the_clock_does_not_delay_a_renewal() {
        let (mut tokens, start) = (Tokens::default(), Instant::now());
        let stepped_back = Now { time: at(start, 795).time, ..at(start, 800) };
        for (now, text) in [(at(start, 0), "old"), (stepped_back, "new")] {
            let response = async { Ok((text.to_owned(), now.time + Duration::from_secs(1000))) };
            assert_eq!(tokens.renew(&SPEC, now, response).await.unwrap().text, text);
        }
    }

    #[tokio::test]
    async fn a_token_is_renewed_when_the_clock_jumps() {
        let (mut tokens, start) = (Tokens::default(), Instant::now());
        for (second, time) in [(0, 1_000_000), (60, 60), (70, 2_000_000)] {
            let now = Now { time: at(start, time).time, ..at(start, second) };
            tokens.expire(now.instant);
            let response = async { Ok((second.to_string(), at(start, time + 1000).time)) };
            assert_eq!(tokens.renew(&SPEC, now, response).await.unwrap().text, second.to_string());
            assert_eq!(tokens.next_renewal(now.instant), Some(at(start, second + 800).instant));
        }
    }

    #[tokio::test]
    async fn a_token_is_used_for_no_longer_than_was_asked_or_granted() {
        for (expiry, wake) in [(500, 400), (90_000, 800)] {
            let (mut tokens, start) = (Tokens::default(), Instant::now());
            let response = async { Ok((String::new(), at(start, expiry).time)) };
            tokens.renew(&SPEC, at(start, 0), response).await.unwrap();
            assert_eq!(tokens.next_renewal(start), Some(at(start, wake).instant));
        }
    }
}
