//! The list of what the cluster has issued, so that an administrator can see it and name it. Whether a
//! credential is valid never depends on this.

use flyball_api::{ApiError, proto};
use flyball_store::{Key, Transaction};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Api, layout,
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
    pub lineage: Lineage,
    pub terms: Terms,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Terms {
    Certificate {
        groups: Vec<String>,
        expiry: Timestamp,
    },
    Token {
        control_plane: bool,
        expiry: Timestamp,
    },
    /// A certificate that renews itself, with its key's fingerprint and the lineage of the token that bought it.
    Node {
        key: String,
        token: Lineage,
    },
}

impl Issued {
    pub fn token(token: &VerifiedToken, issuer: Option<Subject>) -> Self {
        let control_plane = token.role == flyball_credentials::join_token::Role::ControlPlane;
        let terms = Terms::Token { control_plane, expiry: token.expiry };
        Self { subject: token.subject.clone(), issuer, lineage: token.lineage.clone(), terms }
    }

    pub fn all(api: &Api) -> Vec<Self> {
        Self::under(api, layout::ISSUED)
    }

    pub fn to(api: &Api, subject: &Subject) -> Vec<Self> {
        let mut found = Self::under(api, &layout::issued(subject, ""));
        found.retain(|issued| issued.subject == *subject);
        found
    }

    fn under(api: &Api, prefix: &str) -> Vec<Self> {
        let stored = api.cache().hidden_under(prefix);
        stored.iter().filter_map(|(_, stored)| serde_json::from_slice(&stored.value).ok()).collect()
    }

    /// One entry stands for all the certificates that one issuer has given to one user. Tokens have new
    /// ids each time, so those that have expired make room.
    pub async fn save(mut self, api: &Api) -> Result<(), ApiError> {
        let mut transaction = Transaction::new();
        let earlier = Self::to(api, &self.subject).into_iter().find(|earlier| earlier.key() == self.key());
        match (&mut self.terms, earlier) {
            (Terms::Certificate { groups, expiry }, Some(earlier)) if earlier.lineage == self.lineage => {
                if let Terms::Certificate { groups: others, expiry: other } = earlier.terms {
                    *expiry = other.max(*expiry);
                    groups.extend(others);
                    groups.sort();
                    groups.dedup();
                }
            }
            (Terms::Token { .. }, Some(_)) => return Ok(()),
            (Terms::Token { .. }, None) => {
                let tokens = Self::all(api).into_iter().filter(|it| matches!(it.terms, Terms::Token { .. }));
                for expired in tokens.filter(|token| token.has_expired(api)).take(MAX_DELETIONS) {
                    transaction = transaction.delete(expired.key());
                }
            }
            _ => {}
        }
        let value = serde_json::to_vec(&self).map_err(ApiError::internal)?;
        api.commit(transaction.put(self.key(), value)).await.map(drop)
    }

    pub fn is_valid(&self, api: &Api, revocations: &Revocations) -> bool {
        let is_revoked_token =
            matches!(self.subject, Subject::Token(_)) && revocations.get(&self.subject).is_some();
        !(self.has_expired(api) || is_revoked_token || revocations.ends(&self.lineage))
    }

    pub fn to_message(&self) -> proto::Credential {
        let (kind, name) = self.subject.kind_and_name();
        proto::Credential {
            kind: kind.into(),
            name: name.into(),
            groups: match &self.terms {
                Terms::Certificate { groups, .. } => groups.clone(),
                _ => Vec::new(),
            },
            control_plane: matches!(self.terms, Terms::Token { control_plane: true, .. }),
            issuer: self.issuer.as_ref().map(Subject::to_string).unwrap_or_default(),
            expiry_unix_seconds: self.expiry().map(Timestamp::as_second).unwrap_or_default(),
        }
    }

    fn has_expired(&self, api: &Api) -> bool {
        self.expiry().is_some_and(|expiry| expiry <= api.now())
    }

    fn expiry(&self) -> Option<Timestamp> {
        match self.terms {
            Terms::Certificate { expiry, .. } | Terms::Token { expiry, .. } => Some(expiry),
            Terms::Node { .. } => None,
        }
    }

    fn key(&self) -> Key {
        match (&self.terms, &self.issuer) {
            (Terms::Node { key, .. }, _) => layout::issued(&self.subject, key),
            (Terms::Certificate { .. }, Some(issuer)) => layout::issued(&self.subject, &issuer.path()),
            _ => layout::issued(&self.subject, ""),
        }
        .into()
    }
}
