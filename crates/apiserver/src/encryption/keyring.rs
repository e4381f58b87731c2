//! The encryption keys, and the form of an encrypted value, which is part of the data folder's format.
//!
//! The key file has a key on each line, 32 bytes in base64. The first encrypts, and any decrypts.
//!
//! ```text
//! "aes1 "   key id (8 bytes)   nonce (12)   AES-256-GCM ciphertext   tag (16)
//! ```
//!
//! The value's name in the store is authenticated with it, so it cannot be moved to another. The nonce is a
//! keyed hash of the name and the value, so a commit's condition on a value still compares equal.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
    rand::SystemRandom,
};

const MARK: &[u8] = b"aes1 ";
const KEY_BYTES: usize = 32;
const ID_BYTES: usize = 8;

pub struct Keyring {
    /// Never empty.
    keys: Vec<SecretKey>,
    file: PathBuf,
}

struct SecretKey {
    /// The mark and the id, with which its values begin.
    label: Vec<u8>,
    cipher: LessSafeKey,
    nonces: hmac::Key,
}

#[derive(Debug, thiserror::Error)]
pub enum DecryptError {
    #[error("the cluster's Secrets are encrypted with a key that {0:?} does not hold; put that key back")]
    UnknownKey(PathBuf),
    #[error("the encrypted value of {0:?} has been altered or damaged")]
    Altered(String),
}

impl Keyring {
    /// The text of a key file with one new key.
    pub fn generate() -> anyhow::Result<String> {
        let key =
            ring::rand::generate(&SystemRandom::new()).map_err(|_| anyhow!("there is no randomness"))?;
        Ok(BASE64_STANDARD.encode::<[u8; KEY_BYTES]>(key.expose()) + "\n")
    }

    /// `file` is where the text comes from, for messages.
    pub fn parse(text: &str, file: &Path) -> anyhow::Result<Self> {
        let lines = (1_usize..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
        let keys = lines.map(|(number, line)| {
            let key = BASE64_STANDARD.decode(line).ok().filter(|key| key.len() == KEY_BYTES);
            key.map(|key| SecretKey::derive(&key)).with_context(|| {
                format!("line {number} of {file:?} should be a key: {KEY_BYTES} bytes in base64")
            })
        });
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        ensure!(!keys.is_empty(), "{file:?} holds no key");
        Ok(Self { keys, file: file.into() })
    }

    pub fn encrypt(&self, name: &str, plain: &[u8]) -> Bytes {
        let SecretKey { label, cipher, nonces } = &self.keys[0];
        let mut hash = hmac::Context::with_key(nonces);
        [&(name.len() as u64).to_be_bytes(), name.as_bytes(), plain]
            .iter()
            .for_each(|part| hash.update(part));
        let nonce = *hash.sign().as_ref().first_chunk::<NONCE_LEN>().expect("a hash is longer than a nonce");

        let mut value = Vec::with_capacity(label.len() + NONCE_LEN + plain.len() + AES_256_GCM.tag_len());
        [label, &nonce[..], plain].iter().for_each(|part| value.extend_from_slice(part));
        let text = &mut value[label.len() + NONCE_LEN..];
        let tag =
            cipher.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), text);
        value.extend_from_slice(tag.expect("only a text of many gigabytes is refused").as_ref());
        value.into()
    }

    pub fn decrypt(&self, name: &str, value: &[u8]) -> Result<Bytes, DecryptError> {
        let altered = || DecryptError::Altered(name.into());
        if !value.starts_with(MARK) {
            return Err(altered());
        }
        let found = self.keys.iter().find_map(|key| Some((key, value.strip_prefix(&key.label[..])?)));
        let (key, rest) = found.ok_or_else(|| DecryptError::UnknownKey(self.file.clone()))?;
        let (nonce, text) = rest.split_first_chunk().ok_or_else(altered)?;
        let mut text = text.to_vec();
        let plain =
            key.cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), &mut text);
        let length = plain.map_err(|_| altered())?.len();
        text.truncate(length);
        Ok(text.into())
    }

    /// Whether `value` is encrypted with the first key.
    pub fn is_current(&self, value: &[u8]) -> bool {
        value.starts_with(&self.keys[0].label)
    }
}

impl SecretKey {
    fn derive(secret: &[u8]) -> Self {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let [id, cipher, nonces] =
            ["id", "cipher", "nonces"].map(|use_| hmac::sign(&secret, use_.as_bytes()));
        let cipher = UnboundKey::new(&AES_256_GCM, cipher.as_ref()).expect("a hash is as long as a key");
        Self {
            label: [MARK, &id.as_ref()[..ID_BYTES]].concat(),
            cipher: LessSafeKey::new(cipher),
            nonces: hmac::Key::new(hmac::HMAC_SHA256, nonces.as_ref()),
        }
    }
}
