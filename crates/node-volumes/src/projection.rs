//! Gathers the files of ConfigMap, Secret, downward API and projected volumes.

use anyhow::bail;
use flyball_api::kinds::{ConfigMap, Secret};
use flyball_node::{
    objects::{KeyValues, describe},
    pod::{FieldFiles, KeyFiles, Pod, Projection, TokenFile},
};

use crate::{PodVolumes, payload::Payload, tokens::Tokens};

pub struct Projector<'a> {
    pub volumes: &'a PodVolumes,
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

    async fn add_keys<K: KeyValues>(&mut self, files: &KeyFiles, mode: Option<u32>) -> anyhow::Result<()> {
        let source = self.pod.metadata.key().sibling(files.name.clone());
        let Some(object) = self.volumes.objects.find::<K>(source.clone(), files.optional).await? else {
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
        let downward_api = self.volumes.downward_api(self.pod);
        for item in &files.items {
            let content = match (&item.field_ref, &item.resource_field_ref) {
                (Some(field), _) => downward_api.field(field)?,
                (_, Some(resource)) => downward_api.resource(resource, None)?,
                _ => bail!("the file {:?} names no field", item.path),
            };
            self.payload.add(&item.path, content, item.mode.or(mode))?;
        }
        Ok(())
    }

    /// When a renewal fails, the old token is still added.
    async fn add_token(&mut self, file: &TokenFile, mode: Option<u32>) -> anyhow::Result<()> {
        let spec = (file.audience.clone(), file.expiration_seconds);
        let renewed = self.tokens.current(&self.volumes.manager.client, self.pod, &spec).await.map(drop);
        if let Some(token) = self.tokens.latest(&spec) {
            self.payload.add(&file.path, &*token.text, mode)?;
        }
        renewed
    }
}
