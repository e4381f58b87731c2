//! ServiceAccount tokens: JSON Web Tokens with Kubernetes' claims.
//!
//! A token is good only while its account, and whatever else it is bound to, is the very object that it
//! was issued for. One that never expires is good only while its Secret holds it.

mod issuer;
mod keys;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::{ObjectKey, ResourceId, SmolStr, Uid};
use jiff::{SignedDuration, Timestamp};
use jsonwebtoken::Algorithm;
use rcgen::KeyPair;
use serde::{Deserialize, Serialize};

pub use self::issuer::{CONFIGURATION_PATH, Issuer, KEYS_PATH, issuer_url, under};
use self::keys::Keys;
pub use self::keys::signature_only;
use crate::admission::service_account::AUTOMATIC_TOKEN_SECONDS;
use crate::registry::{NODES, PODS, SECRETS, SERVICE_ACCOUNTS};
use crate::users::{self, AUTHENTICATED};
use crate::{Cache, Detail, Lineage, Object, User, json::text, revocation::Subject};

/// How long a token outlives the moment at which its object should have gone.
const DELETION_LEEWAY: SignedDuration = SignedDuration::from_secs(60);
/// How far apart the clocks of two API servers may be.
const CLOCK_LEEWAY_SECONDS: i64 = 60;
/// What a pod's automatic token gets, for the sake of programs that read their token only once.
const EXTENDED_LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);

pub struct Tokens {
    issuer: Issuer,
    keys: Keys,
}

#[derive(Serialize, Deserialize)]
struct Claims {
    iss: String,
    sub: SmolStr,
    aud: Vec<String>,
    iat: i64,
    nbf: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    exp: Option<i64>,
    jti: String,
    #[serde(rename = "kubernetes.io")]
    binding: Binding,
}

#[derive(Serialize, Deserialize)]
pub struct Binding {
    namespace: SmolStr,
    serviceaccount: Reference,
    /// That of whoever asked for the token.
    #[serde(rename = "flyball/lineage", skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<Reference>,
    /// Beside a pod this only says where the pod runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Reference>,
    /// The expiry that was asked for, if the token lasts longer.
    #[serde(skip_serializing_if = "Option::is_none")]
    warnafter: Option<i64>,
}

#[derive(Serialize, Deserialize)]
pub struct Reference {
    name: SmolStr,
    /// Empty for a pod's node that has no Node.
    #[serde(default, skip_serializing_if = "Uid::is_empty")]
    uid: Uid,
}

pub struct Bearer {
    pub user: User,
    /// Those of the audiences asked about that the token is for.
    pub audiences: Vec<String>,
}

impl Tokens {
    pub fn new(key: &KeyPair, issuer: Issuer) -> Self {
        Self { issuer, keys: Keys::new(key) }
    }

    pub fn issuer(&self) -> &Issuer {
        &self.issuer
    }

    /// A JSON Web Key Set.
    pub async fn public_keys(&self) -> serde_json::Value {
        self.keys.publish().await
    }

    /// Must come before a token for these audiences is issued.
    pub async fn await_key_for(&self, audiences: impl Iterator<Item = &str>) {
        if self.algorithm_for(audiences) == Algorithm::RS256 {
            self.keys.derive_rsa().await;
        }
    }

    /// Waits for the key that checks `token`, if that has yet to be derived.
    pub async fn await_key_of(&self, token: &str) {
        if self.keys.lack_key_of(token) {
            self.keys.derive_rsa().await;
        }
    }

    fn algorithm_for<'a>(&self, mut audiences: impl Iterator<Item = &'a str>) -> Algorithm {
        if audiences.all(|audience| self.issuer.is_own(audience)) {
            Algorithm::ES256
        } else {
            Algorithm::RS256
        }
    }

    pub fn issue(
        &self,
        mut binding: Binding,
        audiences: Vec<String>,
        now: Timestamp,
        mut expiry: Option<Timestamp>,
    ) -> Result<String, flyball_api::ApiError> {
        let is_automatic = expiry
            .is_some_and(|it| it.duration_since(now).as_secs() == AUTOMATIC_TOKEN_SECONDS)
            && binding.pod.is_some()
            && audiences.iter().all(|audience| self.issuer.is_own(audience));
        if is_automatic {
            let extended = now.checked_add(EXTENDED_LIFETIME).unwrap_or(Timestamp::MAX);
            binding.warnafter = expiry.replace(extended).map(Timestamp::as_second);
        }
        let claims = Claims {
            iss: self.issuer.url.clone(),
            sub: users::of_service_account(&binding.namespace, &binding.serviceaccount.name),
            aud: audiences,
            iat: now.as_second(),
            nbf: now.as_second(),
            exp: expiry.map(Timestamp::as_second),
            jti: uuid::Uuid::new_v4().to_string(),
            binding,
        };
        self.keys.sign(self.algorithm_for(claims.aud.iter().map(String::as_str)), &claims)
    }

    /// No `audiences` means this server.
    pub fn verify(
        &self,
        cache: &Cache,
        now: Timestamp,
        token: &str,
        audiences: &[&str],
    ) -> Result<Bearer, &'static str> {
        // The key is what proves a token, so it may name any issuer that the cluster has had.
        let Claims { iss, sub, mut aud, nbf, exp, jti, binding, .. } =
            self.keys.open(token).ok_or("invalid bearer token")?;
        if exp.is_some_and(|expiry| expiry <= now.as_second()) {
            return Err("the token has expired");
        }
        // One that was issued by a clock far ahead would last too long. A pod's token, or a Secret's, has
        // another end, and refusing it would cut off programs that cannot ask for a new one.
        if exp.is_some() && binding.pod.is_none() && nbf > now.as_second() + CLOCK_LEEWAY_SECONDS {
            return Err("the token is not valid yet");
        }
        aud.retain(|audience| match audiences {
            [] => *audience == iss || self.issuer.is_own(audience),
            _ => audiences.contains(&audience.as_str()),
        });
        if aud.is_empty() {
            return Err("the token is meant for another audience");
        }
        let secret = binding.check(cache, now)?;
        if exp.is_none() && !secret.is_some_and(|secret| holds_token(&secret, token)) {
            return Err("the token's Secret no longer holds it");
        }
        let lineage = binding.lineage();
        lineage.check(cache).map_err(|_| "the token has been revoked")?;
        let groups = users::service_account_groups(&binding.namespace)
            .into_iter()
            .chain([AUTHENTICATED.into()])
            .collect();
        let user = User {
            name: sub,
            uid: binding.serviceaccount.uid.as_str().into(),
            groups,
            extra: binding.extra(&jti),
            lineage,
            ..User::default()
        };
        Ok(Bearer { user, audiences: aud })
    }
}

impl Binding {
    pub fn to(account: &Object) -> Self {
        let namespace = account.key().namespace.clone();
        Self {
            namespace,
            serviceaccount: account.into(),
            lineage: None,
            pod: None,
            secret: None,
            node: None,
            warnafter: None,
        }
    }

    /// A pod's token that states none counts as fetched by the pod's node.
    fn lineage(&self) -> Lineage {
        let node = self.pod.as_ref().and(self.node.as_ref());
        let assumed = || node.map(|node| Lineage::assumed(Subject::node(&node.name)).for_token(None));
        self.lineage.clone().or_else(assumed).unwrap_or_default()
    }

    /// Checks that all is still there, and returns the Secret if there is one.
    fn check(&self, cache: &Cache, now: Timestamp) -> Result<Option<Object>, &'static str> {
        let find = |resource, namespace: &str, reference: &Reference| {
            reference.find(cache, now, &resource, namespace).ok_or("the token's account or object is gone")
        };
        find(SERVICE_ACCOUNTS, &self.namespace, &self.serviceaccount)?;
        match (&self.pod, &self.secret, &self.node) {
            (Some(pod), _, _) => find(PODS, &self.namespace, pod).map(|_| None),
            (_, Some(secret), _) => find(SECRETS, &self.namespace, secret).map(Some),
            (_, _, Some(node)) => find(NODES, "", node).map(|_| None),
            _ => Ok(None),
        }
    }

    fn extra(&self, id: &str) -> BTreeMap<String, Vec<String>> {
        let mut extra = vec![("credential-id".to_owned(), format!("JTI={id}"))];
        for (kind, reference) in [("pod", &self.pod), ("node", &self.node)] {
            if let Some(Reference { name, uid }) = reference {
                extra.push((format!("{kind}-name"), name.to_string()));
                extra.extend((!uid.is_empty()).then(|| (format!("{kind}-uid"), uid.to_string())));
            }
        }
        extra
            .into_iter()
            .map(|(key, value)| (format!("authentication.kubernetes.io/{key}"), vec![value]))
            .collect()
    }
}

impl Reference {
    pub fn by_name(name: &str) -> Self {
        Self { name: name.into(), uid: Uid::default() }
    }

    fn find(&self, cache: &Cache, now: Timestamp, resource: &ResourceId, namespace: &str) -> Option<Object> {
        let object = cache.get(resource, &ObjectKey::new(namespace, self.name.clone()))?;
        let is_overdue = || {
            let metadata = object.to_value(Detail::MetadataWithoutManagedFields);
            let due = text(&metadata["metadata"]["deletionTimestamp"]).parse::<Timestamp>();
            due.is_ok_and(|due| now.duration_since(due) > DELETION_LEEWAY)
        };
        (*object.uid() == self.uid && !(object.is_deleting() && is_overdue())).then_some(object)
    }
}

impl From<&Object> for Reference {
    fn from(object: &Object) -> Self {
        Self { name: object.key().name.clone(), uid: object.uid().clone() }
    }
}

fn holds_token(secret: &Object, token: &str) -> bool {
    secret.to_value(Detail::WithoutManagedFields)["data"]["token"] == BASE64_STANDARD.encode(token)
}

/// Whether `user` showed a token whose account or pod has been deleted since.
pub fn is_bearer_gone(cache: &Cache, user: &User) -> bool {
    let is_bearer = user.impersonator.is_none() && !user.uid.is_empty();
    let Some(account) = users::service_account(&user.name).filter(|_| is_bearer) else { return false };
    let is_gone = |resource, key: &ObjectKey, uid: &str| {
        cache.get(&resource, key).is_none_or(|object| object.uid().as_str() != uid)
    };
    let extra = |name: &str| user.extra.get(&format!("authentication.kubernetes.io/{name}"))?.first();
    let pod = extra("pod-name").zip(extra("pod-uid"));
    is_gone(SERVICE_ACCOUNTS, &account, &user.uid)
        || pod.is_some_and(|(name, uid)| is_gone(PODS, &account.sibling(name.as_str()), uid))
}
