//! Makes a pod's volumes ready on the node, and keeps those that it fills current.
//!
//! ```text
//! NAME/                    a volume of the pod's own
//! .parts/CONTAINER/NUMBER  the subPath that a mount asks for, or a copy of it
//! .views/CONTAINER/NUMBER  a filled volume, for a mount that has others inside it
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
use jiff::Timestamp;
use tokio::time::timeout;
use tracing::debug;

use super::{
    News, Supplies, csi::REPUBLISH_PERIOD, nesting::View, payload::Payload, projection::Projector, storage,
    tokens::Tokens,
};
use crate::{
    csi::Awaiting,
    files::{self, blocking},
    plan::after,
    pod::{API_ACCESS_PREFIX, EmptyDir, Pod, Projection, Volume, VolumeSource},
};

pub const RETRY: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// How long a container's restart waits for each part of the API credentials, if the pod has earlier ones.
const API_ACCESS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a pod waits for a driver, an attachment or its API credentials before its user is told.
const QUIET_WAIT: Duration = Duration::from_secs(5);

/// Where on the node a volume is.
#[derive(Clone, Default)]
pub struct Place {
    pub path: PathBuf,
    /// Whatever a mount asks for.
    pub read_only: bool,
    pub is_device: bool,
    /// The agent writes its files.
    pub is_filled: bool,
    /// When its driver wants to publish it again.
    pub renew_at: Option<Timestamp>,
    /// For a path that holds lasting data: what to say if it is not there.
    pub if_gone: Option<String>,
}

impl Place {
    /// Comes before each start of a container, since the runtime would make an empty folder of a missing path.
    pub async fn require_data(&self) -> anyhow::Result<()> {
        let Some(message) = &self.if_gone else { return Ok(()) };
        let path = self.path.clone();
        ensure!(blocking(move || path.try_exists()).await?, "{message}");
        Ok(())
    }

    /// A renewal that is more than a period away was planned before the clock was set back, and is due.
    fn is_current(&self, now: Timestamp) -> bool {
        self.renew_at.is_none_or(|at| now < at && at <= after(now, REPUBLISH_PERIOD))
    }
}

impl From<PathBuf> for Place {
    fn from(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }
}

pub struct Keeper<'a> {
    supplies: &'a Supplies,
    since: Timestamp,
    tokens: Tokens,
    hasher: RandomState,
    /// A hash of what each filled volume holds.
    written: HashMap<SmolStr, u64>,
    views: Vec<View>,
    failures: u32,
}

impl<'a> Keeper<'a> {
    pub fn new(supplies: &'a Supplies) -> Self {
        Self {
            supplies,
            since: supplies.context.clock.now(),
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

    /// Gives what the pod's worker should hear, and when to refresh again at the latest.
    pub async fn refresh(&mut self, pod: &Pod) -> (Option<News>, Option<Timestamp>) {
        let mounts = pod.containers().flat_map(|container| &container.volume_mounts).map(|it| &it.name);
        let devices = pod.containers().flat_map(|container| &container.volume_devices).map(|it| &it.name);
        let used: BTreeSet<_> = mounts.chain(devices).collect();
        if self.supplies.isolates() {
            self.views = View::all(pod);
        }
        let began = self.supplies.context.clock.now();
        let (mut result, mut is_complete, mut is_expected) = (Ok(()), true, true);
        for volume in pod.spec.volumes.iter().filter(|volume| used.contains(&volume.name)) {
            let Err(error) = Box::pin(self.prepare(pod, volume)).await else { continue };
            is_complete = false;
            if is_automatic(volume) && self.supplies.places.lock().contains_key(&volume.name) {
                debug!(pod = %pod.metadata.key(), error = format!("{error:#}"), "the API credentials are incomplete");
            } else {
                // A new namespace gets its ServiceAccount and its root certificate a moment later.
                is_expected &= is_automatic(volume) || error.is::<Awaiting>();
                result = result.and(Err(error.context(format!("cannot mount volume {:?}", volume.name))));
            }
        }
        self.failures = if is_complete { 0 } else { self.failures.saturating_add(1) };
        let now = self.supplies.context.clock.now();
        let news = match result {
            Ok(()) => Some(News::Mounted),
            Err(_) if is_expected && (self.since..after(self.since, QUIET_WAIT)).contains(&now) => None,
            Err(error) => Some(News::MountFailed(format!("{error:#}"))),
        };
        let retry_at = (!is_complete).then(|| after(now, RETRY.after(self.failures)));
        // A renewal that fell due during this pass may have missed its turn, and calls for another pass.
        let tried = began.min(now);
        let republish_at =
            self.supplies.places.lock().values().filter_map(|it| it.renew_at).filter(|at| *at > tried).min();
        (news, [retry_at, republish_at, self.tokens.next_renewal(tried)].into_iter().flatten().min())
    }

    async fn prepare(&mut self, pod: &Pod, volume: &Volume) -> anyhow::Result<()> {
        let (supplies, name, now) = (self.supplies, &volume.name, self.supplies.context.clock.now());
        names::dns_label(name).map_err(|problem| anyhow!(problem))?;
        let source =
            volume.source.as_ref().context("Flyball has no plugin for its type: use a CSI driver")?;
        let is_current = supplies.places.lock().get(name).is_some_and(|it| it.is_current(now));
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
            _ if is_current => return Ok(()),
            VolumeSource::EmptyDir(folder) => self.empty_dir(pod, name, folder).await?,
            VolumeSource::HostPath(path) => storage::host_path(path).await?.into(),
            VolumeSource::Csi(source) => supplies.inline(pod, name, *source, &mut self.tokens).await?,
            VolumeSource::PersistentVolumeClaim { claim_name, read_only } => {
                let volume = supplies.claimed(pod, claim_name, false).await?;
                supplies.persistent(pod, name, &volume, read_only, &mut self.tokens).await?
            }
            VolumeSource::Ephemeral {} => {
                let volume =
                    supplies.claimed(pod, format!("{}-{name}", pod.metadata.name).into(), true).await?;
                supplies.persistent(pod, name, &volume, false, &mut self.tokens).await?
            }
        };
        supplies.places.lock().insert(name.clone(), place);
        Ok(())
    }

    async fn empty_dir(&self, pod: &Pod, name: &SmolStr, asked: EmptyDir) -> anyhow::Result<Place> {
        let (path, isolates) = (self.supplies.folder.join(name), self.supplies.isolates());
        let most_bytes = match asked.medium.as_str() {
            "" => None,
            "Memory" => Some(self.most_memory(pod).min(asked.limit().unwrap_or(u64::MAX))),
            medium => bail!("the medium {medium:?} is not supported"),
        };
        let make = move || {
            match most_bytes {
                Some(most_bytes) if isolates => files::make_in_memory(&path, 0o1777, most_bytes)?,
                _ => files::make_open(&path)?,
            }
            Ok(path)
        };
        let place = blocking(make).await?.into();
        self.supplies.share(pod, name, &place).await?;
        Ok(place)
    }

    /// A volume is filled whole or left as it was, except that the automatic one, once it has been filled,
    /// renews whichever parts it can.
    async fn fill(
        &mut self,
        pod: &Pod,
        volume: &Volume,
        sources: &[Projection],
        mode: Option<u32>,
    ) -> anyhow::Result<()> {
        let payload = Payload::for_group(self.supplies.fs_group(pod));
        let mut projector = Projector { supplies: self.supplies, pod, tokens: &mut self.tokens, payload };
        let folder = self.supplies.folder.join(&volume.name);
        let may_be_partial = is_automatic(volume) && Payload::is_written(&folder);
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
        // The plain one is last, since it shows that the volume has been filled.
        let views: Vec<_> = views.chain([plain]).collect();
        let hash = self.hasher.hash_one((&payload, &views));
        if self.written.get(&volume.name) != Some(&hash) {
            let in_memory = self.supplies.isolates().then(|| self.supplies.node_memory());
            let (root, filling) = (self.supplies.folder.clone(), self.supplies.filling.clone());
            let is_partial = gathered.is_err();
            let write = move || {
                let _filling = filling.lock();
                if is_partial {
                    // A new agent must not take a running container's token away.
                    payload.inherit(&folder)?;
                }
                let write_view = |View { name, mount_points, .. }| {
                    let folder = root.join(&name);
                    in_memory
                        .map_or(Ok(()), |most_bytes| files::make_in_memory(&folder, 0o1777, most_bytes))?;
                    payload.write(&folder, &mount_points)?;
                    // The agent writes here by path, which is safe only where no container can.
                    Ok((name, Place { read_only: true, is_filled: true, ..folder.into() }))
                };
                views.into_iter().map(write_view).collect()
            };
            let places: Vec<_> = blocking(write).await?;
            self.written.insert(volume.name.clone(), hash);
            self.supplies.places.lock().extend(places);
        }
        gathered
    }

    /// The pod's limit, which it has only if it sets one itself or each of its containers does.
    fn most_memory(&self, pod: &Pod) -> u64 {
        let spec = pod.spec.view();
        let is_limited = spec.resources.limits.contains_key("memory")
            || spec
                .init_containers
                .iter()
                .chain(&spec.containers)
                .all(|it| it.resources.limits.contains_key("memory"));
        let limit = u64::try_from(spec.limits().amount("memory").units())
            .ok()
            .filter(|bytes| is_limited && *bytes > 0);
        self.supplies.node_memory().min(limit.unwrap_or(u64::MAX))
    }
}

impl Supplies {
    pub(super) fn node_memory(&self) -> u64 {
        self.context.runtime.machine().capacity.amount("memory").units().unsigned_abs()
    }
}

fn is_automatic(volume: &Volume) -> bool {
    volume.name.starts_with(API_ACCESS_PREFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_republished_on_time_and_when_the_clock_is_set_back() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let place = Place { renew_at: Some(after(at(1000), REPUBLISH_PERIOD)), ..Place::default() };
        for (second, is_current) in [(1000, true), (1059, true), (1060, false), (999, false), (0, false)] {
            assert_eq!(place.is_current(at(second)), is_current, "{second}");
            assert!(Place::default().is_current(at(second)));
        }
    }
}
