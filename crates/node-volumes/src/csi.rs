//! Has CSI drivers stage and publish volumes, and undo that.
//!
//! A publication is on disk before its driver is called, and until the driver has undone it, so an agent can be
//! killed at any moment. Every call may be repeated, and a volume sees one at a time.

mod driver;
mod node_status;
mod publications;
mod registry;
mod shutdown;

use std::{
    collections::{BTreeMap, HashMap},
    fmt, fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use anyhow::Context as _;
use flyball_api::{
    SmolStr, Uid,
    csi::{VolumeId, fingerprint},
    kinds::{Node, VolumeAttachment},
};
use flyball_client::Client;
use flyball_files::{self as files, blocking};
use flyball_node::client::NodeClient;
use flyball_runtime::Machine;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, mpsc, watch};

pub(crate) use self::driver::{AccessKind, CallParameters, PublishRequest};
pub use self::shutdown::LeftMounted;
use self::{
    driver::Driver,
    publications::{Publication, Publications},
};

/// The kubelet's folder, which drivers' manifests name.
const DEFAULT_ROOT: &str = "/var/lib/kubelet";
/// In the state folder.
const RECORDS_FOLDER: &str = "csi";
const PLUGIN_FOLDER: &str = "plugins/kubernetes.io/csi";

pub struct Csi {
    node: SmolStr,
    root: PathBuf,
    /// By the socket through which they registered.
    drivers: watch::Sender<BTreeMap<PathBuf, Arc<Driver>>>,
    publications: Publications,
    volume_locks: Mutex<HashMap<VolumeId, Weak<tokio::sync::Mutex<()>>>>,
    /// Signals that a driver has registered or a volume has been attached, which may end a [`NotReady`].
    progress: watch::Sender<()>,
}

/// What a volume is waiting for. It is reported to the user only if it lasts.
#[derive(Debug)]
pub(crate) enum NotReady {
    Driver(SmolStr),
    Attachment,
}

pub(crate) struct Published {
    pub path: PathBuf,
    /// The driver has applied the pod's `fsGroup`.
    pub has_group: bool,
}

impl Csi {
    /// `None` on a node that takes no drivers: one that runs nothing, or plain processes unless it has a `root`.
    pub fn open(node: SmolStr, root: Option<&Path>, machine: &Machine) -> anyhow::Result<Option<Self>> {
        let root = root.or(machine.isolates.then_some(Path::new(DEFAULT_ROOT)));
        let Some((root, state)) = root.zip(machine.state()) else { return Ok(None) };
        anyhow::ensure!(root.to_str().is_some(), "CSI carries paths as UTF-8, which {root:?} is not");
        for folder in [registry::FOLDER, PLUGIN_FOLDER, "pods"].map(|name| root.join(name)) {
            fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        Ok(Some(Self::new(node, std::path::absolute(root)?, Publications::open(state.join(RECORDS_FOLDER))?)))
    }

    fn new(node: SmolStr, root: PathBuf, publications: Publications) -> Self {
        let (drivers, volume_locks, progress) = Default::default();
        Self { node, root, drivers, publications, volume_locks, progress }
    }

    /// Registers the drivers that appear, and tells the cluster of them and of the volumes in use.
    pub(crate) async fn run(&self, client: &NodeClient, node: watch::Receiver<Option<Arc<Node>>>) {
        let (pending, mut first_round) = mpsc::channel(1);
        let report_drivers = async {
            // A restart of the agent does not make its drivers vanish for a moment.
            first_round.recv().await;
            self.report_drivers(client, node.clone()).await;
        };
        tokio::join!(
            self.register_drivers(pending),
            report_drivers,
            self.report_volumes_in_use(client, node.clone())
        );
    }

    pub(crate) fn progress(&self) -> watch::Receiver<()> {
        self.progress.subscribe()
    }

    pub(crate) async fn publish(
        &self,
        client: &Client,
        request: &PublishRequest,
    ) -> anyhow::Result<Published> {
        let driver = self.driver(&request.volume.driver)?;
        let _lock = self.lock_volume(&request.volume).await;
        let publication = self.publication(request, &driver);
        self.publications.reserve(&publication)?;
        let attachment = if request.is_attached {
            self.attachment(client, &request.volume).await?
        } else {
            BTreeMap::new()
        };
        self.publications.commit(&publication).await.context("cannot record the volume")?;
        let folders: Vec<_> = publication
            .target
            .parent()
            .map(Path::to_owned)
            .into_iter()
            .chain(publication.staging.clone())
            .collect();
        blocking(move || folders.iter().try_for_each(fs::create_dir_all)).await?;
        driver.publish(request, &publication, attachment).await?;
        Ok(Published { path: publication.target, has_group: driver.applies_groups() })
    }

    /// Undoes as many of a pod's publications as it can, and gives the first failure.
    pub(crate) async fn unpublish_pod(&self, pod: &Uid) -> anyhow::Result<()> {
        let mut result = Ok(());
        for publication in self.publications.of_pod(pod) {
            result = result.and(self.unpublish(&publication).await);
        }
        result
    }

    /// The pods that have, or may have, a volume published.
    pub(crate) fn pods(&self) -> Vec<Uid> {
        self.publications.pods()
    }

    async fn unpublish(&self, publication: &Publication) -> anyhow::Result<()> {
        let Publication { volume, target, staging, .. } = publication;
        let _lock = self.lock_volume(volume).await;
        if self.publications.is_committed(publication) {
            let driver = self.driver(&volume.driver)?;
            driver.unpublish(volume, target).await?;
            self.remove_mount_point(target).await?;
            if let Some(staging) = staging.as_ref().filter(|_| !self.publications.is_shared(publication)) {
                driver.unstage(volume, staging).await?;
                self.remove_mount_point(staging).await?;
            }
        }
        Ok(self.publications.remove(publication).await?)
    }

    /// The publish context, which the driver's attacher left in the VolumeAttachment.
    async fn attachment(
        &self,
        client: &Client,
        volume: &VolumeId,
    ) -> anyhow::Result<BTreeMap<String, String>> {
        anyhow::ensure!(self.publications.is_safe_to_mount(volume), NotReady::Attachment);
        let attachment = client.find(&volume.attachment(&self.node)).await?;
        let attachment = attachment.filter(VolumeAttachment::is_attached).ok_or(NotReady::Attachment)?;
        Ok(attachment.status.attachment_metadata.unwrap_or_default())
    }

    /// The paths are those that drivers are deployed for.
    fn publication(&self, request: &PublishRequest, driver: &Driver) -> Publication {
        let (plugin, pod) = (self.root.join(PLUGIN_FOLDER), request.pod.as_str());
        let target = match request.access {
            AccessKind::Block => plugin.join("volumeDevices/publish").join(&request.name).join(pod),
            AccessKind::Files { .. } => self
                .root
                .join("pods")
                .join(pod)
                .join("volumes/kubernetes.io~csi")
                .join(&request.name)
                .join("mount"),
        };
        let staging = plugin.join(&driver.name).join(fingerprint(&request.volume.handle)).join("globalmount");
        Publication {
            pod: request.pod.clone(),
            volume: request.volume.clone(),
            is_attached: request.is_attached,
            target,
            staging: (driver.stages() && !request.is_inline).then_some(staging),
        }
    }

    /// Removes a mount point and the folders that were made for it. If the driver has left anything mounted
    /// or stored there, this fails and deletes none of it.
    async fn remove_mount_point(&self, mount_point: &Path) -> anyhow::Result<()> {
        let own_folders =
            mount_point.strip_prefix(self.root.join("pods")).map_or(1, |rest| rest.iter().skip(1).count());
        let owned = mount_point.to_owned();
        let clear = move || {
            let removed = fs::remove_dir(&owned).or_else(|error| match error.kind() {
                ErrorKind::NotADirectory => fs::remove_file(&owned),
                _ => Err(error),
            });
            files::ignore_error(ErrorKind::NotFound, removed)?;
            // Those further up may be mounted into a driver's container.
            let mut made = owned.ancestors().skip(1).take(own_folders);
            // One that is not empty serves another volume.
            drop(
                made.try_for_each(|folder| files::ignore_error(ErrorKind::NotFound, fs::remove_dir(folder))),
            );
            io::Result::Ok(())
        };
        blocking(clear).await.with_context(|| format!("the driver has not cleared {}", mount_point.display()))
    }

    fn driver(&self, name: &SmolStr) -> Result<Arc<Driver>, NotReady> {
        let found = self.drivers.borrow().values().find(|driver| driver.name == *name).cloned();
        found.ok_or_else(|| NotReady::Driver(name.clone()))
    }

    async fn lock_volume(&self, volume: &VolumeId) -> OwnedMutexGuard<()> {
        let queue = {
            let mut volume_locks = self.volume_locks.lock();
            volume_locks.retain(|_, queue| queue.strong_count() > 0);
            let queue: Arc<_> = volume_locks.get(volume).and_then(Weak::upgrade).unwrap_or_default();
            volume_locks.insert(volume.clone(), Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }
}

impl Publication {
    /// The `--kubelet-dir` of the agent that made it: the reverse of [`Csi::publication`].
    fn root(&self) -> Option<&Path> {
        let is_block = self.target.ends_with(self.pod.as_str());
        self.target.ancestors().nth(if is_block { 7 } else { 6 })
    }
}

impl fmt::Display for NotReady {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(name) => write!(f, "the CSI driver {name:?} is not registered on this node"),
            Self::Attachment => f.write_str("it is not attached to this node yet"),
        }
    }
}

impl std::error::Error for NotReady {}
