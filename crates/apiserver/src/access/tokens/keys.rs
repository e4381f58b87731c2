//! The two keys that sign ServiceAccount tokens.
//!
//! ES256 is quick, and serves for the tokens that only this server reads. Those for other audiences use RS256, the one
//! algorithm that OpenID Connect lets a verifier count on. Its key takes a while to [derive](rsa), so that happens
//! on another thread, and only once something needs it.

mod rsa;

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use flyball_api::ApiError;
use futures::future::{BoxFuture, FutureExt, Shared};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use rcgen::KeyPair;
use ring::digest::{SHA256, digest};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

pub struct Keys {
    elliptic: Key,
    /// Holds nothing if the server stopped before it was derived.
    rsa: Shared<BoxFuture<'static, Option<Arc<Key>>>>,
}

struct Key {
    header: Header,
    signing: EncodingKey,
    verifying: DecodingKey,
    validation: Validation,
    /// The public half, as a JSON Web Key.
    published: Value,
}

impl Keys {
    pub fn new(key: &KeyPair) -> Self {
        let secret = key.serialize_der();
        let rsa = async { tokio::task::spawn_blocking(move || Arc::new(Key::rsa(&secret))).await.ok() };
        Self { elliptic: Key::elliptic(key), rsa: rsa.boxed().shared() }
    }

    /// RS256 can be used only after this.
    pub async fn derive_rsa(&self) {
        self.rsa.clone().await;
    }

    /// Whether checking `token` has to wait for [`Keys::derive_rsa`].
    pub fn lack_key_of(&self, token: &str) -> bool {
        self.rsa.peek().is_none()
            && jsonwebtoken::decode_header(token).is_ok_and(|header| header.alg == Algorithm::RS256)
    }

    pub fn sign(&self, algorithm: Algorithm, claims: &impl Serialize) -> Result<String, ApiError> {
        let key = self.get(algorithm).ok_or_else(|| ApiError::internal("the signing key is not ready"))?;
        jsonwebtoken::encode(&key.header, claims, &key.signing).map_err(ApiError::internal)
    }

    /// The claims of a token that one of the keys has signed. None of them is checked.
    pub fn open<T: DeserializeOwned>(&self, token: &str) -> Option<T> {
        let key = self.get(jsonwebtoken::decode_header(token).ok()?.alg)?;
        Some(jsonwebtoken::decode(token, &key.verifying, &key.validation).ok()?.claims)
    }

    /// A JSON Web Key Set.
    pub async fn publish(&self) -> Value {
        self.derive_rsa().await;
        json!({"keys": self.all().map(|key| &key.published).collect::<Vec<_>>()})
    }

    fn get(&self, algorithm: Algorithm) -> Option<&Key> {
        self.all().find(|key| key.header.alg == algorithm)
    }

    fn all(&self) -> impl Iterator<Item = &Key> {
        [&self.elliptic].into_iter().chain(self.rsa.peek().and_then(Option::as_deref))
    }
}

impl Key {
    fn elliptic(key: &KeyPair) -> Self {
        // An uncompressed point: a tag, and two coordinates of equal length.
        let point = key.public_key_raw();
        let (x, y) = point[1..].split_at(point.len() / 2);
        Self::new(
            Algorithm::ES256,
            EncodingKey::from_ec_der(key.serialized_der()),
            DecodingKey::from_ec_der(point),
            json!({"crv": "P-256", "kty": "EC", "x": BASE64.encode(x), "y": BASE64.encode(y)}),
        )
    }

    fn rsa(secret: &[u8]) -> Self {
        let rsa::KeyPair { modulus, exponent, private_der } = rsa::derive(secret);
        Self::new(
            Algorithm::RS256,
            EncodingKey::from_rsa_der(&private_der),
            DecodingKey::from_rsa_raw_components(&modulus, &exponent),
            json!({"e": BASE64.encode(exponent), "kty": "RSA", "n": BASE64.encode(modulus)}),
        )
    }

    /// The key's id is the thumbprint of RFC 7638, for which `published` has its members in order.
    fn new(algorithm: Algorithm, signing: EncodingKey, verifying: DecodingKey, mut published: Value) -> Self {
        let id = BASE64.encode(digest(&SHA256, published.to_string().as_bytes()));
        published["kid"] = json!(id);
        published["alg"] = json!(algorithm);
        published["use"] = json!("sig");
        let header = Header { kid: Some(id), ..Header::new(algorithm) };
        Self { header, signing, verifying, validation: signature_only(algorithm), published }
    }
}

/// The library would judge times by its own clock, so it gets to check no claim.
pub fn signature_only(algorithm: Algorithm) -> Validation {
    let mut validation = Validation::new(algorithm);
    (validation.validate_exp, validation.validate_aud) = (false, false);
    validation.required_spec_claims.clear();
    validation
}
