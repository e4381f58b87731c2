//! Makes a pod's volumes ready on the node, and keeps the projected ones current. Here "projected" also covers
//! `configMap`, `secret` and `downwardAPI` volumes.
//!
//! ```text
//! NAME/                    a volume of the pod's own
//! .parts/CONTAINER/NUMBER  the subPath that a mount asks for, or a copy of it
//! .views/CONTAINER/NUMBER  a projected volume, for a mount that has others inside it
//! .shared/NAME             says that the volume has been given to the pod's fsGroup
//! ```

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use flyball_api::{SmolStr, names};
use flyball_client::Backoff;
use flyball_files::{self as files, blocking};
use flyball_node::pod::{API_ACCESS_PREFIX, EmptyDir, Pod, Projection, Volume, VolumeSource};
use tokio::time::{Instant, timeout};
use tracing::debug;

use crate::{
    PodVolumes, VolumeEvent, csi::NotReady, nesting::View, payload::Payload, projection::Projector, storage,
    tokens::Tokens,
};

pub const RETRY: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// How long a container's restart waits for each part of the API credentials, if the pod has earlier ones.
const API_ACCESS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a pod waits for a driver, an attachment or its API credentials before its user is told.
const WARNING_DELAY: Duration = Duration::from_secs(5);

/// A volume that has been prepared on the node.
#[derive(Clone, Default)]
pub struct ReadyVolume {
    pub path: PathBuf,
    /// Read-only even for a mount that does not ask for it.
    pub read_only: bool,
    pub is_device: bool,
    /// The agent writes its files.
    pub is_projected: bool,
    /// When its driver wants to publish it again.
    pub renew_at: Option<Instant>,
    /// For a path that holds persistent data: the error's message if the path is missing.
    pub missing_message: Option<String>,
}

impl ReadyVolume {
    /// Comes before each start of a container, since the runtime would make an empty folder of a missing path.
    pub async fn require_exists(&self) -> anyhow::Result<()> {
        let Some(message) = &self.missing_message else { return Ok(()) };
        let path = self.path.clone();
        ensure!(blocking(move || path.try_exists()).await?, "{message}");
        Ok(())
    }

    fn is_current(&self, now: Instant) -> bool {
        self.renew_at.is_none_or(|at| now < at)
    }
}

impl From<PathBuf> for ReadyVolume {
    fn from(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }
}

pub struct Refresher<'a> {
    volumes: &'a PodVolumes,
    since: Instant,
    tokens: Tokens,
    hasher: RandomState,
    /// A hash of what each projected volume holds.
    written: HashMap<SmolStr, u64>,
    views: Vec<View>,
    failures: u32,
}

impl<'a> Refresher<'a> {
    pub fn new(volumes: &'a PodVolumes) -> Self {
        Self {
            volumes,
            since: Instant::now(),
            tokens: Tokens::default(),
            hasher: RandomState::new(),
            written: HashMap::new(),
            views: Vec::new(),
            failures: 0,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.failures == 0
    }

    pub fn expire_tokens(&mut self) {
        self.tokens.expire(Instant::now());
    }

    /// Returns what the pod's worker should be told, and when to refresh again at the latest.
    pub async fn refresh(&mut self, pod: &Pod) -> (Option<VolumeEvent>, Option<Instant>) {
        let mounts = pod.containers().flat_map(|container| &container.volume_mounts).map(|it| &it.name);
        let devices = pod.containers().flat_map(|container| &container.volume_devices).map(|it| &it.name);
        let used: BTreeSet<_> = mounts.chain(devices).collect();
        if self.volumes.isolates() {
            self.views = View::all(pod);
        }
        let began = Instant::now();
        let (mut result, mut is_complete, mut is_expected) = (Ok(()), true, true);
        for volume in pod.spec.volumes.iter().filter(|volume| used.contains(&volume.name)) {
            let Err(error) = Box::pin(self.prepare(pod, volume)).await else { continue };
            is_complete = false;
            if is_api_access(volume) && self.volumes.ready.lock().contains_key(&volume.name) {
                debug!(pod = %pod.metadata.key(), error = format!("{error:#}"), "the API credentials are incomplete");
            } else {
                // A new namespace gets its ServiceAccount and its root certificate a moment later.
                is_expected &= is_api_access(volume) || error.is::<NotReady>();
                result = result.and(Err(error.context(format!("cannot mount volume {:?}", volume.name))));
            }
        }
        self.failures = if is_complete { 0 } else { self.failures.saturating_add(1) };
        let now = Instant::now();
        let news = match result {
            Ok(()) => Some(VolumeEvent::Mounted),
            Err(_) if is_expected && now < self.since + WARNING_DELAY => None,
            Err(error) => Some(VolumeEvent::MountFailed(format!("{error:#}"))),
        };
        let retry_at = (!is_complete).then(|| now + RETRY.after(self.failures));
        // A renewal that fell due during this pass may have been missed, and needs another pass.

        let republish_at =
            self.volumes.ready.lock().values().filter_map(|it| it.renew_at).filter(|at| *at > began).min();
        (news, [retry_at, republish_at, self.tokens.next_renewal(began)].into_iter().flatten().min())
    }

    async fn prepare(&mut self, pod: &Pod, volume: &Volume) -> anyhow::Result<()> {
        let (volumes, name, now) = (self.volumes, &volume.name, Instant::now());
        names::dns_label(name).map_err(|problem| anyhow!(problem))?;
        let source =
            volume.source.as_ref().context("Flyball has no plugin for its type: use a CSI driver")?;
        let is_current = volumes.ready.lock().get(name).is_some_and(|it| it.is_current(now));
        let ready = match source.clone() {
            VolumeSource::ConfigMap(files) => {
                return self.project(pod, volume, &[Projection::ConfigMap(files)], None).await;
            }
            VolumeSource::Secret(files) => {
                return self.project(pod, volume, &[Projection::Secret(files)], None).await;
            }
            VolumeSource::DownwardApi(files) => {
                return self.project(pod, volume, &[Projection::DownwardApi(files)], None).await;
            }
            VolumeSource::Projected { sources, default_mode } => {
                return self.project(pod, volume, &sources, default_mode).await;
            }
            _ if is_current => return Ok(()),
            VolumeSource::EmptyDir(folder) => self.empty_dir(pod, name, folder).await?,
            VolumeSource::HostPath(path) => storage::host_path(path).await?.into(),
            VolumeSource::Csi(source) => volumes.publish_inline(pod, name, *source, &mut self.tokens).await?,
            VolumeSource::PersistentVolumeClaim { claim_name, read_only } => {
                let volume = volumes.bound_volume(pod, claim_name, false).await?;
                volumes.persistent(pod, name, &volume, read_only, &mut self.tokens).await?
            }
            VolumeSource::Ephemeral {} => {
                let volume =
                    volumes.bound_volume(pod, format!("{}-{name}", pod.metadata.name).into(), true).await?;
                volumes.persistent(pod, name, &volume, false, &mut self.tokens).await?
            }
        };
        volumes.ready.lock().insert(name.clone(), ready);
        Ok(())
    }

    async fn empty_dir(&self, pod: &Pod, name: &SmolStr, asked: EmptyDir) -> anyhow::Result<ReadyVolume> {
        let (path, isolates) = (self.volumes.folder.join(name), self.volumes.isolates());
        let max_bytes = match asked.medium.as_str() {
            "" => None,
            "Memory" => Some(self.memory_limit(pod).min(asked.limit().unwrap_or(u64::MAX))),
            medium => bail!("the medium {medium:?} is not supported"),
        };
        let make = move || {
            match max_bytes {
                Some(max_bytes) if isolates => files::ensure_tmpfs(&path, 0o1777, max_bytes)?,
                _ => files::make_world_writable(&path)?,
            }
            Ok(path)
        };
        let ready = blocking(make).await?.into();
        self.volumes.apply_fs_group(pod, name, &ready).await?;
        Ok(ready)
    }

    /// A volume is written whole or left as it was. The exception is the volume of API credentials: once it has
    /// been written, whichever parts can be renewed are.
    async fn project(
        &mut self,
        pod: &Pod,
        volume: &Volume,
        sources: &[Projection],
        mode: Option<u32>,
    ) -> anyhow::Result<()> {
        let payload = Payload::for_group(self.volumes.fs_group(pod));
        let mut projector = Projector { volumes: self.volumes, pod, tokens: &mut self.tokens, payload };
        let folder = self.volumes.folder.join(&volume.name);
        let may_be_partial = is_api_access(volume) && Payload::is_written(&folder);
        let mut gathered = anyhow::Ok(());
        for source in sources {
            if may_be_partial {
                let added = timeout(API_ACCESS_TIMEOUT, projector.add(source, mode)).await;
                gathered = gathered.and(added.unwrap_or_else(|late| bail!(late)));
            } else {
                projector.add(source, mode).await?;
            }
        }
        let mut payload = projector.payload;
        let plain =
            View { volume: volume.name.clone(), name: volume.name.clone(), mount_points: BTreeSet::new() };
        let views = self.views.iter().filter(|view| view.volume == volume.name).cloned();
        // The plain one is last, since it shows that the volume has been written.
        let views: Vec<_> = views.chain([plain]).collect();
        let hash = self.hasher.hash_one((&payload, &views));
        if self.written.get(&volume.name) != Some(&hash) {
            let in_memory = self.volumes.isolates().then(|| self.volumes.node_memory());
            let (root, payload_lock) = (self.volumes.folder.clone(), self.volumes.payload_lock.clone());
            let is_partial = gathered.is_err();
            let write = move || {
                let _lock = payload_lock.lock();
                if is_partial {
                    // A new agent must not take a running container's token away.
                    payload.inherit(&folder)?;
                }
                let write_view = |View { name, mount_points, .. }| {
                    let folder = root.join(&name);
                    in_memory.map_or(Ok(()), |max_bytes| files::ensure_tmpfs(&folder, 0o1777, max_bytes))?;
                    payload.write(&folder, &mount_points)?;
                    // The agent writes here by path, which is safe only where no container can.
                    Ok((name, ReadyVolume { read_only: true, is_projected: true, ..folder.into() }))
                };
                views.into_iter().map(write_view).collect()
            };
            let ready: Vec<_> = blocking(write).await?;
            self.written.insert(volume.name.clone(), hash);
            self.volumes.ready.lock().extend(ready);
        }
        gathered
    }

    /// The pod's limit if it has one, and at most the node's memory.
    fn memory_limit(&self, pod: &Pod) -> u64 {
        let limit =
            u64::try_from(pod.resources().limits.amount("memory").units()).ok().filter(|bytes| *bytes > 0);
        self.volumes.node_memory().min(limit.unwrap_or(u64::MAX))
    }
}

fn is_api_access(volume: &Volume) -> bool {
    volume.name.starts_with(API_ACCESS_PREFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_republished_on_time() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let ready = ReadyVolume { renew_at: Some(at(60)), ..ReadyVolume::default() };
        for (second, is_current) in [(0, true), (59, true), (60, false)] {
            assert_eq!(ready.is_current(at(second)), is_current, "{second}");
            assert!(ReadyVolume::default().is_current(at(second)));
        }
    }
}
