//! The public keys of an OIDC provider.

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey};
use serde::Deserialize;
use serde_json::Value;

use crate::access::tokens::signature_only;

/// Each key with its id, if it has one.
#[derive(Default)]
pub struct KeySet(Vec<(Option<String>, DecodingKey)>);

impl KeySet {
    /// Leaves out the keys that are for encryption, or of a kind that is not known.
    pub fn new(published: &[Value]) -> Self {
        let keys = published.iter().filter_map(|key| Jwk::deserialize(key).ok());
        let keys =
            keys.filter(|key| matches!(key.common.public_key_use, None | Some(PublicKeyUse::Signature)));
        Self(
            keys.filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?)))
                .collect(),
        )
    }

    /// The claims of a token that one of the keys has signed. None of them is checked.
    pub fn open(&self, token: &str, allowed: &[Algorithm]) -> Option<Value> {
        let header =
            jsonwebtoken::decode_header(token).ok().filter(|header| allowed.contains(&header.alg))?;
        let validation = signature_only(header.alg);
        let mut candidates = self.0.iter().filter(|(id, _)| header.kid.is_none() || *id == header.kid);
        candidates.find_map(|(_, key)| Some(jsonwebtoken::decode(token, key, &validation).ok()?.claims))
    }
}
