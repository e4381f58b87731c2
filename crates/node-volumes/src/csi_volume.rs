//! Turns a CSI volume of a pod into a request for its driver, as the driver's CSIDriver asks.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail, ensure};
use flyball_api::{
    Meta, ObjectKey, SmolStr,
    csi::{VolumeId, fingerprint},
    kinds::{CsiDriver, PersistentVolume, Secret},
};
use flyball_node::{objects::describe, pod::Pod};
use k8s_openapi::{
    ByteString,
    api::core::v1::{CSIPersistentVolumeSource, CSIVolumeSource, SecretReference},
};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    PodVolumes,
    csi::{AccessKind, CallParameters, PublishRequest},
    refresh::ReadyVolume,
    tokens::Tokens,
};

const REPUBLISH_PERIOD: Duration = Duration::from_secs(60);

pub struct CsiVolume<'a> {
    pub pod: &'a Pod,
    /// The name of the pod's volume.
    pub name: &'a SmolStr,
    pub volume: &'a PersistentVolume,
    pub source: &'a CSIPersistentVolumeSource,
    pub read_only: bool,
    pub is_inline: bool,
}

impl PodVolumes {
    /// A volume that the pod itself describes, and that goes with it.
    pub(super) async fn publish_inline(
        &self,
        pod: &Pod,
        name: &SmolStr,
        asked: CSIVolumeSource,
        tokens: &mut Tokens,
    ) -> anyhow::Result<ReadyVolume> {
        let namespace = Some(pod.metadata.namespace.to_string());
        let source = CSIPersistentVolumeSource {
            driver: asked.driver,
            volume_handle: format!("csi-{}", fingerprint(&format!("{}{name}", pod.metadata.uid))),
            fs_type: asked.fs_type,
            volume_attributes: asked.volume_attributes,
            node_publish_secret_ref: asked
                .node_publish_secret_ref
                .map(|it| SecretReference { namespace, name: Some(it.name) }),
            ..CSIPersistentVolumeSource::default()
        };
        let mut volume = PersistentVolume {
            metadata: Meta::named(&ObjectKey::cluster_wide(name.clone())),
            ..Default::default()
        };
        volume.spec.access_modes = Some(vec!["ReadWriteOnce".into()]);
        let read_only = asked.read_only == Some(true);
        self.publish(
            CsiVolume { pod, name, volume: &volume, source: &source, read_only, is_inline: true },
            tokens,
        )
        .await
    }

    pub(super) async fn publish(
        &self,
        csi_volume: CsiVolume<'_>,
        tokens: &mut Tokens,
    ) -> anyhow::Result<ReadyVolume> {
        let (client, CsiVolume { pod, source, .. }) = (&self.manager.client, &csi_volume);
        let csi = self.manager.csi.as_ref().context("a CSI volume needs --runtime cri, or --kubelet-dir")?;
        let driver: Option<CsiDriver> = client.api.find(&ObjectKey::cluster_wide(&source.driver)).await?;
        let driver = driver.unwrap_or_default();
        let mut request = csi_volume.request(&driver, self.fs_group(pod))?;
        request.stage.secrets = self.secrets(&source.node_stage_secret_ref).await?;
        request.publish.secrets = self.secrets(&source.node_publish_secret_ref).await?;

        let mut by_audience = BTreeMap::new();
        for asked in driver.spec.token_requests.iter().flatten() {
            let audience =
                Some(asked.audience.as_str().into()).filter(|audience: &SmolStr| !audience.is_empty());
            let token = tokens.current(client, pod, &(audience, asked.expiration_seconds)).await?;
            by_audience
                .insert(&asked.audience, json!({"token": token.text, "expirationTimestamp": token.expiry}));
        }
        if !by_audience.is_empty() {
            request
                .publish
                .attributes
                .insert(attribute("serviceAccount.tokens"), json!(by_audience).to_string());
        }

        let published = csi.publish(&client.api, &request).await?;
        let republishes = driver.spec.requires_republish == Some(true);
        let ready = ReadyVolume {
            read_only: request.read_only,
            is_device: matches!(request.access, AccessKind::Block),
            renew_at: republishes.then(|| Instant::now() + REPUBLISH_PERIOD),
            ..published.path.into()
        };
        if !published.has_group && csi_volume.takes_fs_group(&driver) {
            self.apply_fs_group(pod, csi_volume.name, &ready).await?;
        }
        Ok(ready)
    }

    async fn secrets(&self, reference: &Option<SecretReference>) -> anyhow::Result<BTreeMap<String, String>> {
        let Some(SecretReference { namespace, name }) = reference.clone() else { return Ok(BTreeMap::new()) };
        let key = ObjectKey::new(namespace.unwrap_or_default(), name.unwrap_or_default());
        let secret: Option<Secret> = self.manager.client.api.find(&key).await?;
        let secret = secret.with_context(|| format!("{} not found", describe::<Secret>(&key)))?;
        let text = |(name, bytes): (String, ByteString)| match String::from_utf8(bytes.0) {
            Ok(text) => Ok((name, text)),
            Err(_) => bail!("the key {name:?} of {} is not UTF-8, as CSI requires", describe::<Secret>(&key)),
        };
        secret.data.into_iter().map(text).collect()
    }
}

impl CsiVolume<'_> {
    /// Without its secrets and tokens.
    fn request(&self, driver: &CsiDriver, group: Option<u32>) -> anyhow::Result<PublishRequest> {
        let Self { pod, volume, source, is_inline, .. } = *self;
        let mode = if is_inline { "Ephemeral" } else { "Persistent" };
        let is_served = driver
            .spec
            .volume_lifecycle_modes
            .as_ref()
            .map_or(!is_inline, |modes| modes.iter().any(|it| it == mode));
        ensure!(is_served, "no CSIDriver {:?} lists {mode} among its volumeLifecycleModes", source.driver);

        let attributes = source.volume_attributes.clone().unwrap_or_default();
        let pod_info = [
            ("pod.name", pod.metadata.name.as_str()),
            ("pod.namespace", &pod.metadata.namespace),
            ("pod.uid", pod.metadata.uid.as_str()),
            ("serviceAccount.name", &pod.spec.service_account_name),
            ("ephemeral", if is_inline { "true" } else { "false" }),
        ];
        let pod_info = pod_info.into_iter().filter(|_| driver.spec.pod_info_on_mount == Some(true));
        let with_pod_info =
            attributes.clone().into_iter().chain(pod_info.map(|(key, value)| (attribute(key), value.into())));
        let access = match volume.spec.volume_mode.as_deref() {
            Some("Block") => AccessKind::Block,
            _ => AccessKind::Files {
                fs_type: source.fs_type.clone().unwrap_or_default(),
                options: volume.spec.mount_options.clone().unwrap_or_default(),
                group,
            },
        };
        Ok(PublishRequest {
            pod: pod.metadata.uid.clone(),
            name: volume.metadata.name.clone(),
            volume: VolumeId {
                driver: source.driver.as_str().into(),
                handle: source.volume_handle.as_str().into(),
            },
            is_inline,
            is_attached: driver.attaches() && !is_inline,
            access,
            access_mode: volume.spec.access_modes.iter().flatten().next().cloned().unwrap_or_default(),
            read_only: self.read_only || source.read_only == Some(true),
            publish: CallParameters { attributes: with_pod_info.collect(), secrets: BTreeMap::new() },
            stage: CallParameters { attributes, secrets: BTreeMap::new() },
        })
    }

    fn takes_fs_group(&self, driver: &CsiDriver) -> bool {
        match driver.spec.fs_group_policy.as_deref() {
            Some("File") => true,
            Some("None") => false,
            _ => {
                let mut modes = self.volume.spec.access_modes.iter().flatten();
                self.source.fs_type.as_ref().is_some_and(|it| !it.is_empty())
                    && modes.any(|it| it.starts_with("ReadWriteOnce"))
            }
        }
    }
}

fn attribute(name: &str) -> String {
    format!("csi.storage.k8s.io/{name}")
}

#[cfg(test)]
mod tests {
    use flyball_api::Kind;
    use serde_json::Value;

    use super::*;

    fn decide(driver: Value, access: &str, is_inline: bool) -> anyhow::Result<(PublishRequest, bool)> {
        let driver = CsiDriver::decode(&json!({"spec": driver}).to_string())?;
        let spec =
            json!({"accessModes": [access], "csi": {"driver": "d", "volumeHandle": "7", "fsType": "ext4"}});
        let volume = PersistentVolume::decode(&json!({"spec": spec}).to_string())?;
        let (pod, name, source) = (&Pod::default(), &SmolStr::default(), volume.spec.csi.as_ref().unwrap());
        let csi_volume = CsiVolume { pod, name, volume: &volume, source, read_only: false, is_inline };
        Ok((csi_volume.request(&driver, None)?, csi_volume.takes_fs_group(&driver)))
    }

    #[test]
    fn a_csi_driver_says_what_its_volumes_get() {
        let both = json!(["Persistent", "Ephemeral"]);
        // Whether it is attached, how many attributes it is published with, and whether fsGroup applies.
        for (driver, access, is_inline, expected) in [
            (json!({}), "ReadWriteOnce", false, Some((true, 0, true))),
            (json!({}), "ReadWriteMany", false, Some((true, 0, false))),
            (
                json!({"fsGroupPolicy": "File", "attachRequired": false}),
                "ReadWriteMany",
                false,
                Some((false, 0, true)),
            ),
            (
                json!({"fsGroupPolicy": "None", "podInfoOnMount": true}),
                "ReadWriteOnce",
                false,
                Some((true, 5, false)),
            ),
            (json!({"volumeLifecycleModes": both}), "ReadWriteOnce", true, Some((false, 0, true))),
            (json!({"volumeLifecycleModes": ["Ephemeral"]}), "ReadWriteOnce", false, None),
            (json!({}), "ReadWriteOnce", true, None),
        ] {
            let decided = decide(driver.clone(), access, is_inline).ok();
            let found = decided.map(|(request, is_shared)| {
                (request.is_attached, request.publish.attributes.len(), is_shared)
            });
            assert_eq!(found, expected, "{driver} {access}");
        }
    }
}
