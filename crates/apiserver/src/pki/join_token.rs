//! Making and verifying join tokens. A token holds all that is needed to judge it.

use flyball_credentials::join_token::{JoinToken, Role};
use jiff::Timestamp;
use ring::hmac;
use serde::{Deserialize, Serialize};

use super::Pki;
use crate::revocation::{Lineage, Revocations, Subject};

pub struct VerifiedToken {
    pub subject: Subject,
    pub role: Role,
    pub expiry: Timestamp,
    /// That of the last revocation before it was made.
    pub sequence: u64,
    pub lineage: Lineage,
}

/// What is signed along with a token. The first, a random number, tells apart those of the same second.
#[derive(Serialize, Deserialize)]
struct Details(u32, u64, Lineage);

impl Pki {
    /// `issuer` is the lineage of whoever asks for it.
    pub fn invite(&self, role: Role, seconds: u32, revocations: &Revocations, issuer: &Lineage) -> JoinToken {
        let lineage = revocations.lineage_for(Subject::Tokens, issuer);
        let details = Details(fastrand::u32(..), revocations.last_sequence(), lineage);
        let details = serde_json::to_vec(&details).expect("a token's details are plain data");
        let expiry = Timestamp::now().as_second() + i64::from(seconds);
        JoinToken::new(role, expiry, &self.root, details, &self.join_key())
    }

    /// Nothing, unless this cluster made the token.
    pub fn verify_token(&self, text: &str) -> Option<VerifiedToken> {
        let token = text.parse::<JoinToken>().ok().filter(|token| token.is_signed_by(&self.join_key()))?;
        let Details(_, sequence, lineage) = match token.details.as_slice() {
            [] => Details(0, 0, Lineage::assumed(Subject::Tokens)),
            details => serde_json::from_slice(details).ok()?,
        };
        let expiry = Timestamp::from_second(token.expiry).unwrap_or(Timestamp::MAX);
        Some(VerifiedToken {
            subject: Subject::Token(token.id().into()),
            role: token.role,
            expiry,
            sequence,
            lineage,
        })
    }

    pub(super) fn join_key(&self) -> hmac::Key {
        let authority = hmac::Key::new(hmac::HMAC_SHA256, self.issuer.key().serialized_der());
        hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&authority, b"join tokens").as_ref())
    }
}

impl VerifiedToken {
    pub fn is_revoked(&self, revocations: &Revocations) -> bool {
        revocations.get(&self.subject).is_some() || revocations.ends(&self.lineage)
    }
}
