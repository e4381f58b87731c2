//! Gathers the files of ConfigMap, Secret, downward API and projected volumes.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, bail};
use flyball_api::{
    Kind, SmolStr,
    kinds::{ConfigMap, Secret, ServiceAccount},
    proto::Target,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Supplies, payload::Payload, sources::describe};
use crate::{
    plan::after,
    pod::{FieldFiles, KeyFiles, Pod, Projection, TokenFile},
};

const LONGEST_TOKEN_USE: Duration = Duration::from_secs(24 * 3600);
const SHORTEST_TOKEN_USE: Duration = Duration::from_secs(60);

/// A ConfigMap or a Secret.
pub trait Keyed: Kind {
    fn value(&self, key: &str) -> Option<&[u8]>;
    fn variables(&self) -> impl Iterator<Item = (&String, &[u8])>;

    fn files(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.variables()
    }
}

impl Keyed for ConfigMap {
    fn value(&self, key: &str) -> Option<&[u8]> {
        self.data.get(key).map(String::as_bytes).or_else(|| Some(&self.binary_data.get(key)?.0))
    }

    fn variables(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.data.iter().map(|(key, text)| (key, text.as_bytes()))
    }

    fn files(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.variables().chain(self.binary_data.iter().map(|(key, bytes)| (key, &*bytes.0)))
    }
}

impl Keyed for Secret {
    fn value(&self, key: &str) -> Option<&[u8]> {
        Some(&self.data.get(key)?.0)
    }

    fn variables(&self) -> impl Iterator<Item = (&String, &[u8])> {
        self.data.iter().map(|(key, bytes)| (key, &*bytes.0))
    }
}

struct Token {
    text: String,
    renew_at: Timestamp,
}

/// The tokens of one pod, by audience and lifetime.
#[derive(Default)]
pub struct Tokens(HashMap<(Option<SmolStr>, Option<i64>), Token>);

impl Tokens {
    /// One that is overdue has failed, and is left to the retries.
    pub fn next_renewal(&self, now: Timestamp) -> Option<Timestamp> {
        self.0.values().map(|token| token.renew_at).filter(|renew_at| *renew_at > now).min()
    }
}

pub struct Projector<'a> {
    pub supplies: &'a Supplies,
    pub pod: &'a Pod,
    pub tokens: &'a mut Tokens,
    pub payload: Payload,
}

impl Projector<'_> {
    pub async fn add(&mut self, projection: &Projection, mode: Option<u32>) -> anyhow::Result<()> {
        match projection {
            Projection::ConfigMap(files) => {
                self.add_keys::<ConfigMap>(files, files.default_mode.or(mode)).await
            }
            Projection::Secret(files) => self.add_keys::<Secret>(files, files.default_mode.or(mode)).await,
            Projection::DownwardApi(files) => self.add_fields(files, files.default_mode.or(mode)),
            Projection::ServiceAccountToken(file) => self.add_token(file, mode).await,
            Projection::Unknown {} => bail!("it projects a kind of source that this node does not know"),
        }
    }

    async fn add_keys<K: Keyed>(&mut self, files: &KeyFiles, mode: Option<u32>) -> anyhow::Result<()> {
        let source = self.pod.metadata.key().sibling(files.name.clone());
        let Some(object) = self.supplies.reader.find::<K>(source.clone(), files.optional).await? else {
            return Ok(());
        };
        if files.items.is_empty() {
            object.files().try_for_each(|(key, content)| self.payload.add(key, content, mode))?;
        }
        for item in &files.items {
            match object.value(&item.key) {
                Some(content) => self.payload.add(&item.path, content, item.mode.or(mode))?,
                None if files.optional => {}
                None => bail!("{} has no key {:?}", describe::<K>(&source), item.key),
            }
        }
        Ok(())
    }

    fn add_fields(&mut self, files: &FieldFiles, mode: Option<u32>) -> anyhow::Result<()> {
        let facts = self.supplies.facts(self.pod);
        for item in &files.items {
            let content = match (&item.field_ref, &item.resource_field_ref) {
                (Some(field), _) => facts.field(field)?,
                (_, Some(resource)) => facts.resource(resource, None)?,
                _ => bail!("the file {:?} names no field", item.path),
            };
            self.payload.add(&item.path, content, item.mode.or(mode))?;
        }
        Ok(())
    }

    /// When a renewal fails, the old token is still added.
    async fn add_token(&mut self, file: &TokenFile, mode: Option<u32>) -> anyhow::Result<()> {
        let (id, now) = ((file.audience.clone(), file.expiration_seconds), self.supplies.context.clock.now());
        let mut renewed = Ok(());
        if self.tokens.0.get(&id).is_none_or(|token| token.renew_at <= now) {
            renewed = self
                .request_token(file, now)
                .await
                .map(|token| drop(self.tokens.0.insert(id.clone(), token)));
        }
        if let Some(token) = self.tokens.0.get(&id) {
            self.payload.add(&file.path, &*token.text, mode)?;
        }
        renewed.context("cannot get a token")
    }

    async fn request_token(&self, file: &TokenFile, now: Timestamp) -> anyhow::Result<Token> {
        let meta = &self.pod.metadata;
        let account = meta.key().sibling(self.pod.spec.service_account_name.clone());
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
            "audiences": file.audience.as_slice(),
            "expirationSeconds": file.expiration_seconds,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid},
        }});
        let target = Target::new(ServiceAccount::resource(), &account).subresource("token");
        let answer = self.supplies.context.create(target, &request).await?.object.unwrap_or_default();
        let status = &serde_json::from_str::<Value>(&answer.json)?["status"];
        let expiry: Timestamp = status["expirationTimestamp"].as_str().unwrap_or_default().parse()?;
        let lifetime: Duration = expiry.duration_since(now).try_into().unwrap_or_default();
        let renew_at = after(now, (lifetime / 5 * 4).clamp(SHORTEST_TOKEN_USE, LONGEST_TOKEN_USE));
        Ok(Token { text: status["token"].as_str().context("the answer holds none")?.into(), renew_at })
    }
}
