//! The certificate by which an aggregated server knows that a request comes from an API server, and so believes
//! its headers about the user.
//!
//! Its authority must not be the cluster's, whose every client could otherwise speak for any user. That authority's
//! key is derived from the token key. So every API server has the same one, and no file, backup or join carries it.

use std::time::Duration;

use anyhow::anyhow;
use rcgen::{ExtendedKeyUsagePurpose, Issuer, KeyPair, PKCS_ED25519};
use ring::hkdf::{HKDF_SHA256, Salt};

use super::certificate::{self, Credentials, new_key, to_pem};

/// What precedes an Ed25519 seed in PKCS #8: see RFC 8410, section 7. ring makes no other key from given bytes.
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
const AUTHORITY_NAME: &str = "flyball-front-proxy-ca";
/// Its key is never written down, so it need not expire while the process runs.
const CLIENT_LIFETIME: Duration = Duration::from_hours(100 * 365 * 24);

pub struct FrontProxy {
    /// The same text wherever and whenever it is made.
    pub root_pem: String,
    pub client: Credentials,
}

impl FrontProxy {
    pub const CLIENT_NAME: &str = "front-proxy-client";

    pub fn derive(token_key: &[u8]) -> anyhow::Result<Self> {
        let (secret, mut seed) =
            (Salt::new(HKDF_SHA256, AUTHORITY_NAME.as_bytes()).extract(token_key), [0; 32]);
        let derived = secret.expand(&[], HKDF_SHA256).and_then(|bytes| bytes.fill(&mut seed));
        derived.map_err(|_| anyhow!("cannot derive the front proxy's key"))?;
        let key = KeyPair::from_pkcs8_der_and_sign_algo(
            &[&PKCS8_PREFIX[..], &seed].concat().into(),
            &PKCS_ED25519,
        )?;
        let root = certificate::authority(AUTHORITY_NAME, key)?;

        let (root_pem, issuer) =
            (to_pem(&root.certificate), Issuer::from_ca_cert_der(&root.certificate, root.key)?);
        let (params, key) =
            (certificate::params(Self::CLIENT_NAME, Vec::new(), CLIENT_LIFETIME)?, new_key()?);
        let certificate = certificate::new_leaf(&issuer, params, &key, ExtendedKeyUsagePurpose::ClientAuth)?;
        Ok(Self { root_pem, client: Credentials { certificate, key } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_with_one_token_key_have_one_authority() {
        let [first, second, other] = [b"a", b"a", b"b"].map(|key| FrontProxy::derive(key).unwrap().root_pem);
        assert!(first == second && first != other);
    }
}
