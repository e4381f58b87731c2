//! Has CSI drivers stage and publish volumes, and undo that.
//!
//! A publication is on disk before its driver hears of it, and until the driver has undone it, so an agent
//! can be killed at any moment. Every call may be repeated, and a volume sees one at a time.

mod announcement;
mod driver;
mod ledger;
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
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, mpsc, watch};

pub use self::driver::{Details, Form, Order};
pub(crate) use self::shutdown::unmount_all;
use self::{
    driver::Driver,
    ledger::{Ledger, Publication},
};
use crate::{
    context::Context,
    files::{self, blocking},
    runtime::Machine,
};

/// Drivers' manifests name it.
const USUAL_ROOT: &str = "/var/lib/kubelet";
/// In the state folder.
const LEDGER_FOLDER: &str = "csi";
const OWN_FOLDER: &str = "plugins/kubernetes.io/csi";

pub struct Csi {
    node: SmolStr,
    root: PathBuf,
    /// By the socket through which they registered.
    drivers: watch::Sender<BTreeMap<PathBuf, Arc<Driver>>>,
    ledger: Ledger,
    turns: Mutex<HashMap<VolumeId, Weak<tokio::sync::Mutex<()>>>>,
    /// Something has come about that a volume may be [`Awaiting`].
    progress: watch::Sender<()>,
}

/// No failure, unless it lasts.
#[derive(Debug)]
pub enum Awaiting {
    Driver(SmolStr),
    Attachment,
}

pub struct Published {
    pub path: PathBuf,
    /// The driver has seen to the pod's `fsGroup`.
    pub has_group: bool,
}

impl Csi {
    /// `None` on a node that takes no drivers: one that runs nothing, or plain processes unless it has a `root`.
    pub fn open(node: SmolStr, root: Option<&Path>, machine: &Machine) -> anyhow::Result<Option<Self>> {
        let root = root.or(machine.isolates.then_some(Path::new(USUAL_ROOT)));
        let Some((root, state)) = root.zip(machine.state()) else { return Ok(None) };
        anyhow::ensure!(root.to_str().is_some(), "CSI carries paths as UTF-8, which {root:?} is not");
        for folder in [registry::FOLDER, OWN_FOLDER, "pods"].map(|name| root.join(name)) {
            fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        Ok(Some(Self::new(node, std::path::absolute(root)?, Ledger::open(state.join(LEDGER_FOLDER))?)))
    }

    fn new(node: SmolStr, root: PathBuf, ledger: Ledger) -> Self {
        let (drivers, turns, progress) = Default::default();
        Self { node, root, drivers, ledger, turns, progress }
    }

    /// Registers the drivers that appear, and tells the cluster of them and of the volumes in use.
    pub(crate) async fn run(&self, context: &Context, node: watch::Receiver<Option<Arc<Node>>>) {
        let (pending, mut first_round) = mpsc::channel(1);
        let announce_drivers = async {
            // A restart of the agent does not make its drivers vanish for a moment.
            first_round.recv().await;
            self.announce_drivers(context, node.clone()).await;
        };
        tokio::join!(
            self.register_drivers(pending),
            announce_drivers,
            self.announce_use(context, node.clone())
        );
    }

    pub(crate) fn progress(&self) -> watch::Receiver<()> {
        self.progress.subscribe()
    }

    pub(crate) async fn publish(&self, client: &Client, order: &Order) -> anyhow::Result<Published> {
        let driver = self.driver(&order.volume.driver)?;
        let _turn = self.turn(&order.volume).await;
        let publication = self.publication(order, &driver);
        self.ledger.reserve(&publication)?;
        let attachment =
            if order.is_attached { self.attachment(client, &order.volume).await? } else { BTreeMap::new() };
        self.ledger.commit(&publication).await.context("cannot record the volume")?;
        let folders: Vec<_> = publication
            .target
            .parent()
            .map(Path::to_owned)
            .into_iter()
            .chain(publication.staging.clone())
            .collect();
        blocking(move || folders.iter().try_for_each(fs::create_dir_all)).await?;
        driver.publish(order, &publication, attachment).await?;
        Ok(Published { path: publication.target, has_group: driver.applies_groups() })
    }

    /// Undoes as many of a pod's publications as it can, and gives the first failure.
    pub(crate) async fn withdraw(&self, pod: &Uid) -> anyhow::Result<()> {
        let mut result = Ok(());
        for publication in self.ledger.of_pod(pod) {
            result = result.and(self.undo(&publication).await);
        }
        result
    }

    /// Those that have, or may have, a volume published.
    pub(crate) fn pods(&self) -> Vec<Uid> {
        self.ledger.pods()
    }

    async fn undo(&self, publication: &Publication) -> anyhow::Result<()> {
        let Publication { volume, target, staging, .. } = publication;
        let _turn = self.turn(volume).await;
        if self.ledger.is_committed(publication) {
            let driver = self.driver(&volume.driver)?;
            driver.unpublish(volume, target).await?;
            self.clear_away(target).await?;
            if let Some(staging) = staging.as_ref().filter(|_| !self.ledger.is_shared(publication)) {
                driver.unstage(volume, staging).await?;
                self.clear_away(staging).await?;
            }
        }
        Ok(self.ledger.strike(publication).await?)
    }

    /// What the driver's attacher had to say to its node plugin.
    async fn attachment(
        &self,
        client: &Client,
        volume: &VolumeId,
    ) -> anyhow::Result<BTreeMap<String, String>> {
        anyhow::ensure!(self.ledger.is_cleared(volume), Awaiting::Attachment);
        let attachment = client.find(&volume.attachment(&self.node)).await?;
        let attachment = attachment.filter(VolumeAttachment::is_attached).ok_or(Awaiting::Attachment)?;
        Ok(attachment.status.attachment_metadata.unwrap_or_default())
    }

    /// The paths are those that drivers are deployed for.
    fn publication(&self, order: &Order, driver: &Driver) -> Publication {
        let (plugin, pod) = (self.root.join(OWN_FOLDER), order.pod.as_str());
        let target = match order.form {
            Form::Block => plugin.join("volumeDevices/publish").join(&order.name).join(pod),
            Form::Files { .. } => self
                .root
                .join("pods")
                .join(pod)
                .join("volumes/kubernetes.io~csi")
                .join(&order.name)
                .join("mount"),
        };
        let staging = plugin.join(&driver.name).join(fingerprint(&order.volume.handle)).join("globalmount");
        Publication {
            pod: order.pod.clone(),
            volume: order.volume.clone(),
            is_attached: order.is_attached,
            target,
            staging: (driver.stages() && !order.is_inline).then_some(staging),
        }
    }

    /// Removes a mount point and the folders that were made for it. If the driver has left anything mounted
    /// or stored there, this fails and deletes none of it.
    async fn clear_away(&self, place: &Path) -> anyhow::Result<()> {
        let own_folders =
            place.strip_prefix(self.root.join("pods")).map_or(1, |rest| rest.iter().skip(1).count());
        let owned = place.to_owned();
        let clear = move || {
            let removed = fs::remove_dir(&owned).or_else(|error| match error.kind() {
                ErrorKind::NotADirectory => fs::remove_file(&owned),
                _ => Err(error),
            });
            files::unless(ErrorKind::NotFound, removed)?;
            // Those further up may be mounted into a driver's container.
            let mut made = owned.ancestors().skip(1).take(own_folders);
            // One that is not empty serves another volume.
            drop(made.try_for_each(|folder| files::unless(ErrorKind::NotFound, fs::remove_dir(folder))));
            io::Result::Ok(())
        };
        blocking(clear).await.with_context(|| format!("the driver has not cleared {}", place.display()))
    }

    fn driver(&self, name: &SmolStr) -> Result<Arc<Driver>, Awaiting> {
        let found = self.drivers.borrow().values().find(|driver| driver.name == *name).cloned();
        found.ok_or_else(|| Awaiting::Driver(name.clone()))
    }

    async fn turn(&self, volume: &VolumeId) -> OwnedMutexGuard<()> {
        let queue = {
            let mut turns = self.turns.lock();
            turns.retain(|_, queue| queue.strong_count() > 0);
            let queue: Arc<_> = turns.get(volume).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(volume.clone(), Arc::downgrade(&queue));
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

impl fmt::Display for Awaiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(name) => write!(f, "the CSI driver {name:?} is not registered on this node"),
            Self::Attachment => f.write_str("it is not attached to this node yet"),
        }
    }
}

impl std::error::Error for Awaiting {}
