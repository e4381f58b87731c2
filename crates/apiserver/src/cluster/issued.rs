//! The list of what the cluster has issued, so that an administrator can see it and name it. Whether a
//! credential is valid never depends on this.

use flyball_api::{ApiError, proto};
use flyball_store::{Key, Transaction};
use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Cache,
    commit::Committer,
    layout,
    pki::VerifiedToken,
    revocation::{Lineage, Revocations, Subject},
};

/// Below the 128 operations that etcd allows by default.
const MAX_DELETIONS: usize = 100;

/// Its JSON is part of the data folder's format.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    pub subject: Subject,
    pub issuer: Option<Subject>,
    /// Who made the CertificateSigningRequest, which the issuer approved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requester: Option<Subject>,
    pub lineage: Lineage,
    #[serde(rename = "terms")]
    pub credential: Credential,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Credential {
    Certificate {
        groups: Vec<String>,
        expiry: Timestamp,
    },
    Token {
        control_plane: bool,
        expiry: Timestamp,
    },
    /// A certificate that renews itself, with its key's fingerprint and the lineage of the token that it joined with.
    Node {
        key: String,
        token: Lineage,
    },
}

impl Issued {
    pub fn token(token: &VerifiedToken, issuer: Option<Subject>) -> Self {
        let control_plane = token.role == flyball_credentials::join_token::Role::ControlPlane;
        let credential = Credential::Token { control_plane, expiry: token.expiry };
        Self {
            subject: token.subject.clone(),
            issuer,
            requester: None,
            lineage: token.lineage.clone(),
            credential,
        }
    }

    pub fn all(cache: &Cache) -> Vec<Self> {
        Self::under(cache, layout::ISSUED)
    }

    pub fn to(cache: &Cache, subject: &Subject) -> Vec<Self> {
        let mut found = Self::under(cache, &layout::issued(&subject.path(), ""));
        found.retain(|issued| issued.subject == *subject);
        found
    }

    fn under(cache: &Cache, prefix: &str) -> Vec<Self> {
        let stored = cache.hidden_under(prefix);
        stored.iter().filter_map(|(_, stored)| serde_json::from_slice(&stored.value).ok()).collect()
    }

    pub async fn save(self, committer: &Committer, now: Timestamp) -> Result<(), ApiError> {
        let transaction = self.into_transaction(committer.cache(), now)?;
        if !transaction.writes.is_empty() {
            committer.commit(transaction).await?;
        }
        Ok(())
    }

    /// One entry stands for all the certificates that one issuer has given to one user. Tokens have new
    /// ids each time, so those that have expired make room.
    pub fn into_transaction(mut self, cache: &Cache, now: Timestamp) -> Result<Transaction, ApiError> {
        let mut transaction = Transaction::new();
        let earlier = Self::to(cache, &self.subject).into_iter().find(|earlier| earlier.key() == self.key());
        match (&mut self.credential, earlier) {
            (Credential::Certificate { groups, expiry }, Some(earlier))
                if earlier.lineage == self.lineage =>
            {
                if let Credential::Certificate { groups: others, expiry: other } = earlier.credential {
                    *expiry = other.max(*expiry);
                    groups.extend(others);
                    groups.sort();
                    groups.dedup();
                }
            }
            (Credential::Token { .. }, Some(_)) => return Ok(transaction),
            (Credential::Token { .. }, None) => {
                let tokens = Self::all(cache)
                    .into_iter()
                    .filter(|it| matches!(it.credential, Credential::Token { .. }));
                for expired in tokens.filter(|token| token.has_expired(now)).take(MAX_DELETIONS) {
                    transaction = transaction.delete(expired.key());
                }
            }
            _ => {}
        }
        let value = serde_json::to_vec(&self).map_err(ApiError::internal)?;
        Ok(transaction.put(self.key(), value))
    }

    pub fn is_valid(&self, now: Timestamp, revocations: &Revocations) -> bool {
        let is_revoked_token =
            matches!(self.subject, Subject::Token(_)) && revocations.get(&self.subject).is_some();
        !(self.has_expired(now) || is_revoked_token || revocations.ends(&self.lineage))
    }

    pub fn to_message(&self) -> proto::Credential {
        let (kind, name) = self.subject.kind_and_name();
        proto::Credential {
            kind: kind.into(),
            name: name.into(),
            groups: match &self.credential {
                Credential::Certificate { groups, .. } => groups.clone(),
                _ => Vec::new(),
            },
            control_plane: matches!(self.credential, Credential::Token { control_plane: true, .. }),
            issuer: self.issuer.as_ref().map(Subject::to_string).unwrap_or_default(),
            expiry_unix_seconds: self.expiry().map(Timestamp::as_second).unwrap_or_default(),
        }
    }

    fn has_expired(&self, now: Timestamp) -> bool {
        self.expiry().is_some_and(|expiry| expiry <= now)
    }

    fn expiry(&self) -> Option<Timestamp> {
        match self.credential {
            Credential::Certificate { expiry, .. } | Credential::Token { expiry, .. } => Some(expiry),
            Credential::Node { .. } => None,
        }
    }

    fn key(&self) -> Key {
        match (&self.credential, &self.issuer) {
            (Credential::Node { key, .. }, _) => layout::issued(&self.subject.path(), key),
            (Credential::Certificate { .. }, Some(issuer)) => {
                let source = [issuer].into_iter().chain(&self.requester).map(Subject::path).join("/");
                layout::issued(&self.subject.path(), &source)
            }
            _ => layout::issued(&self.subject.path(), ""),
        }
        .into()
    }
}
