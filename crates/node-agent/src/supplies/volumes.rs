//! Makes a pod's volumes ready on the node, and keeps those that it fills current.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    hash::{BuildHasher, RandomState},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use flyball_api::{SmolStr, names};
use flyball_client::Backoff;
use jiff::Timestamp;
use tokio::time::timeout;
use tracing::debug;

use super::{
    Supplies,
    payload::Payload,
    projection::{Projector, Tokens},
    storage,
};
use crate::{
    files::blocking,
    plan::after,
    pod::{API_ACCESS_PREFIX, Pod, Projection, Volume, VolumeSource},
};

const RETRY: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// The longest that a pod waits for credentials that it did not ask for.
const API_ACCESS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Keeper<'a> {
    supplies: &'a Supplies,
    tokens: Tokens,
    hasher: RandomState,
    /// A hash of what each filled volume holds.
    written: HashMap<SmolStr, u64>,
    failures: u32,
}

impl<'a> Keeper<'a> {
    pub fn new(supplies: &'a Supplies) -> Self {
        Self {
            supplies,
            tokens: Tokens::default(),
            hasher: RandomState::new(),
            written: HashMap::new(),
            failures: 0,
        }
    }

    /// Gives the first failure that the pod must wait for, and when to refresh again at the latest.
    pub async fn refresh(&mut self, pod: &Pod) -> (anyhow::Result<()>, Option<Timestamp>) {
        let mounted: BTreeSet<_> = pod
            .containers()
            .flat_map(|container| &container.volume_mounts)
            .map(|mount| &mount.name)
            .collect();
        let (mut result, mut is_complete) = (Ok(()), true);
        for volume in pod.spec.volumes.iter().filter(|volume| mounted.contains(&volume.name)) {
            let Err(error) = self.prepare(pod, volume).await else { continue };
            is_complete = false;
            if is_automatic(volume) && self.supplies.places.lock().contains_key(&volume.name) {
                debug!(pod = %pod.metadata.key(), error = format!("{error:#}"), "the API credentials are incomplete");
            } else {
                result = result.and(Err(error.context(format!("cannot mount volume {:?}", volume.name))));
            }
        }
        self.failures = if is_complete { 0 } else { self.failures.saturating_add(1) };
        let now = self.supplies.context.clock.now();
        let retry_at = (!is_complete).then(|| after(now, RETRY.after(self.failures)));
        (result, retry_at.into_iter().chain(self.tokens.next_renewal(now)).min())
    }

    async fn prepare(&mut self, pod: &Pod, volume: &Volume) -> anyhow::Result<()> {
        let (supplies, name) = (self.supplies, &volume.name);
        names::dns_label(name).map_err(|problem| anyhow!(problem))?;
        let source = volume.source.as_ref().context("its type needs real containers: use --runtime cri")?;
        let own = supplies.folder.join(name);
        let place = match source.clone() {
            VolumeSource::ConfigMap(files) => {
                return self.fill(pod, volume, &[Projection::ConfigMap(files)], None).await;
            }
            VolumeSource::Secret(files) => {
                return self.fill(pod, volume, &[Projection::Secret(files)], None).await;
            }
            VolumeSource::DownwardApi(files) => {
                return self.fill(pod, volume, &[Projection::DownwardApi(files)], None).await;
            }
            VolumeSource::Projected { sources, default_mode } => {
                return self.fill(pod, volume, &sources, default_mode).await;
            }
            _ if supplies.places.lock().contains_key(name) => return Ok(()),
            VolumeSource::EmptyDir {} => blocking(move || fs::create_dir_all(&own).map(|()| own)).await?,
            VolumeSource::HostPath(path) => storage::host_path(path).await?,
            VolumeSource::PersistentVolumeClaim { claim_name } => {
                supplies.claimed(pod, claim_name, false).await?
            }
            VolumeSource::Ephemeral {} => {
                supplies.claimed(pod, format!("{}-{name}", pod.metadata.name).into(), true).await?
            }
        };
        self.place(name, place);
        Ok(())
    }

    /// A volume is filled whole or left as it was, except that the automatic one takes what there is.
    async fn fill(
        &mut self,
        pod: &Pod,
        volume: &Volume,
        sources: &[Projection],
        mode: Option<u32>,
    ) -> anyhow::Result<()> {
        let mut projector =
            Projector { supplies: self.supplies, pod, tokens: &mut self.tokens, payload: Payload::default() };
        let mut gathered = Ok(());
        for source in sources {
            if is_automatic(volume) {
                let added = timeout(API_ACCESS_PATIENCE, projector.add(source, mode)).await;
                gathered = gathered.and(added.unwrap_or_else(|late| bail!(late)));
            } else {
                projector.add(source, mode).await?;
            }
        }
        let (payload, folder) = (projector.payload, self.supplies.folder.join(&volume.name));
        let hash = self.hasher.hash_one(&payload);
        if self.written.get(&volume.name) != Some(&hash) {
            let place = blocking(move || payload.write(&folder).map(|()| folder)).await?;
            self.written.insert(volume.name.clone(), hash);
            self.place(&volume.name, place);
        }
        gathered
    }

    fn place(&self, volume: &SmolStr, place: PathBuf) {
        self.supplies.places.lock().insert(volume.clone(), place);
    }
}

fn is_automatic(volume: &Volume) -> bool {
    volume.name.starts_with(API_ACCESS_PREFIX)
}
