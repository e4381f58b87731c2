//! The token with which a machine joins a cluster: `ROLE.EXPIRY.PIN.SIGNATURE`.
//!
//! The pin tells the machine which certificate authority to trust before it sends the token. The
//! signature, which covers the rest, tells any API server that an administrator made the token.
//! A token holds all that is needed to verify it, so one can be made before the cluster first runs.

use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::{digest, hmac};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Node,
    /// A replica of the control plane, which may be a node as well.
    ControlPlane,
}

/// Holds a secret, so it has neither `Debug` nor `Display`.
pub struct JoinToken {
    pub role: Role,
    /// In Unix seconds.
    pub expiry: i64,
    /// For the API server alone. They are written in front of the signature.
    pub details: Vec<u8>,
    pin: String,
    signature: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("that is not a join token; copy the whole line that `flyball token` prints")]
pub struct Malformed;

impl JoinToken {
    /// `authority` is the cluster's certificate, as DER.
    pub fn new(role: Role, expiry: i64, authority: &[u8], details: Vec<u8>, key: &hmac::Key) -> Self {
        let unsigned = Self { role, expiry, details, pin: fingerprint(authority), signature: Vec::new() };
        Self { signature: hmac::sign(key, &unsigned.signed()).as_ref().into(), ..unsigned }
    }

    pub fn pins(&self, authority: &[u8]) -> bool {
        self.pin == fingerprint(authority)
    }

    pub fn is_signed_by(&self, key: &hmac::Key) -> bool {
        hmac::verify(key, &self.signed(), &self.signature).is_ok()
    }

    pub fn reveal(&self) -> String {
        format!("{}.{}", self.claims(), BASE64.encode([&self.details[..], &self.signature].concat()))
    }

    /// Identifies the token, and is not secret.
    pub fn id(&self) -> String {
        short_id(&self.signature)
    }

    /// A pin holds no dot, so no part of the details can pass for a part of it.
    fn signed(&self) -> Vec<u8> {
        let divider = if self.details.is_empty() { "" } else { "." };
        [self.claims().as_bytes(), divider.as_bytes(), &self.details].concat()
    }

    fn claims(&self) -> String {
        format!("{}.{}.{}", self.role.name(), self.expiry, self.pin)
    }
}

impl FromStr for JoinToken {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let [role, expiry, pin, signature] = text.splitn(4, '.').collect::<Vec<_>>()[..] else {
            return Err(Malformed);
        };
        let mut details = BASE64.decode(signature).map_err(|_| Malformed)?;
        let signature = details.split_off(details.len().saturating_sub(digest::SHA256_OUTPUT_LEN));
        Ok(Self {
            role: [Role::Node, Role::ControlPlane]
                .into_iter()
                .find(|it| it.name() == role)
                .ok_or(Malformed)?,
            expiry: expiry.parse().map_err(|_| Malformed)?,
            pin: pin.into(),
            details,
            signature,
        })
    }
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::ControlPlane => "control-plane",
        }
    }
}

/// SHA-256, as text.
pub fn fingerprint(bytes: &[u8]) -> String {
    BASE64.encode(digest::digest(&digest::SHA256, bytes))
}

/// The start of a SHA-256, in hexadecimal, as an identifier for people.
pub fn short_id(bytes: &[u8]) -> String {
    digest::digest(&digest::SHA256, bytes).as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_token_can_be_changed() {
        let key = |secret: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, secret);
        let text = JoinToken::new(Role::Node, 1000, b"ours", b"more".into(), &key(b"secret")).reveal();
        let token: JoinToken = text.parse().unwrap();
        assert!(token.is_signed_by(&key(b"secret")) && !token.is_signed_by(&key(b"other")));
        assert!(token.pins(b"ours") && !token.pins(b"theirs"));
        let (ours, theirs) = (fingerprint(b"ours"), fingerprint(b"theirs"));
        for (from, to) in [("node", "control-plane"), ("1000", "9000"), (&*ours, &*theirs)] {
            let forged: JoinToken = text.replacen(from, to, 1).parse().unwrap();
            assert!(!forged.is_signed_by(&key(b"secret")), "{from}");
        }
        assert_eq!(token.details, b"more");
        let moved = JoinToken { pin: format!("{ours}more"), details: Vec::new(), ..token };
        assert!(!moved.is_signed_by(&key(b"secret")));
    }
}
